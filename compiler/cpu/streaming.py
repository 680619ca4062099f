"""Elementwise operators, copies, concatenation and lookups: one pass in the output's order.

| knob | meaning |
| --- | --- |
| vectors | vectors handled in one step |
| shares | the parallel grain; see `Builder.shared_loop` |
"""

from dataclasses import dataclass

from trimfleet.compiler.cpu.lookup import along_output, looked_up
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import (
    CpuSketch,
    Kernel,
    Knobs,
    LoopAxis,
    advance,
    axes_of,
    likely_shares,
    nearest,
    share_values,
    split_innermost,
    total_extent,
    vector_counts,
)
from trimfleet.compiler.kernel.builder import Expr
from trimfleet.compiler.live.formulas import high, is_live
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Concat, Ints, Lookup, Map, Workload

# Of a live line, the threads divide pieces of so many elements.
_PIECE = 2048


@dataclass(frozen=True)
class Stretch:
    """A box of the output in memory order: all of it, or where argument `part` is copied to."""

    axes: list[LoopAxis]
    origin: list[int]
    part: int | None


def stretches_of(workload: Workload) -> list[Stretch]:
    if isinstance(workload.core, Lookup):
        workload = along_output(workload, workload.core)
    tensors, arity = workload.tensors, workload.arity
    order = sorted(
        range(len(workload.out.shape)), key=lambda axis: -high(workload.out.strides[axis])
    )
    if not isinstance(workload.core, Concat):
        return [Stretch(axes_of(workload, order), [tensor.offset for tensor in tensors], None)]
    axis, done, stretches = workload.core.axis, 0, []
    for part, arg in enumerate(workload.args[:arity]):
        origin = [t.offset + (i >= arity) * done * t.strides[axis] for i, t in enumerate(tensors)]
        stretches.append(Stretch(axes_of(workload, order, arg.shape), origin, part))
        done += arg.shape[axis]
    return stretches


class Streaming(CpuSketch):
    """The sketch for elementwise operators, copies, concatenation and lookups on a CPU."""

    name = "streaming"
    version = 1
    any_workload = any_size = True

    def fits(self, workload: Workload) -> bool:
        return isinstance(workload.core, Map | Concat | Lookup)

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        vectors = vector_counts(high(workload.out.size), target, (1, 2, 4))
        return {"vectors": vectors, "shares": share_values(workload, target)}

    def starts(self, workload: Workload, target: Target) -> list[Knobs]:
        vectors = nearest(self.knobs(workload, target)["vectors"], 2)
        return [{"vectors": vectors, "shares": n} for n in likely_shares(workload, target)]

    def emit(self, kernel: Kernel, knobs: Knobs) -> None:
        for stretch in stretches_of(kernel.workload):
            _stream(kernel, knobs, stretch)


def _stream(k: Kernel, knobs: Knobs, stretch: Stretch) -> None:
    (outer, inner), part = split_innermost(k.workload, stretch.axes), stretch.part
    lanes = knobs["vectors"] * k.target.lanes

    def element(offsets: list[Expr], index: Expr, n: int) -> None:
        at = advance(offsets, [inner], index)
        if isinstance(k.workload.core, Lookup):
            core = looked_up(k, k.workload.core, at, inner.strides, n)
        else:
            core = None if part is None else k.read(part, at[part], n, inner.strides[part])
        k.finish(core, at, inner.strides, n)

    lines = total_extent(outer)
    whole, tail = divmod(inner.extent, lanes)
    if is_live(lines, whole, tail):
        per_piece = _PIECE // lanes
        pieces = whole // per_piece + 1
        with k.shared_loop(lines * pieces, "piece", knobs["shares"]) as item:
            line, piece = map(k.let, ir.unravel(item, (lines, pieces)))
            offsets = [k.let(offset) for offset in advance(stretch.origin, outer, line)]
            with k.loop(ir.lesser(whole - piece * per_piece, per_piece), "vector") as vector:
                element(offsets, (piece * per_piece + vector) * lanes, lanes)
            with k.when(ir.equal(piece, pieces - 1)):
                for start, count in k.tail(inner.extent, lanes):
                    element(offsets, start, count)
        return
    # The threads divide the lines, or the line itself if there are too few.
    by_lines = lines >= 4 * k.target.threads or lines >= whole
    with k.shared_loop(lines, "line", knobs["shares"] if by_lines else 0) as line:
        offsets = [k.let(offset) for offset in advance(stretch.origin, outer, line)]
        if whole:
            with k.shared_loop(whole, "vector", 0 if by_lines else knobs["shares"]) as vector:
                element(offsets, vector * lanes, lanes)
        if tail:
            element(offsets, whole * lanes, tail)

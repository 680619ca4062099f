"""Reductions, softmax and normalisation: passes that fold some axes and keep the others.

Vectors run along whichever axis is innermost in memory. If that one is folded, the lanes are
combined at the end of a pass; if it is kept, each lane has a result of its own.

| knob | meaning |
| --- | --- |
| vectors | vectors handled in one step, each with its own running result |
| shares | the parallel grain; see `Builder.shared_loop` |
"""

import math
from collections.abc import Iterable, Iterator

from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel import sums, vector_math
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
from trimfleet.compiler.kernel.builder import Builder, Expr, Register
from trimfleet.compiler.kernel.rows import (
    SUM,
    TOP,
    WIDE_SUM,
    Fold,
    Offsets,
    Row,
    Term,
    across_lanes,
    itself,
)
from trimfleet.compiler.live.formulas import high, magnitude
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Ints, Normalize, Reduce, Softmax, Workload


def kept_and_folded(workload: Workload) -> tuple[list[LoopAxis], list[LoopAxis], bool]:
    """The kept and the folded axes in memory order, and whether the innermost is folded."""
    core, x = workload.core, workload.args[0]
    assert isinstance(core, Reduce | Softmax | Normalize)
    order = [axis for axis, size in enumerate(x.shape) if size != 1]
    order.sort(key=lambda axis: -(magnitude(x.strides[axis]) or math.inf))
    kept = axes_of(workload, (a for a in order if a not in core.axes), x.shape)
    folded = axes_of(workload, (a for a in order if a in core.axes), x.shape)
    return kept, folded, not order or order[-1] in core.axes


class Folding(CpuSketch):
    """The sketch for reductions, softmax and normalisation on a CPU."""

    name = "folding"
    version = 1
    any_workload = any_size = True

    def fits(self, workload: Workload) -> bool:
        return isinstance(workload.core, Reduce | Softmax | Normalize)

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        kept, folded, along = kept_and_folded(workload)
        _, inner = split_innermost(workload, folded if along else kept)
        return {
            "vectors": vector_counts(high(inner.extent), target),
            "shares": share_values(workload, target),
        }

    def starts(self, workload: Workload, target: Target) -> list[Knobs]:
        values = self.knobs(workload, target)["vectors"]
        return [
            {"vectors": nearest(values, vectors), "shares": shares}
            for vectors in (4, 2)
            for shares in likely_shares(workload, target)
        ]

    def emit(self, kernel: Kernel, knobs: Knobs) -> None:
        k, lanes = kernel, knobs["vectors"] * kernel.target.lanes
        kept, folded, along = kept_and_folded(k.workload)
        if along:
            with k.shared_loop(total_extent(kept), "row", knobs["shares"]) as row:
                _VectorRow(k, advance(k.origin, kept, row), folded, None, lanes).emit()
            return
        outer, inner = split_innermost(k.workload, kept)
        whole, tail = divmod(inner.extent, lanes)
        steps = ir.ceil_div(inner.extent, lanes)
        items = total_extent(outer) * steps
        with k.shared_loop(items, "item", knobs["shares"]) as item:
            step = ir.mod(item, steps)
            line = advance(k.origin, outer, ir.div(item, steps))
            if whole:
                with k.when(not tail or step < whole):
                    _VectorRow(k, advance(line, [inner], step * lanes), folded, inner, lanes).emit()
            with k.when(step >= whole):
                for start, count in k.tail(inner.extent, lanes):
                    _VectorRow(k, advance(line, [inner], start), folded, inner, count).emit()


def _in_powers_of_two(b: Builder, extent: int) -> Iterator[tuple[Expr, int]]:
    """Covers `extent` with a loop of runs of 8, then runs of 4, 2 and 1: (start, count)."""
    done = 0
    for count in (8, 4, 2, 1):
        if runs := (extent - done) // count:
            with b.loop(runs, "group") as run:
                yield done + run * count, count
            done += runs * count


class _VectorRow(Row):
    """One row, or `lanes` rows side by side along the kept axis `across`."""

    k: Kernel

    def __init__(
        self,
        k: Kernel,
        offsets: Offsets,
        folded: list[LoopAxis],
        across: LoopAxis | None,
        lanes: int,
    ) -> None:
        self.k, self.offsets, self.lanes = k, [k.let(offset) for offset in offsets], lanes
        self.size = total_extent(folded)
        self.along = across is None
        self.outer, self.inner = (folded, across) if across else split_innermost(k.workload, folded)

    def _elements(self) -> Iterator[tuple[Offsets, Expr]]:
        """One pass over the row: each vector's offsets and input values."""
        k = self.k
        with k.loop(total_extent(self.outer), "fold") as index:
            line = advance(self.offsets, self.outer, index)
            pieces = k.vectors(self.inner.extent, self.lanes) if self.along else [(0, self.lanes)]
            for start, n in pieces:
                at = advance(line, [self.inner], start)
                yield at, k.let(self._load(at[0], n))

    def _load(self, at: Expr, lanes: int) -> Expr:
        return ir.cast(ir.load(self.k.buffers[0], at, lanes, self.inner.strides[0]), "float32")

    def first(self) -> Expr:
        return self.k.let(self._load(self.offsets[0], 1 if self.along else self.lanes))

    def apply(self, op: str, *operands: Expr) -> Expr:
        return vector_math.OPS[op](self.k, *operands)

    def exp(self, x: Expr) -> Expr:
        return self.k.let(vector_math.normal_exp(self.k, x))

    def _widths(self) -> list[int]:
        """Of the vectors that a pass loads."""
        return ir.vector_widths(self.inner.extent if self.along else self.lanes, self.lanes)

    def fold(self, how: Fold, *terms: Term) -> list[Expr]:
        k, widths = self.k, self._widths()
        totals = [{n: k.register(how.start(n)) for n in widths} for _ in terms]
        registers = [register for total in totals for register in total.values()]
        per_line = ir.ceil_div(self.inner.extent, self.lanes) if self.along else 1
        steps = total_extent(self.outer) * per_line
        with sums.in_blocks(k, registers if how is SUM else [], steps, sums.FOLD_BLOCK) as stepped:
            for at, x in self._elements():
                for total, term in zip(totals, terms, strict=True):
                    register = total[ir.lanes_of(x)]
                    register.set(how.combine(register.get(), ir.cast(term(at, x), how.dtype)))
                stepped()
        return [self._result(total.values(), how) for total in totals]

    def wide_sum(self) -> Expr:
        """Converting is slow, so groups of vectors are first added in float32.

        That is exact for equal values: a group's size is a power of two, and it is added in pairs.
        """
        k, widths = self.k, self._widths()
        totals = {n: k.register(WIDE_SUM.start(n)) for n in widths}
        for vectors in self._groups():
            while len(vectors) > 1:
                vectors = [x + y for x, y in zip(vectors[::2], vectors[1::2], strict=True)]
            total = totals[ir.lanes_of(vectors[0])]
            total.set(total.get() + ir.cast(vectors[0], WIDE_SUM.dtype))
        return self._result(totals.values(), WIDE_SUM)

    def _groups(self) -> Iterator[list[Expr]]:
        """One pass over the input, in groups of 1, 2, 4 or 8 vectors of one width."""
        k, lanes = self.k, self.lanes

        def load(line: Expr, start: Expr, n: int) -> Expr:
            at = advance(advance(self.offsets, self.outer, line), [self.inner], start)
            return self._load(at[0], n)

        if not self.along:
            for first, count in _in_powers_of_two(k, total_extent(self.outer)):
                yield [load(first + i, 0, lanes) for i in range(count)]
            return
        with k.loop(total_extent(self.outer), "fold") as line:
            for first, count in _in_powers_of_two(k, self.inner.extent // lanes):
                yield [load(line, (first + i) * lanes, lanes) for i in range(count)]
            for start, count in k.tail(self.inner.extent, lanes):
                yield [load(line, start, count)]

    def _result(self, totals: Iterable[Register], how: Fold) -> Expr:
        vectors = [total.get() for total in totals]
        return across_lanes(self.k, vectors, how) if self.along else vectors[0]

    def _finish(self, result: Term) -> None:
        for at, x in self._elements():
            self.k.finish(result(at, x), at, self.inner.strides, ir.lanes_of(x))

    def emit(self) -> None:
        k, core = self.k, self.k.workload.core
        if isinstance(core, Reduce):
            result = self.reduced(core)
            k.finish(result, self.offsets, self.inner.strides, ir.lanes_of(result))
        elif isinstance(core, Normalize):
            self._finish(self.normalized(core))
        elif isinstance(core, Softmax):
            self._finish(self.log_softmax() if core.log else self._softmax())

    def _softmax(self) -> Term:
        k, out, stride = self.k, self.k.buffers[-1], self.inner.strides[-1]
        (top,) = self.fold(TOP, itself)
        if k.workload.out.dtype != "float32":  # The output cannot hold the powers meanwhile.
            (total,) = self.fold(SUM, lambda _, x: self.exp(x - top))
            inverse = k.let(1.0 / total)
            return lambda _, x: self.exp(x - top) * inverse

        def kept_exp(at: Offsets, x: Expr) -> Expr:
            value = self.exp(x - top)
            k.store(out, at[-1], value, stride)
            return value

        (total,) = self.fold(SUM, kept_exp)
        scale = k.let(1.0 / total)
        return lambda at, x: ir.load(out, at[-1], ir.lanes_of(x), stride) * scale

"""Reductions, softmax and normalisation: passes that fold some axes and keep the others.

Vectors run along whichever axis is innermost in memory. If that one is folded, the lanes are
combined at the end of a pass; if it is kept, each lane has a result of its own.

| knob | meaning |
| --- | --- |
| vectors | vectors handled in one step, each with its own running result |
| shares | the parallel grain; see `Builder.shared_loop` |
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence

from tvm import tirx

from trimfleet.compiler.sketches import builder as ir
from trimfleet.compiler.sketches import vector_math
from trimfleet.compiler.sketches.base import (
    Axis,
    CpuSketch,
    Kernel,
    Knobs,
    advance,
    axes_of,
    likely_shares,
    nearest,
    share_values,
    split_innermost,
    total_extent,
    vector_counts,
)
from trimfleet.compiler.sketches.builder import Expr
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Ints, Normalize, Reduce, Softmax, Workload

Offsets = Sequence[Expr]
FOLDS: dict[str, tuple[Callable[[Expr, Expr], Expr], float]] = {
    "sum": (operator.add, 0.0),
    "mean": (operator.add, 0.0),
    "max": (tirx.max, -math.inf),
    "min": (tirx.min, math.inf),
}


def kept_and_folded(workload: Workload) -> tuple[list[Axis], list[Axis], bool]:
    """The kept and the folded axes in memory order, and whether the innermost is folded."""
    core, x = workload.core, workload.args[0]
    assert isinstance(core, Reduce | Softmax | Normalize)
    order = [axis for axis, size in enumerate(x.shape) if size > 1]
    order.sort(key=lambda axis: -abs(x.strides[axis] or math.inf))
    kept = axes_of(workload, (a for a in order if a not in core.axes), x.shape)
    folded = axes_of(workload, (a for a in order if a in core.axes), x.shape)
    return kept, folded, not order or order[-1] in core.axes


class Folding(CpuSketch):
    name = "folding"
    version = 1

    def fits(self, workload: Workload) -> bool:
        return isinstance(workload.core, Reduce | Softmax | Normalize)

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        kept, folded, along = kept_and_folded(workload)
        _, inner = split_innermost(workload, folded if along else kept)
        return {"vectors": vector_counts(inner.extent, target), "shares": share_values(target)}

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
                _Row(k, advance(k.origin, kept, row), folded, None, lanes).emit()
            return
        outer, inner = split_innermost(k.workload, kept)
        whole, tail = divmod(inner.extent, lanes)
        steps = whole + bool(tail)
        items = total_extent(outer) * steps
        with k.shared_loop(items, "item", knobs["shares"]) as item:
            step = ir.mod(item, steps)
            offsets = advance(advance(k.origin, outer, ir.div(item, steps)), [inner], step * lanes)
            variants = [(lanes, not tail or step < whole), (tail, step >= whole)]
            for count, condition in variants[not whole : 1 + bool(tail)]:
                with k.when(condition):
                    _Row(k, offsets, folded, inner, count).emit()


class _Row:
    """One row, or `lanes` rows side by side along the kept axis `across`."""

    def __init__(
        self, k: Kernel, offsets: Offsets, folded: list[Axis], across: Axis | None, lanes: int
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
                yield at, k.let(ir.load(k.buffers[0], at[0], n, self.inner.strides[0]))

    def _fold(self, kind: str, term: Callable[[Offsets, Expr], Expr] = lambda _, x: x) -> Expr:
        k, (combine, identity) = self.k, FOLDS[kind]
        extent = self.inner.extent if self.along else self.lanes
        widths = {min(extent, self.lanes), extent % self.lanes} - {0}
        totals = {n: k.register(ir.splat(identity, n)) for n in sorted(widths)}
        for at, x in self._elements():
            total = totals[ir.lanes_of(x)]
            total.set(combine(total.get(), term(at, x)))
        results = [total.get() for total in totals.values()]
        if self.along:
            results = [self._across_lanes(result, combine) for result in results]
        result = results[0] if len(results) == 1 else combine(*results)
        return k.let(result / float(self.size) if kind == "mean" else result)

    def _across_lanes(self, vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        lanes = ir.lanes_of(vector)
        if lanes == 1:
            return vector
        vector, half = self.k.let(vector), lanes // 2
        halves = [tirx.Shuffle([vector], list(range(at, at + half))) for at in (0, half)]
        result = self._across_lanes(combine(*halves), combine)
        return combine(result, tirx.Shuffle([vector], [lanes - 1])) if lanes % 2 else result

    def _finish(self, result: Callable[[Offsets, Expr], Expr]) -> None:
        for at, x in self._elements():
            self.k.finish(result(at, x), at, self.inner.strides, ir.lanes_of(x))

    def emit(self) -> None:
        k, core = self.k, self.k.workload.core
        if isinstance(core, Reduce):
            result = self._fold(core.op)
            k.finish(result, self.offsets, self.inner.strides, ir.lanes_of(result))
        elif isinstance(core, Normalize):
            mean = self._fold("mean")
            variance = self._fold("mean", lambda _, x: (x - mean) * (x - mean))
            scale = k.let(1.0 / tirx.sqrt(variance + core.epsilon))
            self._finish(lambda _, x: (x - mean) * scale)
        elif isinstance(core, Softmax):
            self._softmax(core.log)

    def _softmax(self, log: bool) -> None:
        k, out, stride = self.k, self.k.buffers[-1], self.inner.strides[-1]
        top = self._fold("max")

        def kept_exp(at: Offsets, x: Expr) -> Expr:
            value = k.let(vector_math.exp(k, k.let(x - top)))
            k.store(out, at[-1], value, stride)
            return value

        total = self._fold("sum", kept_exp)
        if log:
            shift = k.let(vector_math.OPS["log"](k, total))
            self._finish(lambda _, x: x - top - shift)
        else:
            scale = k.let(1.0 / total)
            self._finish(lambda at, x: ir.load(out, at[-1], ir.lanes_of(x), stride) * scale)

"""A whole tensor's least and greatest value in one pass, as dynamic quantisation needs them.

| knob | meaning |
| --- | --- |
| vectors | vectors handled in one step |
| shares | 0 is serial; otherwise the threads divide the tensor |
"""

import math

from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel import vector_math
from trimfleet.compiler.kernel.base import (
    CpuSketch,
    Kernel,
    Knobs,
    likely_shares,
    nearest,
    share_values,
    vector_counts,
)
from trimfleet.compiler.kernel.builder import ceil_div
from trimfleet.compiler.kernel.rows import Fold, across_lanes
from trimfleet.compiler.live.formulas import common_factor, high, low, magnitude
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Extremes, Ints, Workload

_FOLDS = Fold(vector_math.minimum, math.inf), Fold(vector_math.maximum, -math.inf)
# Each part's two results have a cache line to themselves.
_APART = 16


class Ranging(CpuSketch):
    """The sketch for a tensor's least and greatest value."""

    name = "ranging"
    version = 1
    any_workload = any_size = True

    def fits(self, workload: Workload) -> bool:
        return isinstance(workload.core, Extremes)

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        return {
            "vectors": vector_counts(high(workload.args[0].size), target, (1, 2, 4)),
            "shares": share_values(workload, target)[:2],
        }

    def starts(self, workload: Workload, target: Target) -> list[Knobs]:
        vectors = nearest(self.knobs(workload, target)["vectors"], 4)
        return [{"vectors": vectors, "shares": n} for n in likely_shares(workload, target)]

    def emit(self, kernel: Kernel, knobs: Knobs) -> None:
        k, x = kernel, kernel.workload.args[0]
        axes = sorted(zip(x.shape, x.strides, strict=True), key=lambda axis: -magnitude(axis[1]))
        *lines, (extent, stride) = ir.merged([axis for axis in axes if axis[1]]) or [(1, 0)]
        lanes = min(knobs["vectors"] * k.target.lanes, max(low(extent), common_factor(extent)))
        per_line = ceil_div(extent, lanes)
        steps = ir.length(lines) * per_line
        parts = min(high(steps), k.target.threads if knobs["shares"] else 1)
        found = k.stack("found", parts * _APART)
        with k.shared_loop(parts, "part", knobs["shares"]) as part:
            totals = [k.register(fold.start(lanes)) for fold in _FOLDS]
            with k.even_part(part, parts, steps, "step") as (first, nth):
                line, step = ir.unravel(first + nth, (ir.length(lines), per_line))
                # A line's last vector overlaps the one before it, which changes no extreme.
                start = ir.lesser(step * lanes, extent - lanes) if extent % lanes else step * lanes
                at = x.offset + ir.locate(line, lines) + start * stride
                value = k.let(ir.load(k.buffers[0], at, lanes, stride))
                for fold, total in zip(_FOLDS, totals, strict=True):
                    total.set(fold.combine(total.get(), value))
            for index, (fold, total) in enumerate(zip(_FOLDS, totals, strict=True)):
                k.store(found, part * _APART + index, across_lanes(k, [total.get()], fold))
        strides = tuple(tensor.strides[-1] if tensor.shape else 0 for tensor in k.workload.tensors)
        results = [
            across_lanes(k, [ir.load(found, index, parts, _APART)], fold)
            for index, fold in enumerate(_FOLDS)
        ]
        k.finish(ir.joined(results), k.origin, strides, len(results))

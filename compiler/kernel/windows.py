"""Where the taps of a depthwise convolution or a pool fall, for CPU and GPU sketches alike."""

import contextlib
import math
from collections.abc import Callable, Sequence

from tvm import tirx

from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import Packing
from trimfleet.compiler.kernel.builder import Builder, Expr, Register
from trimfleet.compiler.kernel.sums import FOLD_BLOCK, PRODUCT_BLOCK, in_blocks
from trimfleet.compiler.workload import Arg, Conv, Pool, Workload, dense_strides


def taps_first(workload: Workload) -> dict[int, Packing]:
    """Constant weights are stored with their channels last."""
    if not workload.depthwise or not workload.args[1].constant:
        return {}
    weights = workload.args[1]
    shape, strides = weights.shape, weights.strides
    source = Arg((*shape[2:], shape[0]), (*strides[2:], strides[0]), weights.offset)
    return {1: Packing(source, 0, shape[0])}


class Windows:
    """Works out where the taps of a sliding window fall.

    `weights` are as `taps_first` leaves them; a pool has none.
    """

    def __init__(self, workload: Workload) -> None:
        core = workload.core
        assert isinstance(core, Conv | Pool)
        self._workload, self._core, self.window = workload, core, core.window
        self.x, self.is_max = workload.args[0], isinstance(core, Pool) and core.op == "max"
        self.weights = workload.args[1] if isinstance(core, Conv) else None
        if self.weights and self.weights.constant:
            *taps, channel = dense_strides((*self.window.size, workload.out.shape[1]))
            self.weights = Arg(self.weights.shape, (channel, 0, *taps))

    def input_at(self, axis: int, position: Expr, tap: Expr) -> Expr:
        window = self.window
        return position * window.stride[axis] + tap * window.dilation[axis] - window.before[axis]

    def inside(self, axis: int, at: Expr) -> Expr:
        return ir.both(at >= 0, at < self.x.shape[2:][axis])

    def weight_at(self, taps: Sequence[Expr], channel: Expr) -> Expr:
        assert self.weights is not None
        across, _, *strides = self.weights.strides
        at = sum(tap * stride for tap, stride in zip(taps, strides, strict=True))
        return at + self.weights.offset + channel * across

    def in_blocks(
        self, b: Builder, sums: Sequence[Register], *, per_step: int
    ) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """`sums.in_blocks`, around the loops over the taps."""
        block = PRODUCT_BLOCK if self.weights else FOLD_BLOCK
        taps = math.prod(self.window.size)
        return in_blocks(b, [] if self.is_max else sums, taps, block, per_step=per_step)

    def offsets(self, index: Sequence[Expr]) -> list[Expr]:
        """Each tensor's, at one index of the output."""
        return [
            tensor.offset + sum(i * s for i, s in zip(index, tensor.strides, strict=True))
            for tensor in self._workload.tensors
        ]

    def result(self, total: Expr, positions: Sequence[Expr]) -> Expr:
        """An average divides by the taps that count; otherwise the total is the result."""
        if not isinstance(self._core, Pool) or self._core.op != "mean":
            return total
        count, window, padded = tirx.const(1, "int32"), self.window, self._core.count_padding
        for axis, position in enumerate(positions):
            start = self.input_at(axis, position, 0)
            before, after = (window.before[axis], window.after[axis]) if padded else (0, 0)
            step, end = window.dilation[axis], self.x.shape[2 + axis] + after
            skipped = ir.div(-ir.lesser(start + before, 0) + step - 1, step)
            reached = ir.div(-ir.lesser(start - end, 0) + step - 1, step)
            count *= ir.lesser(reached, window.size[axis]) - ir.lesser(skipped, window.size[axis])
        return total / tirx.Cast("float32", tirx.max(count, 1))

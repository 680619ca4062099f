"""Depthwise convolution and pooling: neighbouring threads take neighbouring channels.

A thread's pixels lie in one line, so with the taps unrolled it loads each input only once.

| knob | meaning |
| --- | --- |
| threads | a block's |
| pixels, vector | a thread's tile: pixels of one line by channels |
"""

import contextlib
import math
from collections.abc import Sequence

from trimfleet.compiler.gpu.kernel import (
    BLOCK_SIZES,
    WIDE,
    GpuKernel,
    GpuSketch,
    gpu_of,
    is_aligned,
    likely_block_sizes,
)
from trimfleet.compiler.gpu.scalar_math import maximum
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import Knobs, Packing, nearest
from trimfleet.compiler.kernel.builder import Buffer, Expr, Register, ceil_div
from trimfleet.compiler.kernel.windows import Windows, taps_first
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Arg, Ints, Pool, Workload

_MAX_UNROLLED_TAPS = 7


class GpuSliding(GpuSketch):
    """The sketch for depthwise convolution and pooling on a GPU."""

    name = "gpu_sliding"
    version = 1
    any_workload = True

    def fits(self, workload: Workload) -> bool:
        return isinstance(workload.core, Pool) or workload.depthwise

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        _, channels, *_, width = workload.out.shape
        return {
            "threads": BLOCK_SIZES,
            "pixels": tuple(n for n in (1, 2, 4, 7, 8) if n <= width),
            "vector": tuple(n for n in (1, 2, WIDE) if channels % n == 0),
        }

    def starts(self, workload: Workload, target: Target) -> list[Knobs]:
        gpu, values = gpu_of(target), self.knobs(workload, target)
        # Larger tiles reuse more, as long as there are threads enough to hide the memory's delay.
        spare = workload.out.size / (gpu.multiprocessors * 256)
        tiles = [(max(1, min(4, spare / WIDE)), min(WIDE, spare)), (1, WIDE), (4, 1), (1, 1)]
        starts: list[Knobs] = []
        for wanted in tiles:
            pixels, vector = map(nearest, (values["pixels"], values["vector"]), wanted)
            threads = likely_block_sizes(gpu, workload.out.size // (pixels * vector))[0]
            starts.append({"threads": threads, "pixels": pixels, "vector": vector})
        return starts

    def prepare(self, workload: Workload, target: Target, knobs: Knobs) -> dict[int, Packing]:
        return taps_first(workload)

    def emit(self, kernel: GpuKernel, knobs: Knobs) -> None:
        k, pixels, vector = kernel, knobs["pixels"], knobs["vector"]
        batch, channels, *outer, width = k.workload.out.shape
        grid = (batch, *outer, ceil_div(width, pixels), channels // vector)
        k.values = (pixels + 2) * vector
        with k.launch(ceil_div(math.prod(grid), knobs["threads"]), knobs["threads"]) as indices:
            item = k.let(indices[0] * knobs["threads"] + indices[1])
            with k.when(item < math.prod(grid)):
                *place, tile, group = map(k.let, ir.unravel(item, grid))
                _ThreadOutputs(k, pixels, vector, place, tile * pixels, group * vector).emit()


class _ThreadOutputs:
    """The outputs that one thread computes: `pixels` in a row, by `vector` channels."""

    def __init__(
        self,
        k: GpuKernel,
        pixels: int,
        vector: int,
        place: Sequence[Expr],
        first: Expr,
        channel: Expr,
    ) -> None:
        self.k, self.windows, self.pixels, self.vector = k, Windows(k.workload), pixels, vector
        self.place, self.first, self.channel = place, first, channel

    def _is_wide(self, arg: Arg, axis: int = 1) -> bool:
        others = (stride for i, stride in enumerate(arg.strides) if i != axis)
        return is_aligned(self.vector, arg.offset, arg.strides[axis], others)

    def _taps(self, axis: int) -> contextlib.AbstractContextManager[Expr]:
        size = self.windows.window.size[axis]
        return (self.k.unrolled if size <= _MAX_UNROLLED_TAPS else self.k.loop)(size, "tap")

    def _accumulate(self, sums: Buffer) -> None:
        k, windows, vector, (image, *outer) = self.k, self.windows, self.vector, self.place
        x, weights, taps = windows.x, windows.weights, []
        line = x.offset + image * x.strides[0] + self.channel * x.strides[1]
        each_sum = [Register(k, sums, i) for i in range(self.pixels * vector)]
        with contextlib.ExitStack() as nest:
            stepped = nest.enter_context(windows.in_blocks(k, each_sum, per_step=1))
            for axis, position in enumerate(outer):
                taps.append(nest.enter_context(self._taps(axis)))
                at = k.let(windows.input_at(axis, position, taps[-1]))
                nest.enter_context(k.when(windows.inside(axis, at)))
                line += at * x.strides[2 + axis]
            taps.append(nest.enter_context(self._taps(-1)))
            stepped()
            if weights:
                where, wide = windows.weight_at(taps, self.channel), self._is_wide(weights, 0)
                factors = k.read(k.buffers[1], where, vector, weights.strides[0], wide)
            pixel = nest.enter_context(k.unrolled(self.pixels, "pixel"))
            at = k.let(windows.input_at(-1, self.first + pixel, taps[-1]))
            nest.enter_context(k.when(windows.inside(-1, at)))
            where = line + at * x.strides[-1]
            for i, value in enumerate(
                k.read(k.buffers[0], where, vector, x.strides[1], self._is_wide(x))
            ):
                total = ir.load(sums, pixel * vector + i)
                if windows.is_max:
                    total = maximum(total, value)
                else:
                    total += value * factors[i] if weights else value
                k.store(sums, pixel * vector + i, total)

    def emit(self) -> None:
        k, vector, tensors = self.k, self.vector, self.k.workload.tensors
        sums = k.private("sums", self.pixels * vector)
        with k.unrolled(self.pixels * vector, "i") as i:
            k.store(sums, i, ir.splat(-math.inf if self.windows.is_max else 0, 1))
        self._accumulate(sums)
        width = k.workload.out.shape[-1]
        with k.unrolled(self.pixels, "pixel") as pixel, k.when(self.first + pixel < width):
            positions = (*self.place[1:], self.first + pixel)
            values = [
                k.let(self.windows.result(ir.load(sums, pixel * vector + i), positions))
                for i in range(vector)
            ]
            offsets = self.windows.offsets((self.place[0], self.channel, *positions))
            strides = tuple(tensor.strides[1] for tensor in tensors)
            k.finish(values, offsets, strides, list(map(self._is_wide, tensors)))

"""Elementwise operators, copies and concatenation: threads in the order of the output.

| knob | meaning |
| --- | --- |
| threads | a block's |
| vector | neighbouring elements that a thread moves at once |
| runs | such vectors for each thread, a block's width apart |
"""

from trimfleet.compiler.cpu.streaming import Stretch, stretches_of
from trimfleet.compiler.gpu.kernel import (
    BLOCK_SIZES,
    WIDE,
    GpuKernel,
    GpuSketch,
    aligned_tensors,
    gpu_of,
    likely_block_sizes,
)
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import Knobs, advance, split_innermost, total_extent
from trimfleet.compiler.kernel.builder import Expr, ceil_div
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Concat, Ints, Map, Workload


class GpuStreaming(GpuSketch):
    """The sketch for elementwise operators, copies and concatenation on a GPU."""

    name = "gpu_streaming"
    version = 1
    any_workload = True

    def fits(self, workload: Workload) -> bool:
        return isinstance(workload.core, Map | Concat)

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        inner = [split_innermost(workload, each.axes)[1].extent for each in stretches_of(workload)]
        vectors = tuple(n for n in (1, 2, WIDE) if not any(extent % n for extent in inner))
        return {"threads": BLOCK_SIZES, "vector": vectors, "runs": (1, 2, 4)}

    def starts(self, workload: Workload, target: Target) -> list[Knobs]:
        return [
            {"threads": threads, "vector": vector, "runs": 1}
            for vector in (self.knobs(workload, target)["vector"][-1], 1)
            for threads in likely_block_sizes(gpu_of(target), workload.out.size // vector)
        ]

    def emit(self, kernel: GpuKernel, knobs: Knobs) -> None:
        k, threads, runs = kernel, knobs["threads"], knobs["runs"]
        stretches = stretches_of(k.workload)
        each = threads * runs * knobs["vector"]
        blocks, first = [ceil_div(total_extent(s.axes), each) for s in stretches], 0
        with k.launch(sum(blocks), threads) as (block, thread):
            for stretch, count in zip(stretches, blocks, strict=True):
                mine = len(blocks) == 1 or ir.both(block >= first, block < first + count)
                with k.when(mine), k.unrolled(runs, "run") as run:
                    item = k.let(((block - first) * runs + run) * threads + thread)
                    _move(k, stretch, item, knobs["vector"])
                first += count


def _move(k: GpuKernel, stretch: Stretch, item: Expr, vector: int) -> None:
    outer, inner = split_innermost(k.workload, stretch.axes)
    wide, part = aligned_tensors(vector, stretch.origin, outer, inner), stretch.part
    with k.when(item < total_extent(stretch.axes) // vector):
        at = [k.let(offset) for offset in advance(stretch.origin, stretch.axes, item * vector)]
        core = [None] * vector
        if part is not None:
            core = k.read(k.buffers[part], at[part], vector, inner.strides[part], wide[part])
        k.finish(core, at, inner.strides, wide)

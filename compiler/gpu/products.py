"""The sketches for convolution and matmul. Each block computes one tile of the output.

| knob | meaning |
| --- | --- |
| rows, columns | the block's tile of the output |
| depth | the part of the sum that one stage holds in shared memory |
| stages | parts that are in shared memory or on their way there, while one is multiplied |
| split | split-K within a block: groups of its threads each take a slice of every part |
| slices | split-K across blocks: so many share a tile, and each takes a slice of the parts |
| thread_rows, thread_columns | `gpu_tiled`: each thread's tile |
| warp_rows, warp_columns | `gpu_tensor`: each warp's tile, in fragments of 16 by 16 |
"""

from abc import abstractmethod

import numpy as np

from trimfleet.compiler.gpu.kernel import GpuKernel, GpuSketch, gpu_of, over_limits
from trimfleet.compiler.gpu.operands import (
    ColumnPacking,
    chunk_size,
    left_operand,
    operand_bytes,
    product_of,
    right_operand,
)
from trimfleet.compiler.gpu.product_loops import ProductLoops
from trimfleet.compiler.kernel.base import InvalidCandidateError, Knobs, Packing, choices_to
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Conv, Ints, Matmul, Workload
from trimfleet.core.gpu.division import FRAGMENT
from trimfleet.core.gpu.multiprocessor import capability_of
from trimfleet.core.gpu.products import ProductBlocks, ProductTraits
from trimfleet.core.precision import Precision

_STARTS = 6
_MILD_CONFLICT = 2
# A slice of less depth than this is not worth a block.
_LEAST_SLICE = 64


class GpuProduct(GpuSketch):
    """The base of the product sketches, which differ in the instructions that multiply."""

    any_workload = True

    @abstractmethod
    def _tile_knobs(self, workload: Workload) -> dict[str, Ints]:
        """Those that say how a block and its workers divide the output."""

    def fits(self, workload: Workload) -> bool:
        return isinstance(workload.core, Conv | Matmul) and not workload.depthwise

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        depth, size = product_of(workload).depth, chunk_size(self.precision_for(workload))
        depths = choices_to(depth, tuple(size * chunks for chunks in (2, 4, 8, 16)))
        return self._tile_knobs(workload) | {
            "depth": depths,
            "stages": choices_to(-(-depth // depths[0]) + 1, (2, 3, 4, 6)),
            "split": (1, 2, 4, 8)[: len(depths)],
            "slices": choices_to(depth // _LEAST_SLICE, (1, 2, 3, 4, 6, 8, 12, 16)),
        }

    def traits(self, workload: Workload, target: Target) -> ProductTraits:
        product, gpu, precision = product_of(workload), gpu_of(target), self.precision_for(workload)
        left = left_operand(workload, product, 0)
        return ProductTraits(
            capability=capability_of(gpu.arch),
            multiprocessors=gpu.multiprocessors,
            tensor=int(precision is not Precision.FLOAT32),
            operand_bytes=operand_bytes(precision),
            batches=product.batches,
            height=product.height,
            columns=product.columns.extent,
            depth=product.depth,
            left_loads=left.loads(precision),
            right_loads=right_operand(workload, product, 0, precision).loads(precision),
            padded=int(left.padded),
        )

    def starts(self, workload: Workload, target: Target) -> list[Knobs]:
        """The likeliest setting of each of the likeliest block tiles.

        Settings that would spill registers, or have a bad bank conflict, come after all others.
        """
        traits, values = self.traits(workload, target), self.knobs(workload, target)
        grid = np.meshgrid(*values.values(), indexing="ij", copy=False)
        every = {name: each.ravel() for name, each in zip(values, grid, strict=True)}
        declined = ProductBlocks(traits, every).declined
        valid = {name: each[~declined] for name, each in every.items()}
        blocks = ProductBlocks(traits, valid)
        is_flawed = (blocks.spills > 0) | (blocks.conflicts > _MILD_CONFLICT)
        ranked = np.lexsort((blocks.cycles, is_flawed))
        tiles = (valid["rows"] * (1 + max(values["columns"])) + valid["columns"])[ranked]
        best = ranked[np.sort(np.unique(tiles, return_index=True)[1])[:_STARTS]]
        return [{name: int(each[at]) for name, each in valid.items()} for at in best]

    def prepare(self, workload: Workload, target: Target, knobs: Knobs) -> dict[int, Packing]:
        if not workload.args[1].constant:
            return {}
        return {1: ColumnPacking.of(product_of(workload), self.precision_for(workload))}

    def emit(self, kernel: GpuKernel, knobs: Knobs) -> None:
        blocks = ProductBlocks(self.traits(kernel.workload, kernel.target), knobs)
        needs = blocks.threads, int(blocks.shared_bytes), int(blocks.values)
        misfit = next((said for said, holds in blocks.misfits.items() if holds), "")
        if problem := misfit or over_limits(gpu_of(kernel.target), *needs):
            raise InvalidCandidateError(problem)
        ProductLoops(kernel, knobs, blocks, self.precision_for(kernel.workload)).emit()


class GpuTiled(GpuProduct):
    """The sketch for products on the float32 units."""

    name = "gpu_tiled"
    version = 2

    def _tile_knobs(self, workload: Workload) -> dict[str, Ints]:
        product = product_of(workload)
        return {
            "rows": choices_to(product.height, (4, 8, 16, 32, 64, 128)),
            "columns": choices_to(product.columns.extent, (8, 16, 32, 64, 128)),
            "thread_rows": choices_to(product.height, (1, 2, 4, 8)),
            "thread_columns": choices_to(product.columns.extent, (1, 2, 4, 8)),
        }


class GpuTensor(GpuProduct):
    """The sketch for products on tensor cores: operands in the workload's type, float32 sums."""

    name = "gpu_tensor"
    version = 2

    def fits(self, workload: Workload) -> bool:
        return workload.precision is not Precision.FLOAT32 and super().fits(workload)

    def precision_for(self, workload: Workload) -> Precision:
        return workload.precision

    def _tile_knobs(self, workload: Workload) -> dict[str, Ints]:
        product, sizes = product_of(workload), (16, 32, 64, 128, 256)
        rows, columns = choices_to(product.height, sizes), choices_to(product.columns.extent, sizes)
        return {
            "rows": rows,
            "columns": columns,
            "warp_rows": choices_to(rows[-1] // FRAGMENT, (1, 2, 4)),
            "warp_columns": choices_to(columns[-1] // FRAGMENT, (1, 2, 4)),
        }

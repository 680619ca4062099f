"""What the two product sketches share: block tiles, staging, double buffering and split-K.

| knob | meaning |
| --- | --- |
| rows, columns | the block's tile of the output |
| depth | the part of the sum that is staged in shared memory at a time |
| split | split-K: groups of the block's threads that each take a slice of that depth |
| double | double buffering: the next part is fetched while this one is multiplied |

The groups' sums meet in shared memory, so split-K needs no scratch tensor and no atomics, and
gives the same result every time.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from trimfleet.compiler.cpu.product import Product, as_product
from trimfleet.compiler.gpu.kernel import (
    WIDE,
    GpuKernel,
    GpuSketch,
    aligned_tensors,
    gpu_of,
    over_limits,
)
from trimfleet.compiler.gpu.operands import Tile, left_operand, right_operand
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import InvalidCandidateError, Knobs, Packing, advance
from trimfleet.compiler.kernel.builder import Buffer, Expr, Register, ceil_div
from trimfleet.compiler.kernel.sums import in_blocks
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Conv, Matmul, Workload
from trimfleet.core.device import Gpu

_STARTS = 6
# Resident warps that it takes to keep a multiprocessor busy, and the most that it holds.
_BUSY_WARPS, _RESIDENT_THREADS = 8, 1024
# In the time of one thread's multiply-add: a wait for global memory, and a barrier.
_LATENCY, _BARRIER = 400, 30
# Terms in a block of a long sum; see `in_blocks`. The totals of the blocks are in slow memory.
_BLOCK_TERMS = 2048


@dataclass(frozen=True)
class Needs:
    """What one block needs of the GPU.

    `values` are a thread's registers, and `work` its instructions for one part.
    """

    threads: int
    shared_bytes: int
    values: int
    work: float


def _guess(product: Product, gpu: Gpu, knobs: Knobs, needs: Needs) -> float:
    """A rough running time: good for ranking starts and nothing more."""
    blocks = product.batches * ceil_div(product.height, knobs["rows"])
    blocks *= ceil_div(product.columns.extent, knobs["columns"])
    queued = ceil_div(blocks, gpu.multiprocessors)
    room = min(_RESIDENT_THREADS // needs.threads, 2 * gpu.shared_bytes // needs.shared_bytes)
    together = max(1, min(queued, room))
    staged = (knobs["rows"] + knobs["columns"]) * knobs["depth"] / needs.threads
    alone = needs.work + 6 * staged + _BARRIER
    crowded = alone * together * ceil_div(needs.threads, gpu.warp) / _BUSY_WARPS * 2
    part = max(crowded, max(alone, _LATENCY) if knobs["double"] else alone + _LATENCY)
    finish = knobs["rows"] * knobs["columns"] * (knobs["split"] + 8) / needs.threads + _LATENCY
    return ceil_div(queued, together) * (part * ceil_div(product.depth, knobs["depth"]) + finish)


class Blocked(GpuSketch):
    """The base of the product sketches, in which each block computes one tile of the output."""

    dtype: ClassVar[str]

    @abstractmethod
    def needs(self, gpu: Gpu, knobs: Knobs) -> Needs:
        """Raises `InvalidCandidateError` for knobs that do not divide each other."""

    def fits(self, workload: Workload) -> bool:
        return isinstance(workload.core, Conv | Matmul) and not workload.depthwise

    def checked_needs(self, gpu: Gpu, knobs: Knobs) -> Needs:
        needs = self.needs(gpu, knobs)
        fetched = ceil_div((knobs["rows"] + knobs["columns"]) * knobs["depth"], needs.threads)
        if problem := over_limits(gpu, needs.threads, needs.shared_bytes, needs.values + fetched):
            raise InvalidCandidateError(problem)
        return needs

    def starts(self, workload: Workload, target: Target) -> list[Knobs]:
        """The likeliest setting of each of the likeliest block tiles."""
        product, gpu, values = as_product(workload), gpu_of(target), self.knobs(workload, target)
        values["double"] = (1,)
        best: dict[tuple[int, int], tuple[float, Knobs]] = {}
        for setting in itertools.product(*values.values()):
            knobs = dict(zip(values, setting, strict=True))
            try:
                guess = _guess(product, gpu, knobs, self.checked_needs(gpu, knobs))
            except InvalidCandidateError:
                continue
            tile = (knobs["rows"], knobs["columns"])
            if tile not in best or guess < best[tile][0]:
                best[tile] = (guess, knobs)
        return [knobs for _, knobs in sorted(best.values(), key=lambda each: each[0])[:_STARTS]]

    def prepare(self, workload: Workload, target: Target, knobs: Knobs) -> dict[int, Packing]:
        if not workload.args[1].constant:
            return {}
        product = as_product(workload)
        return {1: Packing(product.right, product.right_batch_axes, knobs["columns"], self.dtype)}


class Block(ABC):
    """One block's loop nest. A subclass says how its threads multiply the staged tiles."""

    def __init__(self, sketch: Blocked, k: GpuKernel, knobs: Knobs) -> None:
        self.k, self.knobs, self.product = k, knobs, as_product(k.workload)
        self.rows, self.columns, self.depth = knobs["rows"], knobs["columns"], knobs["depth"]
        self.threads = sketch.checked_needs(gpu_of(k.target), knobs).threads
        self._dtype, self._packing = (
            sketch.dtype,
            sketch.prepare(k.workload, k.target, knobs).get(1),
        )
        self.thread: Expr
        self._corner: Sequence[Expr]

    @abstractmethod
    def layout(self) -> tuple[tuple[int, int], tuple[int, int], int, int]:
        """Each tile's strides in shared memory, where the right one starts, and their size."""

    @abstractmethod
    def begin(self) -> Buffer:
        """Clears the sums, and returns the shared memory for the tiles."""

    @abstractmethod
    def multiply(self, left: Expr, right: Expr) -> None:
        """Adds the product of the tiles that start at these offsets."""

    @abstractmethod
    def end(self) -> None:
        """Finishes the sums. The tiles' memory is free by now."""

    def running_sums(self) -> list[Register]:
        """A thread's sums, if they can be read one by one. Tensor cores' cannot."""
        return []

    def emit(self) -> None:
        k, product = self.k, self.product
        across = ceil_div(product.columns.extent, self.columns)
        grid = (product.batches, ceil_div(product.height, self.rows), across)
        with k.launch(grid[0] * grid[1] * grid[2], self.threads) as (block, self.thread):
            batch, row, column = ir.unravel(block, grid)
            self._corner = (k.let(batch), k.let(row * self.rows), k.let(column * self.columns))
            self._sum(self.begin())
            self.end()

    def _sum(self, shared: Buffer) -> None:
        k, product, (batch, row, column) = self.k, self.product, self._corner
        left_strides, right_strides, middle, size = self.layout()
        operands = left_operand(k, product, batch), right_operand(k, product, batch, self._packing)
        left = Tile(k, operands[0], self.thread, (self.rows, self.depth), left_strides)
        right = Tile(k, operands[1], self.thread, (self.columns, self.depth), right_strides)

        def fetch(part: Expr) -> None:
            left.fetch(row, part * self.depth)
            right.fetch(column, part * self.depth)

        def commit(start: Expr) -> None:
            left.commit(shared, start, self._dtype)
            right.commit(shared, start + middle, self._dtype)

        parts, double = ceil_div(product.depth, self.depth), self.knobs["double"]
        if double:
            fetch(0)
            commit(0)
            k.barrier()
        sums, terms = self.running_sums(), self.depth // self.knobs["split"]
        with (
            in_blocks(k, sums, parts * terms, _BLOCK_TERMS, per_step=terms) as stepped,
            k.loop(parts, "part") as part,
        ):
            if double:
                now, more = k.let(ir.mod(part, 2) * size), part + 1 < parts
                with k.when(more):
                    fetch(part + 1)
                self.multiply(now, now + middle)
                with k.when(more):
                    commit(size - now)
            else:
                fetch(part)
                commit(0)
                k.barrier()
                self.multiply(0, middle)
            stepped()
            k.barrier()

    def run_width(self, most: int) -> int:
        """The longest run of columns, up to `most`, that is never cut by the output's edge."""
        return next(n for n in (WIDE, 2, 1) if n <= most and self.product.columns.extent % n == 0)

    def finish(self, values: Sequence[Expr], row: Expr, column: Expr) -> None:
        """For a run that starts at this row and column of the block's tile."""
        k, product, (batch, *corner) = self.k, self.product, self._corner
        row, column = k.let(corner[0] + row), k.let(corner[1] + column)
        outer = [*product.batch, *product.rows]
        wide = aligned_tensors(len(values), k.origin, outer, product.columns)
        with k.when(ir.both(row < product.height, column < product.columns.extent)):
            at = advance(advance(k.origin, product.batch, batch), product.rows, row)
            k.finish(values, advance(at, [product.columns], column), product.columns.strides, wide)

    def finish_from(self, sums: Buffer) -> None:
        """Adds up the groups' tiles, which follow each other in shared memory."""
        k, width, size = self.k, self.run_width(WIDE), self.rows * self.columns
        k.barrier()
        with k.loop(ceil_div(size, width * self.threads), "turn") as turn:
            at = k.let((turn * self.threads + self.thread) * width)
            with k.when(at < size):
                totals = [k.register(ir.splat(0, 1)) for _ in range(width)]
                with k.unrolled(self.knobs["split"], "group") as group:
                    parts = k.read(sums, group * size + at, width, 1, width > 1)
                    for total, part in zip(totals, parts, strict=True):
                        total.set(total.get() + part)
                row, column = ir.unravel(at, (self.rows, self.columns))
                self.finish([total.get() for total in totals], row, column)

"""The loop nest of a product's block: a pipeline of stages, then split-K and the epilogue.

Split-K adds its parts in a fixed order, within a block and across blocks. So it needs no atomic
addition, and gives the same result every time.
"""

from collections.abc import Sequence

from trimfleet.compiler.gpu.kernel import WIDE, GpuKernel, address_of, aligned_tensors
from trimfleet.compiler.gpu.operands import left_operand, product_of, right_operand
from trimfleet.compiler.gpu.sums import StoredSums, Sums, values_of
from trimfleet.compiler.gpu.tiles import Stager, Tile
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import Knobs, LoopAxis, advance, total_extent
from trimfleet.compiler.kernel.builder import Buffer, Expr, ceil_div
from trimfleet.compiler.kernel.sums import in_blocks
from trimfleet.core.gpu.banks import WORD_BYTES
from trimfleet.core.gpu.products import ProductBlocks
from trimfleet.core.precision import Precision

# Terms in a block of a long sum; see `in_blocks`. The totals of the blocks are in slow memory.
# Tensor cores add many terms at once, and so drift later.
_BLOCK_TERMS, _TENSOR_BLOCK_TERMS = 2048, 8192


class OutputTile:
    """Where a block's results go: the `corner` is their batch, first row and first column."""

    def __init__(
        self,
        k: GpuKernel,
        axes: tuple[Sequence[LoopAxis], Sequence[LoopAxis], LoopAxis],
        shape: tuple[int, int],
        corner: Sequence[Expr],
    ) -> None:
        self._k, self._shape, self._corner = k, shape, corner
        self._batch, self._rows, self._columns = axes

    def has(self, row: Expr, column: Expr) -> Expr:
        """Whether this place of the tile lies within the output."""
        extents = total_extent(self._rows), self._columns.extent
        sides = zip(self._corner[1:], (row, column), extents, self._shape, strict=True)
        return ir.both(*(first + at < extent for first, at, extent, size in sides if extent % size))

    def finish(self, values: Sequence[Expr], row: Expr, column: Expr) -> None:
        """Applies the epilogue to a run of results, in pieces that no edge cuts, and stores it."""
        k, columns, (batch, first_row, first_column) = self._k, self._columns, self._corner
        width = next(n for n in (WIDE, 2, 1) if columns.extent % n == 0)
        wide = aligned_tensors(width, k.origin, [*self._batch, *self._rows], columns)
        line = advance(advance(k.origin, self._batch, batch), self._rows, k.let(first_row + row))
        for i in range(0, len(values), width):
            with k.when(self.has(row, column + i)):
                at = advance(line, [columns], k.let(first_column + column + i))
                k.finish(values[i : i + width], at, columns.strides, wide)


class ProductLoops:
    """The loop nest of one convolution or matmul."""

    def __init__(
        self, k: GpuKernel, knobs: Knobs, blocks: ProductBlocks, precision: Precision
    ) -> None:
        self._k, self._knobs, self._blocks, self._precision = k, knobs, blocks, precision
        self._product = product_of(k.workload)

    def emit(self) -> None:
        k, product, blocks, slices = self._k, self._product, self._blocks, self._knobs["slices"]
        shape = rows, columns = self._knobs["rows"], self._knobs["columns"]
        across = ceil_div(product.columns.extent, columns)
        with k.launch(blocks.count, blocks.threads, int(blocks.together)) as (block, _):
            tile, part_of_tile = map(k.let, ir.unravel(block, (blocks.tiles, slices)))
            grid = (product.batches, ceil_div(product.height, rows), across)
            batch, row, column = ir.unravel(tile, grid)
            corner = [k.let(each) for each in (batch, row * rows, column * columns)]
            memory = k.dynamic_shared(int(blocks.shared_bytes) // WORD_BYTES)
            sums = Sums(k, blocks.division, self._precision, blocks.chunks)
            self._pipeline(sums, memory, corner, part_of_tile * blocks.parts)
            k.barrier()
            stored = sums.store(memory)
            k.barrier()
            output = OutputTile(k, (product.batch, product.rows, product.columns), shape, corner)
            if slices > 1:
                self._join_slices(stored, output, block, tile)
                return
            for row, column in stored.runs():
                output.finish(values_of(stored.totals(row, column)), row, column)

    def _pipeline(self, sums: Sums, memory: Buffer, corner: Sequence[Expr], first: Expr) -> None:
        """While one part of the depth is multiplied, the next `stages - 1` are on their way.

        Every part commits one group of copies, even an empty one, so that waiting can count them.
        """
        k, knobs, precision, (batch, *firsts) = self._k, self._knobs, self._precision, corner
        depth, stages, parts = knobs["depth"], knobs["stages"], self._blocks.parts
        left = left_operand(k.workload, self._product, batch)
        right = right_operand(k.workload, self._product, batch, precision)
        stagers = [
            Stager(k, operand, precision, size, depth, parts * knobs["slices"] * depth)
            for operand, size in ((left, knobs["rows"]), (right, knobs["columns"]))
        ]

        def tiles_of(part: Expr) -> list[Tile]:
            start = k.let(ir.mod(part, stages) * sum(stager.words for stager in stagers))
            return [
                stagers[0].tile(memory, start),
                stagers[1].tile(memory, start + stagers[0].words),
            ]

        def start(part: Expr) -> None:
            for stager, tile, line in zip(stagers, tiles_of(part), firsts, strict=True):
                stager.start(tile, line, (first + part) * depth)

        def finish(part: Expr) -> None:
            for stager, tile in zip(stagers, tiles_of(part), strict=True):
                stager.finish(tile)

        with k.unrolled(stages - 1, "part") as part:
            start(part)
            k.device_call("commit_copies")
            finish(part)
        terms = depth // knobs["split"]
        block = _TENSOR_BLOCK_TERMS if self._blocks.division.tensor else _BLOCK_TERMS
        with (
            in_blocks(k, sums.registers, parts * terms, block, per_step=terms) as stepped,
            k.loop(parts, "part") as part,
        ):
            k.device_call(f"wait_for_copies<{stages - 2}>")
            k.barrier()  # The stage before this one is now free.
            ahead = k.let(part + stages - 1)
            is_more = parts >= stages and ahead < parts
            with k.when(is_more):
                start(ahead)
            k.device_call("commit_copies")
            sums.add_product(*tiles_of(part))
            with k.when(is_more):
                finish(ahead)
            stepped()

    def _join_slices(self, stored: StoredSums, output: OutputTile, block: Expr, tile: Expr) -> None:
        """Each block puts its sums in global memory, and the last of a tile adds them all up."""
        k, blocks, slices = self._k, self._blocks, self._knobs["slices"]
        rows, runs = self._knobs["rows"], self._knobs["columns"] // WIDE
        size = blocks.count * rows * runs

        def place(of_block: Expr, row: Expr, column: Expr) -> Expr:
            return (of_block * rows + row) * runs + column // WIDE

        for row, column in stored.runs():
            with k.when(output.has(row, column)):
                totals = address_of(stored.totals(row, column), 0)
                k.device_call(f"put_partial<{size}>", place(block, row, column), totals)
        last = k.let(k.device_result("int32", f"arrives_last<{blocks.tiles}>", tile, slices))
        with k.when(last > 0):
            for row, column in stored.runs():
                with k.when(output.has(row, column)):
                    totals = k.private("totals", WIDE)
                    for i in range(WIDE):
                        k.store(totals, i, ir.splat(0, 1))
                    with k.unrolled(slices, "slice") as each:
                        at = place(tile * slices + each, row, column)
                        k.device_call(f"add_partial<{size}>", at, address_of(totals, 0))
                    output.finish(values_of(totals), row, column)

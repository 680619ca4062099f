"""Cuts a product's rows into register tiles, and those into blocks."""

import itertools
from collections.abc import Iterator, Sequence

from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import Kernel
from trimfleet.compiler.kernel.builder import Expr, ceil_div
from trimfleet.compiler.live.formulas import high, is_live, low


class Rows:
    """Cuts `height` rows into tiles of two heights, one row apart, so that none is thin."""

    def __init__(self, height: int, most: int) -> None:
        self._height, self.tiles = height, ceil_div(height, most)
        self.short, self._tall_tiles = divmod(height, self.tiles)
        self.tallest = min(most, high(height)) if is_live(height) else ceil_div(height, self.tiles)

    def block_tiles(self, blocks: int, most: int) -> int:
        """How many a block can have, if there are enough `blocks` for it to be `most` or fewer."""
        return min(most, high(self.tiles)) if is_live(self.tiles) else ceil_div(self.tiles, blocks)

    def first_of(self, tile: Expr) -> Expr:
        return tile * self.short + (ir.lesser(tile, self._tall_tiles) if self._tall_tiles else 0)

    def of_block(self, k: Kernel, block: Expr, blocks: int) -> tuple[Expr, Expr]:
        """The first row of one of so many even runs of tiles, and how many rows that has."""
        size, longer = divmod(self.tiles, blocks)
        first, end = (self.first_of(b * size + ir.lesser(b, longer)) for b in (block, block + 1))
        return k.let(first), k.let(end - first)

    def _is_tall(self, tile: Expr) -> Expr:
        return bool(self._tall_tiles) and tile < self._tall_tiles

    def height_of(self, tile: Expr) -> Expr:
        return ir.choose(self._is_tall(tile), self.short + 1, self.short)

    def variants(self, k: Kernel, tile: Expr) -> Iterator[Sequence[Expr]]:
        """The tile's rows, counted from its first, in a branch for each height that it may have."""
        if is_live(self._height):
            yield from self._live_variants(k, k.let(self.height_of(tile)))
            return
        tall = self._is_tall(tile)
        for height, condition in ((self.short + 1, tall), (self.short, ir.negated(tall))):
            if condition is not False:
                with k.when(condition):
                    yield range(height)

    def _live_variants(self, k: Kernel, height: Expr) -> Iterator[Sequence[Expr]]:
        """Only some heights get a branch. A tile between two repeats its last row."""
        most, fewest = self.tallest, max(1, low(self._height))
        shortest = min(n // ceil_div(n, most) for n in range(fewest, fewest + most * most))
        heights = {most, most - 1, ceil_div(2 * most, 3), ceil_div(most, 3), 1}
        bounds = [shortest - 1, *sorted(n for n in heights if n >= shortest)]
        for below, rows in itertools.pairwise(bounds):
            with k.when(ir.both(height > below, height <= rows)):
                yield [i if i <= below else k.let(ir.lesser(i, height - 1)) for i in range(rows)]

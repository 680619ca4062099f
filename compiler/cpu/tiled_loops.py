"""The loop nest of the tiled sketch.

Rows are all output pixels in one line, so a tile may wrap around the image's edge and any width
tiles well.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle

from trimfleet.compiler.cpu.product import Product
from trimfleet.compiler.cpu.register_tile import Lefts, RegisterTile, panel_vectors
from trimfleet.compiler.cpu.staging import pack_right, padding_word, stage_image, stage_rows
from trimfleet.compiler.cpu.tile_rows import Rows
from trimfleet.compiler.cpu.words import WordPacking, shift_of
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import Kernel, Knobs, advance
from trimfleet.compiler.kernel.builder import Buffer, Expr, Register, ceil_div
from trimfleet.compiler.kernel.stealing import balanced_loop
from trimfleet.compiler.live.formulas import greatest, high, is_live, value_at
from trimfleet.compiler.workload import Conv

# In words. A tile of less depth is over too soon.
_WORTH_A_CALL = 32
_FEW_TILES = 3
# In vector multiply-adds. A smaller block would be slowed by finding its place from settings.
_WORTH_SETTINGS = 4096
MAX_STACK_WORDS = 32 * 1024


class TiledLoops:
    def __init__(self, kernel: Kernel, product: Product, knobs: Knobs) -> None:
        self.k, self.product, self.knobs = kernel, product, knobs
        self.lanes = kernel.target.lanes
        self.width = knobs["vectors"] * self.lanes
        self.panels = ceil_div(product.columns.extent, self.width)
        self.rows = Rows(product.height, knobs["rows"])
        self.blocks = ceil_div(self.rows.tiles, knobs["block"])
        if is_live(product.height):  # However few its rows are, each thread needs an item.
            wanted = ceil_div(kernel.target.threads, high(product.batches * self.panels))
            self.blocks = greatest(self.blocks, ir.lesser(self.rows.tiles, wanted))
        self.block_tiles = self.rows.block_tiles(self.blocks, knobs["block"])
        self.sharers = value_at(ceil_div(self.rows.tiles, self.blocks), kernel.workload.sizes)
        self.depth = knobs["depth"] or product.depth
        self.parts = product.depth // self.depth
        self.tile_size = self.rows.tallest * self.width
        self.partial_size = self.tile_size * (self.block_tiles if self.parts > 1 else 1)
        # `panels_outer` and `block` reach the kernel as settings. Live blocks need formulas.
        block_work = self.block_tiles * self.tile_size // self.lanes * high(product.depth)
        self.order_varies = block_work >= _WORTH_SETTINGS
        self.blocks_vary = self.order_varies and not is_live(product.height) and self.rows.tiles > 1
        self.microkernel = product.microkernel
        self.padding: Buffer = None

    def _staged(self) -> Buffer:
        k, core, staged = self.k, self.k.workload.core, self.product.staged
        if staged is None:
            return None
        if isinstance(core, Conv):
            return stage_image(k, self.microkernel, core, staged, self.knobs["shares"])
        return stage_rows(k, self.microkernel, staged, self.knobs["shares"])

    def _padding_pixel(self) -> Buffer:
        """What a tap reads if it falls outside the image."""
        k, (words, _) = self.k, self.product.run
        pixel = k.scratch("padding", words, self.microkernel.word)
        word = padding_word(k, self.microkernel)
        for first, n in k.vectors(words, self.lanes):
            k.store(pixel, first, ir.splat(word, n))
        k.fence(pixel)
        return pixel

    def emit(self) -> None:
        k, product, shares = self.k, self.product, self.knobs["shares"]
        k.llvm, staged, right = self.microkernel.llvm, self._staged(), k.buffers[1]
        if product.skirts:
            self.padding = self._padding_pixel()
        if not k.workload.args[1].constant:
            right = pack_right(k, 1, product.packing(self.width), shares)
        items = product.batches * self.panels * self.blocks
        with balanced_loop(k, items, "item", shares, varies=self.blocks_vary) as item:
            left = k.buffers[0] if staged is None else staged
            if staged is None and self.microkernel.group > 1:
                left = k.memory_at(ir.address(left, 0), self.microkernel.word)
            shape = (product.left_depth, self.depth, max(1, self.sharers))
            inner = RegisterTile(k, self.knobs, left, right, *shape, self.microkernel)
            self._block(inner, *map(k.opaque, self._place_of(item)))

    def _place_of(self, item: Expr) -> tuple[Expr, Expr, Expr]:
        """The item's batch, panel and block."""
        k, batches, panels = self.k, self.product.batches, self.panels
        blocks = k.setting(self.blocks) if self.blocks_vary else self.blocks
        batch = 0
        if batches != 1:
            batch, item = map(k.let, ir.unravel(item, (batches, panels * blocks)))
        if panels == 1:
            return batch, 0, item
        if self.rows.tiles == 1:
            return batch, item, 0
        panels_outer = bool(self.knobs["panels_outer"])
        if self.order_varies:
            panels_outer = k.setting(self.knobs["panels_outer"]) > 0
        inner_extent = k.let(ir.choose(panels_outer, blocks, panels))
        outer, inner = k.let(ir.div(item, inner_extent)), k.let(ir.mod(item, inner_extent))
        return batch, ir.choose(panels_outer, outer, inner), ir.choose(panels_outer, inner, outer)

    @contextlib.contextmanager
    def _tiles_of(self, block: Expr) -> Iterator[tuple[Expr, Expr]]:
        """As `Builder.even_part`: yields the block's first tile, and an index within the block."""
        k = self.k
        if not self.blocks_vary:
            with k.even_part(block, self.blocks, self.rows.tiles, "tile") as place:
                yield place
            return
        size, longer = map(k.setting, divmod(self.rows.tiles, self.blocks))
        first = k.opaque(block * size + ir.lesser(block, longer))
        with k.loop(k.let(size + ir.cast(block < longer, "int32")), "tile") as nth:
            yield first, nth

    def _partial_sums(self) -> Buffer:
        """With room for any `block`, so that the code does not depend on that knob."""
        size = self.partial_size
        if self.blocks_vary and self.parts > 1:
            size = min(self.tile_size * self.rows.tiles, MAX_STACK_WORDS)
        return self.k.stack("partial", size, self.microkernel.sum)

    def _corrections(self, panel: Expr) -> Buffer:
        """What a panel's sums start from, so that the input's zero point counts as zero."""
        k, packing = self.k, self.product.packing(self.width)
        shift, has_zero_point = shift_of(self.microkernel), k.workload.arity > 2
        if not (isinstance(packing, WordPacking) and (shift or has_zero_point)):
            return None
        starts = k.stack("starts", self.width, "int32")
        factor = k.let(shift - ir.cast(k.zero_point(), "int32"))
        for column in range(0, self.width, self.lanes):
            sums = ir.load(k.buffers[1], packing.sums_at + panel * self.width + column, self.lanes)
            k.store(starts, column, sums * factor)
        return starts

    def _taps(self, left: Buffer, start: Expr, pixels: Sequence[Expr], part: Expr) -> Lefts:
        """For a product that skirts the padding: each row reads the image or the padding pixel."""
        k, product, core = self.k, self.product, self.k.workload.core
        assert isinstance(core, Conv)
        window, extents = core.window, k.workload.args[0].shape[2:]
        words, run = product.run[0], min(product.run[0], self.depth)
        origins, corners = [], []
        for pixel in pixels:
            _, *places = ir.unravel(pixel, [extent for extent, _ in product.left_rows])
            origins.append(k.let(start + ir.locate(pixel, product.left_rows)))
            axes = zip(places, window.stride, window.before, strict=True)
            corners.append([k.let(place * stride - before) for place, stride, before in axes])

        def lefts(number: Expr) -> list[tuple[Buffer, Expr]]:
            step = k.let(part * self.depth + number * run)
            taps, rows = ir.unravel(ir.div(step, words), window.size), []
            offset = k.let(ir.locate(step, product.left_depth))
            for origin, corner in zip(origins, corners, strict=True):
                places = (c + t * d for c, t, d in zip(corner, taps, window.dilation, strict=True))
                inside = ir.both(*map(ir.within, places, extents))
                pixel = ir.address(left, origin + offset)
                chosen = k.let(ir.choose(inside, pixel, ir.address(self.padding, 0)))
                rows.append((k.memory_at(chosen, self.microkernel.word), 0))
            return rows

        return lefts

    def _variants(
        self, shared: RegisterTile, tile: Expr
    ) -> Iterator[tuple[RegisterTile, Sequence[Expr]]]:
        """A branch for each height. A kernel for few live rows has more, for a tile that is alone
        and so must prefetch all of the weights itself.
        """
        k, tiles = self.k, self.rows.tiles
        is_few = is_live(tiles) and self.knobs["prefetch"] and 1 < self.sharers <= _FEW_TILES
        is_alone = bool(is_few) and tiles <= 1
        branches = (replace(shared, sharers=1), is_alone), (shared, ir.negated(is_alone))
        for inner, condition in branches:
            if condition is not False:
                with k.when(condition):
                    yield from ((inner, own) for own in self.rows.variants(k, tile))

    def _block(self, shared: RegisterTile, batch: Expr, panel: Expr, block: Expr) -> None:
        k, product = self.k, self.product
        partial = self._partial_sums()
        origin = [k.let(at) for at in advance(k.origin, product.batch, batch)]
        corrections = self._corrections(batch * self.panels + panel)
        with (
            k.loop(self.parts, "part") as part,
            self._tiles_of(block) as (first, nth),
        ):
            tile = k.let(first + nth)
            row, slot = k.opaque(self.rows.first_of(tile)), nth * self.tile_size * (self.parts > 1)
            start = product.left_offset + ir.locate(batch, product.left_batch)
            left = k.let(start + ir.locate(part * self.depth, product.left_depth))
            step = (batch * self.panels + panel) * product.depth + part * self.depth
            right, last = k.let(step * self.width), ir.equal(part, self.parts - 1)
            for inner, own in self._variants(shared, tile):
                sums = inner.zeros(len(own))
                if corrections is not None:
                    with k.when(ir.equal(part, 0)):
                        for column, total in zip(cycle(range(0, self.width, self.lanes)), sums):
                            total.set(ir.load(corrections, column, self.lanes))
                if product.skirts:
                    run = min(product.run[0], self.depth), 1
                    taps = self._taps(inner.left, start, [row + i for i in own], part)
                    inner.accumulate_runs(sums, taps, run, right, nth)
                else:
                    rows = [left + ir.locate(row + i, product.left_rows) for i in own]
                    inner.accumulate(sums, rows, right, nth)
                self._keep(sums, partial, slot, part)
            if high(product.depth) >= _WORTH_A_CALL:
                k.free_registers()
            with k.when(last), k.loop(self.rows.height_of(tile), "row") as i:
                offsets = advance(origin, product.rows, row + i)
                self._finish_row(partial, slot + i * self.width, offsets, panel)

    def _keep(self, sums: Sequence[Register], partial: Buffer, slot: Expr, part: Expr) -> None:
        """Each part is summed from zero and then added, so that a long sum does not drift."""
        places = [slot + index * self.lanes for index in range(len(sums))]
        with self.k.when(part > 0):
            for at, total in zip(places, sums, strict=True):
                total.set(total.get() + ir.load(partial, at, self.lanes))
        for at, total in zip(places, sums, strict=True):
            self.k.store(partial, at, total.get())

    def _finish_row(self, partial: Buffer, at: Expr, offsets: Sequence[Expr], panel: Expr) -> None:
        k, columns = self.k, self.product.columns
        for column, count in panel_vectors(k, columns.extent, self.width, panel):
            here = advance(offsets, [columns], panel * self.width + column)
            k.finish(ir.load(partial, at + column, count), here, columns.strides, count)

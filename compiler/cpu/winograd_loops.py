"""The loop nest of the Winograd sketch.

A *patch* is the input that one tile of output pixels needs. A block of patches is transformed into
one matrix for each point, multiplied with each panel of weights in turn, and transformed back.
Padding is never copied: what falls outside the input is multiplied by zero or skipped.
"""

import math
from collections.abc import Sequence

from tvm import tirx

from trimfleet.compiler.cpu.register_tile import RegisterTile, panel_vectors
from trimfleet.compiler.cpu.tile_rows import Rows
from trimfleet.compiler.cpu.winograd_math import multiplied, transforms
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import Kernel, Knobs
from trimfleet.compiler.kernel.builder import Buffer, Expr, ceil_div
from trimfleet.compiler.kernel.stealing import balanced_loop
from trimfleet.compiler.live.formulas import surely, value_at
from trimfleet.compiler.workload import Conv, Ints, Workload

_LINE = 16  # floats
# Channels transformed at a time, so that the half-transformed patch stays in the first cache.
_CHUNK = 64


def patch_grid(workload: Workload, tile: Sequence[int]) -> Ints:
    batch, _, *extents = workload.out.shape
    return (batch, *map(ceil_div, extents, tile))


def _pitch(size: int) -> int:
    """An odd number of cache lines, so that the points' matrices fall into different sets."""
    return ir.odd(ceil_div(size, _LINE)) * _LINE


class WinogradLoops:
    def __init__(self, kernel: Kernel, knobs: Knobs) -> None:
        workload, core = kernel.workload, kernel.workload.core
        assert isinstance(core, Conv)
        self.k, self.knobs, self.x, self.before = (
            kernel,
            knobs,
            workload.args[0],
            core.window.before,
        )
        self.tile = (knobs["tile_height"], knobs["tile_width"])
        self.down, self.across = map(transforms, self.tile, core.window.size)
        self.patch = (len(self.down.inputs), len(self.across.inputs))
        self.points, self.grid = math.prod(self.patch), patch_grid(workload, self.tile)
        self.channels, self.width = self.x.shape[1], knobs["vectors"] * kernel.target.lanes
        self.panels = ceil_div(workload.out.shape[1], self.width)
        self.rows = Rows(math.prod(self.grid), knobs["rows"])
        self.blocks = ceil_div(self.rows.tiles, knobs["block"])
        if knobs["shares"] and not knobs["panels_outer"]:
            threads = kernel.target.threads
            self.blocks = ir.lesser(self.rows.tiles, ceil_div(self.blocks, threads) * threads)
        self.block_rows = self.rows.block_tiles(self.blocks, knobs["block"]) * self.rows.tallest
        self.sharers = max(1, value_at(ceil_div(self.rows.tiles, self.blocks), workload.sizes))
        held = math.prod(self.grid) if knobs["panels_outer"] else self.block_rows
        self.pitch = _pitch(held * self.channels)
        self.product_pitch = _pitch(self.block_rows * self.width)

    def emit(self) -> None:
        k, shares, size = self.k, self.knobs["shares"], self.points * self.pitch
        if self.knobs["panels_outer"]:
            inputs = k.scratch("inputs", size)
            with k.shared_loop(math.prod(self.grid), "patch", min(abs(shares), 1)) as patch:
                self._transform_patch(inputs, patch, patch)
            with balanced_loop(k, self.panels * self.blocks, "item", shares) as item:
                panel, block = map(k.let, ir.unravel(item, (self.panels, self.blocks)))
                self._panel(inputs, 0, block, panel)
            return
        with balanced_loop(k, self.blocks, "block", shares) as block:
            inputs = k.scratch("inputs", size)
            first, count = self.rows.of_block(k, block, self.blocks)
            with k.loop(count, "patch") as patch:
                self._transform_patch(inputs, first + patch, patch)
            with k.loop(self.panels, "panel") as panel:
                self._panel(inputs, first, block, panel)

    def _corner(self, patch: Expr) -> tuple[Expr, Expr, Expr]:
        """The image and the output pixel at which the patch's tile begins."""
        image, row, column = ir.unravel(patch, self.grid)
        return self.k.let(image), self.k.let(row * self.tile[0]), self.k.let(column * self.tile[1])

    def _transform_patch(self, inputs: Buffer, patch: Expr, slot: Expr) -> None:
        k, x, (height, width) = self.k, self.x, self.patch
        image, top, left = self._corner(patch)
        lines, masks = [], []
        for y in (top + i - self.before[0] for i in range(height)):
            nearest = -ir.lesser(-ir.lesser(y, x.shape[2] - 1), 0)
            lines.append(k.let(x.offset + image * x.strides[0] + nearest * x.strides[2]))
            masks.append(k.let(tirx.Cast("float32", tirx.EQ(nearest - y, 0))))
        half = k.stack("half", self.points * _CHUNK)
        for chunk, size in k.vectors(self.channels, _CHUNK):
            with k.loop(width, "column") as j:
                at = k.let(left + j - self.before[1])
                inside = ir.both(at >= 0, at < x.shape[3])
                with k.when(inside):
                    for c, n in k.vectors(size, k.target.lanes):
                        start = at * x.strides[3] + (chunk + c) * x.strides[1]
                        values = [
                            k.let(ir.load(k.buffers[0], line + start, n, x.strides[1]) * mask)
                            for line, mask in zip(lines, masks, strict=True)
                        ]
                        for i, value in enumerate(multiplied(k, self.down.inputs, values)):
                            k.store(half, (i * width + j) * _CHUNK + c, value)
                with k.when(ir.negated(inside)), k.loop(height, "line") as i:
                    for c, n in k.vectors(size, k.target.lanes):
                        k.store(half, (i * width + j) * _CHUNK + c, ir.splat(0, n))
            with k.loop(height, "line") as i:
                to = k.let(i * width * self.pitch + slot * self.channels + chunk)
                for c, n in k.vectors(size, k.target.lanes):
                    values = [
                        k.let(ir.load(half, (i * width + j) * _CHUNK + c, n)) for j in range(width)
                    ]
                    for j, value in enumerate(multiplied(k, self.across.inputs, values)):
                        k.store(inputs, to + j * self.pitch + c, value)

    def _panel(self, inputs: Buffer, held_from: Expr, block: Expr, panel: Expr) -> None:
        """`inputs` begins with patch `held_from`."""
        k, channels = self.k, self.channels
        products = k.stack("products", self.points * self.product_pitch)
        inner = RegisterTile(
            k, self.knobs, inputs, k.buffers[1], [(channels, 1)], channels, self.sharers
        )
        first, count = self.rows.of_block(k, block, self.blocks)
        with (
            k.loop(self.points, "point") as point,
            k.even_part(block, self.blocks, self.rows.tiles, "tile") as (first_tile, nth),
        ):
            tile = k.let(first_tile + nth)
            row = k.let(self.rows.first_of(tile))
            left = k.let(point * self.pitch + (row - held_from) * channels)
            right = k.let((panel * self.points + point) * channels * self.width)
            to = k.let(point * self.product_pitch + (row - first) * self.width)
            for own in self.rows.variants(k, tile):
                sums = inner.zeros(len(own))
                inner.accumulate(sums, [left + i * channels for i in own], right, nth)
                inner.store(sums, products, to, self.width)
        k.free_registers()
        with k.loop(count, "patch") as patch:
            self._finish_patch(products, first + patch, patch * self.width, panel)

    def _finish_patch(self, products: Buffer, patch: Expr, at: Expr, panel: Expr) -> None:
        k, (height, width), pitch = self.k, self.patch, self.product_pitch
        tensors, (_, outputs, *extents) = k.workload.tensors, k.workload.out.shape
        image, top, left = self._corner(patch)
        half = k.stack("half", self.tile[0] * width * self.width)
        with k.loop(width, "column") as j:
            for c, n in k.vectors(self.width, k.target.lanes):
                values = [
                    k.let(ir.load(products, (i * width + j) * pitch + at + c, n))
                    for i in range(height)
                ]
                for i, value in enumerate(multiplied(k, self.down.outputs, values)):
                    k.store(half, (i * width + j) * self.width + c, value)
        with k.loop(ir.lesser(extents[0] - top, self.tile[0]), "line") as i:
            for c, n in panel_vectors(k, outputs, self.width, panel):
                values = [
                    k.let(ir.load(half, (i * width + j) * self.width + c, n)) for j in range(width)
                ]
                index = (image, panel * self.width + c, top + i, left)
                corner = [
                    k.let(t.offset + sum(p * s for p, s in zip(index, t.strides, strict=True)))
                    for t in tensors
                ]
                for j, value in enumerate(multiplied(k, self.across.outputs, values)):
                    always = j == 0 or surely(j <= (extents[1] - 1) % self.tile[1])
                    with k.when(always or left + j < extents[1]):
                        offsets = [
                            o + j * t.strides[3] for o, t in zip(corner, tensors, strict=True)
                        ]
                        k.finish(value, offsets, tuple(t.strides[1] for t in tensors), n)

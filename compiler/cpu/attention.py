"""Attention as one kernel: a block of queries gets its scores, their softmax and the mixed values.

The block's scores stay in the cache, and no other scores exist. With live sizes, a very few queries
read their keys and values where those lie: a decoder's cache is not packed for each token.

| knob | meaning |
| --- | --- |
| rows, vectors | the register tile of both products: queries by vectors of keys, or of channels |
| block | register tiles whose scores are held at once. The largest is the unfused form, by head |
| unroll, shares | as in `tiled` |
"""

import math
from collections.abc import Iterator, Sequence

from tvm import tirx

from trimfleet.compiler.cpu import register_tile
from trimfleet.compiler.cpu.register_tile import RegisterTile, panel_vectors
from trimfleet.compiler.cpu.staging import pack_right
from trimfleet.compiler.cpu.tile_rows import Rows
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel import rows, sums, vector_math
from trimfleet.compiler.kernel.base import (
    CpuSketch,
    Kernel,
    Knobs,
    LoopAxis,
    Packing,
    advance,
    axes_of,
    choices_to,
    likely_shares,
    nearest,
    share_values,
    total_extent,
    vector_counts,
)
from trimfleet.compiler.kernel.builder import Buffer, Expr, Register, ceil_div
from trimfleet.compiler.kernel.stealing import balanced_loop
from trimfleet.compiler.live.formulas import high, is_live
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Arg, Attention, Ints, Workload

_QUERIES, _KEYS, _VALUES = range(3)
# For more queries than these, packing the keys takes less time than adding across lanes.
_FEW_QUERIES = 3


class FusedAttention(CpuSketch):
    """The sketch for attention on a CPU."""

    name = "attention"
    version = 1
    any_workload = any_size = True

    def fits(self, workload: Workload) -> bool:
        return isinstance(workload.core, Attention)

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        queries, keys = high(workload.out.shape[-2]), high(workload.args[_KEYS].shape[-1])
        return {
            "rows": register_tile.row_counts(workload.out.shape[-2]),
            "vectors": vector_counts(keys, target, (1, 2, 3, 4)),
            "block": choices_to(ceil_div(queries, min(4, queries)), (1, 2, 4, 8, 16, 64, 1024)),
            "unroll": (1, 2, 4),
            "shares": share_values(workload, target, stealing=True),
        }

    def starts(self, workload: Workload, target: Target) -> list[Knobs]:
        values = self.knobs(workload, target)
        queries, keys = workload.out.shape[-2], workload.args[_KEYS].shape[-1]
        channels = workload.out.shape[-1]
        shares, *others = likely_shares(workload, target, stealing=True)
        tiles = register_tile.likely_tiles(queries, keys, values["vectors"], target)
        enough = min(register_tile.SUMS_IN_FLIGHT, math.prod(tiles[0]))

        def drawbacks(tile: tuple[int, int]) -> tuple[bool, bool, int]:
            """The keys' last panel wastes nothing, so the widest tile is best otherwise."""
            is_ragged = bool(channels % min(channels, tile[1] * target.lanes))
            return is_ragged, math.prod(tile) < enough, -tile[1]

        tiles.sort(key=drawbacks)
        starts = [
            {"rows": height, "vectors": vectors, "block": nearest(values["block"], block)}
            | {"unroll": 4, "shares": shares}
            for block in (4, 8)
            for height, vectors in (tiles[0], next((t for t in tiles if t[1] == 2), tiles[0]))
        ]
        return [*starts, *(starts[0] | {"shares": other} for other in others)]

    def emit(self, kernel: Kernel, knobs: Knobs) -> None:
        register_tile.require_registers(knobs, kernel.target)
        _Loops(kernel, knobs).emit()


class _Loops:
    """The loop nest of one attention kernel."""

    def __init__(self, k: Kernel, knobs: Knobs) -> None:
        workload, core, lanes = k.workload, k.workload.core, k.target.lanes
        assert isinstance(core, Attention)
        self.k, self.knobs, self.core = k, knobs, core
        *heads, queries, self.channels = workload.out.shape
        self.depth, self.keys = workload.args[_KEYS].shape[-2:]
        self.heads = axes_of(workload, range(len(heads)))
        self.query = LoopAxis(queries, tuple(tensor.strides[-2] for tensor in workload.tensors))
        self.last = tuple(tensor.strides[-1] for tensor in workload.tensors)
        self.rows = Rows(queries, knobs["rows"])
        self.blocks = ceil_div(self.rows.tiles, knobs["block"])
        self.block_rows = self.rows.block_tiles(self.blocks, knobs["block"]) * self.rows.tallest
        self.key_width = knobs["vectors"] * lanes
        # As few panels of channels as that width allows, evened out.
        panels = ceil_div(self.channels, self.key_width)
        self.value_width = ceil_div(self.channels, panels * lanes) * lanes
        # An odd number of vectors keeps the rows out of each other's cache sets.
        # A live row has room for a vector of padding.
        self.pitch = ir.odd(ceil_div(self.keys, lanes) + is_live(self.keys)) * lanes
        self.row_lanes = 2 * lanes
        self.is_few = bool(workload.sizes) and self._lie_in_vectors() and queries <= _FEW_QUERIES

    def _lie_in_vectors(self) -> bool:
        """Whether each query, key and value is a run of whole vectors."""
        strides = self.last[_QUERIES], self.k.workload.args[_KEYS].strides[-2], self.last[_VALUES]
        is_whole = not (self.depth % self.k.target.lanes or self.channels % self.value_width)
        return is_whole and set(strides) == {1}

    def _packed(self, arg: int, width: int) -> Buffer:
        given = self.k.workload.args[arg]
        source = Arg(given.shape, given.strides, given.offset)
        packing = Packing(source, len(given.shape) - 2, width)
        return pack_right(self.k, arg, packing, self.knobs["shares"], ir.negated(self.is_few))

    def _tile(
        self, left: Buffer, right: Buffer, walk: tuple[int, int], width: Expr, columns: int
    ) -> RegisterTile:
        """For so many `columns` of a panel that is `width` wide."""
        knobs = {**self.knobs, "vectors": ceil_div(columns, self.k.target.lanes), "prefetch": 0}
        return RegisterTile(self.k, knobs, left, right, [walk], walk[0], 1, panel_width=width)

    def emit(self) -> None:
        k, heads = self.k, total_extent(self.heads)
        keys, values = self._packed(_KEYS, self.key_width), self._packed(_VALUES, self.value_width)
        if self.is_few is not False:
            k.fence(values)
        with balanced_loop(k, heads * self.blocks, "item", self.knobs["shares"]) as item:
            head, block = map(k.let, ir.unravel(item, (heads, self.blocks)))
            origin = [k.let(at) for at in advance(k.origin, self.heads, head)]
            first, count = self.rows.of_block(k, block, self.blocks)
            scores = k.scratch("scores", self.block_rows * (self.pitch + 1))
            with k.when(ir.negated(self.is_few)):
                self._score(keys, scores, origin, head, block, first)
            if self.is_few is not False:
                with k.when(self.is_few), k.loop(count, "row") as row:
                    query = origin[_QUERIES] + (first + row) * self.query.strides[_QUERIES]
                    self._score_in_place(scores, row * self.pitch, k.let(query), origin[_KEYS])
            k.free_registers()
            # Each row has one more number: its largest score, and then its softmax's factor. In
            # two loops, a row's passes need not wait for each other.
            extra = self.block_rows * self.pitch
            with k.loop(count, "row") as row:
                offsets = [k.let(at) for at in advance(origin, [self.query], first + row)]
                k.store(
                    scores, extra + row, self._largest(scores, k.let(row * self.pitch), offsets)
                )
            with k.loop(count, "row") as row:
                top = k.register(ir.load(scores, extra + row)).get()
                total = self._exponentiate(scores, k.let(row * self.pitch), top)
                k.store(scores, extra + row, 1.0 / total)
            k.free_registers()
            self._mix(values, scores, origin, head, block, first)

    def _tiles(self, block: Expr) -> Iterator[tuple[Expr, Expr]]:
        """A loop over the block's tiles: each one's number and first query."""
        with self.k.even_part(block, self.blocks, self.rows.tiles, "tile") as (start, nth):
            tile = self.k.let(start + nth)
            yield tile, self.k.let(self.rows.first_of(tile))

    def _score(
        self,
        keys: Buffer,
        scores: Buffer,
        origin: Sequence[Expr],
        head: Expr,
        block: Expr,
        first: Expr,
    ) -> None:
        k, width, panels = self.k, self.key_width, ceil_div(self.keys, self.key_width)
        walk = self.depth, self.last[_QUERIES]
        for key, count in self._key_runs():
            inner, column = (
                self._tile(k.buffers[_QUERIES], keys, walk, width, count),
                ir.mod(key, width),
            )
            right = k.let((head * panels * width + key - column) * self.depth + column)
            for tile, row in self._tiles(block):
                for own in self.rows.variants(k, tile):
                    totals, stride = inner.zeros(len(own)), self.query.strides[_QUERIES]
                    lefts = [origin[_QUERIES] + (row + i) * stride for i in own]
                    inner.accumulate(totals, lefts, right, 0)
                    corner = k.let((row - first) * self.pitch + key)
                    inner.store(totals, scores, corner, self.pitch)

    def _key_runs(self) -> Iterator[tuple[Expr, int]]:
        """Covers the keys with the widths of tiles. A live last panel gets ever narrower ones."""
        k, lanes, vectors, done = self.k, self.k.target.lanes, self.knobs["vectors"], 0
        if not is_live(self.keys):
            yield from k.vectors(self.keys, self.key_width)
            return
        while vectors:
            runs = (ceil_div(self.keys, lanes) - done) // vectors
            with k.loop(runs, "keys") as run:
                yield k.let((done + run * vectors) * lanes), vectors * lanes
            done, vectors = done + runs * vectors, vectors // 2

    def _score_in_place(self, scores: Buffer, to: Expr, query: Expr, keys: Expr) -> None:
        """One query's products with a vector's worth of keys at a time. The last key repeats."""
        k, lanes = self.k, self.k.target.lanes
        with k.loop(ceil_div(self.keys, lanes), "keys") as run:
            own = (ir.lesser(run * lanes + i, self.keys - 1) for i in range(lanes))
            starts = [k.let(keys + key * self.last[_KEYS]) for key in own]
            totals = [k.register(ir.splat(0, lanes)) for _ in starts]
            for step, _ in k.vectors(self.depth, lanes):
                x = k.let(ir.load(k.buffers[_QUERIES], query + step, lanes))
                for total, start in zip(totals, starts, strict=True):
                    total.set(
                        ir.fma(x, ir.load(k.buffers[_KEYS], start + step, lanes), total.get())
                    )
            k.store(scores, to + run * lanes, rows.sum_of_each(k, [each.get() for each in totals]))

    def _registers(self, how: rows.Fold, extent: int) -> dict[int, Register]:
        """One for each width of vector in a pass over a row."""
        return {n: self.k.register(how.start(n)) for n in ir.vector_widths(extent, self.row_lanes)}

    def _largest(self, scores: Buffer, at: Expr, offsets: Sequence[Expr]) -> Expr:
        """Applies the steps before the softmax to one row, and returns its largest score."""
        k, tops, across = (
            self.k,
            self._registers(rows.TOP, self.keys),
            LoopAxis(self.keys, self.last),
        )
        for key, n in k.vectors(self.keys, self.row_lanes):
            here, product = advance(offsets, [across], key), ir.load(scores, at + key, n)
            score = k.applied(self.core.scores, product, here, self.last, n)
            k.store(scores, at + key, score)
            tops[n].set(rows.TOP.combine(tops[n].get(), score))
        if is_live(self.keys):  # So that the powers can be taken in whole vectors.
            k.store(scores, at + self.keys, ir.splat(-math.inf, k.target.lanes))
        return rows.across_lanes(k, [each.get() for each in tops.values()], rows.TOP)

    def _exponentiate(self, scores: Buffer, at: Expr, top: Expr) -> Expr:
        """Replaces one row's scores by exp(score - top), and returns their sum."""
        k, lanes = self.k, self.k.target.lanes
        extent = ceil_div(self.keys, lanes) * lanes if is_live(self.keys) else self.keys
        totals, steps = self._registers(rows.SUM, extent), ceil_div(extent, self.row_lanes)
        with sums.in_blocks(k, list(totals.values()), steps, sums.FOLD_BLOCK) as stepped:
            for key, n in k.vectors(extent, self.row_lanes):
                power = k.let(vector_math.normal_exp(k, ir.load(scores, at + key, n) - top))
                k.store(scores, at + key, power)
                totals[n].set(totals[n].get() + power)
                stepped()
        return rows.across_lanes(k, [each.get() for each in totals.values()], rows.SUM)

    def _mix(
        self,
        values: Buffer,
        scores: Buffer,
        origin: Sequence[Expr],
        head: Expr,
        block: Expr,
        first: Expr,
    ) -> None:
        k, width, panels = self.k, self.value_width, ceil_div(self.channels, self.value_width)
        pitch, start, apart = width, head * panels * self.keys * width, self.keys * width
        if self.is_few is not False:
            given = ir.address(k.buffers[_VALUES], origin[_VALUES])
            at = k.let(ir.choose(self.is_few, given, ir.address(values, start)))
            pitch = k.let(ir.choose(self.is_few, self.query.strides[_VALUES], pitch))
            apart = ir.choose(self.is_few, width, apart)
            values, start = k.memory_at(at, "float32"), 0
        inner = self._tile(scores, values, (self.keys, 1), pitch, width)
        mixed, across = (
            k.stack("mixed", self.rows.tallest * width),
            LoopAxis(self.channels, self.last),
        )
        with k.loop(panels, "panel") as panel:
            right = k.let(start + panel * apart)
            for tile, row in self._tiles(block):
                for own in self.rows.variants(k, tile):
                    totals = inner.zeros(len(own))
                    lefts = [(row - first + i) * self.pitch for i in own]
                    inner.accumulate(totals, lefts, right, 0)
                    inner.store(totals, mixed, 0, width)
                with k.loop(self.rows.height_of(tile), "row") as i:
                    offsets = advance(origin, [self.query], row + i)
                    scale = k.let(ir.load(scores, self.block_rows * self.pitch + row - first + i))
                    for column, n in panel_vectors(k, self.channels, width, panel):
                        value = ir.load(mixed, i * width + column, n) * scale
                        if self.core.clears_nan:
                            value = tirx.Select(tirx.isnan(scale), ir.splat(0, n), value)
                        here = advance(offsets, [across], panel * width + column)
                        k.finish(value, here, self.last, n)

"""Depthwise convolution and pooling: a window slides over each channel by itself.

Vectors run along the channels. No padded copy is made: taps that fall outside are left out, for
the last axis while the kernel is written.

| knob | meaning |
| --- | --- |
| lines, pixels, vectors | the register tile. Lines whose windows overlap share their loads |
| channels_outer | whether a line is finished for some channels before the next are begun |
| shares | the parallel grain; see `Builder.shared_loop` |
"""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tvm import tirx

from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel import vector_math
from trimfleet.compiler.kernel.base import (
    CpuSketch,
    InvalidCandidateError,
    Kernel,
    Knobs,
    Packing,
    choices_to,
    likely_shares,
    nearest,
    share_values,
)
from trimfleet.compiler.kernel.builder import Expr, Register, ceil_div
from trimfleet.compiler.kernel.stealing import balanced_loop
from trimfleet.compiler.kernel.windows import Windows, taps_first
from trimfleet.compiler.live.formulas import greatest, high, is_live, low
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import FLOAT_BYTES, Ints, Pool, Workload

_MAX_UNROLLED_TAPS, _MAX_UNROLLED_LINES = 11, 7
_Readers = list[tuple[int, list[Expr]]]
"""Lines of a tile, each with its tap along that axis. A one-dimensional signal has no such axis."""


def _compares_bytes(workload: Workload) -> bool:
    core = workload.core
    return isinstance(core, Pool) and core.op == "max" and workload.args[0].dtype == "uint8"


def _lanes(workload: Workload, target: Target) -> int:
    return target.lanes * (FLOAT_BYTES if _compares_bytes(workload) else 1)


def _registers(knobs: Knobs) -> int:
    """The sums, the weights of a tap, and an input."""
    return (knobs["lines"] * knobs["pixels"] + 1) * knobs["vectors"] + 1


class Sliding(CpuSketch):
    """The sketch for depthwise convolution and pooling on a CPU."""

    name = "sliding"
    version = 2
    any_workload = any_size = True

    def fits(self, workload: Workload) -> bool:
        return isinstance(workload.core, Pool) or workload.depthwise

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        _, channels, *outer, _ = workload.out.shape
        width = max(1, workload.timed.out.shape[-1])
        window = Windows(workload).window
        overlaps = outer and window.stride[-2] < window.size[-2] <= _MAX_UNROLLED_LINES
        return {
            "lines": tuple(n for n in (1, 2, 3, 4) if n == 1 or (overlaps and n <= low(outer[-1]))),
            "pixels": tuple(n for n in (1, 2, 3, 4, 5, 6, 7, 8, 10, 14) if n <= width),
            "vectors": choices_to(ceil_div(high(channels), _lanes(workload, target)), (1, 2, 4)),
            "channels_outer": (0, 1),
            "shares": share_values(workload, target, stealing=True),
        }

    def starts(self, workload: Workload, target: Target) -> list[Knobs]:
        values, shares = (
            self.knobs(workload, target),
            likely_shares(workload, target, stealing=True),
        )
        starts = [
            {
                "lines": nearest(values["lines"], lines),
                "pixels": nearest(values["pixels"], pixels),
                "vectors": nearest(values["vectors"], vectors),
                "channels_outer": 0,
                "shares": shares[0],
            }
            for lines, pixels, vectors in ((2, 7, 1), (1, 7, 2), (1, 4, 2), (1, 7, 1))
        ]
        starts = [start for start in starts if _registers(start) <= target.registers]
        others = [{"channels_outer": 1}, *({"shares": other} for other in shares[1:])]
        return [*starts, *(starts[0] | change for change in others)]

    def prepare(self, workload: Workload, target: Target, knobs: Knobs) -> dict[int, Packing]:
        return taps_first(workload)

    def emit(self, kernel: Kernel, knobs: Knobs) -> None:
        if (needed := _registers(knobs)) > (registers := kernel.target.registers):
            raise InvalidCandidateError(f"the tile needs {needed} of {registers} registers")
        _Loops(kernel, knobs).emit()


class _Loops(Windows):
    """The loop nest of one sliding kernel."""

    def __init__(self, kernel: Kernel, knobs: Knobs) -> None:
        super().__init__(kernel.workload)
        self.k, self.knobs, self.shape = kernel, knobs, kernel.workload.out.shape

    def emit(self) -> None:
        k, (batch, channels, *outer, _) = self.k, self.shape
        lanes = self.knobs["vectors"] * _lanes(k.workload, k.target)
        # A one-dimensional signal is a single line, so threads divide its tiles instead.
        height, shares = self.knobs["lines"], self.knobs["shares"]
        grid = (batch, *outer[:-1], *(ceil_div(extent, height) for extent in outer[-1:]))
        lines = math.prod(grid)
        inner_shares = abs(shares) if low(lines) <= 1 and not (is_live(lines) and outer) else 0
        with balanced_loop(k, lines, "line", 0 if inner_shares else shares) as line:
            place = [k.let(index) for index in ir.unravel(line, grid)]
            if height > 1:  # The last tile overlaps the one before it.
                place[-1] = k.let(ir.lesser(place[-1] * height, outer[-1] - height))
            if self.knobs["channels_outer"]:
                for channel, n in k.vectors(channels, lanes):
                    for tile in self._tiles(inner_shares):
                        self._tile(place, *tile, channel, n)
            else:
                for tile in self._tiles(inner_shares):
                    for channel, n in k.vectors(channels, lanes):
                        self._tile(place, *tile, channel, n)

    def _tiles(self, shares: int) -> Iterator[tuple[Expr, int, bool]]:
        """(first pixel, pixels, whether no tap can fall outside), along the last axis."""
        width, pixels, taps = self.shape[-1], self.knobs["pixels"], self.window.size[-1]
        if is_live(width, self.x.shape[-1]):
            yield from self._live_tiles(shares)
            return

        def clear(tile: int) -> bool:
            ends = ((tile * pixels, 0), ((tile + 1) * pixels - 1, taps - 1))
            whole = (tile + 1) * pixels <= width
            return whole and all(self.inside(-1, self.input_at(-1, *end)) for end in ends)

        count = ceil_div(width, pixels)
        middle = [tile for tile in range(count) if clear(tile)] or [count]
        yield from self._edge(range(middle[0]))
        if middle[0] < count:
            with self.k.shared_loop(len(middle), "tile", shares) as tile:
                yield (middle[0] + tile) * pixels, pixels, True
        yield from self._edge(range(middle[-1] + 1, count))

    def _live_tiles(self, shares: int) -> Iterator[tuple[Expr, int, bool]]:
        """Tiles cover the middle, if it holds one. The last overlaps the one before it."""
        k, width, pixels, window = self.k, self.shape[-1], self.knobs["pixels"], self.window
        stride, before, reach = (
            window.stride[-1],
            window.before[-1],
            window.reach((1,) * len(window.size))[-1],
        )
        first = max(0, ceil_div(before, stride))
        end = ir.lesser((self.x.shape[-1] + before - reach) // stride + 1, width)
        middle = k.let(greatest(end - first, 0))
        covered = k.let(ir.choose(middle >= pixels, middle, 0))
        with k.shared_loop(ir.div(covered + pixels - 1, pixels), "tile", min(shares, 1)) as tile:
            yield k.let(first + ir.lesser(tile * pixels, covered - pixels)), pixels, True
        with k.loop(width - covered, "edge") as pixel:
            yield k.let(ir.choose(pixel < first, pixel, pixel + covered)), 1, False

    def _edge(self, tiles: range) -> Iterator[tuple[Expr, int, bool]]:
        width, pixels = self.shape[-1], self.knobs["pixels"]
        if len(tiles) <= 2:
            yield from ((t * pixels, min(pixels, width - t * pixels), False) for t in tiles)
        else:  # Wide padding: a loop that checks at run time keeps the code small.
            first = tiles[0] * pixels
            with self.k.loop(min(tiles.stop * pixels, width) - first, "edge") as pixel:
                yield first + pixel, 1, False

    def _tile(
        self, place: Sequence[Expr], first: Expr, pixels: int, clear: bool, channel: Expr, n: int
    ) -> None:
        k, x, (image, *outer) = self.k, self.x, place
        height = self.knobs["lines"]
        start: Expr = -math.inf if self.is_max else 0
        if _compares_bytes(k.workload):
            start = tirx.const(0, "uint8")
        tile = [[k.register(ir.splat(start, n)) for _ in range(pixels)] for _ in range(height)]
        size = self.window.size[-1]
        rolled = size > _MAX_UNROLLED_TAPS
        with contextlib.ExitStack() as nest:
            sums = [total for row in tile for total in row]
            stepped = nest.enter_context(self.in_blocks(k, sums, per_step=1 if rolled else size))
            origin, taps = x.offset + image * x.strides[0] + channel * x.strides[1], []
            for axis, position in enumerate(outer[:-1]):
                taps.append(nest.enter_context(k.loop(self.window.size[axis], "tap")))
                at = k.let(self.input_at(axis, position, taps[-1]))
                nest.enter_context(k.when(self.inside(axis, at)))
                origin += at * x.strides[2 + axis]
            for line, readers in self._input_lines(origin, outer):
                with k.loop(size if rolled else 1, "tap") as rolled_tap:
                    unrolled = range(1 if rolled else size)
                    for (row, down), tap in itertools.product(readers, unrolled):
                        weight = self._weight([*taps, *down, rolled_tap + tap], channel, n)
                        self._take_tap(
                            tile[row], line, first, rolled_tap + tap, weight, clear=clear
                        )
                    stepped()
        for row, totals in enumerate(tile):
            self._finish(totals, [*place[:-1], place[-1] + row], first, channel, n)

    def _input_lines(self, origin: Expr, outer: Sequence[Expr]) -> Iterator[tuple[Expr, _Readers]]:
        """Visits the lines that a tile reads and that exist: each one's offset, and its readers."""
        k, height, stride = self.k, self.knobs["lines"], self.x.strides[-2]
        if not outer:
            yield k.let(origin), [(0, [])]
        elif height == 1:
            with k.loop(self.window.size[-2], "tap") as tap:
                at = k.let(self.input_at(-2, outer[-1], tap))
                with k.when(self.inside(-2, at)):
                    yield k.let(origin + at * stride), [(0, [tap])]
        else:
            readers: dict[int, _Readers] = defaultdict(list)
            for row, tap in itertools.product(range(height), range(self.window.size[-2])):
                readers[self.input_at(-2, row, tap)].append((row, [tap]))
            for below in sorted(readers):
                at = k.let(outer[-1] * self.window.stride[-2] + below)
                with k.when(self.inside(-2, at)):
                    yield k.let(origin + at * stride), readers[below]

    def _take_tap(
        self,
        sums: Sequence[Register],
        line: Expr,
        first: Expr,
        tap: Expr,
        weight: Expr,
        *,
        clear: bool,
    ) -> None:
        """For one line of a tile, from the input line at the offset `line`."""
        k, strides, n = self.k, self.x.strides, ir.lanes_of(sums[0].get())
        for pixel, total in enumerate(sums):
            at = self.input_at(-1, first + pixel, tap)
            with k.when(clear or self.inside(-1, at)):
                value = ir.load(k.buffers[0], line + at * strides[-1], n, strides[1])
                total.set(self._taken_in(total.get(), value, weight))

    def _taken_in(self, total: Expr, value: Expr, weight: Expr) -> Expr:
        """Bytes are multiplied as float32, which is exact and needs no special instruction."""
        if _compares_bytes(self.k.workload):
            return tirx.max(total, value)
        if self.is_max:
            return vector_math.maximum(total, value)
        value = ir.cast(value, "float32")
        if self.k.workload.arity > 2:
            value -= ir.cast(self.k.zero_point(), "float32")
        return total + value if weight is None else ir.fma(value, weight, total)

    def _weight(self, taps: Sequence[Expr], channel: Expr, n: int) -> Expr:
        if self.weights is None:
            return None
        at, across = self.weight_at(taps, channel), self.weights.strides[0]
        return self.k.let(ir.load(self.k.buffers[1], at, n, across))

    def _finish(
        self, sums: Sequence[Register], place: Sequence[Expr], first: Expr, channel: Expr, n: int
    ) -> None:
        k, tensors = self.k, self.k.workload.tensors
        for pixel, total in enumerate(sums):
            positions = (*place[1:], first + pixel)
            value = self.result(total.get(), positions)
            offsets = self.offsets((place[0], channel, *positions))
            k.finish(value, offsets, tuple(t.strides[1] for t in tensors), n)

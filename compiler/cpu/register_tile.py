"""The inner loop of every CPU product: a tile of sums that stays in registers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from trimfleet.compiler.cpu.microkernels import FMA, Microkernel
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import InvalidCandidateError, Kernel, Knobs
from trimfleet.compiler.kernel.builder import Buffer, Expr, Register, Walk, ceil_div
from trimfleet.compiler.kernel.sums import PRODUCT_BLOCK, in_blocks, is_long
from trimfleet.compiler.live.formulas import high, is_live
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Ints

_CACHE_LINE = 16  # words
# Two multiply-add units with a latency of four cycles need eight independent sums; a few more
# ride out slow loads.
SUMS_IN_FLIGHT = 10
# Each row needs an address register.
_MAX_ROWS = 12
# In words. Weights that only one tile uses are fetched this far ahead.
_STREAM_AHEAD = 512

Lefts = Callable[[Expr], Sequence[tuple[Buffer, Expr]]]
"""Where each row of a tile has a run of the left operand, by the run's number."""


def _registers(rows: int, vectors: int, microkernel: Microkernel) -> int:
    """The sums, one broadcast value, and the weights unless each is used only once."""
    return rows * vectors + 1 + (vectors if rows > 1 else 0) + microkernel.spare


def require_registers(knobs: Knobs, target: Target, microkernel: Microkernel = FMA) -> None:
    """Declines a tile whose inner loop would spill registers to the stack."""
    needed = _registers(knobs["rows"], knobs["vectors"], microkernel)
    # LLVM regroups the separate integer adds of unrolled steps, except two steps of a sum that is
    # taken in parts. It then holds a product for each sum, in place of the spare register.
    if microkernel.spare and knobs["unroll"] > (2 if knobs["depth"] else 1):
        needed += knobs["rows"] * knobs["vectors"] - microkernel.spare
    if needed > target.registers:
        raise InvalidCandidateError(f"the tile needs {needed} of {target.registers} registers")


def row_counts(height: int) -> Ints:
    """Tiles are evened out, so only some heights can occur."""
    if is_live(height):
        return tuple(range(1, min(high(height), _MAX_ROWS) + 1))
    return tuple(sorted({ceil_div(height, ceil_div(height, n)) for n in range(1, _MAX_ROWS + 1)}))


def _promise(height: int, columns: int, target: Target, tile: tuple[int, int]) -> float:
    """A tile's rough share of peak speed: good for ranking starts and nothing more."""
    rows, vectors = tile
    width, mean_rows = vectors * target.lanes, height / ceil_div(height, rows)
    sums, filled = mean_rows * vectors, columns / (ceil_div(columns, width) * width)
    # Weights come from farther away than broadcast values, so their loads count for more.
    loads_per_sum = (mean_rows + 2 * vectors) / sums
    return filled * min(1, sums / SUMS_IN_FLIGHT) / (1 + 0.2 * loads_per_sum)


def likely_tiles(
    height: int, columns: int, vectors: Ints, target: Target, microkernel: Microkernel = FMA
) -> list[tuple[int, int]]:
    """(rows, vectors) that fit the registers, best first.

    A live product is taken at its largest, since its tiles shrink with it.
    """
    tiles = [(rows, n) for rows in row_counts(height) for n in vectors]
    height, columns = high(height), high(columns)
    tiles = [tile for tile in tiles if _registers(*tile, microkernel) <= target.registers]
    return sorted(tiles, key=lambda tile: -_promise(height, columns, target, tile))


@dataclass(frozen=True)
class RegisterTile:
    """Emits a tile of sums that stays in registers while it runs through the depth.

    `walk` leads through the left operand's depth, of which a tile sums `depth` steps.

    `sharers` tiles in a row use the same weights, and prefetch the next ones between them.
    """

    k: Kernel
    knobs: Knobs
    left: Buffer
    right: Buffer
    walk: Walk
    depth: int
    sharers: int
    microkernel: Microkernel = FMA
    panel_width: Expr = None

    @property
    def width(self) -> Expr:
        """That of a panel of weights. Unless it is given, the tile is as wide."""
        if self.panel_width is None:
            return self.knobs["vectors"] * self.k.target.lanes
        return self.panel_width

    def zeros(self, height: int) -> list[Register]:
        zero = ir.splat(tirx.const(0, self.microkernel.sum), self.k.target.lanes)
        return [self.k.register(zero) for _ in range(height * self.knobs["vectors"])]

    def store(self, sums: Sequence[Register], to: Buffer, corner: Expr, pitch: int) -> None:
        """As rows that are `pitch` apart."""
        for index, total in enumerate(sums):
            row, vector = divmod(index, self.knobs["vectors"])
            self.k.store(to, corner + (row * pitch + vector * self.k.target.lanes), total.get())

    def accumulate(
        self, sums: Sequence[Register], rows: Sequence[Expr], right: Expr, nth: Expr
    ) -> None:
        """`rows` and `right` are the operands' offsets; this is the `nth` of the sharers."""
        k, rows = self.k, [self.k.let(at) for at in rows]
        run, stride = (ir.merged(self.walk) or [(1, 0)])[-1]
        run = ir.lesser(run, self.depth)

        def lefts(number: Expr) -> list[tuple[Buffer, Expr]]:
            base = k.let(ir.locate(number * run, self.walk))
            return [(self.left, row + base) for row in rows]

        self.accumulate_runs(sums, lefts, (run, stride), right, nth)

    def accumulate_runs(
        self,
        sums: Sequence[Register],
        lefts: Lefts,
        each_run: tuple[int, int],
        right: Expr,
        nth: Expr,
    ) -> None:
        """As `accumulate`, for a left operand in runs of one (extent, stride) that lie anywhere."""
        k, (run, stride), unroll = self.k, each_run, self.knobs["unroll"]
        drifting = sums if self.microkernel.sum == "float32" else []
        # A long run is cut into equal pieces of at most one block, and a shorter one after them.
        piece = run
        if is_live(run):
            piece = PRODUCT_BLOCK
        elif drifting and is_long(self.depth, PRODUCT_BLOCK) and run > PRODUCT_BLOCK:
            piece = ceil_div(run, ceil_div(run, PRODUCT_BLOCK) * unroll) * unroll
        with (
            in_blocks(k, drifting, self.depth, PRODUCT_BLOCK, per_step=piece) as stepped,
            k.loop(self.depth // run, "run") as outer,
        ):
            rows = lefts(outer)
            for start, length in self._pieces(run, piece):
                for offset, count in k.vectors(length, unroll):
                    first = start + offset
                    if self.knobs["prefetch"]:
                        self._prefetch(right, nth, outer * run + first, count)
                    # Unrolled steps lie at constant distances from the first. If each worked out
                    # its own address, LLVM would load their weights early, and spill them.
                    weights = k.let(right + (outer * run + first) * self.width)
                    words = [(buffer, at + first * stride) for buffer, at in rows]
                    for step in range(count):
                        here = [(buffer, at + step * stride) for buffer, at in words]
                        self._step(sums, here, weights + step * self.width)
                stepped()

    def _pieces(self, run: int, piece: int) -> Iterator[tuple[Expr, Expr]]:
        """A loop over the run: each piece's start and length."""
        if not is_live(run):
            yield from self.k.vectors(run, piece)
        elif not is_long(run, piece):
            yield 0, run
        else:
            with self.k.loop(ceil_div(run, piece), "piece") as index:
                yield index * piece, self.k.let(ir.lesser(run - index * piece, piece))

    def _step(
        self, sums: Sequence[Register], lefts: Sequence[tuple[Buffer, Expr]], right: Expr
    ) -> None:
        k, lanes, vectors = self.k, self.k.target.lanes, self.knobs["vectors"]
        weights = [k.let(ir.load(self.right, right + j * lanes, lanes)) for j in range(vectors)]
        for i, (buffer, at) in enumerate(lefts):
            value = k.let(ir.load(buffer, at, lanes, 0))
            for total, weight in zip(sums[i * vectors :], weights, strict=False):
                total.set(self.microkernel.multiply_add(value, weight, total.get()))

    def _prefetch(self, right: Expr, nth: Expr, step: Expr, count: int) -> None:
        """Each sharer fetches a slice of the weights that follow, to spread the traffic."""
        pace = ceil_div(self.width, self.sharers)
        turn = ir.lesser(nth, ceil_div(self.width, pace) - 1)
        distance = self.depth * self.width if self.sharers > 1 else _STREAM_AHEAD
        ahead = right + distance + (turn * self.depth + step) * pace
        for line in range(ceil_div(count * pace, _CACHE_LINE)):
            self.k.prefetch(self.right, ahead + line * _CACHE_LINE)


def panel_vectors(k: Kernel, columns: int, width: int, panel: Expr) -> Iterator[tuple[Expr, int]]:
    """Covers those of a panel's `width` columns that exist: (start within it, lanes)."""
    panels, lanes = ceil_div(columns, width), k.target.lanes
    if is_live(columns):
        yield from k.vectors(k.let(ir.lesser(columns - panel * width, width)), lanes)
        return
    last = panels == 1 or ir.equal(panel, panels - 1)
    whole, tail = divmod(columns - (panels - 1) * width, lanes)
    if columns >= lanes:
        with k.loop(ir.choose(last, whole, width // lanes), "vector") as vector:
            yield vector * lanes, lanes
    if tail:
        with k.when(last):
            yield whole * lanes, tail

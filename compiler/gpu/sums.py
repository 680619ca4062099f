"""A block's tile of sums in its threads' registers, and the two ways to add a product to it."""

import math
from collections.abc import Callable, Iterator, Sequence

from trimfleet.compiler.gpu.kernel import WIDE, GpuKernel, address_of, load_run
from trimfleet.compiler.gpu.tiles import Tile
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.builder import Buffer, Expr, Register, ceil_div
from trimfleet.core.gpu.division import FRAGMENT, Division
from trimfleet.core.precision import Precision

# A thread's words of an operand's fragment, and its sums of a fragment.
_FRAGMENT_WORDS, _FRAGMENT_SUMS = 4, 8
# The lines that `ldmatrix` reads at a time.
_LINES = 8
# Longer code would not stay in the instruction cache.
_MOST_UNROLLED = 4


class Sums:
    """A tile of sums, which start at zero. Its operands' tiles have `chunks` along the depth."""

    def __init__(self, k: GpuKernel, division: Division, precision: Precision, chunks: int) -> None:
        self._k, self._division, self._precision = k, division, precision
        self._steps = chunks // (division.split * division.step_chunks)
        self._group, self._down, self._across = map(k.let, division.worker_of(k.thread))
        self._sums = k.private("sums", division.thread_sums)
        with k.unrolled(division.thread_sums, "i") as i:
            k.store(self._sums, i, ir.splat(0, 1))

    @property
    def registers(self) -> list[Register]:
        return [Register(self._k, self._sums, i) for i in range(self._division.thread_sums)]

    def add_product(self, left: Tile, right: Tile) -> None:
        k, inner = self._k, min(self._steps, _MOST_UNROLLED)
        with k.loop(self._steps // inner, "steps") as outer, k.unrolled(inner, "step") as step:
            chunk = (self._group * self._steps + outer * inner + step) * self._division.step_chunks
            if self._division.tensor:
                self._step_on_tensor_cores(left, right, chunk)
            else:
                self._step_in_float32(left, right, chunk)

    def _step_in_float32(self, left: Tile, right: Tile, chunk: Expr) -> None:
        k, division = self._k, self._division
        columns = division.own_columns
        a, b = k.private("left", WIDE), k.private("right", columns * WIDE)
        with k.unrolled(columns, "j") as j:
            at = sum(right.nth(j, division.across, self._across, 0, chunk))
            k.store(b, j * WIDE, load_run(right.memory, at, WIDE))
        with k.unrolled(division.own_rows, "i") as i:
            at = sum(left.nth(i, division.down, self._down, 0, chunk))
            k.store(a, 0, load_run(left.memory, at, WIDE))
            with k.unrolled(WIDE, "term") as term, k.unrolled(columns, "j") as j:
                product = ir.load(a, term) * ir.load(b, j * WIDE + term)
                k.store(self._sums, i * columns + j, ir.load(self._sums, i * columns + j) + product)

    def _fragments(self, tile: Tile, chunk: Expr, *, is_left: bool) -> Buffer:
        """Each is four squares of eight lines by one chunk, in the order in which `mma` takes them.

        Eight threads name each square's lines. A square is on one `side` of the fragment's 16 rows
        or columns, and may be in the `deeper` chunk. On the left, (side, deeper) goes (0, 0),
        (1, 0), (0, 1), (1, 1). On the right it goes (0, 0), (0, 1), (1, 0), (1, 1).
        """
        k, division = self._k, self._division
        worker, count = self._down, division.own_rows
        line, second, last = k.thread % _LINES, k.thread // _LINES % 2, k.thread // FRAGMENT % 2
        side, deeper = second, last
        if not is_left:
            worker, count, side, deeper = self._across, division.own_columns, last, second
        fragments = k.private("fragments", count * _FRAGMENT_WORDS, "uint32")
        with k.unrolled(count, "i") as i:
            to = address_of(fragments, i * _FRAGMENT_WORDS)
            if tile.transposed:
                first_chunk = (worker * count + i) * FRAGMENT // _LINES
                at, further = tile.nth(chunk, _LINES, deeper * _LINES + line, side, first_chunk)
            else:
                first = worker * count * FRAGMENT + side * _LINES + line
                at, further = tile.nth(i, FRAGMENT, first, deeper, chunk)
            name = "load_transposed_fragment" if tile.transposed else "load_fragment"
            k.device_call(name, to, address_of(tile.memory, at), further)
            if self._precision is Precision.TF32 and not tile.rounded:
                k.device_call("round_to_tf32", to)
        return fragments

    def _step_on_tensor_cores(self, left: Tile, right: Tile, chunk: Expr) -> None:
        k, rows, columns = self._k, self._division.own_rows, self._division.own_columns
        a = self._fragments(left, chunk, is_left=True)
        b = self._fragments(right, chunk, is_left=False)
        with k.unrolled(rows, "i") as i, k.unrolled(columns, "j") as j:
            sums = address_of(self._sums, (i * columns + j) * _FRAGMENT_SUMS)
            operands = address_of(a, i * _FRAGMENT_WORDS), address_of(b, j * _FRAGMENT_WORDS)
            k.device_call(f"multiply_{self._precision}", sums, *operands)

    def scale_rows(self, factor_of: Callable[[Expr], Expr]) -> None:
        k = self._k
        with k.unrolled(self._division.thread_sums, "i") as i:
            row, _ = self._division.place_of(k.thread, i)
            k.store(self._sums, i, ir.load(self._sums, i) * factor_of(row))

    def store(self, memory: Buffer, start: Expr = 0) -> "StoredSums":
        """Into shared memory. A barrier must come before they are read."""
        k, division, run = self._k, self._division, self._division.run
        stored = StoredSums(k, division, memory, start)
        with k.unrolled(division.thread_sums // run, "i") as i:
            at = stored.at(self._group, *division.place_of(k.thread, i * run))
            k.store(memory, at, load_run(self._sums, i * run, run))
        return stored


class StoredSums:
    """The sums in shared memory, group after group. Any thread can read any of them."""

    def __init__(self, k: GpuKernel, division: Division, memory: Buffer, start: Expr) -> None:
        self._k, self._division, self._memory, self._start = k, division, memory, start

    def at(self, group: Expr, row: Expr, column: Expr) -> Expr:
        return (
            self._start + (group * self._division.rows + row) * int(self._division.pitch) + column
        )

    def runs(self) -> Iterator[tuple[Expr, Expr]]:
        """The row and column of this thread's runs of `WIDE`, if all are dealt out in order."""
        k, columns = self._k, self._division.columns
        count = self._division.rows * columns // WIDE
        turns = ceil_div(count, k.block_threads)
        inner = math.gcd(turns, _MOST_UNROLLED)
        with k.loop(turns // inner, "turns") as outer, k.unrolled(inner, "turn") as turn:
            index = k.let((outer * inner + turn) * k.block_threads + k.thread)
            with k.when(count % k.block_threads == 0 or index < count):
                yield k.let(index * WIDE // columns), k.let(index * WIDE % columns)

    def totals(self, row: Expr, column: Expr) -> Buffer:
        """Of one run, over all groups."""
        k, totals = self._k, self._k.private("totals", WIDE)
        k.store(totals, 0, load_run(self._memory, self.at(0, row, column), WIDE))
        with k.unrolled(self._division.split - 1, "group") as group:
            for i, part in enumerate(
                k.read(self._memory, self.at(group + 1, row, column), WIDE, 1, wide=True)
            ):
                k.store(totals, i, ir.load(totals, i) + part)
        return totals


def values_of(run: Buffer) -> Sequence[Expr]:
    return [ir.load(run, i) for i in range(WIDE)]

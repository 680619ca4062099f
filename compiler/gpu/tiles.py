"""An operand's tile on its way into shared memory, and how it lies there."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trimfleet.compiler.gpu.kernel import WIDE, GpuKernel, address_of
from trimfleet.compiler.gpu.operands import Operand, chunk_size
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.builder import Buffer, Expr, ceil_div
from trimfleet.compiler.narrow_floats import NARROW_FLOATS
from trimfleet.core.gpu.banks import CHUNK_WORDS, SWIZZLE_LINES, swizzled
from trimfleet.core.precision import Precision


@dataclass(frozen=True)
class Tile:
    """A tile in shared memory, from the word `start` on, whose lines have so many `chunks`.

    A line is a row or a column of the product, along the depth. If the tile is `transposed`, a line
    has all rows or columns at one depth. The values of a `rounded` tile need no more rounding.
    """

    memory: Buffer
    start: Expr
    chunks: int
    transposed: bool = False
    rounded: bool = False

    def at(self, line: Expr, chunk: Expr, first_chunk: Expr = 0) -> Expr:
        """Of the chunk `first_chunk + chunk`, where those two have no bit in common.

        A thread then computes the swizzle once, and needs one XOR for each `first_chunk`.
        """
        return self.start + (swizzled(line, chunk, self.chunks) ^ first_chunk * CHUNK_WORDS)

    def nth(
        self, number: Expr, apart: int, line: Expr, chunk: Expr, first_chunk: Expr = 0
    ) -> tuple[Expr, Expr]:
        """As `at`, for one of several lines that are so far `apart`: a place, and the words that
        follow it. The place is the same for all of them, if the swizzle allows that.
        """
        if apart % SWIZZLE_LINES:
            return self.at(line + number * apart, chunk, first_chunk), 0
        return self.at(line, chunk, first_chunk), number * apart * self.chunks * CHUNK_WORDS

    def put(self, k: GpuKernel, at: Expr, values: Sequence[Expr], precision: Precision) -> None:
        """Stores one chunk, from float32 values."""
        if precision in NARROW_FLOATS:
            bits = [k.narrowed(value, precision) for value in values]
            pairs = zip(bits[::2], bits[1::2], strict=True)
            values = [k.device_result("float32", "word_of", *pair) for pair in pairs]
        k.write(self.memory, at, values, 1, wide=True)


@dataclass(frozen=True)
class _Chunk:
    """A chunk that a thread brings: its `slot` in the thread's registers, where in the tile it
    begins, and its word in shared memory, as `Tile.nth` gives it.
    """

    slot: Expr
    across: Expr
    step: Expr
    place: Expr
    further: Expr


class Stager:
    """Brings an operand to shared memory, in tiles of `size` rows or columns by `depth`.

    Where the operand's layout allows it, `start` begins asynchronous copies. Otherwise it loads
    into registers, and `finish` stores those. What lies beyond the operand's edges becomes zero.
    `reach` is the depth that all tiles together cover.
    """

    def __init__(
        self,
        k: GpuKernel,
        operand: Operand,
        precision: Precision,
        size: int,
        depth: int,
        reach: int,
    ) -> None:
        self._k, self._operand, self._precision, self._depth = k, operand, precision, depth
        self._loads, self._chunk_size = operand.loads(precision), chunk_size(precision)
        self._transposed = not (self._loads or operand.along_depth)
        self._lines, length = (depth, size) if self._transposed else (size, depth)
        self._chunks = length // self._chunk_size
        self._is_ragged = operand.size % size > 0, reach > operand.depth
        self._turns = ceil_div(self._lines * self._chunks, k.block_threads)
        self.words = self._lines * self._chunks * CHUNK_WORDS
        if self._loads:
            self._held = k.private("fetched", self._turns * self._chunk_size)

    def tile(self, memory: Buffer, start: Expr) -> Tile:
        return Tile(memory, start, self._chunks, self._transposed, self._operand.rounded)

    def _mine(self, tile: Tile) -> Iterator[_Chunk]:
        """Neighbouring threads take what is neighbouring in global memory."""
        k, threads, count = self._k, self._k.block_threads, self._lines * self._chunks
        is_across = self._loads and not self._operand.along_depth
        with k.unrolled(self._turns, "turn") as turn, k.when(count >= threads or k.thread < count):
            slot, index = turn * self._chunk_size, turn * threads + k.thread
            if is_across:
                line, chunk = index % self._lines, index // self._lines
            else:
                line, chunk = index // self._chunks, index % self._chunks
            place = tile.at(line, chunk), 0
            if not is_across and threads >= self._chunks:  # Each turn is whole lines further on.
                first, chunk = k.thread // self._chunks, k.thread % self._chunks
                line = first + turn * (threads // self._chunks)
                place = tile.nth(turn, threads // self._chunks, first, chunk)
            along = chunk * self._chunk_size
            yield _Chunk(slot, *((along, line) if self._transposed else (line, along)), *place)

    def _element(self, across: Expr, first_step: Expr, step: Expr) -> tuple[Expr, Expr]:
        k, operand, (extent, stride) = self._k, self._operand, self._operand.run
        across = k.let(across)
        if extent % self._depth == 0:  # The whole block then shares the costly part of the address.
            exists, at = operand.element(across, k.let(first_step))
            at += step * stride
        else:
            exists, at = operand.element(across, k.let(first_step + step))
        within = across < operand.size, first_step + step < operand.depth
        return ir.both(exists, *itertools.compress(within, self._is_ragged)), at

    def start(self, tile: Tile, first: Expr, first_step: Expr) -> None:
        """For the tile that begins at this row or column of the operand, and at this depth."""
        k, buffer = self._k, self._k.buffers[self._operand.arg]
        for chunk in self._mine(tile):
            if self._loads:
                self._load(chunk, first, first_step)
                continue
            exists, at = self._element(first + chunk.across, first_step, chunk.step)
            to, source = address_of(tile.memory, chunk.place), address_of(buffer, at)
            k.device_call("start_copy", to, chunk.further, source, exists)

    def _load(self, chunk: _Chunk, first: Expr, first_step: Expr) -> None:
        k, run = self._k, self._chunk_size // self._loads
        with k.unrolled(self._loads, "load") as load:
            exists, at = self._element(first + chunk.across, first_step, chunk.step + load * run)
            for i in range(run):
                k.store(self._held, chunk.slot + load * run + i, ir.splat(0, 1))
            with k.when(exists):
                values = k.read(k.buffers[self._operand.arg], at, run, 1, run == WIDE)
                for i, value in enumerate(values):
                    k.store(self._held, chunk.slot + load * run + i, value)

    def finish(self, tile: Tile) -> None:
        if not self._loads:
            return
        for chunk in self._mine(tile):
            values = [ir.load(self._held, chunk.slot + i) for i in range(self._chunk_size)]
            tile.put(self._k, chunk.place + chunk.further, values, self._precision)

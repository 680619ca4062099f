"""An operand's tile on its way into shared memory, and how it lies there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trimfleet.compiler.gpu.kernel import WIDE, GpuKernel, address_of
from trimfleet.compiler.gpu.operands import Operand, chunk_size
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.builder import Buffer, Expr, ceil_div
from trimfleet.compiler.workload import NARROW_FLOATS
from trimfleet.core.gpu.banks import CHUNK_WORDS, swizzled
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

    def at(self, line: Expr, chunk: Expr) -> Expr:
        return self.start + swizzled(line, chunk, self.chunks)

    def put(self, k: GpuKernel, at: Expr, values: Sequence[Expr], precision: Precision) -> None:
        """Stores one chunk, from float32 values."""
        if precision in NARROW_FLOATS:
            bits = [k.narrowed(value, precision) for value in values]
            pairs = zip(bits[::2], bits[1::2], strict=True)
            values = [k.device_result("float32", "word_of", *pair) for pair in pairs]
        k.write(self.memory, at, values, 1, wide=True)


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
        self._k, self._operand, self._precision = k, operand, precision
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

    def _mine(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """This thread's chunks: their place in its registers, their line, and their place in that.

        Neighbouring threads take what is neighbouring in global memory.
        """
        k, count = self._k, self._lines * self._chunks
        with k.unrolled(self._turns, "turn") as turn:
            index = k.let(turn * k.block_threads + k.thread)
            with k.when(count % k.block_threads == 0 or index < count):
                line, chunk = index // self._chunks, index % self._chunks
                if self._loads and not self._operand.along_depth:
                    line, chunk = index % self._lines, index // self._lines
                yield turn * self._chunk_size, k.let(line), k.let(chunk)

    def _element(self, across: Expr, step: Expr) -> tuple[Expr, Expr]:
        k, operand = self._k, self._operand
        across, step = k.let(across), k.let(step)
        exists, at = operand.element(across, step)
        bounds = zip(self._is_ragged, (across < operand.size, step < operand.depth), strict=True)
        return ir.both(exists, *(within for is_ragged, within in bounds if is_ragged)), at

    def start(self, tile: Tile, first: Expr, first_step: Expr) -> None:
        """For the tile that begins at this row or column of the operand, and at this depth."""
        k, buffer = self._k, self._k.buffers[self._operand.arg]
        for slot, line, chunk in self._mine():
            across, step = line, chunk * self._chunk_size
            if self._transposed:
                across, step = step, across
            if self._loads:
                self._load(slot, first + across, first_step + step)
                continue
            exists, at = self._element(first + across, first_step + step)
            source = address_of(buffer, ir.choose(exists, at, 0))
            k.device_call(
                "start_copy", address_of(tile.memory, tile.at(line, chunk)), source, exists
            )

    def _load(self, slot: Expr, across: Expr, step: Expr) -> None:
        k, run = self._k, self._chunk_size // self._loads
        with k.unrolled(self._loads, "load") as load:
            exists, at = self._element(across, step + load * run)
            for i in range(run):
                k.store(self._held, slot + load * run + i, ir.splat(0, 1))
            with k.when(exists):
                values = k.read(k.buffers[self._operand.arg], at, run, 1, run == WIDE)
                for i, value in enumerate(values):
                    k.store(self._held, slot + load * run + i, value)

    def finish(self, tile: Tile) -> None:
        if not self._loads:
            return
        for slot, line, chunk in self._mine():
            values = [ir.load(self._held, slot + i) for i in range(self._chunk_size)]
            tile.put(self._k, tile.at(line, chunk), values, self._precision)

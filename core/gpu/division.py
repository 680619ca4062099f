"""How a block's threads divide a tile of a product's sums."""

import functools
from dataclasses import dataclass

import numpy as np

from trimfleet.core.gpu.banks import BANKS, CHUNK_WORDS, Index, conflict_ways, swizzled
from trimfleet.core.gpu.multiprocessor import WARP, Each

FRAGMENT = 16
"""The side of the square of sums that a warp's tensor cores add to at a time."""
_FRAGMENT_SUMS = FRAGMENT * FRAGMENT // WARP
_HALF = FRAGMENT // 2


@dataclass(frozen=True)
class Division:
    """A tile of `rows` by `columns` sums, divided among workers.

    On `tensor` cores a worker is a warp, which holds `own_rows` by `own_columns` fragments.
    Otherwise it is a thread, which holds so many sums. With `split` groups of workers, each group
    has a whole tile of sums, over its own slice of the depth.

    The sizes may be arrays, except where a thread's places are asked for.
    """

    tensor: bool
    rows: Each
    columns: Each
    own_rows: Each
    own_columns: Each
    split: Each

    @property
    def down(self) -> Each:
        return self.rows // (self.own_rows * (FRAGMENT if self.tensor else 1))

    @property
    def across(self) -> Each:
        return self.columns // (self.own_columns * (FRAGMENT if self.tensor else 1))

    @property
    def threads(self) -> Each:
        return self.down * self.across * self.split * (WARP if self.tensor else 1)

    @property
    def thread_sums(self) -> Each:
        return self.own_rows * self.own_columns * (_FRAGMENT_SUMS if self.tensor else 1)

    @property
    def step_chunks(self) -> int:
        """The depth of one step of multiplying."""
        return 2 if self.tensor else 1

    @property
    def run(self) -> int:
        """So many of a thread's sums are neighbours in a row."""
        return 2 if self.tensor else 1

    @property
    def pitch(self) -> Each:
        """Of the sums' rows in shared memory. The padding puts a warp's rows in different banks."""
        return self.columns + (_HALF if self.tensor else np.clip(self.across, CHUNK_WORDS, BANKS))

    @property
    def sums_words(self) -> Each:
        return self.split * self.rows * self.pitch

    def worker_of(self, thread: Index) -> tuple[Index, Index, Index]:
        """Its group, and its place down and across in that."""
        worker = thread // WARP if self.tensor else thread
        line = worker // self.across
        return line // self.down, line % self.down, worker % self.across

    def place_of(self, thread: Index, number: Index) -> tuple[Index, Index]:
        """The row and the column of one of a thread's sums."""
        _, down, across = self.worker_of(thread)
        if not self.tensor:  # Neighbouring threads have neighbouring rows and columns.
            row, column = number // self.own_columns, number % self.own_columns
            return row * self.down + down, column * self.across + across
        # Within a fragment, as PTX defines it for two `mma.m16n8` side by side.
        fragment, lane = number // _FRAGMENT_SUMS, thread % WARP
        row = (down * self.own_rows + fragment // self.own_columns) * FRAGMENT
        column = (across * self.own_columns + fragment % self.own_columns) * FRAGMENT
        row += number // 2 % 2 * _HALF + lane // 4
        return row, column + number // 4 % 2 * _HALF + lane % 4 * 2 + number % 2


@functools.lru_cache(2**14)
def conflicts_of(division: Division, chunks: int) -> int:
    """The worst bank conflict in reading operands with lines of `chunks`, and in passing the sums
    through shared memory.
    """
    thread, pitch = np.arange(WARP), division.pitch
    group, (row, column) = division.worker_of(thread)[0], division.place_of(thread, 0)
    first = thread * CHUNK_WORDS
    accesses = [
        ((group * division.rows + row) * pitch + column, division.run),
        (first // division.columns * pitch + first % division.columns, CHUNK_WORDS),
    ]
    if not division.tensor:  # Tensor cores read eight lines at a time, which never conflict.
        chunk = group * (chunks // division.split)
        accesses += [(swizzled(line, chunk, chunks), CHUNK_WORDS) for line in (row, column)]
    return max(conflict_ways(words[: division.threads], width) for words, width in accesses)

"""Shared memory's banks, and a layout of tiles that avoids their conflicts.

Shared memory has 32 banks of one 4-byte word. A warp's access takes n times as long if its threads
want n different words of one bank: an n-way conflict.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimfleet.core.gpu.multiprocessor import WARP

Index = Any
"""An integer, an array of them, or an expression in a kernel."""

BANKS = 32
WORD_BYTES = 4
CHUNK_WORDS = 4
"""A chunk is the most that one thread can move at once: 16 bytes."""
CHUNK_BYTES = CHUNK_WORDS * WORD_BYTES
_CHUNKS_ACROSS_BANKS = BANKS // CHUNK_WORDS
SWIZZLE_LINES = 8
"""After so many lines the order of the chunks repeats."""


def swizzled(line: Index, chunk: Index, chunks: int) -> Index:
    """The word at which a chunk of a tile's line is stored. Lines have `chunks`, a power of two.

    Each line has its chunks in another order. So neither eight neighbours in a line nor the same
    chunk of eight neighbouring lines share a bank, and no memory is spent on padding.
    """
    orders = min(chunks, _CHUNKS_ACROSS_BANKS)
    order = line // (_CHUNKS_ACROSS_BANKS // orders) % orders
    return (line * chunks + (chunk ^ order)) * CHUNK_WORDS


def conflict_ways(words: NDArray[np.int64], width: int) -> int:
    """The worst conflict when each thread moves `width` words; 1 if there is none.

    The last axis of `words` has each thread's first word, or -1 if it takes no part. A warp is
    served in turns of 128 bytes, so only threads of the same turn can conflict.
    """
    idle = [(0, 0)] * (words.ndim - 1) + [(0, -words.shape[-1] % WARP)]
    together = BANKS // width
    turns = np.sort(np.pad(words, idle, constant_values=-1).reshape(-1, together))
    is_new = np.diff(turns, prepend=-1) > 0  # Threads that want the same word get it at once.
    banks = turns // width % together + together * np.arange(len(turns))[:, None]
    return int(np.bincount(banks[is_new], minlength=1).max(initial=1))

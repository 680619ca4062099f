"""numpy arrays in aligned memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
_ALIGNMENT = 64


def aligned_size(size: int) -> int:
    """Rounded up to whole cache lines."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def aligned_bytes(size: int) -> Array:
    """An uninitialised block that begins on a cache line."""
    block = np.empty(size + _ALIGNMENT, np.uint8)
    at = -block.ctypes.data % _ALIGNMENT
    return block[at : at + size]


def aligned(arrays: Sequence[Array]) -> list[Array]:
    """Copies that each begin on a cache line, in one block so that it can get huge pages."""
    sizes = [aligned_size(array.nbytes) for array in arrays]
    block, at, copies = aligned_bytes(sum(sizes)), 0, []
    for array, size in zip(arrays, sizes, strict=True):
        copy = block[at : at + array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        copies.append(copy)
        at += size
    return copies

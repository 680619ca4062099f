"""Memory for the tensors that a kernel is timed on."""

import contextlib
import ctypes
import mmap
from collections.abc import Sequence

import numpy as np

from trimfleet.runtime.tensors import Array, aligned_size

_HUGE_PAGE_BYTES = 2 * 2**20
# From this size, clearing a huge page takes less time than the faults of small ones.
_WORTH_HUGE_BYTES = 2**18
_libc = ctypes.CDLL(None, use_errno=True)


def _whole_pages(size: int) -> Array:
    """At least `size` bytes, which begin and end on the boundary of a huge page."""
    rounded = (size // _HUGE_PAGE_BYTES + 1) * _HUGE_PAGE_BYTES
    try:
        mapping = mmap.mmap(-1, rounded + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot map {size} bytes: {error.strerror}") from None
    if size >= _WORTH_HUGE_BYTES:
        with contextlib.suppress(OSError):  # Linux may be built without huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    at = -memory.ctypes.data % _HUGE_PAGE_BYTES
    return memory[at : at + rounded]


class Block:
    """Pages that hold copies of arrays. A kernel that writes to a `read_only` block crashes."""

    def __init__(self, *, read_only: bool = False) -> None:
        self._read_only = read_only
        self._memory: Array | None = None

    def fill(self, arrays: Sequence[Array]) -> list[Array]:
        """Copies that each begin on a cache line. They overwrite the block's earlier ones."""
        sizes = [aligned_size(array.nbytes) for array in arrays]
        if self._memory is None or len(self._memory) < sum(sizes):
            self._memory = _whole_pages(sum(sizes))
        self._allow(self._memory, mmap.PROT_READ | mmap.PROT_WRITE)
        at, copies = 0, []
        for array, size in zip(arrays, sizes, strict=True):
            copy = self._memory[at : at + array.nbytes].view(array.dtype).reshape(array.shape)
            copy[...] = array
            copies.append(copy)
            at += size
        self._allow(self._memory, mmap.PROT_READ)
        return copies

    def _allow(self, memory: Array, access: int) -> None:
        address, size = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory))
        if self._read_only and _libc.mprotect(address, size, access):
            raise MemoryError(f"cannot protect {len(memory)} bytes")

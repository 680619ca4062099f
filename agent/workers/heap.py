"""Spares a child most of its page faults, when it copies a model's weights many times over."""

import ctypes
import mmap

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_USUAL_MMAP_MAX, _MADV_HUGEPAGE = 65536, 14
# The most that glibc raises its two thresholds to by itself. Setting either one stops that.
_MMAP_FROM_BYTES, _TRIM_FROM_BYTES = 2**25, 2**26


def reserve_heap(size: int) -> None:
    """Gives glibc's allocator `size` bytes, under 1 GiB, to serve requests from before all else.

    By default it maps each large block afresh and unmaps it when freed, which costs a page fault
    for every 4 KiB of every copy. The reserve is in huge pages, and is used again once freed. Only
    the part that has been used is resident, so the process grows by at most `size`.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallopt"):
        return
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_FROM_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, size + _TRIM_FROM_BYTES)
    libc.mallopt(_M_MMAP_MAX, 0)  # So that this block extends the heap.
    block = libc.malloc(ctypes.c_size_t(size))
    libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
    if block:
        first_page = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(first_page, ctypes.c_size_t(size), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))

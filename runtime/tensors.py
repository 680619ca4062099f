"""Moves numpy arrays into TVM."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray

Array = NDArray[Any]
_ALIGNMENT = 64


def aligned(arrays: Sequence[Array]) -> list[Array]:
    """Copies, aligned as kernels assume, in one block so that it can get huge pages."""
    sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays]
    block = np.empty(sum(sizes) + _ALIGNMENT, np.uint8)
    at = -block.ctypes.data % _ALIGNMENT
    copies = []
    for array, size in zip(arrays, sizes, strict=True):
        copy = block[at : at + array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        copies.append(copy)
        at += size
    return copies


def shared(arrays: Sequence[Array]) -> list[Any]:
    """TVM tensors over the same memory as the aligned `arrays`."""
    # numpy gives an empty array strides that TVM does not take for compact.
    return [tvm.runtime.from_dlpack(a) if a.size else tvm.runtime.tensor(a) for a in arrays]

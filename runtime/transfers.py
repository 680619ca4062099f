"""Moves a model's inputs to its GPU and its outputs back, through memory that is allocated once.

Copies are only queued here, by default on the default stream. The caller waits for them.
"""

import ctypes
from collections import deque
from typing import Any

import numpy as np
import tvm

from trimfleet.core.manifest import Port
from trimfleet.runtime import cudart
from trimfleet.runtime.tensors import Array

# A caller's loop holds one result while it asks for the next. This leaves room for a few callers.
_KEPT_BUFFERS = 8


class Input:
    """One input's tensor on the GPU, and the pinned memory that arrays reach it through."""

    def __init__(self, port: Port, device: Any, stream: int | None = None) -> None:
        self._stream = stream
        zeros = np.zeros(port.shape, port.dtype)
        self.tensor, self._size = tvm.runtime.tensor(zeros, device), zeros.nbytes
        self._staged = cudart.pinned(self._size).view(port.dtype).reshape(port.shape)
        self._on_device, self._on_host = self.tensor.data_ptr(), self._staged.ctypes.data

    def upload(self, array: Array) -> None:
        self._staged[...] = array
        cudart.copy(self._on_device, self._on_host, self._size, cudart.TO_DEVICE, self._stream)

    def copy_from(self, tensor: Any) -> None:
        cudart.copy(
            self._on_device, tensor.data_ptr(), self._size, cudart.WITHIN_DEVICE, self._stream
        )


def _has_views(buffer: Any) -> bool:
    """Each view holds a reference. TVM's C ABI starts an object with the count of those."""
    return ctypes.c_uint32.from_address(buffer.__chandle__()).value > 1


class Output:
    """The ways from one output's tensor, which the next run overwrites, to the caller."""

    def __init__(self, device: Any, stream: int | None = None) -> None:
        self._stream = stream
        self._device, self._pinned = device, np.empty(0, np.uint8)
        self._buffers: deque[Any] = deque(maxlen=_KEPT_BUFFERS)
        self._tensor: Any = None

    def follow(self, tensor: Any) -> None:
        """Says where a run leaves this output. Its size may depend on the run's data."""
        shape, dtype = tuple(tensor.shape), np.dtype(str(tensor.dtype))
        self._size = tensor.numel() * dtype.itemsize
        if self._size > len(self._pinned):
            self._pinned = cudart.pinned(self._size)
        self._staged = self._pinned[: self._size].view(dtype).reshape(shape)
        self._tensor = tensor
        self._on_device, self._on_host = tensor.data_ptr(), self._pinned.ctypes.data

    def download(self) -> Array:
        """An array that the copy will fill, and the next download will overwrite."""
        cudart.copy(self._on_host, self._on_device, self._size, cudart.TO_HOST, self._stream)
        return self._staged

    def duplicate(self) -> Any:
        """A tensor for the caller to keep. Its memory is used again once the caller drops it."""
        free = (b for b in self._buffers if not _has_views(b) and b.numel() >= self._size)
        if (buffer := next(free, None)) is None:
            buffer = tvm.runtime.empty((self._size,), "uint8", self._device)
            self._buffers.append(buffer)
        cudart.copy(
            buffer.data_ptr(), self._on_device, self._size, cudart.WITHIN_DEVICE, self._stream
        )
        return buffer._create_view(self._tensor.shape, self._tensor.dtype)

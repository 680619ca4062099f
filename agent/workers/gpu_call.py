"""Launches a kernel on a GPU from a CUDA graph, with copies of its weights in rotation.

The host takes microseconds for each launch, which is longer than a small kernel runs.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm

from trimfleet.runtime import cudart
from trimfleet.runtime.tensors import Array

# A graph has this many launches or more, so that the pause between two graphs counts for little,
# unless they would take longer than this.
_FEWEST_LAUNCHES, _LONGEST_GRAPH_S = 128, 0.004
_ALIGNMENT_BYTES = 256
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    """DLPack's description of a tensor."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_ndim_and_dtype", ctypes.c_int32 * 4),
        ("shape_and_strides", ctypes.c_void_p * 2),
        ("byte_offset", ctypes.c_uint64),
    )


def _part_of(block: Any, like: Array, offset: int) -> Any:
    """A view of `block`. Kernels refuse a tensor with an offset, so it is added to the address."""
    capsule = block._create_view(like.shape, str(like.dtype), offset).__dlpack__()
    described = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    described.data += described.byte_offset
    described.byte_offset = 0
    return tvm.runtime.from_dlpack(capsule)


def copies_on(device: Any, array: Array, count: int) -> list[Any]:
    """Tensors that equal `array`. They share one allocation, since each allocation is slow."""
    stride = math.ceil(array.nbytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
    block = tvm.runtime.empty(((count - 1) * stride + array.nbytes,), "uint8", device)
    first, *others = (_part_of(block, array, number * stride) for number in range(count))
    first.copyfrom(array)
    for other in others:
        cudart.copy(other.data_ptr(), first.data_ptr(), array.nbytes, cudart.WITHIN_DEVICE)
    return [first, *others]


class GpuCall:
    """A kernel, with a list of arguments for each copy of its weights.

    With `takes_workspace`, it borrows memory from TVM's pool, which may free that memory when
    another kernel runs. Its graph is then captured anew for each timing.
    """

    def __init__(
        self,
        kernel: Callable[..., object],
        device: Any,
        rotation: Sequence[Sequence[Any]],
        *,
        takes_workspace: bool,
    ) -> None:
        self._kernel, self._device, self._rotation = kernel, device, rotation
        self._takes_workspace, self._launches = takes_workspace, 0
        self._graph: cudart.Graph | None = None
        self.copies = len(rotation)

    def _launch(self, times: int = 1) -> None:
        for number in range(times):
            self._kernel(*self._rotation[number % len(self._rotation)])

    def __call__(self) -> None:
        """Runs the kernel once, and waits for it."""
        self._launch()
        cudart.synchronise()

    @property
    def launches(self) -> int:
        """Those of one graph: whole turns through the copies, unless the kernel is slow."""
        if not self._launches:
            once_s = cudart.device_seconds(self._launch, warm_up=True)
            whole_turns = math.ceil(_FEWEST_LAUNCHES / self.copies) * self.copies
            self._launches = min(whole_turns, math.ceil(_LONGEST_GRAPH_S / once_s))
        return self._launches

    def graph(self) -> cudart.Graph:
        """A graph of `launches` launches. It is valid until another kernel runs."""
        if self._graph is None or self._takes_workspace:
            launches = self.launches
            self._launch()  # The pool grows now, and so not during the capture.
            self._graph = cudart.Graph(self._device, lambda: self._launch(launches))
        return self._graph

    def mean_seconds(self, runs: int) -> float:
        """Of about `runs` runs, and at least of one graph's."""
        replays = max(1, round(runs / self.launches))
        return self.graph().seconds(replays) / (replays * self.launches)

    def batch(self, seconds: float) -> tuple[Callable[[], None], int]:
        """A function that keeps the GPU busy for about `seconds`, and the runs that it makes."""
        graph = self.graph()
        replays = math.ceil(seconds / graph.seconds(1))

        def run() -> None:
            for _ in range(replays):
                graph.launch()
            cudart.synchronise()

        return run, replays * self.launches

"""The parts of CUDA's runtime API that TVM does not offer: graphs, events and pinned memory.

Kernels go to the current GPU's default stream, as TVM's do. So they run in the order of their
launch, which those that keep scratch memory between runs rely on.
"""

import contextlib
import ctypes
import functools
import importlib.metadata
import weakref
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any

import numpy as np
import tvm_ffi

from trimfleet.runtime.tensors import Array

_NAME = "libcudart.so.13"
_ARGUMENTS = {
    "cudaGetDeviceCount": (c_void_p,),
    "cudaSetDevice": (c_int,),
    "cudaDeviceGetAttribute": (c_void_p, c_int, c_int),
    "cudaMallocHost": (c_void_p, c_size_t),
    "cudaFreeHost": (c_void_p,),
    "cudaMemcpyAsync": (c_void_p, c_void_p, c_size_t, c_int, c_void_p),
    "cudaStreamCreateWithFlags": (c_void_p, c_uint),
    "cudaStreamDestroy": (c_void_p,),
    "cudaStreamSynchronize": (c_void_p,),
    "cudaStreamBeginCapture": (c_void_p, c_int),
    "cudaStreamEndCapture": (c_void_p, c_void_p),
    "cudaGraphInstantiate": (c_void_p, c_void_p, c_ulonglong),
    "cudaGraphLaunch": (c_void_p, c_void_p),
    "cudaGraphDestroy": (c_void_p,),
    "cudaGraphExecDestroy": (c_void_p,),
    "cudaEventCreate": (c_void_p,),
    "cudaEventRecord": (c_void_p, c_void_p),
    "cudaEventSynchronize": (c_void_p,),
    "cudaEventElapsedTime": (c_void_p, c_void_p, c_void_p),
    "cudaEventDestroy": (c_void_p,),
}
TO_DEVICE, TO_HOST, WITHIN_DEVICE = 1, 2, 3
"""The directions of a copy."""
_NON_BLOCKING, _L2_CACHE_SIZE = 1, 38
# In this mode of capture, any thread may allocate memory or use other streams meanwhile.
_RELAXED = 2


class CudaError(RuntimeError):
    """A failed call of CUDA's. Its message is CUDA's own name and text for the error."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


@functools.cache
def library() -> ctypes.CDLL:
    """The system's copy, or else pip's. Raises OSError if there is neither."""
    try:
        loaded = ctypes.CDLL(_NAME)
    except OSError as error:
        try:
            wheel = importlib.metadata.distribution("nvidia-cuda-runtime")
        except importlib.metadata.PackageNotFoundError:
            raise error from None
        loaded = ctypes.CDLL(str(wheel.locate_file(f"nvidia/cu13/lib/{_NAME}")))
    for name, types in _ARGUMENTS.items():
        getattr(loaded, name).argtypes = types
    loaded.cudaGetErrorName.restype = loaded.cudaGetErrorString.restype = ctypes.c_char_p
    return loaded


def _check(code: int) -> None:
    if code:
        api = library()
        api.cudaGetLastError()  # Or another library, such as torch, would take it for its own.
        name, text = api.cudaGetErrorName(code).decode(), api.cudaGetErrorString(code).decode()
        raise CudaError(f"{name}: {text}", code)


def _made(function: Any, *arguments: object, kind: Any = c_void_p) -> Any:
    """The result of a function that writes it through its first argument."""
    result = kind()
    _check(function(byref(result), *arguments))
    return result.value


def _free_with(owner: object, free: Any, handle: int) -> None:
    weakref.finalize(owner, free, handle).atexit = False  # The driver frees all at the exit.


def device_count() -> int:
    return int(_made(library().cudaGetDeviceCount, kind=c_int))


def use_device(index: int) -> None:
    """Makes the GPU this thread's current one. The first call creates its context."""
    _check(library().cudaSetDevice(index))


def l2_bytes(index: int) -> int:
    return int(_made(library().cudaDeviceGetAttribute, _L2_CACHE_SIZE, index, kind=c_int))


def pinned(size: int) -> Array:
    """Bytes of host memory that the GPU copies to and from while the host carries on."""
    address = _made(library().cudaMallocHost, max(size, 1))
    memory = (ctypes.c_uint8 * size).from_address(address)
    _free_with(memory, library().cudaFreeHost, address)
    return np.frombuffer(memoryview(memory), np.uint8)


def copy(to: int, source: int, size: int, direction: int, stream: int | None = None) -> None:
    """Queues a copy of `size` bytes."""
    if size:
        _check(library().cudaMemcpyAsync(to, source, size, direction, stream))


def synchronise(stream: int | None = None) -> None:
    """Waits for the stream's queued work."""
    _check(library().cudaStreamSynchronize(stream))


class Stream:
    """A stream that neither waits for the default one nor holds it up."""

    def __init__(self) -> None:
        self.handle: int = _made(library().cudaStreamCreateWithFlags, _NON_BLOCKING)
        _free_with(self, library().cudaStreamDestroy, self.handle)

    def end_any_capture(self) -> None:
        """A capture that failed and was left open would forbid this thread's other calls."""
        api, graph = library(), c_void_p()
        api.cudaStreamEndCapture(self.handle, byref(graph))
        if graph:
            api.cudaGraphDestroy(graph)
        api.cudaGetLastError()


class Graph:
    """A CUDA graph of the kernels that `launch` launches through TVM. Making it runs none.

    It holds only addresses, so its owner must keep the kernels' libraries and tensors alive.
    """

    def __init__(self, device: Any, launch: Callable[[], object]) -> None:
        api, graph = library(), c_void_p()
        use_device(device.index)
        stream = Stream()  # The default stream cannot be captured.
        _check(api.cudaStreamBeginCapture(stream.handle, _RELAXED))
        try:
            with tvm_ffi.use_raw_stream(device, stream.handle):
                launch()
        except BaseException:
            stream.end_any_capture()
            raise
        _check(api.cudaStreamEndCapture(stream.handle, byref(graph)))
        try:
            self._executable = _made(api.cudaGraphInstantiate, graph, 0)
        finally:
            api.cudaGraphDestroy(graph)
        _free_with(self, api.cudaGraphExecDestroy, self._executable)

    def launch(self) -> None:
        _check(library().cudaGraphLaunch(self._executable, None))

    def seconds(self, replays: int) -> float:
        """The time of so many replays, by the GPU's clock.

        An untimed one goes first. The host queues the others while it runs, so the GPU need not
        wait for them.
        """
        return device_seconds(self.launch, replays, warm_up=True)


def device_seconds(launch: Callable[[], object], times: int = 1, *, warm_up: bool = False) -> float:
    """The time between two events on the GPU, with so many calls of `launch` between them."""
    api = library()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(api.cudaEventDestroy, start := _made(api.cudaEventCreate))
        cleanup.callback(api.cudaEventDestroy, end := _made(api.cudaEventCreate))
        if warm_up:
            launch()
        _check(api.cudaEventRecord(start, None))
        for _ in range(times):
            launch()
        _check(api.cudaEventRecord(end, None))
        _check(api.cudaEventSynchronize(end))
        return float(_made(api.cudaEventElapsedTime, start, end, kind=c_float)) / 1e3

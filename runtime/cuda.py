"""Finds an NVIDIA GPU through TVM's runtime, and takes tensors that are already on it."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from trimfleet.core.errors import UnsuitableHostError
from trimfleet.runtime import cudart

_DLPACK_CUDA = 2
# DLPack's name for the stream that TVM launches on.
_DEFAULT_STREAM = 1
_CHECK_VISIBLE = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
_CHECK_DEVICE_FILES = (
    "Check that this process may open /dev/nvidiactl and /dev/nvidia-uvm; "
    "`nvidia-modprobe -u -c 0` creates the latter."
)
# By the numbers of cudaError_t.
_WAYS_OUT = {
    2: "Free some of the GPU's memory, and lift any limit on address space (`ulimit -v`).",
    3: "A process that was forked after its parent used CUDA cannot use it. Spawn it instead.",
    34: "This libcuda is the toolkit's stub. Take its `stubs` folder out of LD_LIBRARY_PATH.",
    35: "Install NVIDIA's driver 580 or later.",
    46: "Another process holds a GPU that is in exclusive mode. See `nvidia-smi -q -d COMPUTE`.",
    100: _CHECK_VISIBLE,
    101: _CHECK_VISIBLE,
    304: _CHECK_DEVICE_FILES,
    802: "A host with NVSwitch needs nvidia-fabricmanager running, in the driver's version.",
    803: "libcuda and NVIDIA's kernel module differ in version. Reboot after updating the driver.",
    804: "Take CUDA's `compat` folder off the library path, and install driver 580 or later.",
    999: _CHECK_DEVICE_FILES,
}


@functools.cache
def _load_libraries() -> None:
    """Loads CUDA's runtime, and TVM's support for it.

    TVM tries this as it is imported, but says nothing if it fails, nor looks where pip puts CUDA's
    runtime.
    """
    cudart.library()
    ctypes.CDLL(str(Path(tvm.__file__).parent / "lib/libtvm_runtime_cuda.so"))


def gpu_device(index: int = 0) -> Any:
    try:
        _load_libraries()
    except OSError as error:
        raise UnsuitableHostError(
            f"CUDA cannot be loaded ({error}). It needs NVIDIA's driver 580 or later, and "
            "`pip install 'nvidia-cuda-runtime==13.*'`."
        ) from None
    try:
        if not 0 <= index < (count := cudart.device_count()):
            raise UnsuitableHostError(
                f"CUDA finds no GPU {index}: it sees {count}, numbered from 0. {_CHECK_VISIBLE}"
            )
        cudart.use_device(index)
    except cudart.CudaError as error:
        way_out = _WAYS_OUT.get(error.code, "Check `nvidia-smi`, and `dmesg` for NVRM's messages.")
        raise UnsuitableHostError(f"CUDA cannot start ({error}). {way_out}") from None
    return tvm.cuda(index)


def takes_workspace(library: bytes) -> bool:
    """Whether a kernel borrows memory from TVM's pool, which may free it under a CUDA graph."""
    return b"TVMBackendAllocWorkspace" in library


def _returning_to_device(function: Any, x: Any, *rest: Any) -> Any:
    found = function(x, *rest)
    if isinstance(found, tvm.runtime.Tensor):
        return found.copyto(x.device)
    return tuple(each.copyto(x.device) for each in found)


@functools.cache
def mend_host_operators() -> None:
    """Makes `nonzero` and `unique` return their results on their input's device.

    TVM computes them with numpy, and would leave the results in the host's memory.
    """
    for name in ("relax.run.nonzero", "relax.run.unique"):
        if function := tvm_ffi.get_global_func(name, allow_missing=True):
            mended = functools.partial(_returning_to_device, function)
            tvm_ffi.register_global_func(name, mended, override=True)


def require_arch(device: Any, arch: str) -> None:
    """Refuses a GPU that cannot run code for `arch`.

    A binary runs on its own major version, from its own minor version up.
    """
    major, minor = map(int, device.compute_version.split("."))
    wanted = divmod(int(arch.removeprefix("sm_")), 10)
    if major != wanted[0] or minor < wanted[1]:
        raise UnsuitableHostError(
            f"the model is for {arch}, and this GPU is sm_{major}{minor}. Tune it on this kind "
            "of GPU."
        )


def is_on_gpu(value: Any) -> bool:
    where = getattr(value, "__dlpack_device__", None)
    return where is not None and where()[0] == _DLPACK_CUDA


def borrowed(value: Any) -> Any:
    """The same memory as a TVM tensor, once the work queued on its owner's stream is done."""
    return tvm.runtime.from_dlpack(value.__dlpack__(stream=_DEFAULT_STREAM))

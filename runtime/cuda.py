"""Finds an NVIDIA GPU through TVM's runtime, and takes tensors that are already on it."""

import contextlib
import ctypes
import functools
import importlib.metadata
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from trimfleet.core.errors import UnsuitableHostError

_DLPACK_CUDA = 2
# DLPack's name for the stream that TVM launches on.
_DEFAULT_STREAM = 1


@functools.cache
def _load_libraries() -> None:
    """Loads CUDA's runtime, and TVM's support for it.

    TVM tries this as it is imported, but says nothing if it fails, nor looks where pip puts CUDA's
    runtime.
    """
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        try:
            ctypes.CDLL("libcudart.so.13")
        except OSError:
            wheel = importlib.metadata.distribution("nvidia-cuda-runtime")
            ctypes.CDLL(str(wheel.locate_file("nvidia/cu13/lib/libcudart.so.13")))
    ctypes.CDLL(str(Path(tvm.__file__).parent / "lib/libtvm_runtime_cuda.so"))


def gpu_device(index: int = 0) -> Any:
    try:
        _load_libraries()
    except OSError as error:
        raise UnsuitableHostError(
            f"CUDA cannot be loaded ({error}). It needs NVIDIA's driver 580 or later, and "
            "`pip install 'nvidia-cuda-runtime==13.*'`."
        ) from None
    device = tvm.cuda(index)
    if not device.exist:
        raise UnsuitableHostError(
            f"CUDA finds no GPU {index}. Check `nvidia-smi`, CUDA_VISIBLE_DEVICES, and that the "
            "driver is version 580 or later."
        )
    return device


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
            f"the model is for {arch}, and this GPU is sm_{major}{minor}. Tune it for that."
        )


def is_on_gpu(value: Any) -> bool:
    where = getattr(value, "__dlpack_device__", None)
    return where is not None and where()[0] == _DLPACK_CUDA


def borrowed(value: Any) -> Any:
    """The same memory as a TVM tensor, once the work queued on its owner's stream is done."""
    return tvm.runtime.from_dlpack(value.__dlpack__(stream=_DEFAULT_STREAM))

"""Whether ONNX Runtime's CUDA provider is installed, which a GPU's model is compared with.

The packages onnxruntime and onnxruntime-gpu write the same files, and trimfleet depends on the
first. No extra can take a dependency away, so the user has to swap them.
"""

import contextlib
import ctypes
import importlib.metadata
import io
import subprocess
import sys

from trimfleet.agent.workers.environment import child_environment

PROVIDER = "CUDAExecutionProvider"
_LOAD_S = 120
FIX = (
    "run `pip uninstall -y onnxruntime onnxruntime-gpu`, then "
    "`pip install 'onnxruntime-gpu[cuda,cudnn]>=1.32'`"
)


def load() -> str:
    """Loads the libraries that the provider needs. Returns what is missing, or else ""."""
    import onnxruntime

    if PROVIDER not in onnxruntime.get_available_providers():
        if any(importlib.metadata.distributions(name="onnxruntime-gpu")):
            return "the package onnxruntime has overwritten the files of onnxruntime-gpu"
        return "onnxruntime-gpu is not installed"
    with contextlib.redirect_stdout(io.StringIO()):  # It only prints what it cannot find.
        onnxruntime.preload_dlls()
    major = onnxruntime.cuda_version.partition(".")[0]
    for name in (f"libcublas.so.{major}", "libcurand.so.10", "libcudnn.so.9"):
        try:
            ctypes.CDLL(name)
        except OSError as error:
            built = f"onnxruntime-gpu {onnxruntime.__version__} is built for CUDA {major}"
            return f"{built}, and a library of it cannot be loaded ({error})"
    return ""


def problem() -> str:
    """What `load` says in a process with a child's environment."""
    command = [sys.executable, "-P", "-m", __name__]
    try:
        done = subprocess.run(
            command, env=child_environment(), capture_output=True, text=True, timeout=_LOAD_S
        )
    except subprocess.TimeoutExpired:
        return f"ONNX Runtime did not load within {_LOAD_S} s"
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        return f"ONNX Runtime cannot be loaded ({last_line or f'status {done.returncode}'})"
    return done.stdout.strip()


if __name__ == "__main__":
    print(load())

"""CUDA source to a binary, by NVRTC: in this process, with no GPU, driver or toolkit."""

import importlib.metadata
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimfleet.core.errors import BadInputError, UnsuitableHostError

_REPORTED = {
    "registers": r"Used (\d+) registers",
    "shared_bytes": r"(\d+) bytes smem",
    "spill_store_bytes": r"(\d+) bytes spill stores",
    "spill_load_bytes": r"(\d+) bytes spill loads",
}
_HEADERS = {"nvidia-cuda-runtime": "", "nvidia-cuda-crt": "", "nvidia-cuda-cccl": "cccl"}

# TVM's preamble includes a C++ library that takes twenty times as long to compile as a kernel,
# and nearly always only its integer types are used.
_LIBRARY = re.compile(r"#include <cuda/std/cstdint>.*?namespace std \{.*?\}", re.DOTALL)
_INTEGERS = "".join(
    f"using int{bits}_t = signed {name}; using uint{bits}_t = unsigned {name}; "
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
)


@dataclass(frozen=True)
class Cubin:
    """A compiled CUDA binary.

    `resources` is what ptxas reports: of several kernels, the most that any one uses.
    """

    code: bytes
    resources: dict[str, int]


def _installed() -> tuple[Any, list[str]]:
    """The binding, and the folders of the headers."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
        folders = {
            Path(str(importlib.metadata.distribution(name).locate_file("nvidia/cu13/include")), sub)
            for name, sub in _HEADERS.items()
        }
    except (ImportError, RuntimeError, OSError) as error:
        raise UnsuitableHostError(
            f"this host cannot compile CUDA ({error}). Install trimfleet with its `cuda` extra: "
            "pip install '.[cuda]'"
        ) from None
    return nvrtc, sorted(map(str, folders))


def require_arch(arch: str) -> None:
    known = [f"sm_{number}" for number in _installed()[0].nvrtcGetSupportedArchs()[1]]
    if arch not in known:
        raise BadInputError(f"the CUDA compiler knows no {arch}, only {', '.join(known)}")


def compile_cubin(source: str, arch: str) -> Cubin:
    nvrtc, folders = _installed()
    options = [f"--gpu-architecture={arch}", "-default-device", "--ptxas-options=-v"]
    encoded = [option.encode() for option in (*options, *(f"-I{each}" for each in folders))]
    if "std::" not in (lean := _LIBRARY.sub(_INTEGERS, source, 1)):
        source = lean
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        said = log.decode(errors="replace").strip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            errors = [line for line in said.splitlines() if "error" in line]
            raise RuntimeError(f"NVRTC failed: {' '.join(errors) or said or status.name}")
        code = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    resources = {
        name: max(map(int, re.findall(pattern, said)), default=0)
        for name, pattern in _REPORTED.items()
    }
    return Cubin(bytes(code), resources)

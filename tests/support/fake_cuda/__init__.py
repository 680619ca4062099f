"""A stand-in for NVIDIA's driver, on which TVM's CUDA runtime runs its kernels on the CPU.

A process whose LD_LIBRARY_PATH is a folder filled by `build_libraries` sees one GPU, unless
CUDA_VISIBLE_DEVICES is empty. It loads what `emulated` returns in place of a cubin. While a file
named `broken` is in that folder, initialising, allocating and synchronising fail, with the
error whose number the file holds, if any.

libcuda.so.1 also exports `long fake_cuda_count(const char *what)`, which counts the process's
"launches", "graph_launches", "copies", "pageable_copies", "allocations" (device or pinned) and
"waits". Calls recorded by a stream capture do not count.
"""

import re
import struct
import subprocess
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent

_KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\((\d+)[^)]*\)\s*)?(\w+)\s*\(")
_ALIGNED = r"(?:(?:__align__|alignas)\(\d+\)\s*)?"
_REWRITES = [
    # kernel.h has all that is needed, and standard headers are slow to compile.
    (r"(?m)^[ \t]*#include\b.*$", ""),
    (r"(?m)^CUDA_UNSUPPORTED_HALF_MATH_\w+\(.*$", ""),
    (rf"extern\s+__shared__\s+{_ALIGNED}([\w ]+?)\s+(\w+)\[\];", r"DYNAMIC_SHARED(\1, \2);"),
    (rf"__shared__\s+{_ALIGNED}([\w ]+?)\s+(\w+)((?:\[[^;]+\])?);", r"STATIC_SHARED(\1, \2, \3);"),
    # TVM's reductions through shared memory end in steps that rely on a warp's lockstep.
    (r"(?m)^(?=[ \t]*\w+ w_\d+_\d+\w* = )", "__syncwarp();"),
]


_ASM = re.compile(r'\basm(?: volatile)?\(((?:\s*"[^"]*")+)(.*?)\);', re.DOTALL)
_OPERAND = re.compile(r'"[=+]?\w"\((.*?)\)\s*(?=,\s*"|:|$)', re.DOTALL)


def _as_call(asm: re.Match) -> str:
    """An instruction as a call of its function in ptx.h, with its operands in PTX's own order."""
    name, _, operands = "".join(re.findall(r'"([^"]*)"', asm[1])).rstrip(";").partition(" ")
    if not name:
        return ""
    given = _OPERAND.findall(asm[2])
    words = re.findall(r"%?\d+", operands)
    args = (given[int(word[1:])] if word.startswith("%") else word for word in words)
    return f"ptx::{name.replace('.', '_')}({', '.join(args)});"


def build_libraries(folder: Path) -> None:
    """Puts libcuda.so.1 and libcudart.so.13 into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-O2", "-pthread", "-Wl,-soname,libcuda.so.1"]
    command += ["-U_FORTIFY_SOURCE"]  # The fortified longjmp refuses to change stacks.
    command += [f"-Wl,--version-script={_HERE / 'versions.map'}"]
    subprocess.run([*command, "-o", folder / "libcuda.so.1", _HERE / "driver.c"], check=True)
    # One library under two names, so that both APIs share their state.
    (folder / "libcudart.so.13").unlink(missing_ok=True)
    (folder / "libcudart.so.13").symlink_to("libcuda.so.1")


def emulated(source: str, arch: str = "sm_90") -> bytes:
    """Compiles CUDA C to an image for the stand-in's cuModuleLoadData, or raises RuntimeError."""
    # TVM declares each kernel before it defines it.
    bounds = {name: bound or 1024 for bound, name in _KERNEL.findall(source)}
    for pattern, replacement in _REWRITES:
        source = re.sub(pattern, replacement, source)
    source = _ASM.sub(_as_call, source)
    source += "".join(f"\nEXPORT_KERNEL({name}, {bound})" for name, bound in bounds.items())

    command = ["g++", "-std=gnu++17", "-O1", "-march=native", "-w", "-pipe", "-fmax-errors=5"]
    command += ["-shared", "-fPIC", "-s", "-nostdlib", "-fvisibility=hidden", "-Wl,-z,defs"]
    command += ["-fno-exceptions", "-fno-math-errno", "-fwrapv", "-fstack-clash-protection"]
    command += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    command += [f"-D__CUDA_ARCH__={arch.removeprefix('sm_')}0"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernels.so"
        command += ["-include", _HERE / "kernel.h", "-x", "c++", "-", "-o", library]
        command += ["-lm", "-lc", "-lgcc"]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"The CUDA source does not compile for the CPU:\n{result.stderr}")
        code = library.read_bytes()
    return struct.pack("=8sQ", b"FAKECUDA", len(code)) + code

"""Puts CUDA binaries where TVM's runtime looks for them.

A TVM library carries its device code, and the Relax program, as a serialised tree of modules. On
a host without a driver TVM leaves CUDA source in that tree, and cannot read the tree back. So the
source is compiled here, and kernels that were built apart are joined here.
"""

import io
import os
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tvm

from trimfleet.compiler.gpu import nvrtc

TREE = "modules.bin"
_LIBRARY, _CUDA = b"_lib", b"cuda"
_DEVICE_FUNCTIONS = Path(__file__).with_name("device.cuh").read_text()

# With a driver TVM would compile by itself, by other rules than on the hosts without one.
os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"


@dataclass
class Module:
    """One of TVM's runtime modules, serialised. `imports` are the places of others."""

    kind: bytes
    data: bytes = b""
    imports: list[int] = field(default_factory=list)


class _Reader(io.BytesIO):
    def number(self) -> int:
        return int.from_bytes(self.read(8), "little")

    def numbers(self) -> list[int]:
        return [self.number() for _ in range(self.number())]

    def string(self, item_bytes: int = 1) -> bytes:
        return self.read(item_bytes * self.number())


def _numbers(values: Sequence[int]) -> bytes:
    return struct.pack(f"<{1 + len(values)}Q", len(values), *values)


def _string(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def decode(tree: bytes) -> list[Module]:
    reader = _Reader(tree[8:])
    ends, imports = reader.numbers(), reader.numbers()
    modules = []
    for start, end in zip(ends, ends[1:], strict=False):
        kind = reader.string()
        modules.append(
            Module(kind, b"" if kind == _LIBRARY else reader.string(), imports[start:end])
        )
    return modules


def encode(modules: Sequence[Module]) -> bytes:
    ends, imports, parts = [0], [], []
    for module in modules:
        imports += module.imports
        ends.append(len(imports))
        parts.append(_string(module.kind))
        if module.kind != _LIBRARY:
            parts.append(_string(module.data))
    return _string(_numbers(ends) + _numbers(imports) + b"".join(parts))


def split_cuda(data: bytes) -> tuple[bytes, bytes]:
    """A CUDA module is its format's name, a table of its kernels, and the code: the last two."""
    reader = _Reader(data)
    reader.string()
    table_at = reader.tell()
    for _ in range(reader.number()):
        reader.string(), reader.string(), reader.string(4)  # Key, name and argument types.
        for _ in range(reader.number()):  # Launch parameters.
            reader.string()
        reader.string(4)  # A tag for each argument.
    return data[table_at : reader.tell()], reader.string()


def compiled_tree(root: Any, arch: str) -> tuple[bytes, dict[str, int]]:
    """The tree of a TVM module with its CUDA compiled, and what ptxas said of that."""
    modules = decode(
        tvm.get_global_func("runtime.ModulePackImportsToTensor")(root).numpy().tobytes()
    )
    resources: dict[str, int] = {}
    for module in cuda_modules(modules):
        table, source = split_cuda(module.data)
        cubin = nvrtc.compile_cubin(_DEVICE_FUNCTIONS + source.decode(), arch)
        module.data, resources = _string(b"cubin") + table + _string(cubin.code), cubin.resources
    return encode(modules), resources


def cuda_modules(modules: Iterable[Module]) -> list[Module]:
    return [module for module in modules if module.kind == _CUDA]


def joined(tree: bytes, others: Iterable[bytes]) -> bytes:
    """`tree` with the others' CUDA modules added to its library's imports."""
    modules = decode(tree)
    library = next(module for module in modules if module.kind == _LIBRARY)
    for other in others:
        for module in cuda_modules(decode(other)):
            library.imports.append(len(modules))
            modules.append(module)
    return encode(modules)


def as_source(tree: bytes, folder: Path) -> Path:
    """Writes a file that the C compiler turns into the symbol that holds the tree."""
    (folder / TREE).write_bytes(tree)
    quoted = "".join(f"\\{byte:03o}" for byte in os.fsencode((folder / TREE).absolute()))
    lines = (
        '.section .note.GNU-stack,"",%progbits',
        ".section .rodata",
        ".balign 16",
        ".globl __tvm_ffi__library_bin",
        "__tvm_ffi__library_bin:",
        f'.incbin "{quoted}"',
    )
    (folder / "modules.s").write_text("\n".join(lines) + "\n")
    return folder / "modules.s"

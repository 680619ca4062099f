"""Writes the files of a native model: its plans as C, its weights, and their checksums."""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import tvm

from trimfleet.compiler.graph.importer import symbol_for_tvm
from trimfleet.compiler.live.formulas import high, is_live, low
from trimfleet.compiler.live.inputs import Live
from trimfleet.compiler.live.sizing import FIRST_SYMBOL, Sizing
from trimfleet.compiler.live.text import text_of
from trimfleet.compiler.plan.execution_plan import ExecutionPlan, Operand
from trimfleet.core.manifest import ELEMENT_TYPES, WEIGHTS_OFFSET, WHOLE, Port
from trimfleet.runtime.tensors import Array, aligned_size

_NPY_MAGIC = np.lib.format.magic(1, 0)
_TRAILER_MAGIC = b"trimfleet.sums1"
_FOR_OLDER_LIBRARIES = "const struct plan *trimfleet_plan_1(void) { return trimfleet_plan_2(); }"


def _string(text: str) -> str:
    """Every byte is escaped, since names are users' text."""
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode()) + '"'


def _array(element: str, items: Iterable[object]) -> str:
    """C allows no empty array, so each ends in a zero."""
    return f"(const {element}[]){{{''.join(f'{item}, ' for item in items)}0}}"


def _port(port: Port) -> str:
    size = math.prod(port.shape) * tvm.DataType(port.dtype).itemsize
    described = (_string(port.name), ELEMENT_TYPES[port.dtype], len(port.shape))
    return "{{{}, {}, {}, {}, {}, 0}}".format(*described, _array("int64_t", port.shape), size)


def _struct(*members: object) -> str:
    return f"{{{', '.join(map(str, members))}}}"


def _sizing(sizing: Sizing, live: Live) -> str:
    axes = (
        _struct(_string(text_of(n, live.names)) if is_live(n) else 0, low(n), high(n))
        for shape in live.inputs
        for n in shape
    )
    requirements = (_struct(value, _string(said)) for value, said in sizing.requirements)
    return f"""&(const struct sizing){{
        .value_count = {FIRST_SYMBOL + len(live.symbols) + len(sizing.steps)},
        .ports = {_array("size_t", sizing.ports)},
        .axes = {_array("struct axis", axes)},
        .symbol_count = {len(live.symbols)},
        .symbols = {_array("size_t", live.places)},
        .steps = {_array("struct step", (_struct(*step) for step in sizing.steps))},
        .requirements = {_array("struct requirement", requirements)},
        .arena = {sizing.arena},
    }}"""


def plan_source(
    name: str,
    plan: ExecutionPlan,
    ports: tuple[Sequence[Port], Sequence[Port]],
    weight_offsets: Sequence[int],
    weight_bytes: int,
    threads: int,
    flags: Sequence[str],
    live: Live | None = None,
) -> str:
    """The plan as runtime/c/plan.h declares it. `ports` are the inputs and the outputs."""

    def operand(at: Operand) -> str:
        bases = {"arena": "ARENA", "weight": "WEIGHTS", "values": "VALUES"}
        offset = at.offset + (weight_offsets[at.index] if at.base == "weight" else 0)
        return _struct(bases.get(at.base, f"FIRST_PORT + {at.index}"), offset, at.further, at.shape)

    calls = (
        f"\n{{__tvm_ffi_{call.symbol}, {len(call.operands)}, "
        f"{_array('struct operand', map(operand, call.operands))}, {call.unless}}}"
        for call in plan.calls
    )
    kernels = sorted({call.symbol for call in plan.calls})
    return f"""
{"".join(f"kernel_function __tvm_ffi_{symbol};" for symbol in kernels)}
static const struct plan {name} = {{
    .input_count = {len(ports[0])},
    .output_count = {len(ports[1])},
    .ports = {_array("trimfleet_tensor", map(_port, (*ports[0], *ports[1])))},
    .weight_bytes = {weight_bytes},
    .call_count = {len(plan.calls)},
    .call_names = {_array("char *const", (_string(call.name) for call in plan.calls))},
    .calls = {_array("struct call", calls)},
    .arena_bytes = {plan.arena_bytes},
    .threads = {threads},
    .cpu_flags = {_array("char *const", map(_string, flags))},
    .name = {_string(name)},
    .sizing = {_sizing(plan.sizing, live) if plan.sizing and live else 0},
}};
int __tvm_ffi_{symbol_for_tvm(name)}(void *unused, const struct any *args, int count, void *out) {{
    static _Atomic(struct engine *) kept;
    return trimfleet_run_for_tvm(&{name}, &kept, args);
}}
"""


def library_source(plans: Mapping[str, str], domain: str, *, ranged: bool) -> str:
    """From each `plan_source` by its name. ONNX Runtime runs them as operators of `domain`."""
    return f"""#include "plan.h"
{"".join(plans.values())}
static const struct plan *const plans[] = {{{"".join(f"&{name}, " for name in plans)}0}};
const struct plan *trimfleet_plan_2(void) {{ return {f"&{WHOLE}" if WHOLE in plans else 0}; }}
{"" if ranged else _FOR_OLDER_LIBRARIES}
const struct plan *trimfleet_entry_1(size_t number) {{ return plans[number]; }}
void *RegisterCustomOps(void *options, const void *api) {{
    return trimfleet_register_operators(plans, {_string(domain)}, options, api);
}}
"""


def padded(array: Array) -> Iterable[memoryview | bytes]:
    """An array's bytes, then the zeros that align what follows it."""
    yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    yield bytes(aligned_size(array.nbytes) - array.nbytes)


def write_weights(path: Path, arrays: Iterable[Array], size: int) -> None:
    """An .npz file with one array of bytes, whose header is padded so that it begins on a page."""
    with (
        path.open("wb") as file,
        zipfile.ZipFile(file, "w") as archive,
        archive.open(zipfile.ZipInfo("weights.npy"), "w", force_zip64=True) as member,
    ):
        room = WEIGHTS_OFFSET - file.tell() - len(_NPY_MAGIC) - 2
        header = repr({"descr": "|u1", "fortran_order": False, "shape": (size,)})
        member.write(_NPY_MAGIC + struct.pack("<H", room) + header.ljust(room - 1).encode() + b"\n")
        for array in arrays:
            member.writelines(padded(array))


def append_checksums(library: Path, weights: Path) -> None:
    """The trailer that runtime/c/folder.c reads. With it, C needs no manifest."""
    weights_crc = zlib.crc32(np.memmap(weights, mode="r").data)
    trailer = struct.pack("<16sQI", _TRAILER_MAGIC, weights.stat().st_size, weights_crc)
    image = library.read_bytes() + trailer
    library.write_bytes(image + struct.pack("<I", zlib.crc32(image)))

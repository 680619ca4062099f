"""Puts several kernels of one workload into a library, for a server to choose between."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trimfleet.compiler.build import packings_of, resolve, symbol_of
from trimfleet.compiler.lowered import Lowered
from trimfleet.compiler.plan.execution_plan import ExecutionPlan
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Workload
from trimfleet.core.space import Candidate

_PREFIX = "__tvm_ffi_"


@dataclass(frozen=True)
class OtherKernel:
    """A kernel that may run in the place of the chosen one: its candidate and its object file."""

    candidate: Candidate
    path: Path


def can_stand_in(workload: Workload, other: Candidate, chosen: Candidate, target: Target) -> bool:
    """Whether it reads the same packed weights as the chosen one, and multiplies in its type."""
    ours, theirs = (
        (packings_of(workload, each, target), resolve(workload, each, target)[0].precision)
        for each in (other, chosen)
    )
    return ours == theirs


def _by_workload(kernels: Iterable[OtherKernel]) -> dict[str, list[OtherKernel]]:
    """Each workload's, in their order. The first of a list is version 1."""
    grouped = defaultdict(list)
    for kernel in kernels:
        grouped[kernel.candidate.workload].append(kernel)
    return dict(grouped)


def _name(symbol: str, version: int) -> str:
    """As long as the name that it replaces, so that nothing moves in an object file."""
    return f"version{version:02}_{symbol}"


def _renamed(kernel: Path, symbol: str, version: int, scratch: Path) -> Path:
    """A copy of the object file under the version's name. Every candidate is built under one."""
    name = _name(symbol, version)
    image = kernel.read_bytes().replace(f"{_PREFIX}{symbol}\0".encode(), f"{name}\0".encode())
    (path := scratch / f"{name}.o").write_bytes(image)
    return path


def _table_source(plan: ExecutionPlan, counts: Mapping[str, int]) -> str:
    """`trimfleet_version_1` of runtime/c/plan.h."""
    names = {symbol: [_name(symbol, n + 1) for n in range(counts[symbol])] for symbol in counts}
    declared = "".join(f"kernel_function {name};\n" for each in names.values() for name in each)
    rows = ",\n".join(f"{{{', '.join(names.get(call.symbol, ['0']))}}}" for call in plan.calls)
    calls, most = len(plan.calls), max(counts.values())
    return f"""#include "plan.h"
{declared}
static kernel_function *const versions[{calls}][{most}] = {{{rows}}};
kernel_function *trimfleet_version_1(size_t call, int version) {{
    return call < {calls} && version >= 1 && version <= {most} ? versions[call][version - 1] : 0;
}}
"""


def files_to_link(
    lowered: Lowered,
    chosen: Mapping[str, Candidate],
    kernels: Sequence[OtherKernel],
    target: Target,
    scratch: Path,
) -> list[Path]:
    """Writes what a library needs for these kernels, beside each workload's `chosen` one."""
    if not kernels:
        return []
    if lowered.plan is None:
        raise ValueError("only a plan of the whole model can have versions")
    objects: list[Path] = []
    counts: dict[str, int] = {}
    for digest, others in _by_workload(kernels).items():
        workload, own = lowered.workloads[digest], chosen[digest]
        symbol = symbol_of(workload)
        counts[symbol] = len(others)
        for version, other in enumerate(others, 1):
            if not can_stand_in(workload, other.candidate, own, target):
                raise ValueError(f"{other.candidate.key} needs other weights than {own.key}")
            objects.append(_renamed(other.path, symbol, version, scratch))
    table = scratch / "versions.c"
    table.write_text(_table_source(lowered.plan, counts))
    return [*objects, table]

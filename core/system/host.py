"""What this process may use of this machine. Standard library only: the runtime needs it."""

import functools
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from trimfleet.core.errors import BadInputError

SYSFS_CPU = Path("/sys/devices/system/cpu")


@dataclass(frozen=True)
class InstructionSet:
    """A level of CPU features that kernels are compiled for.

    `flags` are spelt as in /proc/cpuinfo; `lanes` counts float32 values in a register.
    """

    machine: str
    lanes: int
    registers: int
    flags: frozenset[str]


_V2 = frozenset({"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"})
_V3 = _V2 | {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# Levels rather than exact CPU models, so that a tuned model loads on any vendor's CPU of its
# level, and a hypervisor that masks a feature cannot mislead the compiler. Best first.
INSTRUCTION_SETS = {
    "x86-64-v4": InstructionSet("x86_64", 16, 32, _V4),
    "x86-64-v3": InstructionSet("x86_64", 8, 16, _V3),
    "x86-64-v2": InstructionSet("x86_64", 4, 16, _V2),
    "x86-64": InstructionSet("x86_64", 4, 16, frozenset({"sse2"})),
    "armv8-a": InstructionSet("aarch64", 4, 32, frozenset({"asimd"})),
}
EXTENSIONS = {
    "avx512_vnni": "avx512vnni",
    "avx512_bf16": "avx512bf16",
    "avx_vnni": "avxvnni",
    "asimddp": "dotprod",
}
"""The flags for narrow types, which belong to no level, with their names in LLVM."""


def baseline_of(isa: str) -> str:
    """The level that every CPU of the same kind has, for code whose speed does not matter."""
    machine = INSTRUCTION_SETS[isa].machine
    return [name for name, each in INSTRUCTION_SETS.items() if each.machine == machine][-1]


def cpu_info() -> dict[str, str]:
    """The first processor's entry in /proc/cpuinfo."""
    first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def cpu_model() -> str:
    """The processor's name with its family and model numbers.

    Virtual machines often give one name to several generations, so the name alone would not do.
    """
    info = cpu_info()
    numbers = (info.get(key) for key in ("cpu family", "model", "CPU implementer", "CPU part"))
    return " ".join([info.get("model name", "Arm").split("@")[0].strip(), *filter(None, numbers)])


@functools.lru_cache(1024)
def class_prefix(model: str) -> str:
    """How a device class names this processor or GPU."""
    name = re.sub(r"\((r|tm)\)|cpu|processor|@.*", "", model.lower())
    return "-".join(re.findall("[a-z0-9]+", name))


def cpu_flags() -> frozenset[str]:
    info = cpu_info()
    return frozenset(info.get("flags", info.get("Features", "")).split())


def _quota_in(folder: Path) -> float:
    try:
        if (folder / "cpu.max").exists():
            quota, period = (folder / "cpu.max").read_text().split()
        else:
            quota = (folder / "cpu.cfs_quota_us").read_text().strip()
            period = (folder / "cpu.cfs_period_us").read_text()
    except OSError:
        return math.inf
    return math.inf if quota in ("max", "-1") else int(quota) / int(period)


def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest limit, in cores, of this process's control group and those above it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return math.inf
    quotas = [math.inf]
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            inside = Path(group.lstrip("/"))
            mount = root / "sys/fs/cgroup" / controllers
            quotas += [_quota_in(mount / folder) for folder in (inside, *inside.parents)]
    return min(quotas)


def usable_threads() -> int:
    """How many threads the affinity and the CPU quota allow.

    A fractional quota rounds down: pool threads spin, and a throttled one stalls the rest.
    """
    return max(1, int(min(len(os.sched_getaffinity(0)), cpu_quota())))


def ensure_home() -> None:
    """Gives a user without a home folder the root, as Docker does. TVM cannot load without one.

    It is not a temporary folder, since TVM unpickles what it finds in the home's cache.
    """
    try:
        Path.home()
    except RuntimeError:
        os.environ["HOME"] = "/"


def default_state() -> Path:
    base = Path(os.environ.get("XDG_STATE_HOME", ""))
    if base.is_absolute():
        return base / "trimfleet"
    try:
        return Path.home() / ".local/state/trimfleet"
    except RuntimeError:
        raise BadInputError(
            f"user id {os.getuid()} has no home folder to keep the state in. Give --state, or set "
            "HOME or XDG_STATE_HOME."
        ) from None

"""Finds out what this host's processor is, without a compiler."""

import functools
import importlib.metadata
import os
import platform
from typing import TYPE_CHECKING

from trimfleet.agent.gpus import Card
from trimfleet.core.device import Cpu, Device
from trimfleet.core.errors import BadInputError, UnsuitableHostError
from trimfleet.core.system import host
from trimfleet.core.system.host import SYSFS_CPU
from trimfleet.core.text.units import parse_bytes, parse_cores
from trimfleet.core.text.user_text import listed

if TYPE_CHECKING:  # It imports gRPC, which the fork server does without.
    from trimfleet.agent.config import AgentConfig

# For hosts that do not describe their caches. Only starts depend on these.
_TYPICAL_CACHES = {1: 32 * 2**10, 2: 512 * 2**10, 3: 0}


def _caches(core: int) -> dict[int, int]:
    sizes = dict(_TYPICAL_CACHES)
    for cache in SYSFS_CPU.glob(f"cpu{core}/cache/index*"):
        try:
            if (cache / "type").read_text().strip() != "Instruction":
                sizes[int((cache / "level").read_text())] = parse_bytes(
                    (cache / "size").read_text()
                )
        except (OSError, ValueError):
            continue
    return sizes


def _physical(core: int) -> int:
    """The lowest number among the threads of the core's physical core."""
    try:
        return parse_cores((SYSFS_CPU / f"cpu{core}/topology/thread_siblings_list").read_text())[0]
    except OSError:
        return core


def _shares_a_core(cores: tuple[int, ...]) -> bool:
    return len(set(map(_physical, cores))) < len(cores)


def _instruction_set(wanted: str) -> str:
    flags, machine = host.cpu_flags(), platform.machine()
    sets = host.INSTRUCTION_SETS.items()
    usable = [name for name, isa in sets if isa.machine == machine and isa.flags <= flags]
    if not usable:
        raise UnsuitableHostError(f"trimfleet tunes for x86-64 and 64-bit Arm, not {machine}")
    if wanted and wanted not in usable:
        raise BadInputError(f"`isa` is {wanted!r}, but this host runs only {', '.join(usable)}")
    return wanted or usable[0]


def _extensions(isa: str, wanted: tuple[str, ...] | None) -> tuple[str, ...]:
    """An agent that is given a level builds for any CPU of it, so it assumes no extension."""
    usable = tuple(flag for flag in host.EXTENSIONS if flag in host.cpu_flags())
    if wanted is None:
        return () if isa else usable
    if lacking := [flag for flag in wanted if flag not in usable]:
        has = f"only {', '.join(usable)}" if usable else "none"
        raise BadInputError(f"`extensions` has {lacking[0]!r}, but this host has {has}")
    return tuple(flag for flag in usable if flag in wanted)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "none"


def discover_cpu(
    cores: tuple[int, ...] = (),
    number: int = 0,
    isa: str = "",
    extensions: tuple[str, ...] | None = None,
) -> Device:
    """One device of these cores; by default, of all that this process may use."""
    cores, model = cores or tuple(sorted(os.sched_getaffinity(0))), host.cpu_model()
    caches = _caches(cores[0])
    cpu = Cpu(model, _instruction_set(isa), caches[1], caches[2], caches[3], _shares_a_core(cores))
    # The number rises when all kernels change, since earlier timings then belong to another class.
    compiler = f"tvm {_version('apache-tvm')}, native runtime 2"
    threads, flags = min(len(cores), host.usable_threads()), _extensions(isa, extensions)
    return Device(f"cpu{number}", cpu, cores, threads, compiler, extensions=flags)


@functools.cache
def gpu_compiler() -> str:
    return f"tvm {_version('apache-tvm')}, nvrtc {_version('nvidia-cuda-nvrtc')}"


def gpu_device(card: Card, cores: tuple[int, ...]) -> Device:
    """All of the agent's cores build for it."""
    return Device(card.uuid, discover_cpu(cores).cpu, cores, 1, gpu_compiler(), card.gpu)


def build_cores(cores: tuple[int, ...], gpus: int) -> tuple[int, ...]:
    """Those that builds for a GPU may use. The rest stay free for the children that time kernels.

    Each GPU gets a physical core, up to half of them all, so a host with one core keeps none free.
    """
    physical = sorted(set(map(_physical, cores)))
    kept = physical[: len(physical) - min(gpus, len(physical) // 2)]
    return tuple(core for core in cores if _physical(core) in kept)


def configured_devices(config: "AgentConfig") -> list[Device]:
    """Equal shares of the cores, with the threads of a physical core kept together."""
    allowed = os.sched_getaffinity(0)
    cores = sorted(config.cores or allowed, key=lambda core: (_physical(core), core))
    if missing := sorted(set(cores) - allowed):
        raise BadInputError(
            f"`cores` has [{listed(missing, 8)}], but this process may use only {sorted(allowed)}"
        )
    size, left = divmod(len(cores), config.devices)
    if left:
        raise BadInputError(
            f"`devices` is {config.devices}, which does not divide {len(cores)} cores. Devices "
            "get equal shares, so change `devices` or `cores`."
        )
    shares = (sorted(cores[n * size : (n + 1) * size]) for n in range(config.devices))
    return [
        discover_cpu(tuple(share), number, config.isa, config.extensions)
        for number, share in enumerate(shares)
    ]

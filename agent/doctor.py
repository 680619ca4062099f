"""Examines this host as an agent would use it, and says how to mend what is lacking."""

import asyncio
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from msgspec import Struct

from trimfleet.agent.cache import Cache
from trimfleet.agent.config import AgentConfig
from trimfleet.agent.description import Describer
from trimfleet.agent.executors.host import Executors, Hardware
from trimfleet.agent.meters.accountant import BaseAccountant
from trimfleet.agent.workers import cuda_provider
from trimfleet.agent.workers.client import Workers
from trimfleet.agent.workers.environment import child_environment
from trimfleet.core.cost import EnergySource
from trimfleet.core.errors import TrimfleetError
from trimfleet.core.system.host import default_state
from trimfleet.core.text.units import format_bytes
from trimfleet.daemons.lifecycle import own_credentials
from trimfleet.transport.identity import Role

_LANDLOCK = "use Linux 5.13 or later with `landlock` in the kernel's lsm= list"
_SECCOMP = "use a kernel, and a container profile, that allow seccomp filters"
_CUDA_START_S = 120
_ONLY_SANDBOXED = (
    "the driver works, but not in an agent's sandbox. That cannot create device files, so run "
    "`nvidia-modprobe -u -c=0` as root. It also drops LD_PRELOAD, so use LD_LIBRARY_PATH instead"
)
_RESTRAINTS = {
    "no_network": ("child processes have no network", _SECCOMP),
    "no_processes": ("child processes cannot start other processes", _SECCOMP),
    "no_keys": (
        "child processes cannot read the TLS key",
        f"{_LANDLOCK}; keep the key outside /usr and Python's folders",
    ),
    "no_state": (
        "child processes cannot read the state folder",
        f"{_LANDLOCK}; keep the state outside /usr and Python's folders",
    ),
    "no_writes_outside": ("child processes write only to their scratch folder", _LANDLOCK),
    "file_size": (
        "child processes write files of limited size",
        "use a container profile that allows setrlimit",
    ),
    "clean_environment": (
        "child processes get a clean environment",
        "start Python without a wrapper that sets variables",
    ),
}


class Finding(Struct, frozen=True):
    """The result of one of the doctor's checks. The agent works without what is not `required`."""

    area: str
    check: str
    ok: bool
    detail: str = ""
    fix: str = ""
    required: bool = False


def _energy(name: str, accountant: BaseAccountant, fix: str) -> Finding:
    source = accountant.source
    estimate = "; an estimate is configured" if source is EnergySource.ESTIMATED else ""
    measured = source is EnergySource.MEASURED
    fix = fix if source is EnergySource.ABSENT else ""
    return Finding("meter", f"{name} energy", measured, accountant.note + estimate, fix)


async def _gpus(executors: Executors) -> list[Finding]:
    findings = [
        Finding("run", "GPUs", False, problem) for problem in executors.hardware.gpus.problems
    ]
    for executor in executors.gpus:
        problem, device = await executor.check(), executor.device
        findings += [
            Finding("run", device.id, not problem, problem or device.device_class()),
            _energy(device.id, executor.accountant, "set `watts_per_gpu` for an estimate"),
        ]
    if executors.gpus:
        problem = await asyncio.to_thread(cuda_provider.problem)
        fix = f"to compare tuned models with it, {cuda_provider.FIX}" if problem else ""
        findings.append(Finding("run", "ONNX Runtime's CUDA provider", not problem, problem, fix))
    return findings


def _cuda_problem(uuid: str, folder: Path, *, sandboxed: bool) -> str:
    command = [sys.executable, "-P", "-m", "trimfleet.agent.workers.cuda_start"]
    environment = child_environment() if sandboxed else dict(os.environ)
    try:
        done = subprocess.run(
            [*command, "sandboxed" if sandboxed else "bare"],
            cwd=folder,
            env=environment | {"CUDA_VISIBLE_DEVICES": uuid},
            capture_output=True,
            errors="replace",
            timeout=_CUDA_START_S,
        )
    except subprocess.TimeoutExpired:
        return f"CUDA did not start within {_CUDA_START_S} s"
    if done.returncode == 0:
        return ""
    last_words = done.stderr.strip().rpartition("\n")[2]
    ending = f"the test process ended with status {done.returncode}. {last_words}"
    return done.stdout.strip() or ending.strip()


async def cuda_findings(uuid: str, folder: Path) -> list[Finding]:
    """Starts CUDA in both ways, which tells a fault of the driver from one of the sandbox."""
    # The sandbox goes first, since a start outside it may make device files that it lacked.
    sandboxed = await asyncio.to_thread(_cuda_problem, uuid, folder, sandboxed=True)
    bare = await asyncio.to_thread(_cuda_problem, uuid, folder, sandboxed=False)
    fix = _ONLY_SANDBOXED if sandboxed and not bare else ""
    return [
        Finding("run", f"CUDA on {uuid}, without the sandbox", not bare, bare),
        Finding("run", f"CUDA on {uuid}, in the sandbox", not sandboxed, sandboxed, fix),
    ]


def _tls(config: AgentConfig) -> Finding:
    try:
        credentials = own_credentials(config, Role.AGENT)
    except TrimfleetError as error:
        return Finding(
            "serve", "TLS", False, str(error), "see `trimfleet certs --help`", required=True
        )
    if credentials is None:
        fix = "to serve other hosts, issue a certificate with `trimfleet certs`"
        return Finding("serve", "TLS", False, "not set up: loopback and Unix sockets only", fix)
    warning = credentials.expiry_warning()
    left = f"{credentials.identity}, for {credentials.identity.days_left:.0f} more days"
    return Finding("serve", "TLS", not warning, warning or left)


def _state(config: AgentConfig) -> tuple[Finding, Path | None]:
    state = (config.state or default_state()).absolute()
    nearest = next(path for path in (state, *state.parents) if os.path.exists(path))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    detail = f"{state}, with {format_bytes(shutil.disk_usage(nearest).free)} free"
    fix = "" if writable else "give a --state that this user can write to"
    finding = Finding("serve", "state folder", writable, detail, fix, required=True)
    return finding, nearest if writable else None


async def examine(config: AgentConfig) -> list[Finding]:
    """Works in a temporary folder beside the state, so a running agent is not disturbed."""
    hardware, (state, beside) = Hardware(config), _state(config)
    with tempfile.TemporaryDirectory(dir=beside) as folder:
        cache, secret = Cache(Path(folder, "cache"), config.cache), Path(folder, "lock")
        secret.touch()
        async with Workers(cache.scratch, config.memory) as workers:
            executors = Executors(hardware, workers, cache, lambda *_: None)
            watching = asyncio.create_task(executors.keep_watch())
            found = await Describer(executors, workers, secret).describe()
            gpus = await _gpus(executors)
            watching.cancel()
        # Now that the children have gone: a GPU may allow only one context.
        starts = (cuda_findings(card.uuid, Path(folder)) for card in hardware.gpus.cards)
        gpus += [finding for pair in await asyncio.gather(*starts) for finding in pair]
    worked = f"{found.versions.compiler}: a kernel was compiled, linked, run and checked"
    findings = [
        Finding(
            "build",
            "compiler and linker",
            not found.problem,
            found.problem or worked,
            required=True,
        )
    ]
    for device in hardware.cpus:
        detail = f"{device.device_class()} on cores {','.join(map(str, device.cores))}"
        detail += f", with {', '.join(device.extensions) or 'no extensions for narrow types'}"
        findings.append(Finding("run", device.id, not found.problem, detail, required=True))
    findings += [
        Finding("meter", "time and CPU time", True, f"Linux {platform.release()}"),
        _energy("CPU", executors.accountant, executors.accountant.rapl.fix),
        *gpus,
    ]
    for name, holds in found.isolation.items():
        check, fix = _RESTRAINTS[name]
        findings.append(Finding("isolate", check, holds, fix="" if holds else fix))
    return [*findings, state, _tls(config)]

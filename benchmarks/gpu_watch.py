"""How well an agent watches its GPUs, on the stand-in for NVML: energy, and the event loop.

Targets: a window's energy is within 3% at the 95th percentile, and the event loop stalls under
10 ms with eight busy GPUs and 2,000 processes on the host.
"""

import asyncio
import contextlib
import ctypes
import itertools
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import psutil
import pynvml

from benchmarks.harness import Figures, report, run_cases
from support import gpus, stepping
from trimfleet.agent.cache import Cache
from trimfleet.agent.config import AgentConfig
from trimfleet.agent.executors.host import Executors, Hardware
from trimfleet.agent.gpus import find_cards
from trimfleet.agent.meters.counter_steps import CounterSteps, Reading
from trimfleet.agent.meters.gpu_watch import LOOK_EVERY_S, WatchedGpu, keep_watching
from trimfleet.agent.meters.ledger import Ledger
from trimfleet.agent.neighbours import watch_neighbours
from trimfleet.agent.workers.client import Workers
from trimfleet.agent.workers.steps import GPU_ENERGY_WINDOW_S, Calibrate
from trimfleet.core.trial import Limits

_GPUS, _PROCESSES = 8, 2000
_SIMULATED_TRIALS, _LIVE_TRIALS = 1000, 6
_WATCHED_S, _TICK_S = 10.0, 0.001
_SHORT_WINDOW_S = 0.4
Windows = Sequence[tuple[float, float, float]]


def _by_steps(windows: Windows, readings: Iterable[Reading]) -> list[float | None]:
    """Each window's measured power, as a share of the true one."""
    counter = CounterSteps()
    for reading in readings:
        counter.add(reading)
    found = ((counter.watts(began, ended), true) for began, ended, true in windows)
    return [watts and watts / true for watts, true in found]


def _by_samples(windows: Windows, readings: Iterable[Reading]) -> list[float | None]:
    """The same from plain samples, as a CPU's smooth counter is read."""
    ledger = Ledger()
    for before, reading in itertools.pairwise(readings):
        ledger.add(before.ended, reading.ended, reading.ended - before.ended, reading.joules)
    found = ((ledger.watts(began, ended, 1, 1), true) for began, ended, true in windows)
    return [watts and watts / true for watts, true in found]


def _errors(shares: Sequence[float | None], window_s: float) -> Figures:
    errors = [100 * abs(share - 1) for share in shares if share]
    median, tail = map(float, np.percentile(errors, [50, 95]))
    counts = {"window_s": window_s, "windows": len(shares), "absent": len(shares) - len(errors)}
    return counts | {"median_error_%": median, "p95_error_%": tail}


def _simulated(late: str) -> Figures:
    shares = []
    for seed in range(_SIMULATED_TRIALS):
        shares += _by_steps(*stepping.simulated_trial(seed, GPU_ENERGY_WINDOW_S, late=late))
    return _errors(shares, GPU_ENERGY_WINDOW_S)


def _sampled(window_s: float) -> Figures:
    shares = []
    for seed in range(_SIMULATED_TRIALS):
        trial = stepping.simulated_trial(seed, window_s, late="reader", read_every_s=LOOK_EVERY_S)
        shares += _by_samples(*trial)
    return _errors(shares, window_s)


async def _through_nvml(folder: Path) -> Figures:
    """All GPUs are metered at once, each in trials of its own."""
    draws, schedules, readings = random.Random(0), [], [list[Reading]() for _ in range(_GPUS)]
    trial_s = 4 * GPU_ENERGY_WINDOW_S + 0.5
    for index in range(_GPUS):
        first = time.monotonic() + draws.uniform(1, 2)
        starts = (first + trial * trial_s for trial in range(_LIVE_TRIALS))
        windows = [w for at in starts for w in stepping.turns(draws, at, GPU_ENERGY_WINDOW_S)]
        schedules.append(windows)
        gpus.put_windows(folder, index, windows)
    watched = [WatchedGpu(card) for card in find_cards().cards]
    with contextlib.ExitStack() as stack:
        for gpu, own in zip(watched, readings, strict=True):
            gpu.listeners.append(lambda look, own=own: own.extend(look.readings))  # type: ignore[misc]
            stack.enter_context(gpu.read_closely())
        stack.callback(asyncio.create_task(keep_watching(watched)).cancel)
        await asyncio.sleep(_LIVE_TRIALS * trial_s + 2)
    shares = itertools.chain.from_iterable(map(_by_steps, schedules, readings))
    return _errors(list(shares), GPU_ENERGY_WINDOW_S)


@contextlib.contextmanager
def _crowded_host() -> Iterator[None]:
    """The processes are one shell's children, and end when it finds its input closed."""
    script = f"exec 3<&0; for _ in $(seq {_PROCESSES}); do read -r _ <&3 & done; echo; wait"
    # The subshell orphans them, so that they do not count as the agent's own.
    with subprocess.Popen(
        ["sh", "-c", f"exec 4<&0; (exec <&4; {script}) &"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as shell:
        assert shell.stdin and shell.stdout
        shell.stdout.readline()
        yield
        shell.stdin.close()
        shell.stdout.read()


async def _stalls_ms() -> tuple[list[float], list[float]]:
    """For each tick, how late it came, and how long the loop itself had computed meanwhile.

    A busy host adds to the first, but not to the second.
    """
    stalls, computing, end = [], [], time.monotonic() + _WATCHED_S
    while (before := time.monotonic()) < end:
        cpu_before = time.thread_time()
        await asyncio.sleep(_TICK_S)
        stalls.append(1e3 * (time.monotonic() - before - _TICK_S))
        computing.append(1e3 * (time.thread_time() - cpu_before))
    return stalls, computing


async def _event_loop(folder: Path) -> Figures:
    """Each GPU holds a child, and is metered. The agent also minds its neighbours."""
    config = AgentConfig(listen="unix:bench")
    hardware, cache = Hardware(config), Cache(folder / "cache", config.cache)
    alone, _ = await _stalls_ms()
    async with Workers(cache.scratch, work="support.sleeping_work") as workers:
        reasons: list[str] = []
        executors = Executors(hardware, workers, cache, lambda _, reason: reasons.append(reason))
        step, limits = Calibrate(hardware.cpus[0].cpu, 1), Limits(timeout_s=600)
        uuids = [card.uuid for card in hardware.gpus.cards]
        chores = asyncio.gather(
            executors.keep_watch(),
            watch_neighbours(hardware.cores, lambda _: None),
            *(workers.perform(step, hardware.cores, limits, uuid) for uuid in uuids),
        )
        with contextlib.ExitStack() as stack:
            for gpu in executors.watched:
                stack.enter_context(gpu.read_closely())
            await asyncio.sleep(2)
            stalls, computing = await _stalls_ms()
        busy = sum(map(workers.children_on, uuids))
        chores.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await chores
    began = time.monotonic()
    psutil.Process().children(recursive=True)
    return {
        "one_scan_of_proc_ms": 1e3 * (time.monotonic() - began),
        "busy_gpus": busy,
        "backed_off": len(reasons),
        "processes": len(psutil.pids()),
        "p99_stall_ms": float(np.percentile(stalls, 99)),
        "worst_stall_ms": max(stalls),
        "worst_computing_ms": max(computing),
        "worst_when_idle_ms": max(alone),
    }


def _on_stand_ins(case: str) -> Figures:
    with tempfile.TemporaryDirectory() as name:
        os.environ["FAKE_NVML"], folder = name, Path(name)
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        pynvml.nvmlLib = ctypes.CDLL(str(gpus.build_nvml(folder)))
        for index in range(_GPUS):
            gpus.put_gpu(folder, index, f"GPU-bench{index}", joules=gpus.STEPPING, watts=70)
        if case == "nvml":
            return asyncio.run(_through_nvml(folder))
        with _crowded_host():
            return asyncio.run(_event_loop(folder))


_CASES = {
    "late-reader": lambda: _simulated("reader"),
    "late-driver": lambda: _simulated("driver"),
    "nvml": lambda: _on_stand_ins("nvml"),
    "samples-short": lambda: _sampled(_SHORT_WINDOW_S),
    "samples-long": lambda: _sampled(GPU_ENERGY_WINDOW_S),
    "event-loop": lambda: _on_stand_ins("event-loop"),
}

if __name__ == "__main__":
    results = run_cases("gpu-watch", _CASES, lambda case: _CASES[case]())
    loop = {case: results.pop(case) for case in results.keys() & {"event-loop"}}
    report(results, loop)

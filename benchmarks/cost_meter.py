"""Runs a command and counts what every process under it cost, orphans included."""

import contextlib
import ctypes
import resource
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psutil

from benchmarks.paths import ROOT

PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Cost:
    stdout: str
    wall_s: float
    cpu_s: float
    peak_mib: float


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _tree_mib() -> float:
    """Proportional set size, since forks share most of their pages."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 2**20


@contextlib.contextmanager
def _awaiting_orphans() -> Iterator[None]:
    """Adopts the processes that lose their parent meanwhile, and waits for them at the end.

    Children that this process had before are not waited for: one may be a server that never ends.
    """
    own, prctl = psutil.Process(), ctypes.CDLL(None).prctl
    earlier = set(own.children())
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
        while orphans := set(own.children()) - earlier:
            psutil.wait_procs(orphans)
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0)


def metered(command: Sequence[str], *, watch_memory: bool = False) -> Cost:
    """Sampling memory disturbs the command's own timings, so it is optional."""
    samples, done = [0.0], threading.Event()

    def sample() -> None:
        while watch_memory and not done.wait(0.2):
            samples.append(_tree_mib())

    threading.Thread(target=sample, daemon=True).start()
    cpu_before, start = _children_cpu_s(), time.monotonic()
    with _awaiting_orphans():
        try:
            result = subprocess.run(
                command, check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT
            )
        finally:
            done.set()
        wall_s = time.monotonic() - start
    return Cost(result.stdout, wall_s, _children_cpu_s() - cpu_before, max(samples))

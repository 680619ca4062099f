"""Notices other programs on the cores of an agent that shares its host."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import psutil

_LOOK_EVERY_S = 1.0
# In cores' worth of other work. Between the two the agent stays as it is.
_LOADED, _QUIET = 0.35, 0.2
_LOOKS_TO_LEAVE, _LOOKS_TO_RETURN = 2, 3


@dataclass
class BackOff:
    """Decides whether to give way: after a few loaded looks, and until a few quiet ones."""

    backed_off: bool = False
    _streak: int = 0

    def see(self, foreign_cores: float) -> None:
        contrary = foreign_cores < _QUIET if self.backed_off else foreign_cores > _LOADED
        self._streak = self._streak + 1 if contrary else 0
        if self._streak >= (_LOOKS_TO_RETURN if self.backed_off else _LOOKS_TO_LEAVE):
            self.backed_off, self._streak = not self.backed_off, 0


class Family:
    """Finds this process and its descendants.

    It reads each process's parent only once. Reading thousands at every look would hold up the
    event loop, even from a thread.
    """

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}

    def pids(self) -> set[int]:
        known, self._parents = self._parents, {}
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                self._parents[pid] = known[pid] if pid in known else psutil.Process(pid).ppid()
        family, generation = set[int](), {os.getpid()}
        while generation:
            family |= generation
            children = {pid for pid, parent in self._parents.items() if parent in generation}
            generation = children - family
        return family


def _foreign_seconds(cores: Sequence[int], family: Family) -> float:
    """The cores' busy time, less that of the agent and all its descendants, living or dead."""
    with open("/proc/stat") as file:  # By number: psutil's list skips cores that are offline.
        rows = {name: values for name, *values in map(str.split, file)}
    user, nice, system = (sum(int(rows[f"cpu{core}"][i]) for core in cores) for i in range(3))
    own = 0.0
    for pid in family.pids():
        with contextlib.suppress(psutil.Error):
            own += sum(psutil.Process(pid).cpu_times()[:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK") - own


async def watch_neighbours(cores: Sequence[int], tell: Callable[[str], None]) -> None:
    """Tells why the agent should take no work whenever that changes; "" when it may again."""
    family = Family()
    before = await asyncio.to_thread(_foreign_seconds, cores, family)
    back_off, then = BackOff(), time.monotonic()
    while True:
        await asyncio.sleep(_LOOK_EVERY_S)
        foreign = await asyncio.to_thread(_foreign_seconds, cores, family)
        now, was = time.monotonic(), back_off.backed_off
        load = (foreign - before) / (now - then)
        back_off.see(load)
        if back_off.backed_off != was:
            tell(f"other programs are using {load:.1f} of its cores" if back_off.backed_off else "")
        before, then = foreign, now

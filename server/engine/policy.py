"""What the policy in c/policy.c is told: its rules, and each model's profile."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import Versions
from trimfleet.runtime.tensors import Array

_MOST_BLOCK_CALLS = 2**20 - 1


@dataclass(frozen=True)
class Rules:
    """The policy's mechanisms. The defaults are the simplest that measured as well as any.

    `block_calls` is the length of a block. With 0, that adapts to the load. With
    `ends_early`, a block ends at its next call once its cores are better used otherwise. With
    `lends_cores`, the cores that no request needs go to those that run. With `late_go_last`, a
    request that cannot be in time makes way for those that can. Without `picks_versions`, every
    call runs its plan's own kernel.
    """

    block_calls: int = 1
    ends_early: bool = True
    lends_cores: bool = True
    late_go_last: bool = True
    picks_versions: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.block_calls <= _MOST_BLOCK_CALLS:
            raise BadInputError(
                f"block_calls is {self.block_calls}. Give the kernel calls in a block, from 1 to "
                f"{_MOST_BLOCK_CALLS}, or 0 to adapt that to the load."
            )

    def as_c(self) -> ctypes.Structure:
        return _Rules(*astuple(self))


class _Rules(ctypes.Structure):
    """`struct rules` of c/policy.h."""

    _fields_ = (
        ("block_calls", ctypes.c_int),
        ("ends_early", ctypes.c_bool),
        ("lends_cores", ctypes.c_bool),
        ("late_go_last", ctypes.c_bool),
        ("picks_versions", ctypes.c_bool),
    )


class _Profile(ctypes.Structure):
    """`struct profile` of c/policy.h."""

    _fields_ = (
        ("calls", ctypes.c_int),
        ("cores", ctypes.c_int),
        ("elapsed", ctypes.c_void_p),
        ("levels", ctypes.c_int),
        ("slowdowns", ctypes.c_void_p),
        ("versions", ctypes.c_void_p),
    )


@dataclass(frozen=True)
class VersionChoice:
    """The fastest version of each call, by level of interference and count of cores.

    `versions` has those three axes: level, cores, call. A level holds from its `slowdowns` on.
    """

    slowdowns: Array
    versions: Array


def choose_versions(
    calls: Sequence[str], versions: Mapping[str, Versions], cores: int
) -> VersionChoice | None:
    """From the times that tuning measured. None if no call has a second version.

    A level is a pressure. It begins halfway between the slowdown that this pressure caused and the
    one before. A count of cores that was not measured takes the nearest that was. A call keeps its
    own kernel unless another is faster by more than the noise.
    """
    timed = {call: versions[name] for call, name in enumerate(calls) if name in versions}
    if not any(len(each.kept) > 1 for each in timed.values()):
        return None
    measured = next(iter(timed.values()))
    nearest = [
        int(np.abs(np.log(np.divide(measured.cores, count))).argmin())
        for count in range(1, cores + 1)
    ]
    fastest = np.zeros((len(measured.pressures), cores, len(calls)), np.uint8)
    totals = np.zeros(len(measured.pressures))
    for call, each in timed.items():
        seconds = np.array([version.seconds for version in each.kept])
        wins = seconds.min(0) < (1 - each.noise) * seconds[0]
        fastest[:, :, call] = np.where(wins, seconds.argmin(0), 0)[:, nearest]
        totals += seconds.min(0)[:, 0]  # On one core, which leaves the others to the neighbours.
    slowdowns = np.maximum.accumulate(totals / totals[0])
    return VersionChoice(np.append(0, (slowdowns[:-1] + slowdowns[1:]) / 2), fastest)


class Profile:
    """What a model's calls take on an idle machine, at one size.

    `measured` has the time of each call, by count of cores. Counts between are interpolated.
    """

    def __init__(self, measured: Mapping[int, Array], choice: VersionChoice | None = None) -> None:
        counts = sorted(measured)
        times = np.array([measured[count] for count in counts])
        every = np.arange(1, counts[-1] + 1)
        # A call's time is about linear in 1 / cores.
        columns = [np.interp(-1 / every, -1 / np.array(counts), each) for each in times.T]
        # A call can leave cores unused, so it is never planned as slower on more of them.
        self.seconds = np.minimum.accumulate(np.stack(columns, 1))
        self.on_one_core_s = float(self.seconds[0].sum())
        self.least_s = float(self.seconds[-1].sum())
        cores, calls = self.seconds.shape
        self._elapsed = np.pad(self.seconds.cumsum(1), ((0, 0), (1, 0)))
        self._c = _Profile(calls, cores, self._elapsed.ctypes.data)
        if choice:
            self._slowdowns, self._versions = choice.slowdowns, choice.versions[:, :cores].copy()
            self._c.levels = len(self._slowdowns)
            self._c.slowdowns = self._slowdowns.ctypes.data
            self._c.versions = self._versions.ctypes.data
        self.address = ctypes.addressof(self._c)

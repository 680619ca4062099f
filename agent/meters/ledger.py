"""Shares a meter's joules out among concurrent work, other programs and idle power. Pure."""

import statistics
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import Struct

# Longer than any step's deadline is likely to be.
_KEPT_S = 1800
# Under this many busy cores an interval shows the idle power.
_IDLE_CORES, _IDLE_SAMPLES = 0.11, 100
# A step's bill includes the agent's own recent work, which came before the step began.
_LOOK_BACK_S = 30


class _Interval(Struct, gc=False):  # Walking half an hour's would stall the event loop.
    """The time between two readings of a meter.

    `busy_s` is the whole host's CPU time, and `free_s` the part that nobody has claimed.
    """

    began: float
    ended: float
    busy_s: float
    free_s: float
    idle_j: float
    dynamic_j: float | None

    def share_in(self, began: float, ended: float) -> float:
        return max(0.0, min(ended, self.ended) - max(began, self.began)) / (self.ended - self.began)


@dataclass(frozen=True)
class Claim:
    """The energy of some CPU time, and the seconds of it that no reading covers."""

    joules: float
    unmetered_s: float


class Ledger:
    """Shares a meter's joules out by CPU time.

    Each CPU second of an interval can be claimed once, so shares never exceed the meter.
    """

    def __init__(self) -> None:
        self.metered_j = self.idle_j = self.claimed_j = 0.0
        self._intervals: deque[_Interval] = deque()
        self._idle_watts: deque[float] = deque(maxlen=_IDLE_SAMPLES)

    @property
    def others_j(self) -> float:
        return self.metered_j - self.idle_j - self.claimed_j

    def add(self, began: float, ended: float, busy_s: float, joules: float | None) -> None:
        """`joules` is None for a sample that the meter dropped."""
        seconds, idle_j = ended - began, 0.0
        if joules is not None:
            if busy_s < _IDLE_CORES * seconds:
                self._idle_watts.append(joules / seconds)
            idle_j = min(joules, statistics.median(self._idle_watts or [0]) * seconds)
            self.metered_j += joules
            self.idle_j += idle_j
        dynamic_j = None if joules is None else joules - idle_j
        self._intervals.append(_Interval(began, ended, busy_s, busy_s, idle_j, dynamic_j))
        while self._intervals[0].ended < ended - _KEPT_S:
            self._intervals.popleft()

    def _since(self, at: float) -> Iterator[_Interval]:
        """Newest first."""
        for interval in reversed(self._intervals):
            if interval.ended <= at:
                return
            yield interval

    def claim(self, began: float, ended: float, cpu_s: float) -> Claim:
        """Takes CPU seconds evenly from when the work ran, and any rest from just before."""
        if not self.metered_j:  # A counter that never moves is no meter.
            return Claim(0.0, cpu_s)
        offers = [(each, each.free_s * each.share_in(began, ended)) for each in self._since(began)]
        part = min(1.0, cpu_s / max(1e-9, sum(seconds for _, seconds in offers)))
        takes = [(each, part * seconds) for each, seconds in offers]
        takes += [(each, cpu_s) for each in self._since(began - _LOOK_BACK_S) if each.began < ended]
        joules, unmetered_s, left_s = 0.0, 0.0, cpu_s
        for interval, wanted_s in takes:
            seconds = min(wanted_s, interval.free_s, left_s)
            interval.free_s -= seconds
            left_s -= seconds
            if interval.dynamic_j is None:
                unmetered_s += seconds
            elif seconds > 0:
                joules += interval.dynamic_j * seconds / interval.busy_s
        self.claimed_j += joules
        return Claim(joules, unmetered_s)

    def watts(self, began: float, ended: float, cores: float, host_share: float) -> float | None:
        """The power of steady work on `cores` busy cores, with `host_share` of the idle power.

        Only intervals wholly inside count, so the window's edges cannot blur it.
        """
        joules = seconds = 0.0
        for each in self._since(began):
            if began <= each.began and each.ended <= ended and each.dynamic_j is not None:
                span_s = each.ended - each.began
                ours = min(1.0, cores * span_s / each.busy_s) if each.busy_s else 1.0
                joules += ours * each.dynamic_j + host_share * each.idle_j
                seconds += span_s
        return joules / seconds if joules else None

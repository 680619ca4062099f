"""Finds a GPU's power from one step of its energy counter to another. Pure.

The counter stands still for about 100 ms and then jumps, so a reading's joules are exact and its
moment is not. Readings at a window's two ends would each be off by up to a whole step.
"""

import itertools
import math
from collections import deque
from collections.abc import Sequence

from msgspec import Struct

# Over an hour's, which is the longest load.
_KEPT_STEPS = 40_000
# The driver may show a step this long after it was taken.
_LATE_S = 0.03
# So many steps at each end of a window are averaged, which evens out how late each was seen.
_STEPS_AT_AN_END = 4
_WORST_STANDARD_ERROR = 0.05


class Reading(Struct, frozen=True, gc=False):
    """One call to a meter, with the times around it, and its joules since the call before."""

    began: float
    ended: float
    joules: float | None


class _Step(Struct, frozen=True, gc=False):
    """The counter's total at some moment from `earliest` to `latest`."""

    earliest: float
    latest: float
    total_j: float


def _centre(steps: Sequence[_Step]) -> tuple[float, float, float]:
    """Their mean moment, their mean total, and that moment's variance.

    A step counts for less the longer the counter went unread around it.
    """
    # The variance of a moment that is anywhere in a span is a twelfth of the span's square.
    weights = [12 / ((each.latest - each.earliest - _LATE_S) ** 2 + _LATE_S**2) for each in steps]
    weighted, whole = list(zip(weights, steps, strict=True)), sum(weights)
    at = sum(weight * (each.earliest + each.latest) / 2 for weight, each in weighted) / whole
    total_j = sum(weight * each.total_j for weight, each in weighted) / whole
    return at, total_j, 1 / whole


class CounterSteps:
    """The recent steps of one energy counter, found by reading it much more often than it moves."""

    def __init__(self) -> None:
        self._steps: deque[_Step] = deque(maxlen=_KEPT_STEPS)
        self._total_j = 0.0
        self._last: Reading | None = None

    def add(self, reading: Reading) -> None:
        if reading.joules is None:
            self._steps.clear()  # Totals from before a gap cannot be compared with later ones.
        elif reading.joules and self._last:
            self._total_j += reading.joules
            self._steps.append(_Step(self._last.began - _LATE_S, reading.ended, self._total_j))
        self._last = reading

    def watts(self, began: float, ended: float) -> float | None:
        """The mean power in a window, or None if too few steps were seen closely enough.

        Only steps that surely fell inside count, so no work before or after it is in the figure.
        """
        recent = itertools.takewhile(lambda step: step.earliest >= began, reversed(self._steps))
        inside = [step for step in recent if step.latest <= ended][::-1]
        if len(inside) < 2:
            return None
        count = min(_STEPS_AT_AN_END, (len(inside) + 1) // 3)
        first_at, first_j, first_variance = _centre(inside[:count])
        last_at, last_j, last_variance = _centre(inside[-count:])
        seconds = last_at - first_at
        if math.sqrt(first_variance + last_variance) > _WORST_STANDARD_ERROR * seconds:
            return None
        return (last_j - first_j) / seconds

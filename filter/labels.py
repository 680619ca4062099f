"""Which trials were cold: those that failed, or lie above LOESS through the task's costs."""

import numpy as np
from numpy.typing import NDArray

from trimfleet.core.subject import History

Floats = NDArray[np.floating]
Mask = NDArray[np.bool_]
_SPAN, _FEWEST = 2 / 3, 5


def loess(x: Floats, y: Floats) -> Floats:
    """At each of the distinct `x`, a line fitted to the nearest points with tricube weights."""
    offsets = x[None, :] - x[:, None]
    nearest = min(len(x), max(_FEWEST, int(_SPAN * len(x))))
    radius = np.partition(abs(offsets), nearest - 1, axis=1)[:, nearest - 1, None]
    # A little wider than the farthest of them, so that a line through two points exists.
    weights = np.clip(1 - (abs(offsets) / (radius + 0.5)) ** 3, 0, None) ** 3
    weights /= weights.sum(1, keepdims=True)
    centre = (weights * offsets).sum(1)
    centred = offsets - centre[:, None]
    slope = (weights * centred) @ y / np.maximum((weights * centred**2).sum(1), 1e-12)
    curve: Floats = weights @ y - slope * centre
    return curve


def costs_of(history: History) -> Floats:
    """Each trial's cost, with NaN where it failed."""
    return np.array([cost for _, cost in history], float)


def cold_labels(history: History) -> Mask:
    costs = costs_of(history)
    cold: Mask = np.isnan(costs)
    timed = np.flatnonzero(~cold)
    if len(timed):
        cold[timed] = costs[timed] > loess(timed.astype(float), costs[timed]) * (1 + 1e-9)
    return cold

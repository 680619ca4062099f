"""Which of a kernel's versions win somewhere by more than the noise. Pure.

`turns` are one kernel's seconds, by round, version, pressure and count of cores. Version 0 is its
own. A *cell* is one pressure at one count of cores.
"""

import numpy as np

from trimfleet.core.manifest import LEAST_NOISE
from trimfleet.runtime.tensors import Array

# For normal noise, a median's standard error is this many median absolute deviations, over the
# root of the count.
_ERROR_OF_MEDIAN = 1.86
SCREEN_ERRORS, CONFIRM_ERRORS = 1.0, 3.0
"""By how many standard errors a version must win. The screen only chooses what is timed again."""


def _gain_and_noise(turns: Array, version: int, rival: int, errors: float) -> tuple[Array, Array]:
    """In each cell, the share of the rival's time that the version saves, and what chance may."""
    gains = 1 - turns[:, version] / turns[:, rival]
    gain = np.median(gains, 0)
    error = _ERROR_OF_MEDIAN * np.median(np.abs(gains - gain), 0) / np.sqrt(len(turns))
    # A few rounds can agree by luck, so no cell counts as quieter than the usual one.
    return gain, np.maximum(errors * np.maximum(error, np.median(error)), LEAST_NOISE)


def _lead(turns: Array, version: int, rivals: list[int], errors: float) -> float:
    """By how much more than the noise it beats all the rivals, summed over the cells."""
    margins = [np.subtract(*_gain_and_noise(turns, version, each, errors)) for each in rivals]
    return float(np.min(margins, 0).clip(0).sum())


def winners(turns: Array, most: int, errors: float) -> list[int]:
    """Version 0, then at most `most` - 1 that each beat all before them in some cell."""
    kept = [0]
    while len(kept) < most:
        others = (version for version in range(turns.shape[1]) if version not in kept)
        leads = {version: _lead(turns, version, kept, errors) for version in others}
        if not any(leads.values()):
            break
        kept.append(max(leads, key=leads.__getitem__))
    return kept


def seconds_of(turns: Array, version: int) -> Array:
    """In each cell, version 0's median time by the median ratio to it, in which drift cancels."""
    seconds: Array = np.median(turns[:, 0], 0) * np.median(turns[:, version] / turns[:, 0], 0)
    return seconds


def noise_of(turns: Array, kept: list[int]) -> float:
    """The share of version 0's time that the others may gain by chance, in the usual cell."""
    noises = [_gain_and_noise(turns, each, 0, CONFIRM_ERRORS)[1] for each in kept[1:]]
    return float(np.median(noises)) if noises else LEAST_NOISE

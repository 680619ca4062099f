"""Steps the batch size down while the SLO is being missed, and up again once it is not. Pure."""

import math
from collections.abc import Sequence

# Training may use this part of the misses that the percentile allows.
_ALLOWED = 0.5
# So many misses can be saved up. Without calls, one's worth is earned back in so many seconds.
_SAVED, _QUIET_S = 2.0, 5.0


class Governor:
    """Chooses the batch size, by a credit of SLO misses.

    Every call earns a part of a miss, and a miss beside training spends a whole one.
    """

    def __init__(self, sizes: Sequence[int], percentile: float) -> None:
        self._sizes, self._level = sorted(sizes), len(sizes) - 1
        self._earning, self._credit = _ALLOWED * (100 - percentile) / 100, 1.0
        self._called_at = -math.inf

    def _earn(self, credit: float) -> None:
        self._credit += credit
        if self._credit > _SAVED:
            raised = self._level < len(self._sizes) - 1
            self._level, self._credit = self._level + raised, _SAVED - raised

    def see(self, now: float, *, missed: bool) -> None:
        self._called_at = now
        if not missed:
            self._earn(self._earning)
        elif self._credit >= 0:  # While training waits, a miss is none of its doing.
            self._credit -= 1
            self._level = max(0, self._level - (self._credit < 0))

    def batch(self, now: float) -> int:
        """0 while training must wait."""
        if now - self._called_at > _QUIET_S:
            self._called_at = now
            self._earn(1)
        return self._sizes[self._level] if self._sizes and self._credit >= 0 else 0

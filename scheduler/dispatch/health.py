"""Judges a device by its calibrations, against its own past and its peers'. Pure."""

import statistics
from collections import deque
from collections.abc import Sequence

from trimfleet.core.trial import Calibration

# Over the first of each pair a device is bad; it must get under the second to be good again.
_SLOW, _NOISY = (1.5, 1.25), (0.3, 0.2)
_STREAK, _REMEMBERED = 2, 20


class Health:
    """One device's health. With a `complaint`, the device is set aside."""

    def __init__(self) -> None:
        self.complaint = ""
        self._streak = 0
        self._good_us: deque[float] = deque(maxlen=_REMEMBERED)

    @property
    def usual_us(self) -> float | None:
        return statistics.median(self._good_us) if self._good_us else None

    @property
    def in_doubt(self) -> bool:
        return bool(self.complaint or self._streak)

    def see(self, calibration: Calibration | None, peers_us: Sequence[float]) -> None:
        """None is a calibration that failed or never came. One odd reading changes nothing."""
        found = self._fault(calibration, peers_us)
        self._streak = self._streak + 1 if bool(found) != bool(self.complaint) else 0
        if self._streak >= _STREAK or (found and self.complaint):
            self.complaint, self._streak = found, 0
        if calibration and not found:
            self._good_us.append(calibration.latency_us)

    def _fault(self, calibration: Calibration | None, peers_us: Sequence[float]) -> str:
        if calibration is None:
            return "its calibration kernel does not finish"
        usual = [statistics.median(peers_us)] if peers_us else []
        usual += [self.usual_us] if self.usual_us else []
        slowdown = calibration.latency_us / min(usual, default=calibration.latency_us)
        if slowdown > _SLOW[bool(self.complaint)]:
            return f"slow: its calibration kernel takes {slowdown:.1f} times the usual"
        if calibration.noise > _NOISY[bool(self.complaint)]:
            return f"noisy: its calibration kernel's timings spread by {calibration.noise:.0%}"
        return ""

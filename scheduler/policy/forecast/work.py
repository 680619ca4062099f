"""An amount of tuning, and how long it takes on some devices. Pure."""

import math
from dataclasses import dataclass

from trimfleet.core.cost import Usage
from trimfleet.core.forecast import Range

NINTH_DECILE = 1.2816
"""The 90th percentile of a normal distribution, in standard deviations."""


def around(likely: float, spread: float) -> Range:
    """A log-normal range around `likely`. `spread` is the standard deviation of the logarithm."""
    factor = math.exp(NINTH_DECILE * spread)
    return Range(likely / factor, likely, likely * factor)


def rates_of(usage: Usage) -> tuple[float, float]:
    """Joules and money for a further device second; 0 where there is no figure.

    Only the agents' work counts. Early on, the scheduler's energy is mostly that of loading
    libraries.
    """
    agents, device_s = usage.agents, usage.agents.device_s or math.inf
    return (agents.joules if usage.energy_j else 0) / device_s, (agents.money or 0) / device_s


@dataclass(frozen=True)
class Work:
    """One job's work, in device seconds.

    Only its trials can spread over devices, and at most `width` at a time.
    """

    serial_s: float
    trials_s: float = 0.0
    width: int = 1
    spread: float = 0.0

    @property
    def device_s(self) -> float:
        return self.serial_s + self.trials_s

    def time_s(self, devices: float) -> float:
        """The wall time on so many devices.

        At the end of each epoch, devices wait about half a trial for the last one.
        """
        used = min(max(devices, 1), self.width)
        whole_s = self.serial_s + self.trials_s * (1 + (used - 1) / (2 * self.width)) / used
        return whole_s / min(1, devices)

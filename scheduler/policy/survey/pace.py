"""A job's epochs: what each gained and cost, and whether it can afford to measure the model."""

from dataclasses import dataclass

from trimfleet.core.job import StopReason
from trimfleet.scheduler.policy.survey.stop import Stop

_PHI = -0.25
# Of the job's CPU time. The measurement after the last epoch is made whatever it costs.
_MEASURING_SHARE = 0.04


@dataclass(frozen=True)
class Interval:
    """What a job gained and spent in one epoch, as the ranking sees it.

    `gain` is the share of the model's time that the job's trials saved, beyond noise. `tasks_us`
    adds up the tasks' best times, once all have one.
    """

    gain: float
    cost_s: float
    tasks_us: float | None = None


class Pace:
    """The rate at which each epoch lowered the model's latency, for the paper's stopping rule."""

    def __init__(self) -> None:
        self._latencies_ms: list[float] = []
        self._rates: list[float] = []

    def add(self, latency_ms: float, cost_s: float) -> None:
        """Records an epoch. The first only sets the scale, as it gives each task a timing."""
        if self._latencies_ms:
            self._rates.append((self._latencies_ms[-1] - latency_ms) / max(cost_s, 1e-9))
        self._latencies_ms.append(latency_ms)

    def published_stop(self) -> Stop | None:
        """The paper's rule. It is silent on a rate of zero, which we take to end when repeated."""
        if len(self._rates) < 2:
            return None
        before, now = self._rates[-2:]
        if (now - before) / before <= _PHI if before > 0 else now <= 0:
            why = f"the rate of gain went from {before:.3g} to {now:.3g} ms a second"
            figures = {"rate_before": before, "rate": now, "phi": _PHI}
            return Stop(StopReason.PUBLISHED_RULE, why, figures)
        return None


def affords_measuring(measuring_s: float, next_s: float, job_s: float) -> bool:
    return measuring_s + next_s <= _MEASURING_SHARE * (job_s + next_s)

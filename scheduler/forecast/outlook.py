"""One running job's forecast, and at its end its timing."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator

from trimfleet.core.forecast import Bottleneck, Forecast, Range
from trimfleet.core.job import StopReason
from trimfleet.scheduler.forecast.costs import CHECKING, DELIVERING, IMPORTING, MEASURING
from trimfleet.scheduler.forecast.estimate import Estimate
from trimfleet.scheduler.forecast.timing import Timing, family_of
from trimfleet.scheduler.forecast.work import Work, around, rates_of
from trimfleet.scheduler.jobs.journal import Journal

# Until a model is imported, all that is known is that it needs one device for a while.
_UNKNOWN = Work(serial_s=30.0)


class Outlook:
    def __init__(self, journal: Journal) -> None:
        self._journal, self.job, self._gauge = journal, journal.job, journal.gauge
        self.estimate: Estimate | None = None
        self.began_at, self.alone = time.time(), True
        self._whole = self.job.progress.first_ms is None
        self._phases: dict[str, tuple[float, float]] = {}
        self._imported = (0.0, 0.0)
        self._delivering_since: float | None = None

    def _so_far(self) -> tuple[float, float]:
        return self._journal.elapsed_s, self.job.usage.agents.device_s

    def begin(self, estimate: Estimate, *, uploaded: bool) -> None:
        """Once the model is imported. Unless it had to be `uploaded`, the agent had that cached."""
        self._whole = self._whole and self.estimate is None  # Not after an upgrade.
        self.estimate, self._delivering_since, self._imported = estimate, None, self._so_far()
        self._phases = {IMPORTING: self._imported} if uploaded else {}

    def checked(self) -> None:
        assert self.estimate is not None
        (wall_s, device_s), before = self._so_far(), self._imported
        self._phases[CHECKING] = (wall_s - before[0], device_s - before[1])
        self._gauge.expect(self.estimate.costs, self.estimate.sizes)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        began_s, device_s = self._journal.elapsed_s, self.job.usage.agents.device_s
        self._delivering_since = began_s if name == DELIVERING else None
        try:
            yield
        finally:
            wall_s, used_s = self._phases.get(name, (0.0, 0.0))
            self._phases[name] = (
                wall_s + self._journal.elapsed_s - began_s,
                used_s + self.job.usage.agents.device_s - device_s,
            )

    @property
    def time_left_s(self) -> float:
        return max(0.0, (self.job.tuning.budget.time_s or math.inf) - self._journal.elapsed_s)

    def work(self) -> Work:
        if self.estimate is None:
            return _UNKNOWN
        progress, seen = self.job.progress, (self._gauge.seen_s, self._gauge.expected_s)
        if self._delivering_since is None:
            phases = {CHECKING} - self._phases.keys()
            return self.estimate.work(phases, progress.trials, progress.active_tasks, seen)
        whole = self.estimate.work((), active=0)
        left_s = whole.serial_s - (self._journal.elapsed_s - self._delivering_since)
        return Work(max(left_s, 0.1 * whole.serial_s), spread=whole.spread)

    def _affordable_s(self, members: int) -> float:
        """The device seconds that its part of the energy and the money still buys."""
        budget, usage = self.job.tuning.budget, self.job.usage
        spent = (usage.energy_j or 0, usage.agents.money or 0)
        limits = zip((budget.energy_j, budget.money), spent, rates_of(usage), strict=True)
        return min(
            (max(0, n / members - used) / rate for n, used, rate in limits if n and rate),
            default=math.inf,
        )

    def affordable_work(self, members: int) -> Work:
        work = self.work()
        most_s = min(self._affordable_s(members), self.time_left_s * work.width)
        return dataclasses.replace(work, trials_s=min(work.trials_s, most_s))

    def forecast(self, work: Work, time_s: float, devices: int, members: int) -> Forecast | None:
        """`time_s` is what `work` takes beside the other jobs. The budget may end it sooner."""
        if (estimate := self.estimate) is None:
            return None
        budget, progress, rates = (
            self.job.tuning.budget,
            self.job.progress,
            rates_of(self.job.usage),
        )
        most = min(self.time_left_s / time_s, self._affordable_s(members) / work.device_s)
        shares = around(1, work.spread)
        endless = estimate.tireless and budget.trials is None and work.trials_s and most < math.inf
        shares = Range(*(most if endless else min(most, n) for n in (shares.low, 1, shares.high)))
        energy_j, money = (shares.times(rate * work.device_s) if rate else None for rate in rates)
        trials = estimate.trials_left(progress.trials, progress.active_tasks) * bool(work.trials_s)
        return Forecast(
            trials=round(trials * shares.likely),
            time_s=shares.times(time_s),
            energy_j=energy_j,
            money=money,
            history=estimate.costs.history,
            shortfall=self._gauge.shortfall(devices) if work.trials_s else None,
        )

    def timing(self, reason: StopReason) -> Timing | None:
        if self.estimate is None:
            return None
        job, tasks = self.job, self._gauge.task_timings()
        phases = {name: both[0 if self.alone else 1] for name, both in self._phases.items()}
        if all(task.trials == task.first for task in tasks):
            phases.pop(MEASURING, None)
        converged = self._whole and tasks and reason in (StopReason.CONVERGED, StopReason.PLATEAU)
        joules, device_s = job.usage.energy_j, job.usage.agents.device_s
        return Timing(
            family=family_of(job.tuning, job.device_class),
            size=self.estimate.size,
            tasks=tasks,
            phases=phases if self._whole else {},
            alone=self.alone,
            search_s=self._gauge.totals[Bottleneck.SEARCH],
            store_s=self._gauge.totals[Bottleneck.STORE],
            trials_a_task=job.progress.trials / len(tasks) if converged else None,
            watts=joules / device_s if joules and device_s else None,
        )

"""One running job's forecast, and at its end its timing."""

import dataclasses
import math
import time

from trimfleet.core.forecast import Bottleneck, Forecast, Range
from trimfleet.core.job import StopReason
from trimfleet.scheduler.data.timeline import (
    DeviceBusy,
    ModelChecked,
    PhaseBegan,
    PhaseEnded,
    SchedulerBusy,
    TimelineEvent,
)
from trimfleet.scheduler.data.timing import (
    CHECKING,
    DELIVERING,
    IMPORTING,
    MEASURING,
    Timing,
    family_of,
)
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.policy.forecast.estimate import Estimate
from trimfleet.scheduler.policy.forecast.profile import JobProfile
from trimfleet.scheduler.policy.forecast.work import Work, around, rates_of

# Until a model is imported, all that is known is that it needs one device for a while.
_UNKNOWN = Work(serial_s=30.0)


class JobForecast:
    """Follows one job's timeline. It only reads the journal."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self.job, self._profile = journal, journal.job, JobProfile()
        self._estimate: Estimate | None = None
        self.began_at, self._alone = time.time(), True
        self._whole = self.job.progress.first_ms is None
        self._phases: dict[str, tuple[float, float]] = {}
        self._imported = self._phase_began = (0.0, 0.0)
        self._delivering_since: float | None = None

    def _so_far(self) -> tuple[float, float]:
        """The job's running time, and its device seconds."""
        return self._journal.elapsed_s, self.job.usage.agents.device_s

    def _add_to_phase(self, name: str, since: tuple[float, float]) -> None:
        (wall_s, device_s), now = self._phases.get(name, (0.0, 0.0)), self._so_far()
        self._phases[name] = (wall_s + now[0] - since[0], device_s + now[1] - since[1])

    def note_company(self) -> None:
        """Notes that another job shares the class.

        Such jobs hold each other up, so the wall time of their phases says less about later jobs.
        """
        self._alone = False

    def begin(self, estimate: Estimate, *, uploaded: bool) -> None:
        """Starts forecasting, once the model is imported.

        The import is timed only if the model was `uploaded`: otherwise the agent had it cached.
        """
        self._whole = self._whole and self._estimate is None  # Not after an upgrade.
        self._estimate, self._delivering_since, self._imported = estimate, None, self._so_far()
        self._phases = {IMPORTING: self._imported} if uploaded else {}

    def see(self, event: TimelineEvent) -> None:
        match event:
            case DeviceBusy(agent, seconds, trial):
                self._profile.held(agent, seconds, trial)
            case SchedulerBusy(part, seconds):
                self._profile.add(part, seconds)
            case PhaseBegan(name):
                self._phase_began = self._so_far()
                self._delivering_since = self._phase_began[0] if name == DELIVERING else None
            case PhaseEnded(name):
                self._add_to_phase(name, self._phase_began)
            case ModelChecked() if self._estimate:
                self._add_to_phase(CHECKING, self._imported)
                self._profile.expect(self._estimate.costs, self._estimate.sizes)

    @property
    def time_left_s(self) -> float:
        return max(0.0, (self.job.tuning.budget.time_s or math.inf) - self._journal.elapsed_s)

    def work(self) -> Work:
        if self._estimate is None:
            return _UNKNOWN
        progress, seen = self.job.progress, (self._profile.seen_s, self._profile.expected_s)
        if self._delivering_since is None:
            phases = {CHECKING} - self._phases.keys()
            return self._estimate.work(phases, progress.trials, progress.active_tasks, seen)
        whole = self._estimate.work((), active=0)
        left_s = whole.serial_s - (self._journal.elapsed_s - self._delivering_since)
        return Work(max(left_s, 0.1 * whole.serial_s), spread=whole.spread)

    def _affordable_s(self, members: int) -> float:
        """The device seconds that the job's part of the energy and the money still buys."""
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
        """The job's forecast, or None before its model is imported.

        `time_s` is what `work` takes beside the other jobs. The budget may end it sooner.
        """
        if (estimate := self._estimate) is None:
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
        trials = (
            estimate.trials_left(progress.trials, progress.active_tasks) if work.trials_s else 0
        )
        return Forecast(
            trials=round(trials * shares.likely),
            time_s=shares.times(time_s),
            energy_j=energy_j,
            money=money,
            history=estimate.costs.history,
            shortfall=self._profile.shortfall(devices) if work.trials_s else None,
        )

    def timing(self, reason: StopReason) -> Timing | None:
        if self._estimate is None:
            return None
        job, tasks = self.job, self._profile.task_timings()
        phases = {name: both[0 if self._alone else 1] for name, both in self._phases.items()}
        if all(task.trials == task.first for task in tasks):
            phases.pop(MEASURING, None)
        converged = self._whole and tasks and reason in (StopReason.CONVERGED, StopReason.PLATEAU)
        joules, device_s = job.usage.energy_j, job.usage.agents.device_s
        return Timing(
            family=family_of(job.tuning, job.device_class),
            size=self._estimate.size,
            tasks=tasks,
            phases=phases if self._whole else {},
            alone=self._alone,
            search_s=self._profile.totals[Bottleneck.SEARCH],
            store_s=self._profile.totals[Bottleneck.STORE],
            trials_a_task=job.progress.trials / len(tasks) if converged else None,
            watts=joules / device_s if joules and device_s else None,
        )

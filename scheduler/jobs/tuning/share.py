"""One tuning job's share of the budget, the devices and the workloads."""

import asyncio
import time
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from trimfleet.core.job import StopReason
from trimfleet.core.ranking import Stage
from trimfleet.core.trial import Trial
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.jobs.tuning.arbiter import Arbiter
from trimfleet.scheduler.policy.ranking.accounts import account_of
from trimfleet.scheduler.policy.ranking.budget import Status
from trimfleet.scheduler.policy.ranking.ranking import WARM_UP
from trimfleet.scheduler.policy.survey import Interval, Stop


class JobShare:
    """A job's side of the arbiter: it asks for turns, and reports what it spends and measures."""

    def __init__(self, arbiter: Arbiter, journal: Journal) -> None:
        self._arbiter, self._workloads = arbiter, arbiter.workloads
        self._journal, self._job, self._id = journal, journal.job, journal.job.id
        self._budget, self._turn = arbiter.join(journal.job)
        self._ranking = arbiter.ranking_of(journal.job)
        self._status, self._has_turn = Status.UNPLACED, False
        self._trials_out, self._trial_s, self._delivery_s = 0, 0.0, 0.0

    def leave(self) -> None:
        self._job.progress.form = replace(self._job.progress.form, suspended=False)
        self._arbiter.leave(self._job)

    # The group's budget.

    def expect(self, trial_s: float, delivery_s: float) -> None:
        """Sets the device seconds that the next `account` reserves for a trial and a delivery."""
        self._trial_s, self._delivery_s = trial_s, delivery_s

    def account(self) -> None:
        """Tells the budget what the job has spent, and what is still to come."""
        if self._status is Status.WARM_UP and self._job.progress.form.intervals >= WARM_UP:
            self._status = Status.TUNING
        now = account_of(self._job, self._status, self._trials_out, self._trial_s, self._delivery_s)
        self._budget.update(self._id, now)

    def enter(self, status: Status) -> None:
        self._status = status
        self.account()
        self._arbiter.wake_waiters()

    def stop(self) -> Stop | None:
        """Whether the budget or the ranking ends the job."""
        self.account()
        return self._budget.stop(self._id, self._journal.elapsed_s) or self._ranking.stop(self._id)

    @property
    def members(self) -> int:
        """How many jobs share the budget."""
        return self._budget.members

    @property
    def room(self) -> int | None:
        """How many trials the job may send now. None is any number."""
        return self._budget.room(self._id)

    @property
    def overdrawn(self) -> bool:
        return self._budget.overdrawn(self._id)

    @property
    def time_left_s(self) -> float:
        return self._budget.time_left(self._id, self._journal.elapsed_s)

    def longest_trial_s(self, devices: int) -> float:
        return self._budget.longest_trial_s(self._id, devices)

    def affords_delivery(self, delivery_s: float) -> bool:
        """One more than the final one."""
        return self._budget.affords_delivery(self._id) and self.time_left_s >= delivery_s

    def is_limited_by(self, kind: StopReason) -> bool:
        return bool(self._budget.limits.get(kind))

    def spent(self, kind: StopReason) -> float:
        return self._journal.elapsed_s if kind is StopReason.TIME else self._budget.spent(kind)

    # Turns at the devices.

    @property
    def has_turn(self) -> bool:
        return self._has_turn

    def _move(self, stage: Stage) -> None:
        self._has_turn = False
        self._ranking.move(self._id, stage, time.monotonic())
        self._arbiter.decide(self._ranking)

    def _note_form(self, *, suspended: bool = False) -> None:
        self._job.progress.form = replace(self._ranking.form_of(self._id), suspended=suspended)

    async def stand_by(self, activity: str) -> None:
        """Gives its turn up, and waits for another job to give workloads or budget back."""
        if self._ranking.stage_of(self._id) is not Stage.WAITING:
            self._move(Stage.WAITING)
        await asyncio.gather(self._arbiter.change(), self._journal.doing(activity))

    async def _suspend(self) -> None:
        form, scores = self._ranking.form_of(self._id), self._ranking.scores()
        figures = {"gain": form.gain, "cost_s": form.cost_s, "plateaus": form.plateaus}
        figures["weight"] = self._ranking.weights()[self._id]
        why = "a job that needs only its final build goes first"
        if (score := scores[self._id]) is not None:
            figures["score"] = score
            why = f"other jobs go first; it last gained {form.gain:.1%} in {form.cost_s:.3g} s"
        self._note_form(suspended=True)
        self._job.activity = "suspended for other jobs"
        await self._journal.note("suspended", f"suspended: {why}", figures)

    async def await_turn(self) -> None:
        self._turn.clear()
        self._move(Stage.SUSPENDED)
        if not self._turn.is_set():
            await self._suspend()
            await self._turn.wait()
        self._has_turn, was_suspended = True, self._job.progress.form.suspended
        self._note_form()
        if was_suspended:
            await self._journal.note("woken", "woken: it is this job's turn at the devices")

    def end_turn(self, interval: Interval) -> None:
        """It keeps its slot until it asks again, so that it competes for that slot too."""
        self._has_turn = False
        self._ranking.report(self._id, interval)
        self._note_form()

    def begin_delivery(self) -> None:
        self._note_form()
        self.enter(Status.DELIVERING)
        self._move(Stage.BUILDING)

    # Workloads that other jobs have too.

    def offer(self, workloads: Iterable[str], *, beyond_team: bool) -> None:
        """Joins the jobs that pool their trials of these workloads.

        Racers keep their trials apart, and `retune` trusts only those of its own group.
        """
        job, spec = self._job, self._job.tuning
        apart = (job.group, spec.search.tuner) if job.racing or spec.search.retune else None
        team = None if beyond_team else job.team_or_own
        self._workloads.join(job.id, (job.device_class, spec.objective, apart, team), workloads)

    @property
    def busy_workloads(self) -> frozenset[str]:
        """Those that other jobs of its team are measuring."""
        return self._workloads.busy(self._id, self._arbiter.not_waited_for(self._job))

    def trials_of_others(self) -> list[Trial]:
        """Those of its workloads that other jobs have made since the last call."""
        spec, news = self._job.tuning, self._workloads.take_news(self._id)
        return [trial for trial in news if trial.holds_under(spec.limits, spec.objective)]

    def claim(self, workloads: Collection[str], trials: int) -> None:
        """Reserves the workloads, and budget for the trials, in place of any earlier claim."""
        self._workloads.claim(self._id, workloads)
        self._trials_out = trials
        self.account()

    def release(self) -> None:
        self.claim((), 0)
        self._arbiter.wake_waiters()

    def arrived(self, trials: Collection[Trial], trial_s: float) -> None:
        """Passes committed trials on. `trial_s` is the new estimate for one."""
        for trial in trials:
            self._workloads.publish(self._id, trial)
        self._trials_out, self._trial_s = self._trials_out - len(trials), trial_s
        self.account()

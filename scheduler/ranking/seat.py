"""One job's part in the contest."""

import asyncio
import time
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from trimfleet.core.ranking import Stage
from trimfleet.core.trial import Trial
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.ranking.accounts import account_of
from trimfleet.scheduler.ranking.contest import Contest
from trimfleet.scheduler.ranking.purse import Phase
from trimfleet.scheduler.ranking.ranking import FAIR_TRIAL
from trimfleet.scheduler.survey import Interval, Stop


class Seat:
    """`trial_s` and `delivery_s` are the job's estimates, in device seconds."""

    def __init__(self, contest: Contest, journal: Journal) -> None:
        self._contest, self._journal, self._job = contest, journal, journal.job
        self._id, self._ranking = journal.job.id, contest.ranking
        self.purse = contest.join(journal.job)
        self.trial_s = self.delivery_s = 0.0
        self.has_turn = False
        self._phase, self._out = Phase.UNPLACED, 0

    def leave(self) -> None:
        self._job.progress.form = replace(self._job.progress.form, suspended=False)
        self._contest.leave(self._job)

    def account(self, phase: Phase | None = None) -> None:
        """Tells the purse what the job has spent."""
        self._phase = phase or self._phase
        if self._phase is Phase.FAIR_TRIAL and self._job.progress.form.intervals >= FAIR_TRIAL:
            self._phase = Phase.TUNING
        now = account_of(self._job, self._phase, self._out, self.trial_s, self.delivery_s)
        self.purse.update(self._id, now)
        if phase:
            self._contest.wake_waiters()

    def _move(self, stage: Stage) -> None:
        self.has_turn = False
        self._ranking.move(self._id, stage, time.monotonic())
        self._contest.decide()

    def _note_form(self, *, suspended: bool = False) -> None:
        self._job.progress.form = replace(self._ranking.form_of(self._id), suspended=suspended)

    def stop(self) -> Stop | None:
        self.account()
        return self.purse.stop(self._id, self._journal.elapsed_s) or self._ranking.stop(self._id)

    @property
    def time_left_s(self) -> float:
        return self.purse.time_left(self._id, self._journal.elapsed_s)

    async def stand_by(self, activity: str) -> None:
        if self._ranking.stage_of(self._id) is not Stage.WAITING:
            self._move(Stage.WAITING)
        await asyncio.gather(self._contest.change(), self._journal.doing(activity))

    async def _suspend(self) -> None:
        form, scores = self._ranking.form_of(self._id), self._ranking.scores()
        figures = {"gain": form.gain, "cost_s": form.cost_s, "plateaus": form.plateaus}
        figures["weight"] = self._ranking.weights()[self._id]
        why = "a job that needs only its build goes first"
        if (score := scores[self._id]) is not None:
            figures["score"] = score
            why = f"others go first; it last gained {form.gain:.1%} in {form.cost_s:.3g} s"
        self._note_form(suspended=True)
        self._job.activity = "suspended for other jobs"
        await self._journal.note("suspended", f"suspended: {why}", figures)

    async def await_turn(self) -> None:
        (turn := self._contest.turns[self._id]).clear()
        self._move(Stage.SUSPENDED)
        if not turn.is_set():
            await self._suspend()
            await turn.wait()
        self.has_turn, was_suspended = True, self._job.progress.form.suspended
        self._note_form()
        if was_suspended:
            await self._journal.note("woken", "woken: it is its turn")

    def end_turn(self, interval: Interval) -> None:
        """It keeps its seat until it asks again, so that it competes for that seat too."""
        self.has_turn = False
        self._ranking.report(self._id, interval)
        self._note_form()

    def deliver(self) -> None:
        self._note_form()
        self.account(Phase.DELIVERING)
        self._move(Stage.BUILDING)

    # Workloads that other jobs have too.

    def share(self, workloads: Iterable[str]) -> None:
        """Racers keep their trials apart, and `retune` trusts only those of its own group."""
        job, spec = self._job, self._job.tuning
        apart = (job.group, spec.search.tuner) if job.racing or spec.search.retune else None
        self._contest.commons.join(job.id, (job.device_class, spec.objective, apart), workloads)

    @property
    def busy(self) -> frozenset[str]:
        return self._contest.commons.busy(self._id, self._contest.stranded)

    def take_news(self) -> list[Trial]:
        spec, news = self._job.tuning, self._contest.commons.take_news(self._id)
        return [trial for trial in news if trial.holds_under(spec.limits, spec.objective)]

    def hold(self, workloads: Collection[str], trials: int) -> None:
        """In place of what it held before."""
        self._contest.commons.claim(self._id, workloads)
        self._out = trials
        self.account()
        if not workloads:
            self._contest.wake_waiters()

    def arrived(self, trials: Collection[Trial]) -> None:
        for trial in trials:
            self._contest.commons.publish(self._id, trial)
        self._out -= len(trials)
        self.account()

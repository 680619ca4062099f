"""A tuning job's loop. An epoch proposes candidates, has them measured, and commits the trials."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from trimfleet.core.cost import Objective
from trimfleet.core.errors import TrimfleetError
from trimfleet.core.forecast import Bottleneck
from trimfleet.core.model import Roofline
from trimfleet.core.text.units import counted
from trimfleet.core.trial import Attempt, Conditions, Trial
from trimfleet.core.tune_spec import Strategy
from trimfleet.scheduler.data.records import Record
from trimfleet.scheduler.data.timeline import SchedulerBusy
from trimfleet.scheduler.data.timing import MEASURING
from trimfleet.scheduler.dispatch.dispatcher import attempts_for
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.jobs.tuning.challenges import challenge
from trimfleet.scheduler.jobs.tuning.devices import JobDevices
from trimfleet.scheduler.jobs.tuning.preparation import PreparedJob
from trimfleet.scheduler.jobs.tuning.remote_model import RemoteModel
from trimfleet.scheduler.jobs.tuning.share import JobShare
from trimfleet.scheduler.policy.survey import Proposal, Stop
from trimfleet.scheduler.policy.survey.strategies import Allotment

T = TypeVar("T")


class Epochs:
    """Takes a prepared job forward, one step at a time. A step may be cancelled at any point."""

    def __init__(
        self,
        prepared: PreparedJob,
        journal: Journal,
        devices: JobDevices,
        model: RemoteModel,
        share: JobShare,
    ) -> None:
        self._prepared, self._survey, self._filter = prepared, prepared.survey, prepared.filter
        self._weight_bytes = prepared.analysis.weight_bytes
        self._journal, self._job, self._spec = journal, journal.job, journal.job.tuning
        self._devices, self._model, self._share = devices, model, share

    def _require_hope(self, *, final: bool = False) -> None:
        if problem := self._survey.hopeless(final=final):
            raise TrimfleetError(problem)

    def stop(self, delivery_s: float) -> Stop | None:
        """Why the job should take no further step, given what its delivery will take."""
        for trial in self._share.trials_of_others():
            self._survey.hear_of(trial)
        self._job.progress.active_tasks = self._survey.active
        self._share.expect(self._survey.trial_s, delivery_s)
        limit, own = self._share.stop(), self._survey.stop(self._model.timing_s)
        if stop := self._prepared.stop or own or limit:
            self._require_hope(final=True)
        return stop

    async def step(self) -> None:
        """One epoch, or one of the waits before it. Either may bring a reason to stop."""
        survey, share = self._survey, self._share
        allotment, room = survey.allot(share.busy_workloads), share.room
        if survey.needs_roofline:
            survey.record_roofline(await self._roofline())
        elif not allotment:
            await share.stand_by("idle while another job tunes the same operators")
        elif room == 0:
            await share.stand_by("idle: the rest of the budget is reserved for other models")
        elif not share.has_turn:
            await share.await_turn()
        else:
            await self._epoch(allotment, room)

    async def _roofline(self) -> Roofline | None:
        """None for an energy objective, which a slower kernel may serve better."""
        if self._spec.objective is not Objective.LATENCY:
            return None
        with self._journal.phase(MEASURING):
            return await self._model.roofline(self._weight_bytes)

    async def _epoch(self, allotment: Allotment, room: int | None) -> None:
        share, whole = self._share, len(allotment) == len(self._survey.allot())
        most = sum(count for _, count in allotment)
        try:
            share.claim([p.search.task.workload for p, _ in allotment], min(most, room or most))
            proposals = await self._propose(allotment, room)
            if not proposals:
                return
            share.claim([proposal.task.workload for proposal in proposals], len(proposals))
            await self._measure(proposals)
        finally:
            share.release()
        await self._think(self._survey.consult_network)
        with self._journal.phase(MEASURING):
            await self._end(whole=whole)

    async def _think(self, work: Callable[[], T]) -> T:
        """Off the event loop, since each of hundreds of tasks may need a model fitted."""
        with self._journal.phase(MEASURING), self._journal.timing(Bottleneck.SEARCH):
            task = asyncio.ensure_future(asyncio.to_thread(work))
            try:
                return await asyncio.shield(task)
            finally:
                await asyncio.wait([task])  # Even after a pause, which goes on to use the survey.
                self._filter.account()

    async def _propose(self, allotment: Allotment, room: int | None) -> list[Proposal]:
        await self._filter.refresh()
        return await self._think(lambda: self._survey.propose(allotment, room))

    def _attempts(self, proposals: Sequence[Proposal]) -> list[Attempt]:
        spec, longest_s = self._spec, self._share.longest_trial_s(self._devices.count or 1)
        limits = replace(spec.limits, timeout_s=min(spec.limits.timeout_s, longest_s))
        conditions = Conditions(self._devices.threads, self._weight_bytes, spec.objective)
        return attempts_for(proposals, conditions, limits, self._devices.payer)

    async def _measure(self, proposals: Sequence[Proposal]) -> None:
        await self._journal.doing("measuring candidates")
        measuring, arrived_at = self._devices.measure(self._attempts(proposals)), time.monotonic()
        async with contextlib.aclosing(measuring) as arrivals:
            async for trials in arrivals:
                arrived_at = time.monotonic()
                await self._commit(trials)
                self._require_hope()
                if self._share.overdrawn:
                    break
        # The devices work on during every commit but the last.
        self._journal.emit(SchedulerBusy(Bottleneck.STORE, time.monotonic() - arrived_at))

    async def _commit(self, arrived: Sequence[tuple[str, Trial]]) -> None:
        """The store has them before the survey or any other job does."""
        now, subjects = time.time(), self._prepared.subjects
        records = [Record(id_, now, subjects[t.candidate.workload], t) for id_, t in arrived]
        try:
            await self._journal.record(records)
        finally:  # A commit goes through even if a pause cuts the wait for it short.
            trials = [record.trial for record in records]
            for trial in trials:
                self._survey.record(trial, own=True)
            self._share.arrived(trials, self._survey.trial_s)

    async def _time_model(self) -> tuple[str, float | None]:
        """What was found in words, and the latency if there is one."""
        job, survey = self._job, self._survey
        next_s = self._model.timing_s * self._devices.threads
        due = survey.worth_measuring(job.progress.measuring_s, next_s, job.usage.cpu_s)
        if due and not self._share.overdrawn:
            return await challenge(self._journal, self._model, survey)
        if survey.changed:
            return "faster kernels found, model not yet timed", None
        return "no new best", survey.incumbent.latency_ms

    async def _end(self, *, whole: bool) -> None:
        """Only a `whole` epoch, which left no task to another job, can be a plateau."""
        job, survey, progress = self._job, self._survey, self._job.progress
        before_s = job.usage.agents.device_s
        found, latency_ms = await self._time_model()
        interval = survey.end_interval(job.usage.agents.device_s - before_s)
        self._share.end_turn(interval if whole else dataclasses.replace(interval, tasks_us=None))
        figures = {"gain": interval.gain, "cost_s": interval.cost_s}
        if latency_ms is not None:
            survey.record_epoch(latency_ms, interval.cost_s)
            figures["latency_ms"] = latency_ms
        for change in survey.task_changes():
            kind = "task_suspended" if change.suspended else "task_woken"
            self._journal.add(kind, change.message, change.figures)
        progress.epoch, progress.active_tasks = progress.epoch + 1, survey.active
        kind = "batch" if self._spec.search.strategy is Strategy.SEQUENTIAL else "epoch"
        said = f"{kind} {progress.epoch}: {counted(progress.trials, 'trial')}, {found}"
        await self._journal.note(kind, said, figures | self._journal.totals)

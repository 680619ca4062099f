"""Starts, finds, follows, pauses and ends jobs."""

import asyncio
import contextlib
import copy
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from trimfleet.core.cost import Cost
from trimfleet.core.errors import (
    BadInputError,
    LimitError,
    NotFoundError,
    TrimfleetError,
    WrongStateError,
)
from trimfleet.core.job import Event, Job, JobState, Spec, Submission
from trimfleet.core.job_tags import validate_tags
from trimfleet.core.ranking import Place
from trimfleet.core.system.cpu_time import UnchargedCpuTime
from trimfleet.core.teams import team_or_own
from trimfleet.core.text.units import counted
from trimfleet.scheduler.data.teams import Visible
from trimfleet.scheduler.jobs import submissions
from trimfleet.scheduler.jobs.forecasting.forecaster import Forecaster
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.jobs.runner import Runner
from trimfleet.scheduler.jobs.serving.advising import AdviceJob
from trimfleet.scheduler.jobs.serving.colocating import Colocating
from trimfleet.scheduler.jobs.serving.throttling import Throttling
from trimfleet.scheduler.jobs.submissions import Wanted
from trimfleet.scheduler.jobs.tuning.context import TuningContext
from trimfleet.scheduler.jobs.tuning.tuning import Tuning
from trimfleet.scheduler.policy.autoscaling.market import Need
from trimfleet.scheduler.quotas.quotas import Quotas
from trimfleet.scheduler.store import UNFINISHED
from trimfleet.scheduler.store.inventories import Inventories
from trimfleet.scheduler.store.tombstones import is_tombstone
from trimfleet.transport.identity import Identity, Role

_WATCH_EVERY_S, _WATCH_QUIET_S = 0.25, 5.0


def asked_blobs(asked: Submission) -> set[str]:
    specs: list[Spec] = [member.tune for member in asked.members] or [asked.spec]
    return {digest for spec in specs for digest in spec.blobs}


@dataclass(frozen=True)
class _Running:
    """A running job's journal, its runner, and the task that runs it."""

    journal: Journal
    runner: Runner
    task: asyncio.Task[None]


class Jobs:
    """The running jobs, and the changes of state that users may ask for."""

    def __init__(self, context: TuningContext, forecaster: Forecaster, quotas: Quotas) -> None:
        self._context, self._forecaster, self._quotas = context, forecaster, quotas
        self._store, self._fleet, self._arbiter = context.store, context.fleet, context.arbiter
        self._max_per_user = context.fleet.config.max_jobs_per_user
        self._teams = context.store.teams
        self._running: dict[str, _Running] = {}
        self._changing = asyncio.Lock()
        self._cpu_time = UnchargedCpuTime()

    def _journal(self, job: Job) -> Journal:
        return Journal(job, self._store, self._cpu_time, Inventories(self._fleet.blobs.folder))

    async def recover(self, *, resume: bool) -> None:
        """Deals with the jobs that were running when the last scheduler stopped."""
        jobs = []
        for job in await self._store.jobs_in(JobState.RUNNING):
            if why := self._why_currency_stops(job):
                await self._end_idle(job, JobState.PAUSED, why)
            else:
                jobs.append(job)
        if resume:
            for group in dict.fromkeys(job.group for job in jobs):
                await self._start([job for job in jobs if job.group == group])
            return
        for job in jobs:
            await self._end_idle(job, JobState.PAUSED, "its scheduler stopped")

    def _why_currency_stops(self, job: Job) -> str:
        """Why the job cannot go on, if the site has changed its currency since it counted money."""
        now = self._fleet.currency
        if job.currency in ("", now) or not (job.usage.agents.money or job.spec.budget.money):
            return ""
        return (
            f"job {job.id} counts money in {job.currency}, and the site's `currency` is now {now}. "
            "Submit it again."
        )

    async def _end_idle(self, job: Job, state: JobState, message: str) -> None:
        """Puts a job that has no runner into `state`, and commits that."""
        journal = self._journal(job)
        journal.end(state)
        await journal.note(state.value, message)

    async def close(self) -> None:
        tasks = [running.task for running in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _start(self, jobs: Sequence[Job], fresh: Sequence[Job] = ()) -> list[Job]:
        """Starts jobs of one group. Returns copies, as they are at their start."""
        journals = [self._journal(job) for job in jobs]
        for journal in journals:
            job, kind = journal.job, "started" if journal.job in fresh else "resumed"
            job.state, job.activity = JobState.RUNNING, "starting"
            if not job.pausing:
                job.pause_reason = ""
            job.currency = self._fleet.currency
            after = f" after {counted(job.progress.trials, 'trial')}" if kind == "resumed" else ""
            await journal.note(kind, kind + after)
        if jobs and jobs[0].tune:
            group = await self._store.group(jobs[0].group, tombstones=True)
            self._arbiter.open_budget(group, jobs)
        for journal in journals:
            self._run(journal)
        return copy.deepcopy(list(jobs))

    def _runner(self, journal: Journal) -> Runner:
        job, fleet = journal.job, self._fleet
        if job.throttle:
            return Throttling(journal, fleet, job.throttle)
        if job.colocate:
            return Colocating(journal, fleet, job.colocate)
        self._forecaster.watch(journal)
        return Tuning(journal, self._context)

    def _run(self, journal: Journal) -> None:
        runner = self._runner(journal)
        running = _Running(journal, runner, asyncio.create_task(runner.run()))
        self._running[journal.job.id] = running

        def forget(_: object) -> None:
            runner.leave()
            if self._running.get(journal.job.id) is running:
                del self._running[journal.job.id]
                self._fleet.blobs.holds.release(journal.job.id)

        running.task.add_done_callback(forget)

    def running(self) -> list[Job]:
        jobs = (each.journal.job for each in self._running.values())
        return [job for job in jobs if job.state is JobState.RUNNING]

    def _require_room(self, owner: Identity, more: int) -> None:
        jobs = (each.journal.job for each in self._running.values())
        running = sum(self._teams.is_owner(owner, job) for job in jobs)
        if running + more > self._max_per_user:
            raise LimitError(
                f"{owner.name} would have over {self._max_per_user} running jobs, which "
                "`max_jobs_per_user` in the scheduler's config forbids. Wait for some to end, or "
                "pause or cancel them."
            )

    async def submit(self, asked: Submission, caller: Identity) -> list[Job]:
        # Shielded: a caller that hangs up must not leave a job stored but never started.
        return await asyncio.shield(self._submit(asked, caller))

    def _own(self, owner: Identity, jobs: Sequence[Job]) -> list[Job]:
        return [job for job in jobs if self._teams.is_owner(owner, job)]

    async def _unfinished_group(self, owner: Identity, wanted: Sequence[Wanted]) -> list[Job]:
        """The jobs of an equal submission, of which some can go on."""
        unfinished = self._own(owner, await self._store.jobs_in(*UNFINISHED))
        groups = (job.group for job in unfinished if any(w.describes(job) for w in wanted))
        for group in dict.fromkeys(groups):
            members = await self._store.group(group, tombstones=True)
            jobs = [job for job in members if not is_tombstone(job)]
            is_equal = submissions.describe(wanted, jobs, deleted=len(members) - len(jobs))
            if is_equal and not any(map(self._why_currency_stops, jobs)):
                return jobs
        return []

    async def _retag(self, job: Job, tags: dict[str, str]) -> None:
        """For a stored job that a submission continues."""
        if tags == job.tags:
            return
        validate_tags(tags)
        job.tags = tags
        running = self._running.get(job.id)
        journal = running.journal if running else self._journal(await self._store.job(job.id))
        journal.job.tags = tags
        await journal.note("tagged", "tagged " + ", ".join(map("=".join, tags.items())))

    async def _submit(self, asked: Submission, caller: Identity) -> list[Job]:
        await submissions.validate(asked)
        owner = caller.name
        async with self._changing:
            same_id = await self._store.jobs_of_request(owner, asked.request_id)
            if known := self._own(caller, same_id):
                if deleted := next(filter(is_tombstone, known), None):
                    raise NotFoundError(
                        f"request id {asked.request_id!r} gave job {deleted.id}, which has been "
                        "deleted. To run it again, give a new request id."
                    )
                if not submissions.is_repeat(asked, known):
                    raise BadInputError(
                        f"request id {asked.request_id!r} was used for another job. Give a new one."
                    )
                return known
            for digest in asked_blobs(asked):
                await asyncio.to_thread(self._fleet.blobs.existing, digest)
            wanted = submissions.wanted_jobs(asked, self._fleet)
            earlier = await self._unfinished_group(caller, wanted) if asked.resume else []
            group, jobs, fresh = earlier[0].group if earlier else secrets.token_hex(6), [], []
            # A group stays in its team, even if its owner has joined one since.
            named_team = earlier[0].team if earlier else caller.team
            kept = [job for job in earlier if job.state in (*UNFINISHED, JobState.DONE)]
            for each in wanted:
                if (job := next(filter(each.describes, kept), None)) is None:
                    fresh.append(job := each.job(secrets.token_hex(6), time.time(), owner, group))
                    job.team, job.currency = named_team, self._fleet.currency
                    job.tags = dict(asked.tags_for(job.name))
                jobs.append(job)
            idle = [job for job in jobs if job in fresh or job.state is JobState.PAUSED]
            self._require_room(caller, len(idle))
            team = team_or_own(named_team, owner)
            if idle:
                await self._quotas.require_room(team, self.running(), len(idle))
            if fresh:
                await self._quotas.storage.require_room(team, asked_blobs(asked))
            for job in jobs:
                await self._retag(job, job.tags | asked.tags_for(job.name))
            for job in idle:
                job.usage.wall_s += asked.spent_s
            await self._store.add_request(owner, asked.request_id, jobs, fresh)
            started = {job.id: job for job in await self._start(idle, fresh)}
            return [started.get(job.id, job) for job in jobs]

    async def get(self, job_id: str) -> Job:
        running = self._running.get(job_id)
        if running and running.journal.unsaved:  # The store is failing, and the job says why.
            return copy.deepcopy(running.journal.job)
        return self.shown(await self._store.job(job_id))

    def shown(self, job: Job) -> Job:
        """Gives a stored job its forecast, and the site's currency if it has none."""
        job.currency = job.currency or self._fleet.currency
        if job.state is JobState.RUNNING and (running := self._running.get(job.id)):
            runner = running.runner
            job.forecast = (
                runner.forecast() if isinstance(runner, AdviceJob) else self._forecaster.of(job.id)
            )
        return job

    def places(self, teams: Visible = None) -> list[Place]:
        """The places of the teams' tuning jobs in the ranking."""
        return [place for place in self._arbiter.places() if teams is None or place.team in teams]

    def needs(self) -> list[Need]:
        runners = (each.runner for each in self._running.values())
        return self._forecaster.needs() + [
            each.need() for each in runners if isinstance(each, AdviceJob)
        ]

    async def best_so_far(self, job_id: str, caller: Identity) -> Job:
        """The job, with its best model so far.

        Building that spends the job's budget, so only its owner or an admin gets a new one. Others
        get the last that was built.
        """
        if (running := self._running.get(job_id)) and isinstance(tuning := running.runner, Tuning):
            if self._teams.may_change(caller, running.journal.job):
                await tuning.snapshot()
            if tuning.delivers_soon:
                await asyncio.wait([running.task])
        return await self.get(job_id)

    async def _change(self, job_id: str, caller: Identity, to: JobState) -> Job:
        async with self._changing:
            job, running = await self.get(job_id), self._running.get(job_id)
            job.forecast = None  # It may be stored again.
            self._teams.require_may_change(caller, job)
            if running and (
                to is JobState.CANCELLED or running.journal.job.state is not JobState.RUNNING
            ):
                if running.journal.job.state is JobState.RUNNING or running.journal.unsaved:
                    running.task.cancel()
                await asyncio.wait([running.task])
                job = await self._store.job(job_id)
                if job.state is JobState.RUNNING:  # With what it has spent since its last commit.
                    job.usage = running.journal.account().usage
                running = None
            if job.state not in (*UNFINISHED, to):
                advice = ". To go further, submit it again" if to is JobState.RUNNING else ""
                raise WrongStateError(f"job {job_id} has already ended: it is {job.state}{advice}")
            if to is JobState.CANCELLED and job.state is not to:
                await self._end_idle(job, to, f"cancelled by {caller.name}")
            elif to is JobState.RUNNING and running and job.pausing:
                raise WrongStateError(
                    f"job {job_id} is still pausing. Resume it once it is paused."
                )
            elif to is JobState.RUNNING and not running:
                if why := self._why_currency_stops(job):
                    raise WrongStateError(why)
                self._require_room(Identity(Role.USER, job.owner, team=job.team), 1)
                await self._quotas.require_room(job.team_or_own, self.running(), 1)
                await self._start([job])
            elif to is JobState.PAUSED and running:
                await running.runner.pause()
            return await self.get(job_id)

    async def charge(self, job_id: str, cost: Cost) -> None:
        """Adds a cost that came with no trial to a job in any state."""
        async with self._changing:
            running = self._running.get(job_id)
            if running and not running.task.done():
                await running.journal.charge(cost)
                self._arbiter.recount(running.journal.job)
                return
            await self._store.add_cost(job_id, cost)
            with contextlib.suppress(TrimfleetError):  # It is booked, and must not be again.
                self._arbiter.recount(await self._store.job(job_id))

    async def pause(self, job_id: str, caller: Identity) -> Job:
        return await asyncio.shield(self._change(job_id, caller, JobState.PAUSED))

    async def pause_because(self, job_id: str, reason: str) -> None:
        """A pause of the scheduler's own. The job may have ended meanwhile."""
        async with self._changing:
            running = self._running.get(job_id)
            if running and running.journal.job.state is JobState.RUNNING:
                await running.runner.pause(reason)

    async def resume(self, job_id: str, caller: Identity) -> Job:
        return await asyncio.shield(self._change(job_id, caller, JobState.RUNNING))

    async def cancel(self, job_id: str, caller: Identity) -> Job:
        return await asyncio.shield(self._change(job_id, caller, JobState.CANCELLED))

    async def watch(self, job_id: str, after_event: int) -> AsyncIterator[tuple[Job, list[Event]]]:
        """Yields the job and its new events from the store, so only what is committed shows."""
        last, sent_at = None, 0.0
        while True:
            job = await self.get(job_id)
            events = await self._store.events(job_id, after_event)
            if job != last or events or time.monotonic() - sent_at > _WATCH_QUIET_S:
                sent_at = time.monotonic()
                yield job, events
            if job.state is not JobState.RUNNING:
                return
            last, after_event = job, events[-1].number if events else after_event
            if running := self._running.get(job_id):
                await asyncio.wait([running.task], timeout=_WATCH_EVERY_S)
            else:
                await asyncio.sleep(_WATCH_EVERY_S)

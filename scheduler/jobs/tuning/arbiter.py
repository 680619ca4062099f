"""Divides the devices, the budgets and the shared workloads among the running tuning jobs."""

import asyncio
import functools
import time
from collections import Counter
from collections.abc import Sequence

from trimfleet.core.job import Job, JobState
from trimfleet.core.ranking import Place
from trimfleet.scheduler.dispatch.changes import Changes
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.policy.ranking.accounts import account_of
from trimfleet.scheduler.policy.ranking.budget import GroupBudget, Status
from trimfleet.scheduler.policy.ranking.ranking import Devices, RankedJob, Ranking, plateau_of
from trimfleet.scheduler.policy.ranking.shared_workloads import SharedWorkloads

_LOOK_EVERY_S = 1.0


class Arbiter:
    """Applies the ranking to the real fleet and clock, and keeps each group's budget."""

    def __init__(self, fleet: Fleet) -> None:
        self.ranking, self.workloads, self._fleet = Ranking(), SharedWorkloads(), fleet
        self._turns: dict[str, asyncio.Event] = {}
        self.stranded: frozenset[str] = frozenset()
        self._jobs: dict[str, Job] = {}
        self._budgets: dict[str, GroupBudget] = {}
        self._changes = Changes()

    def open_budget(self, group: Sequence[Job], starting: Sequence[Job]) -> None:
        """For all that start together at once, so that the first cannot spend the others' part."""
        if group[0].group not in self._budgets:
            self._budgets[group[0].group] = GroupBudget(group[0].tuning.budget, group[0].currency)
        budget = self._budgets[group[0].group]
        for job in group:
            if job.id not in self._jobs:
                budget.update(job.id, account_of(job, Status.ENDED))
        for job in starting:
            budget.update(job.id, account_of(job, Status.UNPLACED))

    def join(self, job: Job) -> tuple[GroupBudget, asyncio.Event]:
        """Returns the job's budget, and an event that is set when it gets a turn."""
        spec = job.tuning
        weight = (spec.priority, spec.budget.inferences)
        self.ranking.join(
            RankedJob(job.id, *weight, plateau_of(spec.search), job.race), job.progress.form
        )
        self._jobs[job.id], self._turns[job.id] = job, asyncio.Event()
        return self._budgets[job.group], self._turns[job.id]

    def leave(self, job: Job) -> None:
        self.ranking.leave(job.id, delivered=job.state is JobState.DONE)
        self.workloads.leave(job.id)
        del self._jobs[job.id], self._turns[job.id]
        self._budgets[job.group].update(job.id, account_of(job, Status.ENDED))
        if self._budgets[job.group].closed:
            del self._budgets[job.group]
        self.decide()
        self.wake_waiters()

    def decide(self) -> None:
        @functools.cache
        def fitting(needs: frozenset[str]) -> Devices:
            return frozenset(link.name for link in self._fleet.usable(needs))

        devices = {job: fitting(needs) for job, needs in self._fleet.needs.items()}
        self.stranded = frozenset(job for job, each in devices.items() if not each)
        for budget in self._budgets.values():
            budget.stranded = self.stranded
        for job in self.ranking.decide(time.monotonic(), devices):
            self._turns[job].set()

    async def keep_time(self) -> None:
        """Devices come and go, and turns run into overtime."""
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            self.decide()

    def wake_waiters(self) -> None:
        self._changes.announce()

    async def change(self) -> None:
        """Returns when a job has given workloads or budget back, or a little later."""
        await self._changes.wait(_LOOK_EVERY_S)

    def places(self) -> list[Place]:
        """By device class, and best first within each."""
        ranking, weights, seen, places = self.ranking, self.ranking.weights(), Counter[str](), []
        for name, score in ranking.scores().items():
            job = self._jobs[name]
            seen[job.device_class] += 1
            place = Place(
                job=name,
                name=job.title,
                device_class=job.device_class,
                position=seen[job.device_class],
                stage=ranking.stage_of(name),
                weight=weights[name],
                form=job.progress.form,
                score=score,
                latency_ms=job.progress.latency_ms,
            )
            places.append(place)
        return sorted(places, key=lambda place: place.device_class)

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
    """Applies the ranking to the real fleet and clock, and keeps each group's budget.

    With teams in use, each team has a ranking of its own, with a slot for every device. A job's
    priority, rivals and plateaus then count only within its team, and dispatch divides the devices'
    time between the teams.
    """

    def __init__(self, fleet: Fleet) -> None:
        self.workloads, self._fleet = SharedWorkloads(), fleet
        self._rankings: dict[str, Ranking] = {}
        self._turns: dict[str, asyncio.Event] = {}
        self._stranded: frozenset[str] = frozenset()
        self._jobs: dict[str, Job] = {}
        self._budgets: dict[str, GroupBudget] = {}
        self._changes = Changes()

    def _team_of(self, job: Job) -> str:
        return job.team_or_own if self._fleet.config.use_teams else ""

    def ranking_of(self, job: Job) -> Ranking:
        return self._rankings[self._team_of(job)]

    def not_waited_for(self, job: Job) -> frozenset[str]:
        """The jobs whose claims on workloads do not hold this one up.

        Another team's job may be far back in that team's queue.
        """
        team = self._team_of(job)
        others = (ranking.jobs for name, ranking in self._rankings.items() if name != team)
        return self._stranded.union(*others)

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

    def recount(self, job: Job) -> None:
        """Tells the group's budget what a job has spent by now, if the job has left it."""
        if job.group in self._budgets and job.id not in self._jobs:
            self._budgets[job.group].update(job.id, account_of(job, Status.ENDED))

    def join(self, job: Job) -> tuple[GroupBudget, asyncio.Event]:
        """Returns the job's budget, and an event that is set when it gets a turn."""
        spec = job.tuning
        weight = (spec.priority, spec.budget.inferences)
        self._rankings.setdefault(self._team_of(job), Ranking()).join(
            RankedJob(job.id, *weight, plateau_of(spec.search), job.race), job.progress.form
        )
        self._jobs[job.id], self._turns[job.id] = job, asyncio.Event()
        return self._budgets[job.group], self._turns[job.id]

    def leave(self, job: Job) -> None:
        self.ranking_of(job).leave(job.id, delivered=job.state is JobState.DONE)
        if not self.ranking_of(job).jobs:
            del self._rankings[self._team_of(job)]
        self.workloads.leave(job.id)
        del self._jobs[job.id], self._turns[job.id]
        self._budgets[job.group].update(job.id, account_of(job, Status.ENDED))
        if self._budgets[job.group].closed:
            del self._budgets[job.group]
        self.decide()
        self.wake_waiters()

    def decide(self, only: Ranking | None = None) -> None:
        """A job's own move concerns `only` its team's ranking."""

        @functools.cache
        def fitting(needs: frozenset[str]) -> Devices:
            return frozenset(link.name for link in self._fleet.usable(needs))

        devices = {job: fitting(needs) for job, needs in self._fleet.needs.items()}
        self._stranded = frozenset(job for job, each in devices.items() if not each)
        for budget in self._budgets.values():
            budget.stranded = self._stranded
        for ranking in [only] if only else self._rankings.values():
            for job in ranking.decide(time.monotonic(), devices):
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
        """By device class and team, and best first within those."""
        places = [place for team in self._rankings for place in self._places_in(team)]
        return sorted(places, key=lambda place: (place.device_class, place.team))

    def _places_in(self, team: str) -> list[Place]:
        ranking = self._rankings[team]
        weights, seen, places = ranking.weights(), Counter[str](), []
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
                team=team,
            )
            places.append(place)
        return places

"""What all running jobs share: the ranking, their groups' purses, and the commons."""

import asyncio
import functools
import time
from collections import Counter
from collections.abc import Sequence

from trimfleet.core.job import Job, JobState
from trimfleet.core.ranking import Place
from trimfleet.scheduler.changes import Changes
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.ranking.accounts import account_of
from trimfleet.scheduler.ranking.commons import Commons
from trimfleet.scheduler.ranking.purse import Phase, Purse
from trimfleet.scheduler.ranking.ranking import Devices, Entrant, Ranking, plateau_of

_LOOK_EVERY_S = 1.0


class Contest:
    def __init__(self, fleet: Fleet) -> None:
        self.ranking, self.commons, self._fleet = Ranking(), Commons(), fleet
        self.turns: dict[str, asyncio.Event] = {}
        self.stranded: frozenset[str] = frozenset()
        self._jobs: dict[str, Job] = {}
        self._purses: dict[str, Purse] = {}
        self._changes = Changes()

    def open_purse(self, group: Sequence[Job], starting: Sequence[Job]) -> None:
        """For all that start together at once, so that the first cannot spend the others' part."""
        if group[0].group not in self._purses:
            self._purses[group[0].group] = Purse(group[0].tuning.budget)
        purse = self._purses[group[0].group]
        for job in group:
            if job.id not in self._jobs:
                purse.update(job.id, account_of(job, Phase.ENDED))
        for job in starting:
            purse.update(job.id, account_of(job, Phase.UNPLACED))

    def join(self, job: Job) -> Purse:
        spec = job.tuning
        weight = (spec.priority, spec.budget.inferences)
        self.ranking.join(
            Entrant(job.id, *weight, plateau_of(spec.search), job.race), job.progress.form
        )
        self._jobs[job.id], self.turns[job.id] = job, asyncio.Event()
        return self._purses[job.group]

    def leave(self, job: Job) -> None:
        self.ranking.leave(job.id, delivered=job.state is JobState.DONE)
        self.commons.leave(job.id)
        del self._jobs[job.id], self.turns[job.id]
        self._purses[job.group].update(job.id, account_of(job, Phase.ENDED))
        if self._purses[job.group].closed:
            del self._purses[job.group]
        self.decide()
        self.wake_waiters()

    def decide(self) -> None:
        @functools.cache
        def fitting(needs: frozenset[str]) -> Devices:
            return frozenset(link.name for link in self._fleet.usable(needs))

        devices = {job: fitting(needs) for job, needs in self._fleet.needs.items()}
        self.stranded = frozenset(job for job, each in devices.items() if not each)
        for purse in self._purses.values():
            purse.stranded = self.stranded
        for job in self.ranking.decide(time.monotonic(), devices):
            self.turns[job].set()

    async def keep_time(self) -> None:
        """Devices come and go, and seats run into overtime."""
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

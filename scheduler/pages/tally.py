"""Totals over every job in the store. A job that has ended is read only once."""

import asyncio
import copy
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from trimfleet.core.cost import EnergySource
from trimfleet.core.errors import NotFoundError
from trimfleet.core.job import Job, JobState
from trimfleet.scheduler.jobs.waiting import WAITING
from trimfleet.scheduler.store import UNFINISHED, Store


@dataclass
class Totals:
    """Counts and costs, added up over jobs.

    `joules` are the agents', by source. A source that never gave a figure is not among them.
    """

    jobs: Counter[JobState] = field(default_factory=Counter)
    trials: Counter[str] = field(default_factory=Counter)
    joules: defaultdict[EnergySource, float] = field(default_factory=lambda: defaultdict(float))
    without_agent: int = 0
    dropped: int = 0
    cpu_s: float = 0.0
    device_s: float = 0.0
    unmetered_s: float = 0.0
    money: float | None = None

    def add(self, job: Job) -> None:
        agents = job.usage.agents
        self.jobs[job.state] += 1
        self.trials.update(job.progress.outcomes)
        self.without_agent += job.activity.startswith(WAITING)
        self.dropped += job.progress.filtering.dropped
        self.cpu_s += job.usage.cpu_s
        self.device_s += agents.device_s
        self.unmetered_s += agents.unmetered_s
        for entry in agents.energy:
            self.joules[entry.source] += entry.joules
        if agents.money is not None:
            self.money = (self.money or 0.0) + agents.money


class Tally:
    """Keeps the `Totals` of the store's jobs up to date."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, asyncio.Lock()
        self._ended = Totals()
        self._open: set[str] = set()
        self._mark = 0

    def _meet(self, job: Job) -> None:
        if job.state in UNFINISHED:
            self._open.add(job.id)
        else:
            self._open.discard(job.id)
            self._ended.add(job)

    async def _read_new(self) -> None:
        while True:
            jobs, mark = await self._store.jobs_since(self._mark)
            if mark == self._mark:
                return
            for job in jobs:
                self._meet(job)
            self._mark = mark

    async def totals(self) -> Totals:
        async with self._lock:
            await self._read_new()
            going = {job.id: job for job in await self._store.jobs_in(*UNFINISHED)}
            for job_id in self._open - going.keys():
                try:
                    going[job_id] = await self._store.job(job_id)
                    self._meet(going[job_id])
                except NotFoundError:  # Its row is damaged.
                    self._open.remove(job_id)
            totals = copy.deepcopy(self._ended)
            for job_id in sorted(self._open):
                totals.add(going[job_id])
            return totals

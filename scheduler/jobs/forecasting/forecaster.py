"""The forecasts of all running jobs, and the costs that they rest on."""

import asyncio
import contextlib
import itertools
import math
import time
from collections import Counter, defaultdict

from trimfleet.core.errors import TrimfleetError
from trimfleet.core.forecast import Forecast
from trimfleet.core.job import Job
from trimfleet.core.model import Analysis
from trimfleet.scheduler.data.timeline import (
    ClassChosen,
    Left,
    Milestone,
    ModelDelivered,
    ModelImported,
    TimelineEvent,
)
from trimfleet.scheduler.data.timing import family_of
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.jobs.forecasting.job_forecast import JobForecast
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.policy.autoscaling.market import Need, Want, due_in
from trimfleet.scheduler.policy.forecast.costs import Costs
from trimfleet.scheduler.policy.forecast.estimate import Estimate
from trimfleet.scheduler.store import Store

_FRESH_S = 1.0
# A family's costs are fitted again once its jobs have grown by this share.
_GROWTH = 0.2


class Forecaster:
    """Observes the tuning jobs. Forecasts are made when they are asked for, and never stored."""

    def __init__(self, store: Store, fleet: Fleet) -> None:
        self._store, self._fleet = store, fleet
        self._running: dict[str, JobForecast] = {}
        self._costs: dict[str, Costs] = {}
        self._news: Counter[str] = Counter()
        self._fitting = asyncio.Lock()
        self._forecasts: dict[str, Forecast | None] = {}
        self._made_at = -math.inf

    async def _costs_of(self, family: str) -> Costs:
        async with self._fitting:
            known = self._costs.get(family)
            if known is None or self._news[family] > _GROWTH * known.history or not known.history:
                del self._news[family]
                own = await self._store.timings.latest(family)
                others = [t for t in await self._store.timings.latest() if t.family != family]
                self._costs[family] = await asyncio.to_thread(
                    lambda: Costs().of_site(others).of_family(own)
                )
            return self._costs[family]

    async def estimate(
        self, job: Job, device_class: str, analysis: Analysis, members: int
    ) -> Estimate:
        spec, pooled = job.tuning, self._store.teams.pooled_with(job.team_or_own)
        costs = await self._costs_of(family_of(spec, device_class))
        workloads = [t.workload for t in analysis.tasks]
        known = (
            ()
            if spec.search.retune
            else await self._store.trials.known(device_class, workloads, pooled)
        )
        return Estimate(costs, spec, analysis, members, known)

    def watch(self, journal: Journal) -> None:
        """Forecasts the job from now on, until it leaves."""
        self._running[journal.job.id] = JobForecast(journal)
        journal.subscribe(self)

    def see(self, job: Job, event: TimelineEvent) -> None:
        if job.id not in self._running:
            return
        match event:
            case ClassChosen():
                company = self._on_class(job.device_class)
                if len(company) > 1:
                    for each in company:
                        each.note_company()
            case Left():
                del self._running[job.id]
            case _:
                self._running[job.id].see(event)

    async def reach(self, job: Job, milestone: Milestone) -> None:
        running = self._running[job.id]
        match milestone:
            case ModelImported(analysis, uploaded, members):
                estimate = await self.estimate(job, job.device_class, analysis, members)
                running.begin(estimate, uploaded=uploaded)
            case ModelDelivered(reason) if timing := running.timing(reason):
                with contextlib.suppress(TrimfleetError):  # The model is worth more than this.
                    await self._store.timings.add(timing)
                    self._news[timing.family] += 1

    def _on_class(self, device_class: str) -> list[JobForecast]:
        return [each for each in self._running.values() if each.job.device_class == device_class]

    def _refresh(self) -> None:
        """Jobs on the same devices share them evenly, until the shorter ones have ended."""
        sharing = defaultdict(list)
        members = Counter(each.job.group for each in self._running.values())
        for job_id, running in self._running.items():
            if job_id in self._fleet.needs:
                sharing[self._fleet.needs[job_id]].append((running.work(), running))
        self._forecasts, self._made_at = {}, time.monotonic()
        for needs, jobs in sharing.items():
            jobs.sort(key=lambda each: each[0].device_s)
            devices = len(self._fleet.usable(needs))
            if not devices:
                continue
            before = itertools.accumulate((w.device_s for w, _ in jobs), initial=0.0)
            for rank, ((work, running), before_s) in enumerate(zip(jobs, before, strict=False)):
                shared_s = (before_s + (len(jobs) - rank) * work.device_s) / devices
                time_s = max(shared_s, work.time_s(devices))
                self._forecasts[running.job.id] = running.forecast(
                    work, time_s, devices, members[running.job.group]
                )

    def of(self, job_id: str) -> Forecast | None:
        if time.monotonic() - self._made_at > _FRESH_S:
            self._refresh()
        return self._forecasts.get(job_id)

    def backlog_s(self, device_class: str) -> float:
        """The likely time until the jobs that run on the class now are done."""
        jobs = [each.job for each in self._on_class(device_class)]
        self._refresh()
        return max(
            (found.time_s.likely for job in jobs if (found := self._forecasts.get(job.id))),
            default=0.0,
        )

    def needs(self) -> list[Need]:
        """Each running job's remaining work and when it is due, for sizing the pools.

        A job with no deadline of its own is never so late as to call for every machine.
        """
        now, usual_s, needs = time.time(), self._fleet.config.usual_deadline, []
        members = Counter(each.job.group for each in self._running.values())
        for running in self._running.values():
            job, deadline_s = running.job, running.job.tuning.budget.deadline_s
            due_s = max(running.began_at + usual_s - now, usual_s / 2)
            due_s = due_in(deadline_s, now - job.created_at) if deadline_s else due_s
            want = Want.of(job.tuning, job.selector, job.device_class)
            needs.append(Need(want, running.affordable_work(members[job.group]), due_s))
        return needs

"""Runs the real survey, ranking and shared over recorded trials, on a simulated clock.

A model here is some recorded tasks, and its latency is the weighted sum of their recorded times.
"""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from trimfleet.core.budget import Budget
from trimfleet.core.device import Device
from trimfleet.core.job import StopReason
from trimfleet.core.model import Evaluation, Roofline
from trimfleet.core.ranking import Form, Stage
from trimfleet.core.space import Candidate, Task
from trimfleet.core.subject import subject_of
from trimfleet.core.trial import Trial
from trimfleet.core.tune_spec import Search
from trimfleet.filter.candidate_filter import CandidateFilter
from trimfleet.filter.network import Network
from trimfleet.scheduler.policy.ranking.budget import Account, GroupBudget, Status
from trimfleet.scheduler.policy.ranking.ranking import WARM_UP, RankedJob, Ranking, plateau_of
from trimfleet.scheduler.policy.survey import Proposal, Stop, Survey
from trimfleet.scheduler.tuners import tuner_named


class Answers(Protocol):
    task: Task
    cost_us: dict[str, float]
    best_us: float

    def trial(self, candidate: Candidate, rival: Candidate | None) -> Trial: ...


@dataclass(frozen=True)
class Site:
    """A measurement of a whole model takes `measuring_s` of a device, and of each of its cores."""

    device: Device
    agents: int = 1
    roofline: Roofline | None = None
    network: Network | None = None
    measuring_s: float = 0.0


@dataclass
class ReplayedJob:
    name: str
    tables: Sequence[Answers]
    search: Search = field(default_factory=Search)
    race: str = ""
    priority: float = 1.0
    cpu_s: float = 0.0
    measuring_s: float = 0.0
    trials: int = 0
    latency_us: float = 0.0
    stop: Stop | None = None


class _Running:
    def __init__(self, job: ReplayedJob, site: Site, budget: Budget, seed: int) -> None:
        self.job, self._site = job, site
        self._tables = {table.task.workload: table for table in job.tables}
        tasks, device = [table.task for table in job.tables], site.device
        candidate_filter = CandidateFilter(
            {t.workload: subject_of(t, device, device.threads) for t in tasks}, seed
        )
        candidate_filter.network = candidate_filter.ranker = site.network
        tuner = tuner_named(job.search.tuner)
        self.survey = Survey(tasks, budget, seed, tuner, candidate_filter, job.search)
        self.survey.record_roofline(site.roofline)
        self.survey.measured(self.survey.selection(), self._latency_us() / 1e3)
        self.out: list[Trial] = []

    def _latency_us(self) -> float:
        """A task without a working candidate counts with its slowest."""
        chosen = ((self._tables[c.workload], c) for c in self.survey.selection().candidates)
        return sum(t.task.weight * t.cost_us.get(c.key, max(t.cost_us.values())) for t, c in chosen)

    def send(self, proposals: Sequence[Proposal]) -> None:
        self.out = [self._tables[p.task.workload].trial(p.candidate, p.rival) for p in proposals]

    def receive(self) -> float:
        """Returns the device seconds of the measurement that ends the epoch."""
        job, survey, site = self.job, self.survey, self._site
        for trial in self.out:
            survey.record(trial, own=True)
        job.cpu_s += sum(trial.cost.cpu_s for trial in self.out)
        job.trials, self.out = job.trials + len(self.out), []
        job.latency_us, cpu_s = self._latency_us(), site.measuring_s * site.device.threads
        if not survey.worth_measuring(job.measuring_s, cpu_s, job.cpu_s):
            return 0.0
        survey.judge(survey.selection(), Evaluation(latency_ms=job.latency_us / 1e3))
        job.cpu_s, job.measuring_s = job.cpu_s + cpu_s, job.measuring_s + cpu_s
        return site.measuring_s


def replay(
    jobs: Sequence[ReplayedJob], site: Site, budget: Budget, seed: int, *, ranked: bool = True
) -> list[tuple[float, str]]:
    """Fills the jobs in, and returns each turn's time and job. A CPU second is a joule."""
    ranking, shared, order = Ranking(), GroupBudget(budget), itertools.count()
    running = {job.name: _Running(job, site, budget, seed) for job in jobs}
    devices = dict.fromkeys(running, frozenset(map(str, range(site.agents))))
    now, turns, due = 0.0, [], list[tuple[float, int, str]]()

    standing_by: list[str] = []

    def account(name: str) -> None:
        job, status = running[name].job, Status.ENDED
        if not job.stop:
            tried = ranking.form_of(name).intervals >= WARM_UP
            status = Status.TUNING if tried else Status.WARM_UP
        trial_s = running[name].survey.trial_s
        spent = {StopReason.TRIALS: job.trials, StopReason.ENERGY: job.cpu_s}
        each = {StopReason.TRIALS: 1, StopReason.ENERGY: trial_s * site.device.threads}
        shared.update(name, Account(status, spent, len(running[name].out), each))

    def stops(name: str) -> bool:
        each = running[name]
        each.job.stop = each.survey.stop() or shared.stop(name, now) or ranking.stop(name)
        account(name)
        if each.job.stop:
            ranking.leave(name)
        return bool(each.job.stop)

    for job in jobs:
        plateau = plateau_of(job.search) if ranked else 0
        ranking.join(RankedJob(job.name, job.priority, None, plateau, job.race), Form())
        ranking.move(job.name, Stage.SUSPENDED, now)
        account(job.name)
    while not shared.closed:
        for name in (seated := ranking.decide(now, devices)):
            if stops(name):
                continue
            if shared.room(name) == 0:
                ranking.move(name, Stage.WAITING, now)
                standing_by.append(name)
            else:
                each = running[name]
                each.send(each.survey.propose(each.survey.allot(), shared.room(name)))
                account(name)
                turns.append((now, name))
                takes_s = sum(trial.cost.device_s for trial in each.out)
                heapq.heappush(due, (now + takes_s, next(order), name))
        if not seated:
            while standing_by:
                ranking.move(standing_by.pop(), Stage.SUSPENDED, now)
        if due and not seated:
            now, _, name = heapq.heappop(due)
            each = running[name]
            if each.out:
                interval = each.survey.end_interval(each.receive())
                each.survey.record_epoch(each.job.latency_us / 1e3, interval.cost_s)
                ranking.report(name, interval)
            if not stops(name):
                ranking.move(name, Stage.SUSPENDED, now)
    return turns

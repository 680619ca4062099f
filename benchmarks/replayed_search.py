"""Runs the real tuners and filter over recorded subspaces, in place of an agent."""

import statistics
import time
from dataclasses import dataclass

from msgspec.structs import replace

from benchmarks.subspaces import Recorded, Recordings
from trimfleet.core.space import Candidate
from trimfleet.core.subject import subject_of
from trimfleet.core.trial import Measurement, Purpose, Trial
from trimfleet.filter.candidate_filter import CandidateFilter
from trimfleet.filter.labels import cold_labels
from trimfleet.filter.network import Network
from trimfleet.filter.quality import NEAR_BEST
from trimfleet.scheduler.data.records import Record
from trimfleet.scheduler.policy.survey.search import BATCH, TaskSearch
from trimfleet.scheduler.tuners import Tuner
from trimfleet.scheduler.tuners.blind import RandomSearch


def records_of(recordings: Recordings) -> list[Record]:
    records = []
    for each in recordings.tasks:
        subject = subject_of(each.task, recordings.device, recordings.device.threads)
        name = f"{subject.device_class} {subject.workload}"
        records += [Record(f"{name} {n}", 0.0, subject, t) for n, t in enumerate(each.trials)]
    return records


class Table:
    """One workload's recording, which answers for any candidate against any rival."""

    def __init__(self, recorded: Recorded) -> None:
        self.task = recorded.task
        self._trials = {trial.candidate.key: trial for trial in recorded.trials}
        self.cost_us = {key: statistics.median(us) for key, us in recorded.timings().items()}
        self.best_us = min(self.cost_us.values())
        self.near_best = {k for k, cost in self.cost_us.items() if cost <= NEAR_BEST * self.best_us}

    def trial(self, candidate: Candidate, rival: Candidate | None) -> Trial:
        trial = replace(self._trials[candidate.key], rival=rival)
        if (cost_us := self.cost_us.get(candidate.key)) is None:
            return trial
        ratio = cost_us / self.cost_us[rival.key] if rival else None
        return replace(trial, measurements=(Measurement(Purpose.CONFIRM, cost_us, 1, ratio),))


@dataclass
class _Run:
    """`to_near_best_s` runs on past the rule that rests a task. The others stop there."""

    to_near_best_s: float = 0.0
    to_rest_s: float = 0.0
    final: float = 0.0
    trials: int = 0
    cold: int = 0
    failed: int = 0
    near_best_dropped: int = 0
    near_best_proposed: int = 0


def _search(table: Table, tuner: type[Tuner], seed: int, candidate_filter: CandidateFilter) -> _Run:
    search, run, spent_s = TaskSearch(table.task, tuner, seed, candidate_filter), _Run(), 0.0
    standings = search.standings
    while not (run.to_near_best_s and run.to_rest_s):
        count, rival = search.wanted(), standings.best
        if not count and rival and not run.to_rest_s:
            run.to_rest_s, run.final = spent_s, table.cost_us[rival.key] / table.best_us
            run.trials, run.cold = len(standings.history), cold_labels(standings.history).sum()
            run.failed = sum(cost is None for _, cost in standings.history)
            dropped = candidate_filter.dropped[table.task.workload]
            run.near_best_dropped = len(table.near_best & dropped)
            run.near_best_proposed = len(table.near_best & (dropped | standings.tried))
            continue
        began = time.thread_time()
        batch = search.propose(count or (BATCH if rival else 1))
        spent_s += time.thread_time() - began
        if not batch and not count:  # A local search that is stuck goes on at random.
            batch = RandomSearch(table.task.space, seed).propose(standings, BATCH)
        for candidate in batch:
            search.record(trial := table.trial(candidate, rival), own=True)
            spent_s += trial.cost.cpu_s
            if candidate.key in table.near_best and not run.to_near_best_s:
                run.to_near_best_s = spent_s
    return run


def replay(
    recordings: Recordings, tuner: type[Tuner], network: Network | None, seed: int
) -> dict[str, float]:
    """Costs are CPU seconds: the trials' as recorded, and the tuner's and the filter's as run."""
    device = recordings.device
    subjects = {
        r.task.workload: subject_of(r.task, device, device.threads) for r in recordings.tasks
    }
    candidate_filter = CandidateFilter(subjects, seed)
    candidate_filter.network = network
    runs = [
        _search(Table(recorded), tuner, seed, candidate_filter) for recorded in recordings.tasks
    ]

    def total(name: str) -> float:
        return float(sum(getattr(run, name) for run in runs))

    return {
        "to_near_best_s": total("to_near_best_s"),
        "to_rest_s": total("to_rest_s"),
        "final": statistics.geometric_mean(run.final for run in runs),
        "cold": total("cold") / total("trials"),
        "failed": total("failed") / total("trials"),
        "near_best_dropped": total("near_best_dropped") / max(1, total("near_best_proposed")),
    }

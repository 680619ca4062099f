"""What the store knows that a job can use: trials of its workloads, and hints from similar ones."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trimfleet.core.job import Job
from trimfleet.core.space import Candidate, Task
from trimfleet.core.subject import Subject
from trimfleet.core.trial import Trial
from trimfleet.scheduler.policy.survey import hints
from trimfleet.scheduler.store import Store
from trimfleet.scheduler.tuners.standings import Standings


@dataclass(frozen=True)
class Recalled:
    """A job's tasks with their hints, and the trials that are known of them.

    `trials` are oldest first, each with whether it is the job's own.
    """

    tasks: list[Task]
    trials: list[tuple[Trial, bool]]


async def _winners(
    store: Store, job: Job, sources: Sequence[Subject]
) -> dict[tuple[str, str], Candidate]:
    workloads, winners = defaultdict(set), {}
    for source in sources:
        workloads[source.device_class].add(source.workload)
    for device_class, names in workloads.items():
        trials = defaultdict(list)
        for _, trial in await store.trials.of(device_class, sorted(names)):
            if trial.conditions.objective is job.tuning.objective:
                trials[trial.candidate.workload].append(trial)
        for workload, each in trials.items():
            if best := Standings.of(each).best:
                winners[device_class, workload] = best
    return winners


async def _hinted(
    store: Store, job: Job, tasks: Sequence[Task], subjects: Mapping[str, Subject]
) -> list[Task]:
    ours = [subjects[task.workload] for task in tasks]
    known = await store.trials.subjects_like(ours)
    nearest = await asyncio.to_thread(hints.nearest, ours, known)
    winners = await _winners(store, job, [source for each in nearest for source in each])
    return [
        hints.with_hints(
            task, ((s, w) for s in sources if (w := winners.get((s.device_class, s.workload))))
        )
        for task, sources in zip(tasks, nearest, strict=True)
    ]


async def recall(
    store: Store, job: Job, tasks: Sequence[Task], subjects: Mapping[str, Subject]
) -> Recalled:
    spec, group = job.tuning, await store.group(job.group)
    # Racers keep their trials apart, and `retune` trusts only those of its own group.
    rivals = (
        {each.id for each in group if each.tuning.search.tuner != spec.search.tuner}
        if job.racing
        else set()
    )
    trusted = {each.id for each in group}
    trials = [
        (trial, by == job.id)
        for by, trial in await store.trials.of(job.device_class, list(subjects), job.id)
        if by == job.id
        or (
            by not in rivals
            and (by in trusted or not spec.search.retune)
            and trial.holds_under(spec.limits, spec.objective)
        )
    ]
    if spec.search.retune:
        return Recalled(list(tasks), trials)
    return Recalled(await _hinted(store, job, tasks, subjects), trials)

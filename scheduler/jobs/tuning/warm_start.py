"""What the store knows that a job can use: trials, and verdicts from inside models."""

from collections.abc import Sequence
from dataclasses import dataclass

from trimfleet.core.job import Job
from trimfleet.core.space import Candidate
from trimfleet.core.trial import Trial
from trimfleet.scheduler.policy.survey import Overruling
from trimfleet.scheduler.store import Store


@dataclass(frozen=True)
class Recalled:
    """`trials` are oldest first, each with whether it is the job's own. `overruled` has the latest
    verdict on each workload, of the jobs that made those trials.
    """

    trials: list[tuple[Trial, bool]]
    overruled: dict[str, Overruling]


def _overruled(job: Job) -> dict[str, Overruling]:
    upheld = job.progress.upheld
    return {
        workload: Overruling(
            Candidate.of_key(workload, key), Candidate.of_key(workload, upheld[workload])
        )
        for workload, key in job.progress.overruled.items()
    }


async def recall(store: Store, job: Job, workloads: Sequence[str]) -> Recalled:
    spec, group = job.tuning, await store.group(job.group, tombstones=True)
    # Racers keep their trials apart, and `retune` trusts only those of its own group.
    rivals = (
        {each.id for each in group if each.tuning.search.tuner != spec.search.tuner}
        if job.racing
        else set()
    )
    trusted = {each.id for each in group}
    pooled = store.teams.pooled_with(job.team_or_own)
    usable = [
        (by, trial)
        for by, trial in await store.trials.of(job.device_class, workloads, job.id, pooled)
        if by == job.id
        or (
            by not in rivals
            and (by in trusted or not spec.search.retune)
            and trial.holds_under(spec.limits, spec.objective)
        )
    ]
    earlier = await store.jobs_among(
        {by for by, _ in usable if by and by != job.id}, tombstones=True
    )
    overruled = dict(item for each in (*earlier, job) for item in _overruled(each).items())
    return Recalled([(trial, by == job.id) for by, trial in usable], overruled)

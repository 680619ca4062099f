"""The trials in the store that a job can use."""

from collections.abc import Sequence

from trimfleet.core.job import Job
from trimfleet.core.trial import Trial
from trimfleet.scheduler.store import Store


async def recall(store: Store, job: Job, workloads: Sequence[str]) -> list[tuple[Trial, bool]]:
    """Oldest first, each with whether it is the job's own."""
    spec, group = job.tuning, await store.group(job.group)
    # Racers keep their trials apart, and `retune` trusts only those of its own group.
    rivals = (
        {each.id for each in group if each.tuning.search.tuner != spec.search.tuner}
        if job.racing
        else set()
    )
    trusted = {each.id for each in group}
    return [
        (trial, by == job.id)
        for by, trial in await store.trials.of(job.device_class, workloads, job.id)
        if by == job.id
        or (
            by not in rivals
            and (by in trusted or not spec.search.retune)
            and trial.holds_under(spec.limits, spec.objective)
        )
    ]

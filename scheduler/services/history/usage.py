"""Totals of what jobs cost. Measured energy is never added to estimated."""

from trimfleet.core.cost import EnergySource
from trimfleet.core.history import Grouping, UsageTotal
from trimfleet.core.job import Job, JobState


def _keys(job: Job, by: Grouping) -> list[str]:
    if by is Grouping.LABEL:
        return [f"{key}={value}" for key, value in job.selector.labels.items()] or [""]
    return [job.owner if by is Grouping.OWNER else job.name]


def _plus(total: float | None, *amounts: float | None) -> float | None:
    known = [each for each in (total, *amounts) if each is not None]
    return sum(known) if known else None


def add_to(totals: dict[str, UsageTotal], job: Job, by: Grouping) -> None:
    usage = job.usage

    def joules(source: EnergySource) -> list[float]:
        return [entry.joules for entry in usage.energy if entry.source is source]

    for key in _keys(job, by):
        total = totals.setdefault(key, UsageTotal(key))
        total.jobs += 1
        total.failed += job.state is JobState.FAILED
        total.trials += job.progress.trials
        total.wall_s += usage.wall_s
        total.device_s += usage.agents.device_s
        total.cpu_s += usage.cpu_s
        total.measured_j = _plus(total.measured_j, *joules(EnergySource.MEASURED))
        total.estimated_j = _plus(total.estimated_j, *joules(EnergySource.ESTIMATED))
        total.unmetered_s += usage.agents.unmetered_s
        total.money = _plus(total.money, usage.agents.money)

"""The parts of a scheduler that all its tuning jobs share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from trimfleet.core.job import Job
from trimfleet.core.system.blobs import Blobs
from trimfleet.core.trial import Trial
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.filter_training.learner import Learner
from trimfleet.scheduler.jobs.tuning.arbiter import Arbiter
from trimfleet.scheduler.store import Store


class ReportWriter(Protocol):
    """Makes a job's report. The pages lie above the jobs, so the daemon passes it in."""

    async def __call__(
        self, job: Job, store: Store, blobs: Blobs, *, trials: Sequence[Trial]
    ) -> bytes: ...


@dataclass(frozen=True)
class TuningContext:
    """What the daemon gives every tuning job."""

    store: Store
    fleet: Fleet
    learner: Learner
    arbiter: Arbiter
    write_report: ReportWriter

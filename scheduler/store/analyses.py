"""A job's tasks, kept as a blob so that its trials can be explained long after it has ended."""

from collections.abc import Iterable

import msgspec

from trimfleet.core.errors import NotFoundError
from trimfleet.core.history import JobTrial
from trimfleet.core.job import Job
from trimfleet.core.model import Analysis
from trimfleet.core.space import Task
from trimfleet.core.system.blobs import Blobs
from trimfleet.core.trial import Trial


def save_analysis(blobs: Blobs, analysis: Analysis, job_id: str) -> str:
    return blobs.add(msgspec.json.encode(analysis), holder=job_id)


def load_analysis(blobs: Blobs, job: Job) -> Analysis:
    """The job's analysis. It has no tasks if the model was never imported, or the blob is gone."""
    try:
        data = blobs.existing(job.analysis).read_bytes() if job.analysis else b""
        return msgspec.json.decode(data, type=Analysis)
    except (NotFoundError, msgspec.DecodeError):
        return Analysis((), 0)


def numbered(trials: Iterable[Trial], tasks: Iterable[Task]) -> list[JobTrial]:
    """Gives each trial its number and its task's name.

    A workload from before an upgrade has no task any more, and goes by its digest.
    """
    names = {task.workload: task.name for task in tasks}
    return [
        JobTrial(number, names.get(trial.candidate.workload, trial.candidate.workload), trial)
        for number, trial in enumerate(trials, 1)
    ]


def tasks_of(blobs: Blobs, job: Job) -> dict[str, Task]:
    """The job's tasks by workload, in the model's order."""
    return {task.workload: task for task in load_analysis(blobs, job).tasks}

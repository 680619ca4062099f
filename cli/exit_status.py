"""What the command tells its caller."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from trimfleet.core import errors

if TYPE_CHECKING:
    from trimfleet.core.job import Job

DONE, FAILED, BAD_INPUT, TOO_SLOW, INTERRUPTED = 0, 1, 2, 3, 130
_USERS_TO_MEND = (
    errors.BadInputError,
    errors.NotFoundError,
    errors.UnsuitableHostError,
    errors.LimitError,
)


def status_for(reason: str) -> int:
    """Bad input is whatever the user must change before the same command can work."""
    return BAD_INPUT if any(reason == kind.reason for kind in _USERS_TO_MEND) else FAILED


def worst(statuses: Iterable[int]) -> int:
    """A missed speedup is the news only when all else went well."""
    return max(statuses, key=[DONE, TOO_SLOW, FAILED, BAD_INPUT, INTERRUPTED].index)


def status_of_job(job: "Job") -> int:
    if job.failure:
        return status_for(job.failure.reason)
    if job.pause_reason:
        return status_for(errors.LimitError.reason)
    found = (
        job.throttled.meets_slo if job.throttled else not job.colocated or job.colocated.placement
    )
    if job.state == "done" and not found:
        return TOO_SLOW
    return {"done": DONE, "paused": INTERRUPTED}.get(job.state, FAILED)

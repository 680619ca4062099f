"""Deletes jobs. Each leaves its summary, and a tombstone in the place of its body.

The tombstone is a `Job` with only what other jobs still need: what it spent of its group's budget,
its tuner, and its verdicts on the trials, which stay.
"""

from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from trimfleet.core.job import Job, Progress
from trimfleet.core.model import Source
from trimfleet.core.tune_spec import Search, TuneSpec
from trimfleet.scheduler.store import job_blobs, schema
from trimfleet.scheduler.store.database import encode, jobs_in

DELETED = "deleted"
"""A tombstone's activity, and the state in its row."""


def is_tombstone(job: Job) -> bool:
    return job.activity == DELETED


def _tombstone(job: Job) -> Job:
    tune, progress = TuneSpec(Source("")), job.progress
    if job.tune:
        tune = TuneSpec(Source(""), job.tune.budget, search=Search(job.tune.search.tuner))
    return Job(
        job.id,
        job.name,
        tune,
        created_at=job.created_at,
        owner=job.owner,
        group=job.group,
        state=job.state,
        activity=DELETED,
        device_class=job.device_class,
        progress=Progress(
            outcomes=progress.outcomes,
            filtering=progress.filtering,
            overruled=progress.overruled,
            upheld=progress.upheld,
        ),
        usage=job.usage,
        racing=job.racing,
        team=job.team,
        currency=job.currency,
    )


def _without_defaults(value: Any) -> Any:
    """Tombstones stay for good, so they leave out every field that decoding fills in."""
    if not isinstance(value, Struct):
        return value
    kept = {}
    for field in msgspec.structs.fields(value):
        factory = field.default_factory
        default = field.default if factory is msgspec.NODEFAULT else factory()
        if (own := getattr(value, field.name)) != default:
            kept[field.name] = _without_defaults(own)
    return kept


def bury(connection: sa.Connection, job_id: str) -> set[str] | None:
    """Deletes an ended job, and returns its blobs' digests. None if there is no such job."""
    summaries = schema.summaries.c
    marking = (
        schema.summaries.update()
        .where(summaries.id == job_id, summaries.ended_at.is_not(None))
        .values(deleted=True, ended_at=None, inventory="")
    )
    if (number := connection.scalar(marking.returning(summaries.job_number))) is None:
        return None
    digests = job_blobs.forget(connection, number)
    connection.execute(schema.events.delete().where(schema.events.c.job_id == job_id))
    its = schema.jobs.c.number == number
    (job,) = jobs_in(connection.execute(sa.select(schema.jobs).where(its)).all())
    body = encode(_without_defaults(_tombstone(job)))
    # Setting the key makes SQLite move the row. In place, its page would stay mostly empty.
    connection.execute(
        schema.jobs.update().where(its).values(number=number, state=DELETED, body=body)
    )
    return digests

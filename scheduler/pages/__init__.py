"""What people see in a browser: a job's report, and the live page."""

from trimfleet.core.blobs import Blobs
from trimfleet.core.job import Job
from trimfleet.scheduler.store import Store


async def report_of(job: Job, store: Store, blobs: Blobs) -> bytes:
    raise NotImplementedError

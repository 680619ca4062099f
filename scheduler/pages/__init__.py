"""What people see in a browser: a job's report, and the live page."""

import asyncio
from collections.abc import Sequence

from trimfleet.core.job import Job
from trimfleet.core.system.blobs import Blobs
from trimfleet.core.trial import Trial
from trimfleet.scheduler.store import Store
from trimfleet.scheduler.store.analyses import tasks_of


async def report_of(
    job: Job,
    store: Store,
    blobs: Blobs,
    *,
    live: bool = False,
    trials: Sequence[Trial] | None = None,
) -> bytes:
    """A job's report as one HTML file. Another thread reads `job`, so copy a running one."""
    trials = await store.trials.by(job.id) if trials is None else trials
    events = await store.events(job.id, 0)
    group = await store.group(job.group) if job.racing else []
    rivals = [job if each.id == job.id else each for each in group if each.race == job.race]

    def write() -> bytes:
        # Imported here, so that a scheduler starts without the templates and the charts.
        from trimfleet.scheduler.pages.advice import advice
        from trimfleet.scheduler.pages.report import report

        if not job.tune:
            return advice(job, events, live=live)
        return report(job, tasks_of(blobs, job), trials, events, rivals, live=live)

    return await asyncio.to_thread(write)

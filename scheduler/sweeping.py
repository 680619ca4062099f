"""Deletes blobs that no job needs: uploads never submitted, and results since replaced."""

import asyncio
import contextlib
import time

from trimfleet.core.blobs import Blobs
from trimfleet.core.errors import TrimfleetError
from trimfleet.core.job import JobState
from trimfleet.scheduler.store import Store

# Long enough for an upload to be followed by its submission.
_SPARED_S = 3600


async def sweep(blobs: Blobs, store: Store) -> None:
    before, needed = time.time() - _SPARED_S, set[str]()
    async for job in store.all_jobs():
        if job.state in (JobState.RUNNING, JobState.PAUSED):
            needed.update(job.tune.source.blobs)
        needed.add(job.analysis)
        if job.result:
            needed.update(job.result.evaluation.files.values())
    for path in blobs.folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if path.name not in needed and path.stat().st_mtime < before:
                path.unlink()


async def keep_swept(blobs: Blobs, store: Store) -> None:
    while True:
        with contextlib.suppress(TrimfleetError):
            await sweep(blobs, store)
        await asyncio.sleep(_SPARED_S)

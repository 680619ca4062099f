"""Deletes blobs that no job needs: uploads never submitted, and results since replaced."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from trimfleet.core.blobs import Blobs, blobs_in
from trimfleet.core.errors import TrimfleetError
from trimfleet.scheduler.store import UNFINISHED, Store

# Long enough for an upload to be followed by its submission.
_SPARED_S = 3600


async def sweep(
    folder: Path, store: Store, results_since: float = 0.0, *, dry_run: bool = False
) -> list[int]:
    """Returns the sizes of what went. Ended jobs from before `results_since` lose their models."""
    before, needed = time.time() - _SPARED_S, set[str]()
    async for job in store.all_jobs():
        unfinished = job.state in UNFINISHED
        if unfinished:
            needed.update(job.spec.blobs)
        needed.add(job.analysis)
        if job.result and (unfinished or job.created_at >= results_since):
            needed.update(job.result.evaluation.files.values())

    def delete() -> Iterator[int]:
        for path in blobs_in(folder):
            with contextlib.suppress(FileNotFoundError):
                if path.name not in needed and (found := path.stat()).st_mtime < before:
                    if not dry_run:
                        path.unlink()
                    yield found.st_size

    return await asyncio.to_thread(lambda: list(delete()))  # A shared folder may be slow.


async def keep_swept(blobs: Blobs, store: Store) -> None:
    while True:
        with contextlib.suppress(TrimfleetError, OSError):
            await sweep(blobs.folder, store)
        await asyncio.sleep(_SPARED_S)

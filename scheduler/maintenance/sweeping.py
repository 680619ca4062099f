"""Deletes blobs that no job needs: uploads never submitted, and results since replaced."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from trimfleet.core.errors import TrimfleetError
from trimfleet.core.job import Job
from trimfleet.core.system.blobs import Blobs, blobs_in
from trimfleet.scheduler.store import UNFINISHED, Store
from trimfleet.scheduler.store.inventories import Inventories, Inventory
from trimfleet.scheduler.store.receipts import Receipts

# Long enough for an upload to be followed by its submission.
_SPARED_S = 3600

log = structlog.get_logger()


@dataclass
class Swept:
    """The sizes of the blobs that were deleted, and of those kept for jobs unknown to the store."""

    deleted: list[int] = field(default_factory=list)
    unknown: list[int] = field(default_factory=list)


def needed_by(job: Job, results_since: float = 0.0) -> set[str]:
    """The digests of the blobs that the job needs.

    An ended job needs no source, and no model if it is from before `results_since`.
    """
    unfinished, needed = job.state in UNFINISHED, {job.analysis}
    if unfinished:
        needed.update(job.spec.blobs)
    if job.result and (unfinished or job.created_at >= results_since):
        needed.update(job.result.evaluation.files.values())
    return needed - {""}


def _unexplained(folder: Path, own: list[Inventory]) -> set[str]:
    return {path.name for path in blobs_in(folder)}.difference(
        *(inventory.digests for inventory in own)
    )


async def take_inventories(folder: Path, store: Store) -> None:
    """Writes an inventory for each of the store's jobs that lacks one.

    A folder that has none, as 0.1.0 left it, may hold another store's models. They get one too.
    """
    inventories, own = Inventories(folder), [Inventory.of(job) async for job in store.all_jobs()]

    def write() -> None:
        if not inventories.folder.exists() and (earlier := _unexplained(folder, own)):
            inventories.add(Inventory.named("earlier", earlier))
        inventories.folder.mkdir(0o700, exist_ok=True)
        there = inventories.names()
        for inventory in own:
            if inventory.name not in there:
                inventories.add(inventory)

    await asyncio.to_thread(write)


async def sweep(
    folder: Path,
    store: Store,
    results_since: float = 0.0,
    *,
    dry_run: bool = False,
    unknown_too: bool = False,
) -> Swept:
    """Deletes the blobs that no job needs.

    It spares those of jobs that the store does not have, unless told `unknown_too`.
    """
    before, inventories = time.time() - _SPARED_S, Inventories(folder)
    needed, own = set[str](), list[Inventory]()
    async for job in store.all_jobs():
        needed |= needed_by(job, results_since)
        own.append(Inventory.of(job))

    def listed_by_others() -> set[str]:
        if not inventories.folder.exists():
            return set() if unknown_too else _unexplained(folder, own)
        others = inventories.names() - {inventory.name for inventory in own}
        if not unknown_too:
            return inventories.digests_of(others)
        if dry_run:
            return set()
        for name in others:
            with contextlib.suppress(FileNotFoundError):
                if (inventories.folder / name).stat().st_mtime < before:  # Or its job may be new.
                    inventories.remove(name)
        return set()

    def delete() -> Swept:
        swept, spared = Swept(), listed_by_others()
        for path in blobs_in(folder):
            with contextlib.suppress(FileNotFoundError):
                if path.name in needed or (found := path.stat()).st_mtime >= before:
                    continue
                if path.name in spared:
                    swept.unknown.append(found.st_size)
                    continue
                if not dry_run:
                    path.unlink()
                swept.deleted.append(found.st_size)
        if not dry_run:
            Receipts(folder).sweep()
        return swept

    return await asyncio.to_thread(delete)  # A shared folder may be slow.


async def keep_swept(blobs: Blobs, store: Store) -> None:
    told = 0
    while True:
        with contextlib.suppress(TrimfleetError, OSError):
            unknown = len((await sweep(blobs.folder, store)).unknown)
            if unknown and unknown != told:
                log.warning(
                    "keeping the blobs of jobs that this store does not have; "
                    "`trimfleet store gc --unknown` deletes them",
                    blobs=unknown,
                )
            told = unknown
        await asyncio.sleep(_SPARED_S)

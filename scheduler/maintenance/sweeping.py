"""Deletes blobs that no job needs: uploads broken off or never submitted, and replaced results."""

import asyncio
import contextlib
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from trimfleet.core.errors import TrimfleetError
from trimfleet.core.job import Job
from trimfleet.core.system.blobs import Blobs
from trimfleet.core.system.holds import HELD_S
from trimfleet.scheduler.maintenance.stocktaking import (
    blobs_in_steps,
    take_stock,
    write_inventories,
)
from trimfleet.scheduler.store import Store
from trimfleet.scheduler.store.inventories import Inventories, Inventory, job_id_of
from trimfleet.scheduler.store.receipts import Receipts, team_marks, uploader

# Between a scheduler's steps, so that a large folder does not take its one core from the jobs.
_PAUSE_S = 0.05

log = structlog.get_logger()


@dataclass
class Swept:
    """The sizes of the blobs that were deleted, and of those kept for jobs unknown to the store."""

    deleted: list[int] = field(default_factory=list)
    unknown: list[int] = field(default_factory=list)


async def _sweep_blobs(
    folder: Path,
    store: Store,
    spared: set[str] | None,
    results_since: float,
    *,
    dry_run: bool,
    pause_s: float = 0.0,
) -> Swept:
    """`spared` are the unknown jobs' blobs. If None, any blob that no job has may be one."""
    before, swept = time.time() - HELD_S, Swept()

    def delete(digests: set[str], unknown: set[str]) -> None:
        for digest in digests:
            with contextlib.suppress(FileNotFoundError):
                if (found := (folder / digest).stat()).st_mtime >= before:
                    continue
                if digest in unknown:
                    swept.unknown.append(found.st_size)
                    continue
                if not dry_run:
                    (folder / digest).unlink()
                swept.deleted.append(found.st_size)

    async for digests in blobs_in_steps(folder):
        if unneeded := digests - await store.job_blobs.needed(digests, results_since):
            unknown = unneeded - await store.job_blobs.among(unneeded) if spared is None else spared
            await asyncio.to_thread(delete, unneeded, unknown)  # A shared folder may be slow.
        await asyncio.sleep(pause_s)
    if not dry_run:
        await asyncio.to_thread(Receipts(folder).sweep)
    return swept


async def sweep(
    folder: Path,
    store: Store,
    results_since: float = 0.0,
    *,
    dry_run: bool = False,
    unknown_too: bool = False,
) -> Swept:
    """Deletes the blobs that no job needs, as `store gc` does.

    It spares those of jobs that the store does not have, unless told `unknown_too`.
    """
    if not await asyncio.to_thread(folder.exists):
        return Swept()
    before, inventories = time.time() - HELD_S, Inventories(folder)
    unknown = (await take_stock(inventories, store)).unknown

    def spared() -> set[str] | None:
        if not unknown_too:
            return inventories.digests_of(unknown) if inventories.folder.exists() else None
        for name in () if dry_run else unknown:
            with contextlib.suppress(FileNotFoundError):
                if (inventories.folder / name).stat().st_mtime < before:  # Or its job may be new.
                    inventories.remove(name)
        return set()

    kept = await asyncio.to_thread(spared)
    return await _sweep_blobs(folder, store, kept, results_since, dry_run=dry_run)


class Sweeper:
    """Frees a running scheduler's folder of blobs: every hour, and when jobs are deleted."""

    def __init__(self, blobs: Blobs, store: Store) -> None:
        self._blobs, self._store = blobs, store
        self._inventories, self._receipts = Inventories(blobs.folder), Receipts(blobs.folder)
        self._stocktaking = asyncio.Lock()
        self._unknown: dict[str, set[str]] | None = None
        """The digests in each inventory that matched no job, when they were last compared."""

    async def _unknown_inventories(self, *, afresh: bool) -> dict[str, set[str]]:
        inventories = self._inventories
        async with self._stocktaking:
            if afresh or self._unknown is None:
                stock = await take_stock(inventories, self._store)

                def read() -> dict[str, set[str]]:
                    for name in stock.leftover:
                        inventories.remove(name)
                    return {name: inventories.digests_of([name]) for name in stock.unknown}

                self._unknown = await asyncio.to_thread(read)
                with contextlib.suppress(OSError):  # A full disk needs the sweep all the more.
                    await write_inventories(inventories, self._store, stock.missing)
            return self._unknown

    async def _sweep(self) -> Swept:
        spared = None
        if await asyncio.to_thread(self._inventories.folder.exists):
            spared = set[str]().union(*(await self._unknown_inventories(afresh=True)).values())
        return await _sweep_blobs(
            self._blobs.folder, self._store, spared, 0.0, dry_run=False, pause_s=_PAUSE_S
        )

    async def keep_swept(self) -> None:
        told = 0
        while True:
            with contextlib.suppress(TrimfleetError, OSError):
                unknown = len((await self._sweep()).unknown)
                if unknown and unknown != told:
                    log.warning(
                        "keeping the blobs of jobs that this store does not have; "
                        "`trimfleet store gc --unknown` deletes them",
                        blobs=unknown,
                    )
                told = unknown
            await asyncio.sleep(HELD_S)

    def _remove_traces(self, job: Job) -> None:
        """Removes the job's inventory, and the records of what its owner uploaded for it."""
        self._inventories.remove(Inventory.of(job).name)
        owner = uploader(job.owner, job.team)
        for digest in set(job.spec.blobs) - self._blobs.holds.digests(owner):
            self._receipts.remove(digest, owner)
            (team_marks(self._blobs.folder, job.team_or_own) / digest).unlink(missing_ok=True)

    async def clear_away(self, deleted: Collection[Job], digests: set[str]) -> None:
        """Removes the files of jobs that the store has just deleted. `digests` are their blobs.

        A blob stays if another job has it, someone holds it, or an unknown inventory lists it.
        """
        for job in deleted:
            self._blobs.holds.release(job.id)
            await asyncio.to_thread(self._remove_traces, job)
        unknown, ids = await self._unknown_inventories(afresh=False), {job.id for job in deleted}
        for name in [name for name in unknown if job_id_of(name) in ids]:  # Their earlier selves.
            del unknown[name]
            self._inventories.remove(name)
        digests = digests.difference(*unknown.values())
        digests -= await self._store.job_blobs.among(digests)
        # Nothing is awaited from here on: a hold ends only after the store has its blob.
        for digest in digests - self._blobs.holds.digests():
            self._blobs.path(digest).unlink(missing_ok=True)

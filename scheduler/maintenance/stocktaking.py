"""Compares the inventories in a folder of blobs with the store's jobs."""

import asyncio
import itertools
import os
from collections.abc import AsyncIterator, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from trimfleet.core.system.blobs import is_digest
from trimfleet.core.system.files import PARTIAL
from trimfleet.scheduler.store import UNFINISHED, Store
from trimfleet.scheduler.store.inventories import Inventories, Inventory, job_id_of

_AT_ONCE = 500


def _names_in(folder: Path) -> Iterator[str]:
    with os.scandir(folder) as entries:
        names = (entry.name for entry in entries)
        yield from (name for name in names if is_digest(name) or name.startswith(PARTIAL))


async def blobs_in_steps(folder: Path) -> AsyncIterator[set[str]]:
    """The names of the folder's blobs, and of partly written ones, a few hundred at a time."""
    names = _names_in(folder)
    while step := await asyncio.to_thread(set, itertools.islice(names, _AT_ONCE)):
        yield step


@dataclass(frozen=True)
class Stock:
    """How the inventories differ from the store.

    `missing` has the ids of ended jobs that lack theirs. The others are names of inventories: a
    `leftover` is of a job that the store has deleted, and an `unknown` one matches no job.
    """

    missing: list[str]
    leftover: set[str]
    unknown: set[str]


async def take_stock(inventories: Inventories, store: Store) -> Stock:
    # The folder comes first: an inventory is written before the store names it.
    others, missing = await asyncio.to_thread(inventories.names), []
    async for name, has_ended in store.job_blobs.inventories():
        if name in others:
            others.remove(name)
        elif has_ended:
            missing.append(job_id_of(name))
    deleted = set[str]()
    for at in range(0, len(ids := list(set(map(job_id_of, others)))), _AT_ONCE):
        deleted |= await store.deleted_among(ids[at : at + _AT_ONCE])
    leftover = {name for name in others if job_id_of(name) in deleted}
    return Stock(missing, leftover, others - leftover)


async def write_inventories(inventories: Inventories, store: Store, ids: Collection[str]) -> None:
    # For many files, one flush of the disk is far quicker than one for each.
    left, flush_each = iter(ids), len(ids) <= _AT_ONCE

    def write(some: list[Inventory]) -> None:
        for inventory in some:
            inventories.add(inventory, durable=flush_each)

    while step := list(itertools.islice(left, _AT_ONCE)):
        await asyncio.to_thread(write, list(map(Inventory.of, await store.jobs_among(step))))
    if not flush_each:
        await asyncio.to_thread(os.sync)


async def take_inventories(folder: Path, store: Store) -> None:
    """Writes the inventories that a scheduler must not start without. Each sweep adds any other.

    Those are the unfinished jobs'. A folder that has none, as 0.1.0 or a backup left it, gets every
    job's. It may hold another store's models, which get an inventory too.
    """
    inventories = Inventories(folder)
    if not await asyncio.to_thread(inventories.folder.exists):
        earlier = set[str]()
        async for names in blobs_in_steps(folder):
            digests = set(filter(is_digest, names))
            earlier |= digests - await store.job_blobs.among(digests)
        if earlier:
            await asyncio.to_thread(inventories.add, Inventory.named("earlier", earlier))
        await asyncio.to_thread(inventories.folder.mkdir, 0o700, exist_ok=True)
        await write_inventories(inventories, store, (await take_stock(inventories, store)).missing)
    for inventory in map(Inventory.of, await store.jobs_in(*UNFINISHED)):
        if not await asyncio.to_thread(inventories.has, inventory):
            await asyncio.to_thread(inventories.add, inventory)

"""Inventories: small files among the blobs, each of which lists the blobs of one job.

A folder of blobs can outlive its store's knowledge of it: the store may be moved aside, or
replaced by an older backup. The sweep then finds inventories of jobs that the store does not have,
and leaves their blobs alone.
"""

import contextlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from msgspec import Struct

from trimfleet.core.job import Job
from trimfleet.core.system.files import PARTIAL, atomic_write, key_of
from trimfleet.scheduler.store.job_blobs import uses_of

FOLDER = "inventories"


class Inventory(Struct, frozen=True):
    """The list of one job's blobs.

    The name depends on the digests, so that a job's earlier self, in a backup, has another.
    """

    name: str
    digests: tuple[str, ...]

    @staticmethod
    def named(prefix: str, digests: Iterable[str]) -> "Inventory":
        listed = tuple(sorted(set(digests) - {""}))
        return Inventory(f"{prefix}-{key_of(listed)}", listed)

    @staticmethod
    def of(job: Job) -> "Inventory":
        return Inventory.named(job.id, (digest for digest, _ in uses_of(job)))


def job_id_of(inventory_name: str) -> str:
    return inventory_name.rpartition("-")[0]


class Inventories:
    """The folder of inventories among the blobs."""

    def __init__(self, blobs: Path) -> None:
        self.folder = blobs / FOLDER

    def names(self) -> set[str]:
        names = os.listdir(self.folder) if self.folder.exists() else []
        return {name for name in names if not name.startswith(PARTIAL)}

    def has(self, inventory: Inventory) -> bool:
        return (self.folder / inventory.name).exists()

    def add(self, inventory: Inventory, *, durable: bool = True) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with atomic_write(self.folder / inventory.name, durable=durable) as file:
            file.write("".join(f"{digest}\n" for digest in inventory.digests).encode())

    def remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)

    def digests_of(self, names: Collection[str]) -> set[str]:
        digests: set[str] = set()
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # Its job has just made another.
                digests.update((self.folder / name).read_text("ascii", "replace").split())
        return digests

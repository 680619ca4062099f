"""Writing files so that a reader, or a crash, never meets half of one."""

import contextlib
import fcntl
import hashlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial-"


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def key_of(*parts: object) -> str:
    """A name for a cache entry that depends on `parts`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def partial_name(folder: Path) -> Path:
    return folder / f"{PARTIAL}{uuid.uuid4().hex}"


@contextlib.contextmanager
def atomic_write(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    partial = partial_name(path.parent)
    try:
        with partial.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def try_lock(path: Path) -> BinaryIO | None:
    """Locks the file, or returns None if another holds the lock.

    The lock lasts until the file is closed or its process dies.
    """
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file

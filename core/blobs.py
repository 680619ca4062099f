"""Files named by their SHA-256 digest."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from trimfleet.core.errors import BadInputError, NotFoundError
from trimfleet.core.files import PARTIAL, atomic_write, digest_of

CHUNK_BYTES = 2**20
"""What one message carries of a file."""
_DIGEST = re.compile("[0-9a-f]{64}")


@contextlib.contextmanager
def verified_write(path: Path, digest: str) -> Iterator[Callable[[bytes], None]]:
    """Yields a function that takes chunks; the file appears only if they match `digest`."""
    seen = hashlib.sha256()
    with atomic_write(path, durable=True) as file:

        def write(chunk: bytes) -> None:
            seen.update(chunk)
            file.write(chunk)

        yield write
        if seen.hexdigest() != digest:
            raise BadInputError(f"the data does not match its digest {digest}. Send it again.")


def blobs_in(folder: Path) -> list[Path]:
    """Without whatever else is there."""
    return [path for path in folder.glob("*") if _DIGEST.fullmatch(path.name)]


class Blobs:
    """One daemon owns the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        for leftover in folder.glob(f"{PARTIAL}*"):
            leftover.unlink()

    def path(self, digest: str) -> Path:
        if not _DIGEST.fullmatch(digest):
            raise BadInputError(f"{digest[:80]!r} is not a SHA-256 digest in lower-case hex")
        return self.folder / digest

    def has(self, digest: str) -> bool:
        """Also marks the blob as used, since whoever asks is about to rely on it."""
        try:
            os.utime(self.path(digest))
        except FileNotFoundError:
            return False
        return True

    def existing(self, digest: str) -> Path:
        if not self.has(digest):
            raise NotFoundError(f"there is no blob {digest}. Upload it first.")
        return self.path(digest)

    def discard_if_damaged(self, digest: str) -> None:
        """So that whoever has a sound copy is asked for it again."""
        if self.has(digest) and digest_of(self.path(digest)) != digest:
            self.path(digest).unlink()

    def add(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        with verified_write(self.path(digest), digest) as write:
            write(data)
        return digest

    def adopt(self, path: Path) -> str:
        """Moves a file in from the same file system."""
        digest = digest_of(path)
        path.replace(self.path(digest))
        return digest

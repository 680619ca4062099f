"""Files named by their SHA-256 digest."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from trimfleet.core.errors import BadInputError, NotFoundError
from trimfleet.core.system.files import PARTIAL, atomic_write, digest_of
from trimfleet.core.system.holds import Holds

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


def is_digest(name: str) -> bool:
    return _DIGEST.fullmatch(name) is not None


def blobs_in(folder: Path) -> list[Path]:
    """The files in the folder that are named like a blob."""
    return [path for path in folder.glob("*") if is_digest(path.name)]


def is_sound_blob(path: Path) -> bool:
    """Whether the file can be read, and has the digest that is its name."""
    with contextlib.suppress(OSError):
        return digest_of(path) == path.name
    return False


class Blobs:
    """A folder of files, each named by its digest.

    One daemon owns the folder. A damaged blob counts as missing, and the next write mends it.
    """

    def __init__(self, folder: Path, *, tidy: bool = True) -> None:
        """`tidy` deletes what interrupted writes have left, which takes listing the folder."""
        self.folder, self.holds = folder, Holds()
        folder.mkdir(parents=True, exist_ok=True)
        if tidy:
            for leftover in folder.glob(f"{PARTIAL}*"):
                leftover.unlink()

    def path(self, digest: str) -> Path:
        if not is_digest(digest):
            raise BadInputError(f"{digest[:80]!r} is not a SHA-256 digest in lower-case hex")
        return self.folder / digest

    def has(self, digest: str) -> bool:
        """Whether the blob is there and undamaged, which takes reading all of it.

        It is marked as used, since whoever asks is about to rely on it.
        """
        path = self.path(digest)
        with contextlib.suppress(OSError):
            os.utime(path)
        return is_sound_blob(path)

    def existing(self, digest: str) -> Path:
        if self.has(digest):
            return self.path(digest)
        if self.path(digest).exists():
            raise NotFoundError(f"the blob {digest} is damaged. Upload it again.")
        raise NotFoundError(f"there is no blob {digest}. Upload it first.")

    def _destination(self, digest: str) -> Path:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # It may have been deleted.
        return self.path(digest)

    def writing(self, digest: str) -> contextlib.AbstractContextManager[Callable[[bytes], None]]:
        return verified_write(self._destination(digest), digest)

    def add(self, data: bytes, holder: str = "") -> str:
        digest = hashlib.sha256(data).hexdigest()
        if holder:
            self.holds.add(holder, digest)
        with self.writing(digest) as write:
            write(data)
        return digest

    def adopt(self, path: Path, digest: str) -> None:
        """Moves a file in from the same file system."""
        path.replace(self._destination(digest))

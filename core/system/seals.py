"""Seals: the SHA-256 digest of a cached file or folder, kept in a file beside it.

Blobs need none, since their name is their digest.
"""

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path

from trimfleet.core.system.files import atomic_write, digest_of

SUFFIX, BYTES = ".sha256", 64


def seal_path(path: Path) -> Path:
    return path.with_name(path.name + SUFFIX)


def digest_of_listing(files: Mapping[str, str]) -> str:
    """The digest of a folder, from its files' digests by name."""
    return hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()


def digest_of_entry(path: Path) -> str:
    """The digest of a file, or of a folder of files."""
    if path.is_dir():
        return digest_of_listing({file.name: digest_of(file) for file in path.iterdir()})
    return digest_of(path)


def seal(path: Path, digest: str) -> None:
    with atomic_write(seal_path(path)) as file:
        file.write(digest.encode())


def is_sealed_as(path: Path, digest: str) -> bool:
    with contextlib.suppress(OSError):
        return seal_path(path).read_bytes() == digest.encode()
    return False


def is_sound(path: Path) -> bool:
    """Whether the file or folder is there, and as it was when it was sealed."""
    with contextlib.suppress(OSError):
        return is_sealed_as(path, digest_of_entry(path))
    return False


def write_sealed(path: Path, data: bytes | memoryview) -> None:
    """Caches the data if it can. Whoever finds it missing makes it again."""
    with contextlib.suppress(OSError):
        with atomic_write(path) as file:
            file.write(data)
        seal(path, hashlib.sha256(data).hexdigest())


def read_sealed_into(path: Path, buffer: memoryview) -> bool:
    """Fills the buffer from the file. False if that is missing, damaged or of another size."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        fits = file.readinto(buffer) == buffer.nbytes and not file.read(1)
        return fits and is_sealed_as(path, hashlib.sha256(buffer).hexdigest())
    return False


def read_sealed(path: Path) -> bytes | None:
    """The file's content, or None if it is missing or damaged."""
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        if is_sealed_as(path, hashlib.sha256(data).hexdigest()):
            return data
    return None

"""What to send as one blob: bytes, and parts of files that are read only as they are sent."""

import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trimfleet.core.errors import BadInputError
from trimfleet.core.system.blobs import CHUNK_BYTES


@dataclass(frozen=True)
class Span:
    """A run of bytes in a file."""

    path: Path
    offset: int
    length: int

    def __len__(self) -> int:
        return self.length

    def chunks(self) -> Iterator[bytes]:
        left = self.length
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                while left and (chunk := file.read(min(left, CHUNK_BYTES))):
                    left -= len(chunk)
                    yield chunk
        except OSError as error:
            raise BadInputError(f"cannot read {self.path}: {error.strerror}") from None
        if left:
            raise BadInputError(f"{self.path} changed while it was being read. Try again.")


@dataclass(frozen=True)
class Upload:
    """One blob to send. `what` names it in errors."""

    what: str
    parts: tuple[bytes | Span, ...]

    @staticmethod
    def of_file(path: Path) -> "Upload":
        try:
            return Upload(str(path), (Span(path, 0, path.stat().st_size),))
        except OSError as error:
            raise BadInputError(f"cannot read {path}: {error.strerror}") from None

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    @functools.cached_property
    def digest(self) -> str:
        seen = hashlib.sha256()
        for chunk in self.chunks():
            seen.update(chunk)
        return seen.hexdigest()

    def chunks(self) -> Iterator[bytes]:
        for part in self.parts:
            if isinstance(part, Span):
                yield from part.chunks()
            else:
                yield from (part[i : i + CHUNK_BYTES] for i in range(0, len(part), CHUNK_BYTES))

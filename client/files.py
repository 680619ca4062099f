"""Files that the client's user names."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from trimfleet.core.errors import BadInputError
from trimfleet.core.system.files import atomic_write

File = str | os.PathLike[str]


def as_text(name: str) -> str:
    """A file's name may be any bytes, and a message takes only UTF-8."""
    return os.fsencode(name).decode(errors="replace")


def require_regular(file: File) -> None:
    if os.path.exists(file) and not os.path.isfile(file):
        raise BadInputError(f"{file} is not a regular file. Name one.")


@contextlib.contextmanager
def writing(file: File) -> Iterator[BinaryIO]:
    """Whole or not at all, which a pipe or a device cannot offer."""
    require_regular(file)
    try:
        with atomic_write(Path(os.path.realpath(file)), durable=True) as opened:
            yield opened
    except OSError as error:
        raise BadInputError(f"cannot write {file}: {error.strerror}") from None

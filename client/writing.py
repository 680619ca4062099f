"""Files that the client writes for its user."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from trimfleet.core.errors import BadInputError
from trimfleet.core.files import atomic_write

File = str | os.PathLike[str]


@contextlib.contextmanager
def writing(file: File) -> Iterator[BinaryIO]:
    """Whole or not at all, which a pipe or a device cannot offer."""
    path = Path(os.path.realpath(file))
    if os.path.exists(file) and not os.path.isfile(file):
        raise BadInputError(f"{file} is not a regular file. Name one.")
    try:
        with atomic_write(path, durable=True) as opened:
            yield opened
    except OSError as error:
        raise BadInputError(f"cannot write {file}: {error.strerror}") from None

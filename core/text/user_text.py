"""Users' text: how it is read from their files, and how it is shown safely."""

import io
import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, TextIO

from trimfleet.core.errors import BadInputError

# Unicode's categories of controls, formatting marks, surrogates and line separators.
_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")
_JOINERS = "\u200c\u200d"  # Persian and Indic words are spelt with them, and so are emoji.


def decoded(file: BinaryIO, errors: str = "strict") -> TextIO:
    """UTF-8, UTF-16 or UTF-32 as text, without its BOM and with \\n for every line end."""
    start = file.read(4)
    file.seek(-len(start), io.SEEK_CUR)
    return io.TextIOWrapper(file, json.detect_encoding(start), errors)


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        return decoded(io.BytesIO(path.read_bytes()), errors).read()
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise BadInputError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def printable(text: str) -> str:
    """One line, with control characters as escapes such as \\x1b.

    A name could otherwise command a terminal, or forge a line of a log.
    """
    if text.isprintable():
        return text
    return "".join(
        repr(c)[1:-1] if unicodedata.category(c) in _INVISIBLE and c not in _JOINERS else c
        for c in text
    )


def printable_lines(text: str) -> str:
    """As `printable`, for text whose line breaks are meant."""
    return "\n".join(map(printable, text.split("\n")))


def listed(names: Sequence[object], most: int) -> str:
    """The first few, and how many are left out: "a, b and 3 more"."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more

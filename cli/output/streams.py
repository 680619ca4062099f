"""Errors and warnings on standard error, and what happens when standard output fails.

Needs no rich, which an agent's host may lack.
"""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from trimfleet.core.errors import TrimfleetError
from trimfleet.core.text.user_text import printable, printable_lines


def print_error(message: object) -> None:
    """Further lines are indented, so that a name with a line break cannot forge a message."""
    text = printable_lines(str(message)).replace("\n", "\n  ")
    with contextlib.suppress(OSError):  # Standard error may be on the same full disk.
        print(f"error: {text}", file=sys.stderr)


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)


class _Output(io.FileIO):
    """Standard output's file. A failed write is an expected error, whichever library wrote."""

    failed = False

    def write(self, data: Any, /) -> int:
        if self.failed:  # Python flushes again at exit, and once is enough to say it.
            return len(data)
        try:
            return super().write(data)
        except OSError as error:
            self.failed = True
            raise TrimfleetError(f"cannot write to standard output: {error.strerror}") from None


def _own_output() -> io.TextIOWrapper:
    usual = sys.__stdout__
    if usual is None:  # The command was started with it closed.
        return io.TextIOWrapper(io.BufferedWriter(_Output(os.devnull, "w")))
    return io.TextIOWrapper(
        io.BufferedWriter(_Output(usual.fileno(), "w", closefd=False)),
        usual.encoding,
        "backslashreplace",  # Names may have any letter.
        line_buffering=usual.line_buffering or usual.write_through,
    )


@contextlib.contextmanager
def command_streams() -> Iterator[None]:
    """Within it, a warning is one line, and a full disk or a closed pipe raises an error."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = _own_output()
    with warnings.catch_warnings():
        warnings.showwarning = _print_warning
        try:
            yield
        finally:
            sys.stdout.flush()

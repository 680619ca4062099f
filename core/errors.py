"""Expected errors. Each message names the cause and the way out."""

import errno
from typing import ClassVar

__all__ = [
    "BadInputError",
    "DeniedError",
    "DiskFullError",
    "LimitError",
    "NotFoundError",
    "StandbyError",
    "TrimfleetError",
    "UnavailableError",
    "UnsuitableHostError",
    "WrongStateError",
]

_BRIEF = 600


class TrimfleetError(Exception):
    """The base of all errors that a user may meet in normal use.

    `reason` is stable, travels over the API and is stored with failed jobs.
    """

    reason: ClassVar[str] = "failed"


class BadInputError(TrimfleetError, ValueError):
    """The model, a flag or an argument is wrong; the same call will fail again."""

    reason = "bad_input"


class NotFoundError(TrimfleetError):
    reason = "not_found"


class UnsuitableHostError(TrimfleetError):
    """This machine lacks something that the work needs."""

    reason = "unsuitable_host"


class WrongStateError(TrimfleetError):
    """The job is not in a state that allows the call."""

    reason = "wrong_state"


class DeniedError(TrimfleetError):
    """The caller's identity may not do this."""

    reason = "denied"


class LimitError(TrimfleetError):
    """A stated limit was passed."""

    reason = "over_limit"


class DiskFullError(TrimfleetError):
    reason = "disk_full"


class UnavailableError(TrimfleetError):
    """The other side cannot be reached; the same call may work later."""

    reason = "unavailable"


class StandbyError(UnavailableError):
    """The scheduler is there, but another one leads."""

    reason = "standby"


HOST_FAULTS = (UnsuitableHostError, DiskFullError, LimitError, DeniedError)
"""From an agent, these say nothing about the work: another agent may be able to do it."""


def brief(error: BaseException) -> str:
    """The message of a native library's error, on one line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= _BRIEF else f"{text[: _BRIEF - 3]}..."


def as_expected(error: Exception) -> TrimfleetError | None:
    """The error in words for a user; None if it is a fault in trimfleet itself."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return DiskFullError(
            f"a write failed: {error.strerror}. Free space in the daemon's state folder and try "
            "again; nothing was damaged."
        )
    return error if isinstance(error, TrimfleetError) else None


def error_for(reason: str, message: str) -> TrimfleetError:
    known: list[type[TrimfleetError]] = [*TrimfleetError.__subclasses__(), StandbyError]
    kinds = {kind.reason: kind for kind in known}
    return kinds.get(reason, TrimfleetError)(message)

"""Dates as people type them."""

import contextlib
import datetime

from trimfleet.core.errors import BadInputError
from trimfleet.core.text.units import parse_seconds


def parse_moment(text: str) -> datetime.datetime:
    """ISO 8601, in local time unless it has a zone; or a duration, for that long ago.

    Forms such as 01/02/2026 are refused, since countries read them differently.
    """
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.datetime.fromisoformat(text.strip().upper()).astimezone()
    if text.strip().lower().endswith("m"):
        raise BadInputError(f"{text!r} could be months or minutes. Write days, as 30d, or 30min.")
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.datetime.now().astimezone() - datetime.timedelta(
            seconds=parse_seconds(text)
        )
    raise BadInputError(
        f"{text!r} is not a date such as 2026-03-01 or 2026-03-01T14:00, nor an age such as 30d"
    )

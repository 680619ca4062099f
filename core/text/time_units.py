"""The units of time that a trace of arrivals may be in, however they are spelt."""

import re
from collections.abc import Sequence

from trimfleet.core.errors import BadInputError

TRACE_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
"""The seconds in each unit."""
_SPELLINGS = {
    "ns": r"ns|nsecs?|nanos|nanoseconds?",
    "us": r"[uµμ]s|[uµμ]secs?|micros|microseconds?",
    "ms": r"ms|msecs?|millis|milliseconds?",
    "s": r"s|secs?|seconds?",
    "min": r"mins?|minutes?",
    "h": r"h|hours?",
    "d": r"d|days?",
}


def unit_called(word: str) -> str:
    return next((unit for unit, names in _SPELLINGS.items() if re.fullmatch(names, word)), "")


def parse_trace_unit(text: str) -> str:
    if unit := unit_called(str(text).strip().lower()):
        return unit
    raise BadInputError(f"{text!r} is not a unit of time. Give one of {', '.join(TRACE_UNITS)}.")


def trace_unit_in(words: Sequence[str]) -> str:
    """The unit that a heading names, as time_ms and "minutes since start" do."""
    if "since" in words[1:]:
        words = [*words[: words.index("since", 1)], *filter(unit_called, words[-1:])]
    last = unit_called(words[-1]) if words else ""
    if TRACE_UNITS.get(last, 0) > 1:  # Not so in time_of_day, or in "calls of one hour".
        named = len(words) == 1 or words[-2] in ("time", "t", "offset", "in")
        return last if named else ""
    return last or ("ms" if "ms" in map(unit_called, words) else "")

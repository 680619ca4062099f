"""The cells of a trace's column as values: numbers, dates, and times of day."""

import contextlib
import datetime
import functools
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trimfleet.core.errors import BadInputError

DAY_S = 86_400
_SPACES = " '’\xa0\u2009\u202f"
_GROUPED = re.compile(rf"-?[1-9]\d{{0,2}}([,.{_SPACES}])\d{{3}}(?:\1\d{{3}})*(?:(?!\1)[.,]\d+)?")
_CLOCK = re.compile(
    r"(?:(?P<day>.+?)(?:T|[\s,:]+))??(?P<h>[01]?\d|2[0-3]):(?P<m>[0-5]\d)"
    r"(?::(?P<s>[0-5]\d(?:[.,]\d+)?))?\s*(?P<half>[AP]M)?"
    r"\s*(?:Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<zh>\d\d):?(?P<zm>\d\d)?)?",
    re.IGNORECASE,
)
_MONTH_FIRST = ("%m %d %Y", "%m %d %y")
_DAY_FORMATS = (
    *("%Y %m %d", "%d %m %Y", "%d %m %y", *_MONTH_FIRST),
    *("%d %b %Y", "%d %b %y", "%d %B %Y", "%b %d %Y", "%B %d %Y"),
    *("%a %d %b %Y", "%A %B %d %Y", "%A %d %B %Y"),
)


class Cell(NamedTuple):
    """One cell's text, and its line in the file."""

    line: int
    text: str

    def refused(self, why: str) -> BadInputError:
        shown = self.text if len(self.text) <= 40 else f"{self.text[:37]}..."
        return BadInputError(f"line {self.line}: {shown!r} {why}")

    def no_moment(self) -> BadInputError:
        return self.refused(
            "is not a time of arrival. Write a number, as 12.5, or a date and time, as "
            "2026-03-01T12:00:00.125; or name another column with --trace-column."
        )


def number(text: str, thousands: str = "") -> float | None:
    """A comma is a decimal one, unless it is the sign for `thousands`."""
    if thousands and (grouped := _GROUPED.fullmatch(text)) and grouped[1] == thousands:
        text = text.replace(thousands, "")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _thousands_sign(text: str) -> str:
    """That of a number which cannot be read without one, such as 1,002.5."""
    grouped = _GROUPED.fullmatch(text)
    return grouped[1] if grouped and number(text) is None else ""


def is_number(text: str) -> bool:
    return number(text) is not None or bool(_thousands_sign(text))


def is_sorted(values: Iterable[float]) -> bool:
    return all(earlier <= later for earlier, later in itertools.pairwise(values))


def _utc_s(moment: datetime.datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


def _iso(text: str) -> float | None:
    try:
        return _utc_s(datetime.datetime.fromisoformat(text))
    except ValueError:
        return None


@functools.lru_cache(1024)
def _midnights(day: str) -> dict[str, float]:
    """By each format that the day fits. A date with points never has its month first."""
    words, found = " ".join(re.findall(r"\w+", day)), {}
    for form in _DAY_FORMATS:
        if not ("." in day and form in _MONTH_FIRST):
            with contextlib.suppress(ValueError):
                found[form] = _utc_s(datetime.datetime.strptime(words, form))
    return found


def _day_and_seconds(text: str) -> tuple[str, float]:
    """The day's text, which is empty for a time of day, and the seconds from its start in UTC."""
    clock = _CLOCK.fullmatch(text.strip("[]"))
    # Without a day, 12:30 may be hours and minutes, or minutes and seconds.
    if not clock or not (clock["day"] or clock["s"]):
        return text, 0.0
    hour = int(clock["h"])
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"].upper() == "PM" else 0)
    zone_s = 3600 * int(clock["zh"] or 0) + 60 * int(clock["zm"] or 0)
    seconds = 3600 * hour + 60 * int(clock["m"]) + float((clock["s"] or "0").replace(",", "."))
    return clock["day"] or "", seconds + (zone_s if clock["sign"] == "-" else -zone_s)


def is_time_of_day(text: str) -> bool:
    return bool(text) and not _day_and_seconds(text)[0]


def is_date(text: str) -> bool:
    """With or without a time."""
    if is_number(text) or not re.search(r"\d", text):
        return False
    return _iso(text) is not None or bool(_midnights(_day_and_seconds(text)[0]))


def is_moment(text: str) -> bool:
    return is_number(text) or is_time_of_day(text) or is_date(text)


def numbers(cells: Sequence[Cell]) -> list[float]:
    thousands = next(filter(None, (_thousands_sign(cell.text) for cell in cells)), "")
    values = []
    for cell in cells:
        if (value := number(cell.text, thousands)) is None:
            raise cell.no_moment()
        values.append(value)
    if not thousands and not is_sorted(values):  # As in 998, 999, 1.002.
        signed = [cell for cell in cells if not cell.text.isdecimal()]
        grouped = signed and all(_GROUPED.fullmatch(cell.text) for cell in signed)
        if grouped and is_sorted(float(re.sub("[.,]", "", cell.text)) for cell in cells):
            raise signed[0].refused("seems to have a thousands separator. Remove them.")
    return values


def times_of_day(cells: Sequence[Cell]) -> list[float]:
    values: list[float] = []
    for cell in cells:
        if not is_time_of_day(cell.text):
            raise cell.no_moment()
        values.append(_day_and_seconds(cell.text)[1])
        if len(values) > 1 and abs(values[-1] - values[-2]) > DAY_S / 2:
            raise cell.refused("may be on another day than the line before it. Add the dates.")
    return values


def dates(cells: Sequence[Cell]) -> list[float]:
    """Seconds since 1970. Whether the day or the month is first matters only across days."""
    exact = [_iso(cell.text) for cell in cells]
    written = {
        c: _day_and_seconds(c.text) for c, iso in zip(cells, exact, strict=True) if iso is None
    }
    forms, first_on = list(_DAY_FORMATS), dict[str, Cell]()
    for cell, (day, _) in written.items():
        first_on.setdefault(day, cell)
    for day, cell in first_on.items():
        if not (forms := [form for form in forms if form in _midnights(day)]):
            raise cell.no_moment()
    origin = next(iter(first_on), "") if len(written) == len(cells) else ""
    for day, cell in first_on.items():
        apart = {_midnights(day)[f] - (_midnights(origin)[f] if origin else 0) for f in forms}
        if len(apart) > 1:
            raise cell.refused("may have its day or its month first. Write dates as 2026-03-01.")
    return [
        _midnights(written[cell][0])[forms[0]] + written[cell][1] if iso is None else iso
        for cell, iso in zip(cells, exact, strict=True)
    ]

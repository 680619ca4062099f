"""Reads a trace of arrivals: a moment on each line of a CSV file."""

import array
import itertools
import math
import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trimfleet.client.traces import trace_cells
from trimfleet.client.traces.trace_cells import Cell
from trimfleet.client.traces.trace_column import Column, Warn, column_of
from trimfleet.client.traces.trace_table import read_table
from trimfleet.core.errors import BadInputError
from trimfleet.core.text.time_units import TRACE_UNITS, parse_trace_unit, trace_unit_in, unit_called
from trimfleet.core.text.units import format_rate
from trimfleet.core.text.user_text import read_text

_MOST = 1_000_000
# The years 2000 to 2100, in seconds since 1970 and in a spreadsheet's days since 1900.
_CENTURY_S, _CENTURY_DAYS = (946e6, 4103e6), (36_526, 73_051)
_NEVER_SECONDS = 1e11
_BRIEFEST_S = 0.25  # A trace in seconds is hardly shorter, and one in days often is.
_ROUNDED = re.compile(r"\d([.,]\d{1,5})?E\+(09|1\d)")
_NAME_THE_UNIT = f"Give --trace-unit, as one of {', '.join(TRACE_UNITS)}."


@dataclass(frozen=True)
class Trace:
    """A trace's arrivals, as their mean rate a second and the gaps between them.

    `gaps` are little-endian float64, with a mean of 1. `reading` says what was read.
    """

    rate: float
    gaps: bytes
    reading: str = ""


def _unit_by_size(column: Column, cells: Sequence[Cell], values: list[float], warn: Warn) -> str:
    low, high = min(values), max(values)
    for unit in ("s", "ms", "us", "ns"):
        if _CENTURY_S[0] < low * TRACE_UNITS[unit] <= high * TRACE_UNITS[unit] < _CENTURY_S[1]:
            return unit
    if high - low > _CENTURY_S[0]:
        raise cells[values.index(low)].refused(
            f"is decades before line {cells[values.index(high)].line}, if both are seconds. Fix "
            "that line, or give --trace-unit."
        )
    if high > _NEVER_SECONDS:
        raise cells[0].refused(f"is too large for seconds. {_NAME_THE_UNIT}")
    if _CENTURY_DAYS[0] < low < high < _CENTURY_DAYS[1]:
        if high - low < _BRIEFEST_S or {"date", "datetime"} & {*column.words}:
            raise cells[0].refused(f"may be seconds, or a spreadsheet's days. {_NAME_THE_UNIT}")
        if any(value % 1 for value in values):
            warn("the numbers are read as seconds. For a spreadsheet's days, give --trace-unit d.")
    return "s"


def _moments(column: Column, cells: list[Cell], unit: str, warn: Warn) -> tuple[list[float], str]:
    """The moments, and their unit unless they are dates or times, which come as seconds."""
    numeric = [cell for cell in cells if trace_cells.is_number(cell.text)]
    others = [cell for cell in cells if not trace_cells.is_number(cell.text)]
    if numeric and not any(trace_cells.is_date(cell.text) for cell in others):
        values = trace_cells.numbers(cells)
        if _ROUNDED.fullmatch(cells[0].text) and len(set(values)) < len(values):
            raise cells[0].refused("was rounded by a spreadsheet. Save it with all its digits.")
        headed = trace_unit_in(column.words)
        if headed == "s" and max(values) > _NEVER_SECONDS:
            headed = ""
        return values, unit or headed or _unit_by_size(column, cells, values, warn)
    if trace_cells.is_time_of_day(cells[0].text):
        return trace_cells.times_of_day(cells), ""
    values = trace_cells.dates(others)
    for cell, value in zip(numeric, trace_cells.numbers(numeric), strict=True):
        if not _CENTURY_S[0] < value < _CENTURY_S[1]:
            raise others[0].refused(f"is a date, and line {cell.line} is a number. Write one kind.")
        values.append(value)
    if len(set(values)) < len(values) and not any(value % 60 for value in values):
        warn("the times have no seconds, so the calls of each minute arrive at once")
    return values, ""


def _doubt_seconds(titles: Sequence[str], warn: Warn) -> None:
    """A title such as "Arrivals in ms" may be about any column, so it does not decide."""
    for title in titles:
        for word in re.findall(r"(?:\bin |[(\[])([^\W\d_]+)", title.lower()):
            if (unit := unit_called(word)) not in ("", "s"):
                warn(
                    f"the numbers are read as seconds, though a title says {unit}. {_NAME_THE_UNIT}"
                )
                return


def _trace(text: str, name: str | int | None, unit: str, warn: Warn) -> Trace:
    wrong_count = BadInputError(f"it must have from 2 to {_MOST:,} arrivals, not all at one moment")
    if not (table := read_table(text)).sample:
        raise wrong_count
    column, cells = column_of(table, name, warn)
    if len(cells) > _MOST:
        raise wrong_count
    moments, found = _moments(column, cells, unit, warn)
    if found == "s" and not unit and not trace_unit_in(column.words):
        _doubt_seconds(text.split("\n")[: cells[0].line - 1], warn)
    unit = found
    moments.sort()
    span, steps = moments[-1] - moments[0], len(moments) - 1
    if not span or not 0 < (rate := steps / span / TRACE_UNITS[unit or "s"]) < math.inf:
        raise wrong_count
    pairs = itertools.pairwise(moments)
    gaps = array.array("d", ((later - earlier) * (steps / span) for earlier, later in pairs))
    if sys.byteorder == "big":
        gaps.byteswap()
    form = f"in {unit}" if unit else "as dates or times"
    reading = (
        f"{len(moments):,} arrivals, {format_rate(rate)} a second, from column {column}, {form}"
    )
    return Trace(rate, gaps.tobytes(), reading)


def read_trace(path: Path, column: str | int | None = None, unit: str | None = None) -> Trace:
    """`column` is a heading, or a number from 1. `unit` is that of numbers, such as "ms"."""
    text, known = read_text(path), "" if unit is None else parse_trace_unit(unit)

    def warn(doubt: str) -> None:
        warnings.warn(f"{path}: {doubt}", stacklevel=1)

    try:
        return _trace(text, column, known, warn)
    except BadInputError as error:
        raise BadInputError(
            f"{path}{',' if str(error).startswith('line') else ':'} {error}"
        ) from None

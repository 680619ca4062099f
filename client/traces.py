"""Reads a trace of arrivals: a moment on each line, in seconds or as an ISO date and time."""

import array
import datetime
import itertools
import math
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from trimfleet.core.config import read_text
from trimfleet.core.errors import BadInputError

_MOST = 1_000_000
_COMMENT = r"sep=|#(?!N/A|[A-Z/0]+[!?])"  # A spreadsheet's #VALUE! is a lost arrival.


@dataclass(frozen=True)
class Trace:
    """`gaps` are little-endian float64, with a mean of 1."""

    rate: float
    gaps: bytes


def _moment(cell: str) -> float | None:
    try:
        return value if math.isfinite(value := float(cell)) else None
    except ValueError:
        pass
    try:
        moment = datetime.datetime.fromisoformat(cell)
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


def _first_cells(path: Path) -> list[tuple[int, str]]:
    """With their line numbers. Where commas do not part the columns, they are decimal ones."""
    every = (
        (n, line.strip(" \xa0\u200b\ufeff\x1a"))
        for n, line in enumerate(read_text(path).split("\n"), 1)
    )
    lines = [
        (n, line) for n, line in every if line.strip(',;\t" ') and not re.match(_COMMENT, line)
    ]
    parting = next((sign for sign in ";\t" if lines and sign in lines[0][1]), ",")
    if parting == "," and len({line.count(",") for _, line in lines if '"' not in line}) > 1:
        odd = next(n for n, line in lines if line.count(",") != lines[0][1].count(","))
        if all(re.fullmatch(r"[-0-9]+(,[0-9]+)?", line) for _, line in lines[1:]):
            raise BadInputError(f"{path}, line {odd}: is its comma a decimal one? Write a point.")
    cells = (
        (n, quoted[1] if (quoted := re.match(r'"([^"]*)"', line)) else line.partition(parting)[0])
        for n, line in lines
    )
    return [(n, cell.strip().replace(",", ".")) for n, cell in cells]


def read_trace(path: Path) -> Trace:
    """Of a CSV file, the first column. It may have a heading, and need not be in order."""
    cells = _first_cells(path)
    moments = [_moment(cell) for _, cell in cells]
    if moments and moments[0] is None and not re.match(r"[-+.\d]", cells[0][1]):
        cells, moments = cells[1:], moments[1:]
    if None in moments:
        number, cell = cells[moments.index(None)]
        raise BadInputError(
            f"{path}, line {number}: {cell[:40]!r} is no moment. Start each line with seconds, as "
            "12.5, or a date and time, as 2026-03-01T12:00:00.125."
        )
    ordered = sorted(moment for moment in moments if moment is not None)
    if not 2 <= len(ordered) <= _MOST or not 0 < (span_s := ordered[-1] - ordered[0]) < math.inf:
        raise BadInputError(f"{path} must have from 2 to {_MOST:,} arrivals, not all at one moment")
    rate = (len(ordered) - 1) / span_s
    gaps = array.array(
        "d", ((later - earlier) * rate for earlier, later in itertools.pairwise(ordered))
    )
    if sys.byteorder == "big":
        gaps.byteswap()
    return Trace(rate, gaps.tobytes())

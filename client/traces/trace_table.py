"""A trace's file as a table: its headings, and its rows with their line numbers."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trimfleet.client.traces.trace_cells import is_moment
from trimfleet.core.errors import BadInputError
from trimfleet.core.text.time_units import unit_called

# The comma is last, since beside any of the others it is a decimal comma.
_DELIMITERS = ";\t|,"
_SAMPLE_ROWS = 500
_PADDING = " \t\xa0\u200b\ufeff\x1a"
_COMMENT = re.compile(r"sep=|#(?!N/A|[A-Z/0]+[!?])")  # A spreadsheet's #VALUE! is a lost arrival.
_LOST = re.compile(r"#[A-Z].*|nan|nat|inf|infinity|n/?a|null|none", re.IGNORECASE)
_ONE_WORD = re.compile(r"\w*( ?[(\[]\w+[)\]])?")


class Row(NamedTuple):
    """One row's cells, and its line in the file."""

    line: int
    cells: list[str]

    def cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    """A trace's file, split into headings and rows.

    `sample` is the first of `rows`, which can be read once. `headings` may be empty.
    """

    delimiter: str
    headings: list[str]
    sample: list[Row]
    rows: Iterator[Row]

    @property
    def width(self) -> int:
        return max(len(row.cells) for row in self.sample)


def _quotes_pair_up(lines: Sequence[str], delimiter: str) -> bool:
    try:
        collections.deque(csv.reader(lines, delimiter=delimiter, strict=True), maxlen=0)
    except csv.Error:
        return False
    return True


def _rows(lines: Sequence[str], delimiter: str) -> Iterator[Row]:
    """Without the empty ones. A log's stray quote must not swallow the lines after it."""
    parts = [lines] if _quotes_pair_up(lines, delimiter) else ([line] for line in lines)
    before = 0
    for part in parts:
        reader = csv.reader(part, delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                if any(cells := [cell.strip(_PADDING) for cell in cells]):
                    yield Row(before + reader.line_num, cells)
        except csv.Error as error:
            raise BadInputError(f"line {before + reader.line_num}: {error}") from None
        before += len(part)


def _delimiter(lines: Sequence[str]) -> str:
    """The one that parts moments from other cells in most rows. `csv.Sniffer` takes a decimal
    comma or a date's colon for one.
    """
    sample = list(itertools.islice(filter(None, lines), _SAMPLE_ROWS))

    def merit(delimiter: str) -> tuple[int, int]:
        parted = [row.cells for row in _rows(sample, delimiter) if len(row.cells) > 1]
        return sum(any(map(is_moment, cells)) for cells in parted), len(parted)

    return max(
        (sign for sign in _DELIMITERS if any(sign in line for line in sample)),
        key=merit,
        default=",",
    )


def _moment_columns(row: Row) -> list[int]:
    return [index for index, cell in enumerate(row.cells) if is_moment(cell)]


def _is_units(row: Row, columns: Sequence[int]) -> bool:
    """Whether it is a second line of headings, such as "(ms),bytes"."""
    cells = [row.cell(index).strip("()[] ").lower() for index in columns]
    return not _moment_columns(row) and any(cell == "-" or unit_called(cell) for cell in cells)


def _parted(rows: Sequence[Row]) -> tuple[list[str], int]:
    """The headings, and the number of rows before the first arrival."""
    found = list(map(_moment_columns, rows))
    if not (counts := collections.Counter(each[0] for each in found if each)):
        return rows[0].cells, 1
    column = max(counts, key=lambda index: (counts[index], -index))
    start = next(n for n, each in enumerate(found) if column in each)
    usual = found[start]
    while start:  # A damaged first arrival must not pass for the headings.
        last, above = rows[start - 1], rows[start - 2].cells if start > 1 else []
        is_below_headings = len(above) == len(last.cells) and all(above[1:])
        if is_below_headings and _is_units(last, usual):
            return [f"{a} {b}".strip() for a, b in zip(above, last.cells, strict=True)], start
        cell = last.cell(column)
        is_lost = _LOST.fullmatch(cell) if cell else len(usual) == 1
        is_arrival = is_below_headings and (is_lost or {*found[start - 1]} & {*usual})
        if not (is_arrival or re.match(r"[-+.\d]", cell)):
            return last.cells, start
        start -= 1
    return [], 0


def _commented_headings(above: Sequence[str], delimiter: str, width: int) -> list[str]:
    """As `numpy.savetxt` writes them: "# time_ms,size"."""
    last = next((line for line in reversed(above) if line), "")
    cells = [cell.strip() for cell in last.removeprefix("#").split(delimiter)]
    fits = last.startswith("#") and len(cells) == width and all(map(_ONE_WORD.fullmatch, cells))
    return cells if fits and any(cells) else []


def read_table(text: str) -> Table:
    every = [line.strip(_PADDING.replace("\t", "")) for line in text.split("\n")]
    lines = ["" if _COMMENT.match(line) or not line.strip(',;\t" ') else line for line in every]
    delimiter = _delimiter(lines)
    rows = _rows(lines, delimiter)
    if not (first := list(itertools.islice(rows, _SAMPLE_ROWS))):
        return Table(delimiter, [], [], rows)
    headings, start = _parted(first)
    sample = first[start:]
    if not start:
        headings = _commented_headings(every[: first[0].line - 1], delimiter, len(first[0].cells))
    return Table(delimiter, headings, sample, itertools.chain(sample, rows))

"""Finds the column of a trace that holds the moments of arrival."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trimfleet.client.traces import trace_cells
from trimfleet.client.traces.trace_cells import Cell, is_date, is_moment, is_sorted, is_time_of_day
from trimfleet.client.traces.trace_table import Row, Table
from trimfleet.core.errors import BadInputError
from trimfleet.core.text.user_text import listed

Warn = Callable[[str], None]
_TIME_WORDS = {
    *("time", "times", "timestamp", "timestamps", "ts", "t", "date", "datetime", "epoch", "at"),
    *("arrival", "arrivals", "arrived", "start", "moment", "second", "seconds", "offset"),
}
_DURATION_WORDS = {
    *("response", "elapsed", "latency", "duration", "taken", "service", "processing"),
    *("wait", "idle", "run", "cpu", "total", "inference", "zone"),
}
_INDEX_WORDS = {"index", "idx", "id", "i", "n", "no", "nr", "number", "row", "seq", "unnamed"}
_CHOOSE = "Give --trace-column to choose."
_WHOLE_SECONDS = re.compile(r"-?\d+|.*\d:\d\d:\d\d")
_FRACTION = re.compile(r"\d+(?:Z|[+-]\d\d:?\d\d)?(?= |$)")
_TOTAL = re.compile(r"(grand )?(totals?|sum)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Column:
    """One column of a trace, and what it seems to hold.

    `index` counts from 0. `sample` is the first cells.
    """

    index: int
    heading: str
    sample: list[str]

    def __str__(self) -> str:
        return f"{self.index + 1} ({self.heading!r})" if self.heading else str(self.index + 1)

    @property
    def typical(self) -> str:
        """An early cell that shows the column's kind, though the very first may be damaged."""
        return next(filter(is_moment, self.sample[:3]), self.sample[0])

    @property
    def words(self) -> list[str]:
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.heading)
        return re.findall(r"[^\W\d_]+", spaced.lower())

    @property
    def is_named_as_time(self) -> bool:
        return bool(_TIME_WORDS & {*self.words}) and not _DURATION_WORDS & {*self.words}

    @property
    def is_time(self) -> bool:
        if is_date(self.typical):
            return True
        if is_time_of_day(self.typical):
            return not _DURATION_WORDS & {*self.words}
        return self.is_named_as_time and is_moment(self.typical)

    @property
    def is_days(self) -> bool:
        return is_date(self.typical) and not any(re.search(r":|\dT\d", c) for c in self.sample)

    @property
    def is_whole(self) -> bool:
        return all(re.fullmatch(r"[0-9]{1,18}(\.0+)?", cell) for cell in self.sample)

    @property
    def counts(self) -> bool:
        """Whether it goes up by one, as the numbers of rows do."""
        pairs = itertools.pairwise(self.sample)
        return self.is_whole and all(float(later) - float(earlier) == 1 for earlier, later in pairs)

    @property
    def rises(self) -> bool:
        values = [v for cell in self.sample if (v := trace_cells.number(cell)) is not None]
        return len(values) == len(self.sample) and is_sorted(values) and values[0] < values[-1]


def _columns(table: Table) -> list[Column]:
    headings = Row(0, table.headings)
    return [
        Column(index, headings.cell(index), [row.cell(index) for row in table.sample])
        for index in range(max(table.width, len(table.headings)))
    ]


def _named(columns: Sequence[Column], name: str | int) -> Column:
    wanted = str(name).strip()
    found = (
        [each for each in columns if each.heading == name]
        or [each for each in columns if each.heading.casefold() == wanted.casefold()]
        or [each for each in columns if str(each.index + 1) == wanted]
    )
    if len(found) != 1:
        raise BadInputError(
            f"{'several columns are' if found else 'no column is'} called {name!r}. Give the "
            f"heading or the number of one of these: {listed(columns, 20)}."
        )
    return found[0]


def _is_split_date(columns: Sequence[Column], index: int) -> bool:
    """Whether a column of days is followed by one of times."""
    return (
        0 <= index < len(columns) - 1
        and columns[index].is_days
        and is_time_of_day(columns[index + 1].typical)
    )


def _in_doubt(columns: Sequence[Column]) -> BadInputError:
    return BadInputError(
        f"the arrival times may be in any of the columns {listed(columns, 20)}. Name one with "
        "--trace-column."
    )


def _likeliest(table: Table, columns: Sequence[Column], warn: Warn) -> Column:
    """The first column, unless it is plainly something else."""
    first, *rest = [each for each in columns if any(each.sample)]
    times = [each for each in rest if each.is_time and not _is_split_date(columns, each.index - 1)]
    if not rest or _is_split_date(columns, first.index):
        return first
    if first.is_time and not (first.is_days and times):
        return first
    headed = len(table.headings) >= table.width
    named_as_index = headed and (not first.words or bool(_INDEX_WORDS & {*first.words}))
    is_index = first.counts or (named_as_index and first.is_whole)
    if times and first.rises and not is_index and not _DURATION_WORDS & {*first.words}:
        warn(f"column {first} is read, and not {times[0]}. {_CHOOSE}")
        return first
    if len(times) > 1:
        raise _in_doubt(times)
    if times:
        return times[0]
    if first.is_named_as_time:
        return first
    if is_moment(first.typical) and not is_index:
        if first.is_whole and (
            finer := [each for each in rest if each.rises and not each.is_whole]
        ):
            warn(f"column {first} is read, and not {finer[0]}. {_CHOOSE}")
        return first
    # Its cells are no moments, and the error should name one of them.
    if unread := [each for each in rest if each.is_named_as_time]:
        return unread[0]
    others = [each for each in rest if is_moment(each.typical)]
    rising = [each for each in others if each.rises]
    if len(rising) == 1 and (named_as_index or not is_index):
        return rising[0]
    if rising or (others and named_as_index and first.counts):
        raise _in_doubt([first, *(rising or others)] if is_index else rising)
    if is_index and (named_as_index or (headed and not all(each.is_whole for each in others))):
        warn(f"column {first} is read, though it looks like an index. {_CHOOSE}")
    return first


def _fraction(row: Row, index: int) -> str:
    """What follows the comma, if that can be a decimal one."""
    found = _FRACTION.match(row.cell(index + 1))
    return found[0] if found and _WHOLE_SECONDS.fullmatch(row.cell(index)) else ""


def _has_decimal_commas(table: Table, column: Column, warn: Warn, *, named: bool) -> bool:
    """Whether 12,5 is one number, which the CSV reader has cut in two."""
    if table.delimiter != "," or len(table.headings) >= table.width:
        return False
    index = column.index
    cut = [row for row in table.sample if _fraction(row, index)]
    whole = [row for row in table.sample if not _fraction(row, index)]
    if not cut or any(len(row.cells) >= len(cut[0].cells) for row in whole):
        return False
    fractions = [_fraction(row, index) for row in cut]
    if table.headings and len(table.headings) == table.width - 1:
        return True
    if any(re.match(r"0\d", each) for each in fractions):  # No count is written as 010.
        return True
    if named or (not whole and len(set(fractions)) == 1):  # Both readings have the same gaps.
        return False
    ties = [
        (_fraction(a, index), _fraction(b, index))
        for a, b in itertools.pairwise(cut)
        if a.cell(index) == b.cell(index)
    ]
    if any(a > b for a, b in ties) and any(a <= b for a, b in ties):
        return False  # As decimals they would go back and forth within a second.
    doubt = Cell(cut[0].line, f"{cut[0].cell(index)},{fractions[0]}").refused(
        "may have a decimal comma, or be two columns. Write a point or add a line of headings; "
        f"or for two columns, give --trace-column {index + 1}."
    )
    if whole or ties:
        raise doubt
    warn(f"{doubt} It is read as two columns.")
    return False


def column_of(table: Table, name: str | int | None, warn: Warn) -> tuple[Column, list[Cell]]:
    """The column with that heading or number, or else the likeliest; and all of its cells."""
    columns = _columns(table)
    column = _likeliest(table, columns, warn) if name is None else _named(columns, name)
    index = column.index - _is_split_date(columns, column.index - 1)
    split = _is_split_date(columns, index)
    last = columns[index + 1] if split else column
    commas = _has_decimal_commas(table, last, warn, named=name is not None)
    cells, row = [], table.sample[0]
    for row in table.rows:
        text = " ".join(row.cells[index : last.index + 1])
        if commas and len(row.cells) > len(table.headings) and _fraction(row, last.index):
            text = f"{text},{_fraction(row, last.index)}"
        cells.append(Cell(row.line, text))
    if _TOTAL.match(row.cells[0]) and not _TOTAL.match(table.sample[0].cells[0]):
        warn(f"line {cells.pop().line} is left out, as a row of totals")
    return column, cells

"""A table for people, or JSON lines for scripts."""

import argparse
import csv
import sys
import unicodedata
from collections.abc import Iterable, Sequence

from rich.table import Table
from rich.text import Text

from trimfleet.cli import exit_status
from trimfleet.cli.output.json_lines import print_json
from trimfleet.cli.output.progress import console
from trimfleet.core.text.user_text import printable, printable_lines

# A spreadsheet runs a cell that starts with one of these, or with its full-width form.
_FORMULA_SIGNS = ("=", "+", "-", "@")


def _as_text(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    formula = unicodedata.normalize("NFKC", cell).lstrip().startswith(_FORMULA_SIGNS)
    return f"'{printable(cell)}" if formula else printable(cell)


def write_csv(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """What has no figure is an empty cell."""
    writer = csv.writer(sys.stdout)
    writer.writerow(columns)
    writer.writerows(map(_as_text, row) for row in rows)


def tell(args: argparse.Namespace, figures: object, text: str) -> None:
    if args.json:
        print_json(figures)
    else:
        console(stderr=False).print(printable_lines(text), soft_wrap=True)


def aligned(rows: Sequence[tuple[str, str]]) -> Text:
    """Labels and their texts, in two columns. Rows with no text are left out."""
    rows = [(label, text) for label, text in rows if text]
    width = max(len(label) for label, _ in rows) + 2
    lines = (Text.assemble((label.ljust(width), "bold"), printable(text)) for label, text in rows)
    return Text("\n").join(lines)


def print_table(head: str, rows: Iterable[Sequence[str]], *, stderr: bool = False) -> None:
    table, out = Table(box=None, pad_edge=False), console(stderr=stderr)
    for title in head.split():
        table.add_column(title, overflow="fold", no_wrap=title in ("ID", "STATE"))
    for row in rows:
        table.add_row(*(Text(printable(cell.replace("\n", " "))) for cell in row))
    if not out.is_terminal:
        out.width = 100_000  # One line a row, for grep.
    out.print(table)


def listing(
    args: argparse.Namespace, items: Sequence[object], head: str, rows: Iterable[Sequence[str]]
) -> int:
    if args.json:
        for item in items:
            print_json(item)
    else:
        print_table(head, rows)
    return exit_status.DONE

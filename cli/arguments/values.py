"""Turns the text of flags into values, or into argparse's kind of error."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from trimfleet.core.errors import BadInputError
from trimfleet.core.job_tags import parse_tag
from trimfleet.core.text import size_text, units

T = TypeVar("T")


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    def convert(text: str) -> T:
        try:
            return parse(text)
        except BadInputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def whole(lowest: int, highest: int = 2**31 - 1) -> Callable[[str], int]:
    def convert(text: str) -> int:
        try:
            if lowest <= int(text) <= highest:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a whole number from {lowest} to {highest}"
        )

    return convert


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))


class _Merging(argparse.Action):
    """An action by which a repeated flag adds its names and values to the earlier ones."""

    def __call__(self, _: Any, args: argparse.Namespace, values: Any, flag: Any = None) -> None:
        earlier = getattr(args, self.dest) or {}
        if twice := earlier.keys() & values.keys():
            raise argparse.ArgumentError(self, f"{min(twice)!r} is given twice")
        setattr(args, self.dest, earlier | values)


SIZES: dict[str, Any] = {
    "type": checked(size_text.parse_named_sizes),
    "action": _Merging,
    "metavar": "NAME=N,...",
    "help": "the sizes to run a model with ranges at; default: its --usual size with the highest "
    "weight",
}
LABELS: dict[str, Any] = {
    "type": checked(units.parse_label),
    "action": "append",
    "default": [],
    "metavar": "KEY=VALUE",
}
TAGS: dict[str, Any] = LABELS | {
    "type": checked(parse_tag),
    "help": "describes the job, for `trimfleet usage`; repeat for several",
}

"""Writes a formula for people, as in `floor((width + 1) / 2)`."""

from collections.abc import Sequence
from typing import Any

from trimfleet.compiler.live.formulas import Algebra, Extent


class _Text(Algebra):
    def number(self, value: int) -> Any:
        return str(value)

    def add(self, a: Any, b: Any) -> Any:
        return f"{a} + {b}".replace("+ -", "- ")

    def multiply(self, a: Any, b: Any) -> Any:
        return f"-{a}" if b == "-1" else f"{b} * {a}"

    def divide(self, a: Any, b: Any) -> Any:
        return f"floor({' / '.join(f'({x})' if ' ' in x else x for x in (a, b))})"

    def least(self, a: Any, b: Any) -> Any:
        return f"min({a}, {b})"


def text_of(x: Extent, names: Sequence[str]) -> str:
    return str(_Text(names)(x))

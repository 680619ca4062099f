"""How a run works out its sizes, addresses and kernels: a list of steps on integers.

Value 0 is zero, the symbols follow it, and then each step adds one value. runtime/c/sizing.c
takes these steps before each run, which costs a few microseconds.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from trimfleet.compiler.live.formulas import Algebra, Extent, Symbol, is_live

FIRST_SYMBOL = 1
NUMBER = "NUMBER"
_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "ADD": Algebra().add,
    "MULTIPLY": Algebra().multiply,
    "DIVIDE": Algebra().divide,
    "LEAST": min,
    "GREATEST": max,
}
SizingStep = tuple[str, int, int]
"""An operation on two earlier values, by their places; or a `NUMBER`, which is the first."""


@dataclass(frozen=True)
class Sizing:
    """The integer steps by which a run works out its sizes, and where their results lie.

    Each of `ports` is where a port's sizes begin among the values. Its bytes follow them.

    Each of `requirements` is a value that must be zero, with what that means. `changes` are the
    amounts of `work` at which other versions of its kernels take over.
    """

    steps: tuple[SizingStep, ...]
    ports: tuple[int, ...]
    arena: int
    requirements: tuple[tuple[int, str], ...]
    work: Extent
    changes: tuple[int, ...]

    def values(self, symbols: Sequence[int]) -> list[int]:
        values = [0, *symbols]
        for operation, first, second in self.steps:
            is_number = operation == NUMBER
            values.append(
                first if is_number else _OPERATIONS[operation](values[first], values[second])
            )
        return values


class StepWriter(Algebra):
    """Writes steps. Called with a formula, it gives the place of that one's value."""

    def __init__(self, symbols: int) -> None:
        self._first = FIRST_SYMBOL + symbols
        self.steps: list[SizingStep] = []
        self._places: dict[SizingStep, int] = {(NUMBER, 0, 0): 0}

    def _new(self, step: SizingStep) -> int:
        self.steps.append(step)
        return self._first + len(self.steps) - 1

    def _place(self, operation: str, first: int, second: int) -> int:
        if (step := (operation, first, second)) not in self._places:
            self._places[step] = self._new(step)
        return self._places[step]

    def number(self, value: int) -> int:
        return self._place(NUMBER, value, 0)

    def symbol(self, symbol: Symbol) -> int:
        return FIRST_SYMBOL + symbol.number

    def add(self, a: int, b: int) -> int:
        return self._place("ADD", a, b) if a and b else a or b

    def multiply(self, a: int, b: int) -> int:
        return self._place("MULTIPLY", a, b)

    def divide(self, a: int, b: int) -> int:
        return self._place("DIVIDE", a, b)

    def least(self, a: int, b: int) -> int:
        return self._place("LEAST", a, b)

    def greatest(self, places: Iterable[int]) -> int:
        """Zero, of none."""
        distinct = sorted(set(places)) or [0]
        return functools.reduce(functools.partial(self._place, "GREATEST"), distinct)

    def in_a_row(self, extents: Sequence[Extent]) -> int:
        """Where they begin."""
        steps = [("ADD", self(n), 0) if is_live(n) else (NUMBER, n, 0) for n in extents]
        return min(map(self._new, steps), default=0)

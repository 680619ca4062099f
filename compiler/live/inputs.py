"""An entry's live sizes: its symbols, the shapes of its ports, and the sizes it is tuned for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trimfleet.compiler.live.formulas import (
    Extent,
    Shape,
    Symbol,
    formula,
    is_live,
    shape_at,
    symbols_in,
)
from trimfleet.compiler.live.text import text_of
from trimfleet.core.manifest import Port
from trimfleet.core.ranges import Range, free

Values = tuple[int, ...]
"""One for each symbol, by its number."""


@dataclass(frozen=True)
class Requirement:
    """A condition that live sizes must meet.

    `first` is `second`; or, unless it is `exact`, at least that.
    """

    first: Extent
    second: Extent
    exact: bool = True


@dataclass(frozen=True)
class Point:
    """Sizes that are timed. The weights of an entry's points add up to 1."""

    values: Values
    weight: float


@dataclass(frozen=True)
class Live:
    """An entry's symbols, and the shapes of its ports in terms of them.

    Each symbol has a name, and is the size of some input's axis.
    """

    symbols: tuple[Symbol, ...]
    names: tuple[str, ...]
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...] = ()

    @staticmethod
    def of(ranges: Sequence[Range], ports: Sequence[Port]) -> "Live | None":
        """A whole model's. None without ranges."""
        symbols = {r.name: Symbol(n, r.low, r.high) for n, r in enumerate(free(ranges))}
        shapes = {port.name: list(port.shape) for port in ports}
        for each in ranges:
            terms = each.terms or (each.name,)
            size = sum(formula(symbols[term]) if term in symbols else int(term) for term in terms)
            for axis in each.axes:
                shapes[axis.input][axis.index] = size
        inputs = tuple(map(tuple, shapes.values()))
        return Live(tuple(symbols.values()), tuple(symbols), inputs) if ranges else None

    @staticmethod
    def of_part(
        names: Sequence[str], inputs: Sequence[Shape], outputs: Sequence[Shape]
    ) -> "Live | None":
        """A region's, from its shapes in the model's symbols. It numbers its own anew."""
        used = sorted(symbols_in(*(n for shape in inputs for n in shape)), key=lambda s: s.number)
        own = [Symbol(number, each.low, each.high) for number, each in enumerate(used)]
        renamed = {old.number: formula(new) for old, new in zip(used, own, strict=True)}
        taken, given = (tuple(shape_at(s, renamed) for s in shapes) for shapes in (inputs, outputs))
        return (
            Live(tuple(own), tuple(names[s.number] for s in used), taken, given) if used else None
        )

    @property
    def places(self) -> list[int]:
        """Where each symbol is, among all the inputs' sizes in a row."""
        sizes = [size for shape in self.inputs for size in shape]
        return [sizes.index(formula(symbol)) for symbol in self.symbols]

    def values_of(self, arrays: Iterable[Any]) -> Values:
        """From the inputs, in order."""
        sizes = [size for array in arrays for size in array.shape]
        return tuple(sizes[place] for place in self.places)

    def sizes(self, values: Values) -> dict[str, int]:
        return dict(zip(self.names, values, strict=True))

    def declared(self, ports: Sequence[Port], shapes: Sequence[Shape]) -> list[Port]:
        """As ONNX has them: with text in the place of each live size."""
        texts: Any = (
            tuple(text_of(n, self.names) if is_live(n) else n for n in shape) for shape in shapes
        )
        return with_shapes(ports, list(texts))


def with_shapes(ports: Sequence[Port], shapes: Sequence[Shape]) -> list[Port]:
    return [replace(port, shape=shape) for port, shape in zip(ports, shapes, strict=True)]

"""Finds the axes that have a range, and those whose size is a sum of others."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from trimfleet.client.sizes.asked import Asked
from trimfleet.core.errors import BadInputError
from trimfleet.core.inputs import (
    UNNAMED,
    Input,
    Shape,
    as_flag,
    require_fit,
    symbols_of,
    unambiguous,
    values_by_symbol,
)
from trimfleet.core.range_rules import ends_of, is_number
from trimfleet.core.ranges import Axis, Range
from trimfleet.core.text.size_text import Between, Dim, Size, Sum, sum_in


def name_of(axis: Axis) -> str:
    return f"{axis.input}.{axis.index}"


def axes_named(inputs: Sequence[Input], symbol: str) -> tuple[Axis, ...]:
    return tuple(
        Axis(each.name, index)
        for each in inputs
        for index, size in enumerate(each.sizes or ())
        if size == symbol
    )


def is_formula(symbol: str) -> bool:
    return bool(re.search(r"[-+*/(]", symbol))


def names_in(symbol: str) -> set[str]:
    return set(re.findall(r"[\w.]+", symbol))


def declared_sums(inputs: Sequence[Input]) -> dict[str, Sum]:
    """The sizes with a name such as `past + length`, whose terms are other sizes and numbers."""
    symbols = symbols_of(inputs)
    sums = {symbol: sum_in(symbol) for symbol in symbols if "+" in symbol}
    return {
        symbol: total
        for symbol, total in sums.items()
        if all(term in symbols or is_number(term) for term in total.terms)
    }


def _shared(inputs: Sequence[Input], asked: Asked) -> dict[str, Dim]:
    """What holds wherever a name stands. Exporters reuse a name for sizes that differ, so one
    with two values, or with two ranges in one input, settles nothing.
    """
    twice = set()
    for each in inputs:
        pairs = each.named(asked.shapes.get(each.name, ()))
        counts = Counter(symbol for symbol, size in pairs if isinstance(size, Between))
        twice |= {symbol for symbol, count in counts.items() if count > 1}
    single = unambiguous(values_by_symbol(inputs, asked.shapes))
    return {name: size for name, size in single.items() if name not in twice} | asked.dims


def _ranged_axes(inputs: Sequence[Input], asked: Asked) -> Iterator[tuple[str, Between, Axis]]:
    shared = _shared(inputs, asked)
    for each in inputs:
        given = asked.shapes.get(each.name, ())
        for index, symbol in enumerate(each.sizes or (UNNAMED,) * len(given)):
            axis = Axis(each.name, index)
            if isinstance(symbol, str) and symbol in shared:
                if isinstance(size := shared[symbol], Between):
                    # A number would be mistaken for itself among the terms of a sum.
                    first = axes_named(inputs, symbol)[0]
                    yield name_of(first) if is_number(symbol) else symbol, size, axis
            elif given and isinstance(own := given[index], Between):
                yield name_of(axis), own, axis


def _free(inputs: Sequence[Input], asked: Asked) -> list[Range]:
    axes = defaultdict[tuple[str, Between], list[Axis]](list)
    for name, size, axis in _ranged_axes(inputs, asked):
        axes[name, size].append(axis)
    return [Range(name, size.low, size.high, tuple(own)) for (name, size), own in axes.items()]


class _Sums:
    """Writes sums in terms of ranges and numbers. `fixed` has the sizes that have one value."""

    def __init__(
        self, sums: Mapping[str, Sum], ranges: Sequence[Range], fixed: Mapping[str, int]
    ) -> None:
        self._sums, self._fixed = sums, fixed
        self._ranged = {each.name for each in ranges}

    def _expanded(self, term: str, within: tuple[str, ...]) -> list[str]:
        if term in within:
            raise BadInputError(
                f"--dim makes {term!r} a sum of itself. Give it a size or a range instead."
            )
        if term in self._sums:
            terms = self._sums[term].terms
            return [part for each in terms for part in self._expanded(each, (*within, term))]
        return [
            str(self._fixed[term]) if term in self._fixed and term not in self._ranged else term
        ]

    def terms_of(self, symbol: str) -> tuple[list[str], int, list[str]]:
        """Its ranges, the sum of its numbers, and its terms that have no value."""
        terms = self._expanded(symbol, ())
        others = [term for term in terms if term not in self._ranged]
        return (
            [term for term in terms if term in self._ranged],
            sum(int(term) for term in others if is_number(term)),
            [term for term in others if not is_number(term)],
        )


def _fixed(inputs: Sequence[Input], *origins: Mapping[str, Sequence[Size]]) -> dict[str, int]:
    """The names that have one value. Each origin has a say where those before it have none."""
    values: dict[str, set[Size]] = {}
    for shapes in origins:
        values = values_by_symbol(inputs, shapes) | values
    return {name: size for name, size in unambiguous(values).items() if isinstance(size, int)}


def _require_no_formulas(inputs: Sequence[Input], asked: Asked, ranges: Sequence[Range]) -> None:
    """A size such as `2*n` would otherwise stay at the sample's, while `n` varies."""
    ranged = {each.name for each in ranges}
    settled = {*ranged, *asked.dims, *values_by_symbol(inputs, asked.shapes)}
    for symbol in symbols_of(inputs):
        if symbol not in settled and is_formula(symbol) and (varying := names_in(symbol) & ranged):
            raise BadInputError(
                f"the size {symbol!r} depends on {min(varying)!r}, which has a range, and is no "
                "sum of sizes that have values. With --dim, give each of its terms a value, or "
                f"give it a sum or a range of its own, or give {min(varying)!r} one size."
            )


def find(
    inputs: Sequence[Input],
    asked: Asked,
    sampled: Mapping[str, Shape],
    defaults: Mapping[str, Shape],
) -> tuple[tuple[Range, ...], dict[str, int]]:
    """The ranges, with the sums last; and the value of each sum that has no range in it."""
    for each in inputs:
        if (shape := asked.shapes.get(each.name)) is not None:
            require_fit(each, shape, as_flag(each, shape), asked.dims)
    ties = {name: dim for name, dim in asked.dims.items() if isinstance(dim, Sum)}
    sums, ranges = declared_sums(inputs) | ties, _free(inputs, asked)
    fixed = _fixed(inputs, asked.shapes, sampled, defaults)
    fixed |= {name: dim for name, dim in asked.dims.items() if isinstance(dim, int)}
    solver, shaped = _Sums(sums, ranges, fixed), values_by_symbol(inputs, asked.shapes)
    tied, totals = [], {}
    for symbol, total in sums.items():
        terms, number, unknown = solver.terms_of(symbol)
        if unknown and symbol in ties:
            raise BadInputError(
                f"--dim {symbol}={total} has the term {unknown[0]!r}, which is no size with a "
                f"value. The named sizes are {symbols_of(inputs)}: give each term one with --dim."
            )
        given = {*shaped.get(symbol, ()), asked.dims.get(symbol, total)} - {total}
        if unknown or not (terms or symbol in ties or not (given or symbol in fixed)):
            continue
        if number:
            terms.append(str(number))
        ends = ends_of(terms, ranges)
        size: Size = ends if ends.low < ends.high else number
        if given - {size}:
            raise BadInputError(
                f"the size {symbol!r} is the sum {total}, and so {size}, not "
                f"{min(map(str, given - {size}))}. Leave it out, since it follows from its terms."
            )
        if isinstance(size, Between):
            axes = axes_named(inputs, symbol)
            tied.append(Range(symbol, size.low, size.high, axes, tuple(terms)))
        else:
            totals[symbol] = number
    taken = {axis for each in tied for axis in each.axes}
    found = (*(each for each in ranges if taken.isdisjoint(each.axes)), *tied)
    _require_no_formulas(inputs, asked, found)
    return found, totals

"""A live size as a formula in a model's symbols, which computes like an integer.

A formula is a sum of products in one canonical form, so `==` says whether two are written alike,
and a result without a symbol is a Python int. With a kernel's own expressions it becomes one of
those. So does a comparison that the symbols' ranges do not settle.
"""

import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct
from tvm import tirx

UNBOUNDED = 2**31 - 1
"""The highest value of a symbol that depends on the data."""
_MOST_POINTS = 2**20


class _Part(Struct, frozen=True, array_like=True, cache_hash=True):
    """An immutable, hashable piece of a formula."""


class Symbol(_Part, frozen=True, tag="symbol"):
    """A size from `low` to `high` that only a run knows. `number` is its place among a model's."""

    number: int
    low: int
    high: int


class Quotient(_Part, frozen=True, tag="quotient"):
    """A division, rounded down. The divisor is positive wherever the result is used."""

    above: "int | Formula"
    below: "int | Formula"


class Least(_Part, frozen=True, tag="least"):
    first: "int | Formula"
    second: "int | Formula"


_Atom = Symbol | Quotient | Least
_Product = tuple[_Atom, ...]
_Terms = Mapping[_Product, int]


class Formula(_Part, frozen=True):
    """A sum of terms, each a product of symbols, quotients and minima, with an integer factor."""

    terms: tuple[tuple[_Product, int], ...]

    def __tvm_ffi_object__(self) -> Any:
        return expression(self)

    def __add__(self, other: Any) -> Any:
        if not is_extent(other):
            return expression(self) + other
        terms = Counter(_terms(self))
        terms.update(_terms(other))
        return _sum_of(terms)

    def __mul__(self, other: Any) -> Any:
        if not is_extent(other):
            return expression(self) * other
        terms: Counter[_Product] = Counter()
        for first, factor in self.terms:
            for second, other_factor in _terms(other).items():
                terms[tuple(sorted((*first, *second), key=_spelling))] += factor * other_factor
        return _sum_of(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + other * -1

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _quotient(other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __lt__(self, other: Any) -> Any:
        return _is_below(self, other)

    def __gt__(self, other: Any) -> Any:
        return _is_below(other, self)

    def __le__(self, other: Any) -> Any:
        return _is_below(self, other + 1)

    def __ge__(self, other: Any) -> Any:
        return _is_below(other, self + 1)


if TYPE_CHECKING:  # Code that takes sizes is written for integers, which a formula stands in for.
    Extent = int
else:
    Extent = int | Formula
Shape = tuple[Extent, ...]


def is_extent(value: object) -> bool:
    return isinstance(value, int | Formula)


def is_live(*values: object) -> bool:
    return any(isinstance(value, Formula) for value in values)


def surely(condition: Any) -> bool:
    """Whether a comparison holds at every size."""
    return condition is True


@functools.cache
def _spelling(part: object) -> str:
    return repr(part)


def _rank(product: _Product) -> tuple[int, list[str]]:
    return len(product), list(map(_spelling, product))


def _terms(x: Any) -> _Terms:
    return dict(x.terms) if isinstance(x, Formula) else {(): x} if x else {}


def _sum_of(terms: _Terms) -> Any:
    kept = sorted((product for product, factor in terms.items() if factor), key=_rank, reverse=True)
    if not any(kept):
        return terms.get((), 0)
    return Formula(tuple((product, terms[product]) for product in kept))


def formula(atom: _Atom) -> Extent:
    extent: Extent = _sum_of({(atom,): 1})
    return extent


def _exact_quotient(above: Any, below: Any) -> Any:
    """By long division. None if that leaves a remainder."""
    (lead, lead_factor), quotient = below.terms[0], 0
    while above:
        product, factor = next(iter(_terms(above).items()))
        if Counter(lead) - Counter(product) or factor % lead_factor:
            return None
        term = _sum_of(
            {tuple((Counter(product) - Counter(lead)).elements()): factor // lead_factor}
        )
        above, quotient = above - term * below, quotient + term
    return quotient


def _quotient(above: Any, below: Any) -> Any:
    if isinstance(below, Formula):
        exact = _exact_quotient(above, below)
        return formula(Quotient(above, below)) if exact is None else exact
    if below < 0:
        return -above // -below
    whole = _sum_of({product: factor // below for product, factor in _terms(above).items()})
    rest = above - whole * below
    if low(rest) // below == high(rest) // below:
        return whole + low(rest) // below
    terms = {product: factor for product, factor in rest.terms if product}
    common, number = math.gcd(below, *terms.values()), _terms(rest).get((), 0)
    terms = {product: factor // common for product, factor in terms.items()}
    below, number = below // common, number // common
    match list(terms.items()):
        case [((Quotient(inner, int(divisor)),), 1)]:
            return whole + (inner + number * divisor) // (divisor * below)
    return whole + formula(Quotient(_sum_of(terms) + number, below))


def _is_below(a: Any, b: Any) -> Any:
    if is_extent(a) and is_extent(b) and (high(a - b) < 0 or low(a - b) >= 0):
        return high(a - b) < 0
    return expression(a) < expression(b)


def least(a: Extent, b: Extent) -> Extent:
    if high(a - b) <= 0 or low(a - b) >= 0:
        return a if high(a - b) <= 0 else b
    return formula(Least(*sorted((a, b), key=_spelling)))


def greatest(a: Extent, b: Extent) -> Extent:
    return -least(-a, -b)


class Algebra:
    """Evaluates formulas, from each symbol's value by its number. Subclasses use other terms."""

    def __init__(self, values: Any = ()) -> None:
        self.values = values

    def number(self, value: int) -> Any:
        return value

    def symbol(self, symbol: Symbol) -> Any:
        return self.values[symbol.number]

    def add(self, a: Any, b: Any) -> Any:
        return a + b

    def multiply(self, a: Any, b: Any) -> Any:
        return a * b

    def divide(self, a: Any, b: Any) -> Any:
        return a // b if b else 0

    def least(self, a: Any, b: Any) -> Any:
        return least(a, b)

    def _atom(self, atom: _Atom) -> Any:
        if isinstance(atom, Symbol):
            return self.symbol(atom)
        if isinstance(atom, Quotient):
            return self.divide(self(atom.above), self(atom.below))
        return self.least(self(atom.first), self(atom.second))

    def __call__(self, x: Any) -> Any:
        if not isinstance(x, Formula):
            return self.number(x)
        terms = []
        for product, factor in x.terms:
            factors = list(map(self._atom, product))
            if factor != 1 or not product:
                factors.append(self.number(factor))
            terms.append(functools.reduce(self.multiply, factors))
        return functools.reduce(self.add, terms)


def value_at(x: Extent, values: Sequence[Extent] | Mapping[int, Extent]) -> Extent:
    value: Extent = Algebra(values)(x)
    return value


def shape_at(shape: Iterable[Extent], values: Sequence[Extent] | Mapping[int, Extent]) -> Shape:
    return tuple(map(Algebra(values), shape))


class _Intervals(Algebra):
    """Evaluates to a lower and an upper bound."""

    def _corners(self, apply: Any, a: Any, b: Any) -> Any:
        corners = [apply(x, y) for x in a for y in b]
        return min(corners), max(corners)

    def number(self, value: int) -> Any:
        return value, value

    def symbol(self, symbol: Symbol) -> Any:
        return symbol.low, symbol.high

    def add(self, a: Any, b: Any) -> Any:
        return self._corners(operator.add, a, b)

    def multiply(self, a: Any, b: Any) -> Any:
        return self._corners(operator.mul, a, b)

    def divide(self, a: Any, b: Any) -> Any:
        return self._corners(operator.floordiv, a, [max(1, end) for end in b])

    def least(self, a: Any, b: Any) -> Any:
        return self._corners(min, a, b)


_interval = functools.cache(_Intervals())


def low(x: Extent) -> int:
    """No value is lower. None need be as low."""
    return int(_interval(x)[0]) if is_live(x) else x


def high(x: Extent) -> int:
    return int(_interval(x)[1]) if is_live(x) else x


def magnitude(x: Extent) -> int:
    """For putting strides in order."""
    return max(high(x), -low(x))


def common_factor(x: Extent) -> int:
    """Every value is a multiple of this."""
    return math.gcd(*_terms(x).values())


def symbols_in(*values: Any) -> set[Symbol]:
    found = set()
    for atom in (atom for x in values for product in _terms(x) for atom in product):
        if isinstance(atom, Symbol):
            found.add(atom)
        elif isinstance(atom, Quotient):
            found |= symbols_in(atom.above, atom.below)
        else:
            found |= symbols_in(atom.first, atom.second)
    return found


def is_bounded(x: Extent) -> bool:
    return all(symbol.high < UNBOUNDED for symbol in symbols_in(x))


class _Peaks(Algebra):
    """Evaluates to a bound on the magnitude of every value on the way to a formula's own."""

    def number(self, value: int) -> Any:
        return abs(value)

    def symbol(self, symbol: Symbol) -> Any:
        return max(1, symbol.high)

    def least(self, a: Any, b: Any) -> Any:
        return max(1, a, b)

    divide = least


class _Arrays(Algebra):
    """Evaluates at many sizes at once, with numpy."""

    def divide(self, a: Any, b: Any) -> Any:
        return a // np.maximum(b, 1)

    def least(self, a: Any, b: Any) -> Any:
        return np.minimum(a, b)


@functools.cache
def extremes(x: Extent) -> tuple[int, int]:
    """As `low` and `high`, but exact if there are few enough sizes to try them all."""
    symbols = list(symbols_in(x))
    if not symbols or math.prod(s.high + 1 - s.low for s in symbols) > _MOST_POINTS:
        return low(x), high(x)
    if _Peaks()(x) >= 2**62:
        return low(x), high(x)
    axes = np.ix_(*(np.arange(symbol.low, symbol.high + 1) for symbol in symbols))
    values = _Arrays({symbol.number: axis for symbol, axis in zip(symbols, axes, strict=True)})(x)
    return int(values.min()), int(values.max())


@functools.cache
def variable(number: int) -> Any:
    """A symbol in a kernel, which binds it first."""
    return tirx.Var(f"size{number}", "int32")


class _Expressions(Algebra):
    """Evaluates to a TIR expression."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def number(self, value: int) -> Any:
        return tirx.const(value, self._dtype)

    def symbol(self, symbol: Symbol) -> Any:
        return variable(symbol.number).astype(self._dtype)

    def _atom(self, atom: _Atom) -> Any:
        if isinstance(atom, Quotient):
            # A loop that is never entered may have a divisor of zero.
            above, below = self(atom.above), self(greatest(atom.below, 1))  # type: ignore[arg-type]
            return tirx.truncdiv(above, below) if surely(atom.above >= 0) else above // below
        return super()._atom(atom)

    def least(self, a: Any, b: Any) -> Any:
        return tirx.min(a, b)


def expression(x: Any, dtype: str = "int32") -> Any:
    """For a kernel. What is an expression already stays as it is."""
    return _Expressions(dtype)(x) if is_extent(x) else x

"""The sizes at which a model with ranges is timed and checked. Pure."""

import bisect
import math
from collections.abc import Iterator, Sequence

from trimfleet.compiler.live.formulas import Extent, Symbol, value_at
from trimfleet.compiler.live.inputs import Values

# Of the way through each range, on a logarithmic scale.
_SPREAD, _PRIMES = (0.2, 0.5, 0.8), (0.35, 0.65)
# Many image models take only multiples of one of these.
_MULTIPLES = (8, 32, 64)
_FINEST = 2**40


def _partway(symbol: Symbol, share: float) -> int:
    """Each size stands for the stretch from itself to the next. A range from 0 is moved up."""
    shift = int(symbol.low == 0)
    first, end = symbol.low + shift, symbol.high + 1 + shift
    return int(first * (end / first) ** share) - shift


def spread(symbols: Sequence[Symbol]) -> list[Values]:
    """A small, a middling and a large size."""
    return [tuple(_partway(symbol, share) for symbol in symbols) for share in _SPREAD]


def _prime_near(symbol: Symbol, size: int) -> int:
    near = range(max(2, symbol.low, size - 200), min(symbol.high, size + 200) + 1)
    primes = (n for n in near if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    return min(primes, key=lambda n: abs(n - size), default=size)


def primes(symbols: Sequence[Symbol]) -> list[Values]:
    """Sizes that no tile or vector divides."""
    return [tuple(_prime_near(s, _partway(s, share)) for s in symbols) for share in _PRIMES]


def with_one(values: Values, number: int, size: int) -> Values:
    return (*values[:number], size, *values[number + 1 :])


def around(work: Extent, change: int, points: Sequence[Values]) -> tuple[Values, Values]:
    """Neighbouring sizes of which the first has less `work` than `change`, and the second not."""
    ordered = sorted(points, key=lambda values: value_at(work, values))
    above = bisect.bisect_left(ordered, change, key=lambda values: value_at(work, values))

    def at(step: int) -> Values:
        ends = zip(ordered[above - 1], ordered[above], strict=True)
        return tuple(a + (b - a) * step // _FINEST for a, b in ends)

    step = bisect.bisect_left(range(_FINEST + 1), change, key=lambda n: value_at(work, at(n)))
    return at(step - 1), at(step)


def stand_ins(symbols: Sequence[Symbol], first: Values, wanted: Values) -> Iterator[Values]:
    """The `wanted` sizes, then others near them, for a model that does not take all sizes.

    The sample's sizes, `first`, show which may have to be equal, or to be multiples.
    """
    yield wanted
    kinds = [(symbol.low, symbol.high, size) for symbol, size in zip(symbols, first, strict=True)]
    sizes = list(zip(kinds, wanted, strict=True))
    equal = tuple(max(size for other, size in sizes if other == kind) for kind in kinds)
    yield equal
    for step in _MULTIPLES:
        yield tuple(
            size
            if own % step
            else min(max(round(size / step), -(-low // step), 1), high // step) * step
            for (low, high, own), size in zip(kinds, equal, strict=True)
        )

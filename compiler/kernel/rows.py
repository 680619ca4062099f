"""The arithmetic of reductions, norms and log-softmax, for CPU and GPU sketches alike."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.builder import Builder, Expr
from trimfleet.compiler.live.formulas import greatest, high, is_live
from trimfleet.compiler.workload import Normalize, Reduce

# An outlier is at most sqrt(size) deviations from the mean, and rounding errors grow with that.
_SHORT_ROW = 1024

Offsets = Sequence[Expr]
Term = Callable[[Offsets, Expr], Expr]
"""A function of an element's offsets and its value."""


@dataclass(frozen=True)
class Fold:
    """How a row's terms are combined, starting from `identity`, in registers of `dtype`."""

    combine: Callable[[Expr, Expr], Expr]
    identity: float
    dtype: str = "float32"

    def start(self, lanes: int) -> Expr:
        return ir.splat(tirx.const(self.identity, self.dtype), lanes)


SUM = Fold(operator.add, 0.0)
"""In float32, so a long one must be taken `sums.in_blocks`."""
WIDE_SUM = Fold(operator.add, 0.0, "float64")
"""For a mean, which a model may subtract from the row: equal values must then give zeros."""
TOP = Fold(tirx.max, -math.inf)
"""For a softmax. It may drop a NaN, which reaches the whole row through the sum anyway."""


def itself(_: Offsets, x: Expr) -> Expr:
    return x


def across_lanes(b: Builder, vectors: Sequence[Expr], how: Fold) -> Expr:
    """One value from all the lanes. The widest vector is halved until it is the only one left."""
    parts = list(vectors)
    while len(parts) > 1 or ir.lanes_of(parts[0]) > 1:
        parts.sort(key=ir.lanes_of)
        widest = parts.pop()
        lanes = ir.lanes_of(widest)
        if parts and ir.lanes_of(parts[-1]) == lanes:
            parts[-1] = b.let(how.combine(parts[-1], widest))
            continue
        half = lanes // 2
        halves = [tirx.Shuffle([widest], list(range(at, at + half))) for at in (0, half)]
        parts.append(b.let(how.combine(*halves)))
        if lanes % 2:
            parts.append(tirx.Shuffle([widest], [lanes - 1]))
    return parts[0]


def sum_of_each(b: Builder, vectors: Sequence[Expr]) -> Expr:
    """Of as many vectors as each has lanes: one with their sums. Neighbours are added in turn."""
    lanes = len(vectors)
    while len(vectors) > 1:
        pairs = [vectors[at : at + 2] for at in range(0, len(vectors), 2)]
        even, odd = (list(range(first, 2 * lanes, 2)) for first in (0, 1))
        vectors = [b.let(tirx.Shuffle(pair, even) + tirx.Shuffle(pair, odd)) for pair in pairs]
    return vectors[0]


class Row(ABC):
    """A row of `size` elements. A subclass says how a pass visits them, and gives the math."""

    k: Builder
    size: int

    @abstractmethod
    def fold(self, how: Fold, *terms: Term) -> list[Expr]:
        """One pass, with a result for each of `terms`."""

    @abstractmethod
    def first(self) -> Expr:
        """The row's first element."""

    @abstractmethod
    def apply(self, op: str, *operands: Expr) -> Expr:
        """One of `pointwise.OPS`."""

    @abstractmethod
    def exp(self, x: Expr) -> Expr:
        """For x <= 0. It may be zero where the result would be subnormal."""

    def wide_sum(self) -> Expr:
        """In float64, and exact for a row of equal values."""
        return self.fold(WIDE_SUM, itself)[0]

    def reduced(self, core: Reduce) -> Expr:
        if core.op == "mean":
            # Not times 1 / size, which TVM would round as it prints a GPU's source.
            mean = self.wide_sum() / tirx.Cast(WIDE_SUM.dtype, greatest(self.size, 1))
            return self.k.let(ir.cast(mean, "float32"))
        how = {
            "sum": SUM,
            "max": Fold(lambda x, y: self.apply("maximum", x, y), -math.inf),
            "min": Fold(lambda x, y: self.apply("minimum", x, y), math.inf),
        }[core.op]
        return self.fold(how, itself)[0]

    def normalized(self, core: Normalize) -> Term:
        """In two passes. The true mean is `mean + error`, which one float32 could not hold.

        The first pass sums differences from one element, so that a constant row gives zeros. If
        that element is an outlier in a long row, the sum is rough. The second pass corrects it.
        """
        k, size = self.k, self.size
        share = k.let(1.0 / tirx.Cast("float32", size)) if is_live(size) else 1 / size
        if core.rms:
            (squares,) = self.fold(SUM, lambda _, x: x * x)
            inverse = k.let(1.0 / tirx.sqrt(squares * share + core.epsilon))
            return lambda _, x: x * inverse
        first = self.first()
        (total,) = self.fold(SUM, lambda _, x: x - first)
        rise = k.let(total * share)
        mean = k.let(first + rise)

        def square(_: Offsets, x: Expr) -> Expr:
            return (x - mean) * (x - mean)

        if high(size) > _SHORT_ROW:
            squares, rest = self.fold(SUM, square, lambda _, x: x - mean)
            error = k.let(rest * share)
        else:
            (squares,) = self.fold(SUM, square)
            error = k.let(rise - k.let(mean - first))
        variance = tirx.abs(squares * share - error * error)
        scale = k.let(1.0 / tirx.sqrt(variance + core.epsilon))
        shift = k.let(-error * scale)
        return lambda _, x: (x - mean) * scale + shift

    def log_softmax(self) -> Term:
        """The largest terms, which are 1, are counted apart, since 1 + tiny would round to 1."""
        (top,) = self.fold(TOP, itself)

        def where_top(x: Expr, value: float, elsewhere: Expr) -> Expr:
            zero, there = (ir.splat(each, ir.lanes_of(x)) for each in (0, value))
            return tirx.Select(tirx.EQ(x - top, zero), there, ir.splat(elsewhere, ir.lanes_of(x)))

        tops, others = self.fold(
            SUM, lambda _, x: where_top(x, 1, 0), lambda _, x: where_top(x, 0, self.exp(x - top))
        )
        shift = self.k.let(self.apply("log1p", self.k.let(tops - 1.0 + others)))
        return lambda _, x: x - top - shift

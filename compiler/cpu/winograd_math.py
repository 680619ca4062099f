"""The matrices of Winograd's minimal filtering, by Cook and Toom's construction."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import Packing
from trimfleet.compiler.kernel.builder import Builder, Expr
from trimfleet.compiler.workload import Arg, Ints
from trimfleet.runtime.tensors import Array

# Infinity is the last. With more points, rounding errors would come near the check's tolerance.
_POINTS = (0, 1, -1, 2, -2)
MOST_POINTS = len(_POINTS) + 1


@dataclass(frozen=True)
class Transforms:
    """Winograd's three matrices. Along one axis: y = outputs @ ((weights @ w) * (inputs @ x))."""

    inputs: Array
    weights: Array
    outputs: Array


@functools.cache
def transforms(tile: int, taps: int) -> Transforms:
    count = tile + taps - 1
    points = np.array(_POINTS[: count - 1], float)

    def evaluating(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    inputs = np.linalg.inv(evaluating(count)).T
    # The fractions move to the weights, which are transformed only once.
    scale = np.array([row[abs(row) > 1e-9][-1] for row in inputs])[:, None]
    return Transforms(np.round(inputs / scale), evaluating(taps) * scale, evaluating(tile).T)


def _weighted(b: Builder, row: Sequence[float], values: Sequence[Expr]) -> Expr:
    terms = sorted(
        ((factor, value) for factor, value in zip(row, values, strict=True) if factor),
        key=lambda term: (term[0] != 1, abs(term[0]) != 1),
    )
    (factor, total), *rest = terms
    total = total if factor == 1 else total * float(factor)
    for factor, value in rest:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = ir.fma(value, float(factor), total)
    return b.let(total)


def multiplied(b: Builder, matrix: Array, values: Sequence[Expr]) -> list[Expr]:
    """matrix @ values. Points come in pairs of opposite sign, whose sums are shared."""
    matrix, values = matrix.copy(), list(values)
    for j in range(len(values) - 1):
        left, right = matrix[:, j], matrix[:, j + 1]
        if np.count_nonzero(left) > 2 and (abs(left) == abs(right)).all():
            pair = values[j : j + 2]
            values[j : j + 2] = b.let(pair[0] + pair[1]), b.let(pair[0] - pair[1])
            matrix[:, j], matrix[:, j + 1] = left * (left == right), left * (left != right)
    results: list[Expr] = []
    while (i := len(results)) < len(matrix):
        row, after = matrix[i], matrix[min(i + 1, len(matrix) - 1)]
        same = row * (row == after)
        if (
            np.count_nonzero(row) > 2
            and (abs(row) == abs(after)).all()
            and 0 < np.count_nonzero(same) < np.count_nonzero(row)
        ):
            even, odd = _weighted(b, same, values), _weighted(b, row - same, values)
            results += [b.let(even + odd), b.let(even - odd)]
        else:
            results.append(_weighted(b, row, values))
    return results


@dataclass(frozen=True)
class WinogradPacking(Packing):
    """The packing of weights for Winograd's method.

    `source` is (out, in, height, width). Stored as (panel, point, in, width), transformed.
    """

    tile: Ints = ()

    def _transformed(self) -> Packing:
        outputs, inputs, *taps = self.source.shape
        down, across = (n + k - 1 for n, k in zip(self.tile, taps, strict=True))
        return Packing(Arg.dense((down * across, inputs, outputs)), 0, self.width)

    @property
    def size(self) -> int:
        return self._transformed().size

    def apply(self, flat: Array) -> Array:
        weights = self.source.view(flat)
        both = np.kron(*(each.weights for each in map(transforms, self.tile, weights.shape[2:])))
        taps_first = weights.transpose(2, 3, 1, 0).reshape(both.shape[1], -1)
        return self._transformed().apply((both.astype(np.float32) @ taps_first).reshape(-1))

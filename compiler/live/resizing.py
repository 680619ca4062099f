"""Makes a model's inputs at other sizes, from one sample."""

from collections.abc import Mapping, Sequence

import numpy as np

from trimfleet.core.ranges import Range, Shapes, shapes_at, sizes_of
from trimfleet.runtime.tensors import Array


def _repeated(x: Array, shape: tuple[int, ...]) -> Array:
    if not x.size:  # Such as an empty cache.
        is_float = x.dtype.kind == "f"
        noise = np.random.default_rng(0).standard_normal(shape) if is_float else np.ones(shape)
        return noise.astype(x.dtype)
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            x = x.take(np.arange(size), axis, mode="wrap")
    return x


def resized(
    feed: Mapping[str, Array], shapes: Shapes, changes: Sequence[tuple[int, int]]
) -> dict[str, Array]:
    """Each input is cut or repeated. `changes` has the old and the new value of each size.

    A vector of integers whose greatest is one of those sizes holds lengths, and changes with it.
    """
    found, others = {}, {old: new for old, new in changes if old > 1}
    for name, given in feed.items():
        x = _repeated(given, shapes[name])
        is_integers = given.dtype.kind == "i" and given.ndim <= 1 and given.size
        if is_integers and given.min() > 1 and (old := int(given.max())) in others:
            x = np.asarray(-(-x.astype(np.int64) * others[old] // old), x.dtype)
        found[name] = x
    return found


def feed_at(
    feed: Mapping[str, Array], ranges: Sequence[Range], sizes: Mapping[str, int]
) -> dict[str, Array]:
    """A range that is not among `sizes` keeps the size that it has."""
    shapes = {name: array.shape for name, array in feed.items()}
    changes = [(old, sizes.get(name, old)) for name, old in sizes_of(ranges, shapes).items()]
    return resized(feed, shapes_at(ranges, shapes, sizes), changes)

"""Works out views as numpy does, for sizes that may be formulas."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trimfleet.compiler.kernel.builder import ceil_div, merged
from trimfleet.compiler.live.formulas import Extent, Shape, is_live, surely


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    axes = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    sizes = [set(each) - {1} or {1} for each in axes]
    if any(len(each) > 1 for each in sizes):
        raise ValueError("the shapes do not broadcast")
    return tuple(each.pop() for each in sizes)


def _span(part: slice, extent: Extent) -> tuple[Extent, Extent, int]:
    """A slice's first place, length and step. Where a size is live, it must go forward and fit."""
    if not is_live(extent, part.start, part.stop):
        first, stop, step = part.indices(extent)
        return first, len(range(first, stop, step)), step
    if (step := part.step or 1) < 0:
        raise ValueError("the slice goes backward")
    ends = part.start or 0, extent if part.stop is None else part.stop
    first, stop = (end + extent if surely(end < 0) else end for end in ends)
    return first, ceil_div(stop - first, step), step


@dataclass(frozen=True)
class Strided:
    """An array without memory. It has those of numpy's functions that views are written with."""

    shape: Shape
    strides: Shape
    offset: Extent = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_live(self) -> bool:
        return is_live(*self.shape, *self.strides, self.offset)

    def transpose(self, order: Sequence[int] | None = None) -> "Strided":
        axes = range(self.ndim)[::-1] if order is None else order
        shape, strides = (tuple(each[a] for a in axes) for each in (self.shape, self.strides))
        return Strided(shape, strides, self.offset)

    def swapaxes(self, first: int, second: int) -> "Strided":
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    def __getitem__(self, index: Any) -> "Strided":
        parts = list(index) if isinstance(index, tuple) else [index]
        rest = [slice(None)] * (self.ndim - sum(part is not ... for part in parts))
        parts = [*rest, *parts[1:]] if parts[:1] == [...] else [*parts, *rest]
        shape, strides, offset = [], [], self.offset
        for part, extent, stride in zip(parts, self.shape, self.strides, strict=True):
            first, count, step = _span(part, extent)
            shape.append(count)
            strides.append(stride * step)
            offset += first * stride
        return Strided(tuple(shape), tuple(strides), offset)

    def reshape(self, shape: Shape, *, copy: bool = False) -> "Strided":
        """Each stretch that has one stride is divided among some of the new axes."""
        *outer, (extent, stride) = merged(list(zip(self.shape, self.strides, strict=True))) or [
            (1, 0)
        ]
        strides, taken = [], 1
        for size in reversed(shape):
            if outer and taken == extent:
                (extent, stride), taken = outer.pop(), 1
            strides.append(stride * taken)
            taken *= size
        if outer:
            raise ValueError("these strides cannot express the reshape")
        return Strided(shape, tuple(reversed(strides)), self.offset)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> "Strided":
        if function is np.flip:
            return self[
                tuple(slice(None, None, -1 if a in args[1] else 1) for a in range(self.ndim))
            ]
        assert function is np.broadcast_to
        own = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return Strided(args[1], (*[0] * (len(args[1]) - self.ndim), *own), self.offset)

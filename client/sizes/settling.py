"""Settles a model's sizes: its ranges, one point within them, and its usual sizes."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from trimfleet.client.sizes import ranging
from trimfleet.client.sizes.asked import Asked
from trimfleet.core import input_shapes
from trimfleet.core.errors import BadInputError
from trimfleet.core.inputs import Input, Shape, as_sample, require_fit, require_known
from trimfleet.core.range_rules import validate_ranges, validate_usual
from trimfleet.core.ranges import Axis, Range, Usual, free, shapes_at, sizes_of
from trimfleet.core.text.units import format_shape

# A round number is near the middle of a range if it is within this factor of it.
_NEAR = 1.2


@dataclass(frozen=True)
class Settled:
    """A model's sizes, once decided. `shapes` has every input's, at one point in the `ranges`."""

    shapes: dict[str, Shape]
    ranges: tuple[Range, ...] = ()
    usual: tuple[Usual, ...] = ()

    @property
    def point(self) -> dict[str, int]:
        return sizes_of(self.ranges, self.shapes)

    @property
    def least(self) -> dict[str, int]:
        """The lowest sizes at which no input is empty."""
        return {each.name: max(1, each.low) for each in free(self.ranges)}

    def at(self, point: Mapping[str, int]) -> dict[str, Shape]:
        return shapes_at(self.ranges, self.shapes, point)

    def require_holds(self, found: Mapping[str, Shape], what: str) -> None:
        """Raises unless the model will take inputs of these shapes. `what` names them."""
        wanted = self.shapes
        if all(len(found[name]) == len(shape) for name, shape in wanted.items()):
            point = sizes_of(self.ranges, found)
            _require_inside(self.ranges, point, what)
            wanted = self.at(point)
        for name, shape in wanted.items():
            if found[name] != shape:
                raise BadInputError(
                    f"{name!r} is {format_shape(found[name])} in {what}, but beside its other "
                    f"sizes the model takes {format_shape(shape)}. Only sizes with a range may "
                    "vary: change the sample, or the ranges."
                )


def middle(low: int, high: int) -> int:
    """A round number near the geometric middle: 16 for 1..256, and 192 for 96..448.

    Strided layers divide a size by two again and again, and some models need that to come out even.
    """
    centre = math.sqrt(max(1, low) * high)
    for power in reversed(range(high.bit_length())):
        size = round(centre / (1 << power)) << power
        if low <= size <= high and centre / _NEAR <= size <= centre * _NEAR:
            return size
    return round(centre)


def _require_inside(ranges: Sequence[Range], point: Mapping[str, int], what: str) -> None:
    for each in ranges:
        if not each.low <= point.get(each.name, each.low) <= each.high:
            raise BadInputError(
                f"{what} has {each.name}={point[each.name]}, which is outside the range "
                f"{each.low}..{each.high}. Choose a size within it, or tune for a wider range."
            )


def _by_range(usual: Usual, ranges: Sequence[Range]) -> Usual:
    """An axis such as `x.2` stands for its range, even if that has another name."""
    names = {ranging.name_of(axis): each.name for each in ranges for axis in each.axes}
    names |= {each.name: each.name for each in ranges}
    found: dict[str, int] = {}
    for name, size in usual.sizes.items():
        if found.setdefault(own := names.get(name, name), size) != size:
            raise BadInputError(f"one --usual gives {own!r} two sizes. Give each by itself.")
    return Usual(found, usual.weight)


def _sampled(ranges: Sequence[Range], shapes: Mapping[str, Shape]) -> dict[str, int]:
    return {
        each.name: shapes[axis.input][axis.index]
        for each in free(ranges)
        for axis in reversed(each.axes)
        if axis.index < len(shapes.get(axis.input, ()))
    }


def _point(
    ranges: Sequence[Range], usual: Sequence[Usual], preferred: Mapping[str, int]
) -> dict[str, int]:
    """Equal ranges get equal sizes where they can, since the model may need them to be equal."""
    heaviest = max(usual, key=lambda each: each.weight).sizes if usual else {}
    alike = {(e.low, e.high): heaviest[e.name] for e in reversed(ranges) if e.name in heaviest}
    point = {}
    for each in free(ranges):
        size = preferred.get(each.name, middle(each.low, each.high))
        point[each.name] = heaviest.get(each.name, alike.get((each.low, each.high), size))
    return point


def _filled(usual: Sequence[Usual], point: Mapping[str, int]) -> tuple[Usual, ...]:
    """With a size for each range. Those that turn out equal become one."""
    weights: dict[tuple[tuple[str, int], ...], float] = {}
    for each in usual:
        key = tuple({**point, **each.sizes}.items())
        weights[key] = weights.get(key, 0.0) + each.weight
    return tuple(Usual(dict(key), weight) for key, weight in weights.items())


def _without_ranges(
    inputs: Sequence[Input], asked: Asked, ranges: Sequence[Range]
) -> tuple[list[Input], dict[str, Shape], dict[str, int]]:
    """The inputs, shapes and dims with 1 on each axis that has a range, to settle the others.

    Such an axis is named after its range, as `1..256`, which is how errors should show it.
    """
    labels = {axis: f"{each.low}..{each.high}" for each in ranges for axis in each.axes}
    labelled = [
        dataclasses.replace(
            each,
            sizes=each.sizes
            and tuple(labels.get(Axis(each.name, n), size) for n, size in enumerate(each.sizes)),
        )
        for each in inputs
    ]
    shapes = {
        name: tuple(1 if Axis(name, n) in labels else size for n, size in enumerate(shape))
        for name, shape in asked.shapes.items()
    }
    dims = {name: size for name, size in asked.dims.items() if isinstance(size, int)}
    return labelled, cast(dict[str, Shape], shapes), dims | dict.fromkeys(labels.values(), 1)


def settle(
    inputs: Sequence[Input],
    asked: Asked,
    sampled: Mapping[str, Shape],
    defaults: Mapping[str, Shape],
    preferred: Mapping[str, int],
) -> Settled:
    """The point is the `sampled` one, or else the heaviest usual one, or else the `preferred`
    sizes and the ranges' middles. `defaults` supply the fixed sizes that nothing else does.
    """
    require_known(inputs, list(asked.shapes), list(asked.dims))
    ranges, totals = ranging.find(inputs, asked, sampled, defaults)
    usual = [_by_range(each, ranges) for each in asked.usual]
    validate_usual(usual, ranges)
    labelled, shapes, dims = _without_ranges(inputs, asked, ranges)
    if not ranges:
        return Settled(input_shapes.resolve(inputs, shapes, dims | totals, sampled, defaults))
    # The sample fixes the sizes that nothing else does, and is then held to all of them.
    for each in inputs:
        if (shape := sampled.get(each.name)) is not None:
            require_fit(each, shape, f"{as_sample(each, shape)},", {})
    unranked = {e.name: sampled[e.name] for e in inputs if e.sizes is None and e.name in sampled}
    fixed = input_shapes.resolve(
        labelled, unranked | shapes, dims | totals, {}, {**defaults, **sampled}
    )
    point = _point(ranges, usual, preferred) | _sampled(ranges, sampled)
    _require_inside(ranges, point, "the sample")
    ordered = {each.name: fixed[each.name] for each in inputs}
    settled = Settled(shapes_at(ranges, ordered, point), ranges, _filled(usual, point))
    validate_ranges(ranges, settled.shapes)
    settled.require_holds({**settled.shapes, **sampled}, "the sample")
    return settled

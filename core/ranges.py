"""Sizes that vary within a range. Standard library only: the runtime reads these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trimfleet.core.errors import BadInputError

Shapes = Mapping[str, tuple[int, ...]]
"""Each input's shape, by the input's name."""


@dataclass(frozen=True)
class Axis:
    """One axis of one of a model's inputs, counted from 0."""

    input: str
    index: int


@dataclass(frozen=True)
class Range:
    """A size from `low` to `high`, both included, which all its `axes` have.

    One with `terms` is their sum. A term is the name of a range without any, or a number.
    """

    name: str
    low: int
    high: int
    axes: tuple[Axis, ...]
    terms: tuple[str, ...] = ()


@dataclass(frozen=True)
class Usual:
    """Sizes that requests commonly have: one for each range without terms.

    `weight` says how often, relative to the model's other usual sizes.
    """

    sizes: dict[str, int]
    weight: float = 1.0


def free(ranges: Sequence[Range]) -> list[Range]:
    """The ranges whose size can be chosen, since they are no sum of others."""
    return [each for each in ranges if not each.terms]


def format_sizes(sizes: Mapping[str, int], ranges: Sequence[Range] = ()) -> str:
    """The sizes as `--usual` takes them.

    They come in the order of `ranges`, if given, since a protobuf map loses its order.
    """
    names = dict.fromkeys([*(each.name for each in ranges if each.name in sizes), *sizes])
    return ",".join(f"{name}={sizes[name]}" for name in names)


def _size_of(each: Range, sizes: Mapping[str, int]) -> int:
    if not each.terms:
        return sizes[each.name]
    return sum(sizes[term] if term in sizes else int(term) for term in each.terms)


def shapes_at(
    ranges: Sequence[Range], shapes: Shapes, sizes: Mapping[str, int]
) -> dict[str, tuple[int, ...]]:
    """`shapes` with these sizes. A range that is not among them keeps the size that it has."""
    sizes = {**sizes_of(ranges, shapes), **sizes}
    changed = {name: list(shape) for name, shape in shapes.items()}
    for each in ranges:
        for axis in each.axes:
            changed[axis.input][axis.index] = _size_of(each, sizes)
    return {name: tuple(shape) for name, shape in changed.items()}


def sizes_of(ranges: Sequence[Range], shapes: Shapes) -> dict[str, int]:
    """The size that these shapes give each free range."""
    return {each.name: shapes[each.axes[0].input][each.axes[0].index] for each in free(ranges)}


def require_within(ranges: Sequence[Range], shapes: Shapes) -> None:
    """Refuses shapes that lie outside the ranges. They must have the right ranks."""
    sizes = sizes_of(ranges, shapes)
    for each in free(ranges):
        if not each.low <= sizes[each.name] <= each.high:
            axis = each.axes[0]
            raise BadInputError(
                f"{each.name} is {sizes[each.name]} (axis {axis.index} of input {axis.input!r}), "
                f"but the model was tuned for {each.low}..{each.high}. Tune it for a wider range."
            )
    for each in ranges:
        for axis in each.axes:
            if (size := shapes[axis.input][axis.index]) != _size_of(each, sizes):
                raise BadInputError(
                    f"input {axis.input!r} has size {size} on axis {axis.index}, but the other "
                    f"sizes make {each.name} {_size_of(each, sizes)}"
                )

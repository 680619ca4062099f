"""Which ranges and usual sizes make sense. A client in any language may have sent them."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from trimfleet.core.errors import BadInputError, UnsuitableHostError
from trimfleet.core.model import Analysis, Options, Source, SpaceKind
from trimfleet.core.ranges import (
    Range,
    Shapes,
    Usual,
    format_sizes,
    free,
    require_within,
    shapes_at,
    sizes_of,
)
from trimfleet.core.text.size_text import LARGEST, Between, between, require_weight
from trimfleet.core.text.user_text import listed

MAX_RANGES, MAX_USUAL, _MAX_TERMS = 16, 8, 16


def is_number(term: str) -> bool:
    return bool(re.fullmatch("[0-9]{1,10}", term))


def ends_of(terms: Sequence[str], ranges: Sequence[Range]) -> Between:
    """The lowest and highest value of a sum, whose terms are numbers and names of ranges."""
    named = {each.name: (each.low, each.high) for each in ranges}
    ends = [named.get(term) or (int(term), int(term)) for term in terms]
    return Between(sum(low for low, _ in ends), sum(high for _, high in ends))


def takes_ranges(options: Options) -> bool:
    return options.target == "cpu" and options.space == SpaceKind.OWN


def require_supported(ranges: Sequence[Range], options: Options) -> None:
    if ranges and not takes_ranges(options):
        flag = f"--space {options.space}" if options.target == "cpu" else "--target cuda"
        raise BadInputError(
            f"ranges of sizes are not supported with {flag}. Give {ranges[0].name!r} one size, "
            f"or drop {flag}."
        )


def require_heeded(source: Source, analysis: Analysis, agent: str) -> None:
    """Refuses the analysis of an agent too old for ranges, which would build for one size."""
    if source.ranges and not analysis.ranged:
        raise UnsuitableHostError(
            f"{agent} is too old for ranges of sizes. Upgrade it, or give each size one value."
        )


def _validate_axes(ranges: Sequence[Range], shapes: Shapes) -> None:
    seen = set()
    for each in ranges:
        if not each.axes:
            raise BadInputError(f"the range {each.name!r} has no axis. List those of that size.")
        for axis in each.axes:
            where = f"axis {axis.index} of input {axis.input!r}"
            if not 0 <= axis.index < len(shapes.get(axis.input, ())):
                raise BadInputError(
                    f"the range {each.name!r} has {where}, which the source's shapes lack. Give "
                    "every input's shape, and count axes from 0."
                )
            if axis in seen:
                raise BadInputError(f"{where} is given a range twice. Give it one.")
            seen.add(axis)


def _validate_terms(tied: Range, ranges: Sequence[Range]) -> None:
    names = {each.name for each in free(ranges)}
    if len(tied.terms) > _MAX_TERMS:
        raise BadInputError(f"the range {tied.name!r} has more than {_MAX_TERMS} terms")
    for term in tied.terms:
        if term not in names and not is_number(term):
            raise BadInputError(
                f"the range {tied.name!r} has the term {term!r}. A term is a whole number, or "
                "the name of a range that has no terms."
            )
    if (ends := ends_of(tied.terms, free(ranges))) != Between(tied.low, tied.high):
        raise BadInputError(
            f"the range {tied.name!r} is {tied.low}..{tied.high}, but its terms make it {ends}"
        )


def validate_ranges(ranges: Sequence[Range], shapes: Shapes) -> None:
    """Checks the ranges, and that `shapes` are one point within them."""
    if len(ranges) > MAX_RANGES:
        raise BadInputError(
            f"there are {len(ranges)} ranges, and at most {MAX_RANGES} are supported. Fix some "
            "sizes, or give axes that are always equal one name in the model."
        )
    for name, count in Counter(each.name for each in ranges).items():
        if count > 1 or not name or is_number(name):
            raise BadInputError(f"each range needs its own name, which is no number, not {name!r}")
    for each in ranges:
        if isinstance(between(each.low, each.high), int):
            raise BadInputError(f"the range {each.name!r} has one size. Give that as a shape.")
        if each.terms:
            _validate_terms(each, ranges)
    _validate_axes(ranges, shapes)
    sizes = sizes_of(ranges, shapes)
    for each in free(ranges):
        if not each.low <= sizes[each.name] <= each.high:
            raise BadInputError(
                f"the source's shapes have {each.name}={sizes[each.name]}, which is outside its "
                f"range {each.low}..{each.high}. Give shapes within the ranges."
            )
    require_within(ranges, shapes)
    highest = {each.name: each.high for each in free(ranges)}
    for name, shape in shapes_at(ranges, shapes, highest).items():
        if shape != shapes[name] and math.prod(shape) > LARGEST:
            raise BadInputError(
                f"at {format_sizes(highest)}, input {name!r} has more than {LARGEST:,} elements. "
                "Narrow the ranges, since the model is checked at their ends."
            )


def validate_usual(usual: Sequence[Usual], ranges: Sequence[Range]) -> None:
    """Checks the usual sizes. Each of them may leave some ranges out."""
    if usual and not ranges:
        raise BadInputError(
            "--usual picks sizes within ranges, and no size has one. Give a range, as in "
            "--dim batch=1..32, or drop --usual."
        )
    if len(usual) > MAX_USUAL:
        raise BadInputError(
            f"there are {len(usual)} usual sizes, and at most {MAX_USUAL} are supported. Keep the "
            "commonest: the model takes every size in its ranges anyway."
        )
    require_weight(sum(require_weight(each.weight) for each in usual) or 1)
    for each in usual:
        require_chosen(each.sizes, ranges, "--usual")


def require_chosen(sizes: Mapping[str, int], ranges: Sequence[Range], flag: str) -> None:
    """Each size that the flag gives must lie in a free range of its name."""
    named = {each.name: each for each in ranges}
    choices = listed([repr(each.name) for each in free(ranges)], MAX_RANGES)
    for name, size in sizes.items():
        if not (own := named.get(name)):
            raise BadInputError(
                f"{flag} names {name!r}, which has no range. The ranges are {choices}."
            )
        if own.terms:
            raise BadInputError(
                f"{flag} names {name!r}, which follows from {' + '.join(own.terms)}. Name those."
            )
        if not own.low <= size <= own.high:
            raise BadInputError(
                f"{flag} {name}={size} is outside the range {own.low}..{own.high}. Give a size "
                "within it, or tune for a wider range."
            )


def validate_sizes(source: Source, options: Options) -> None:
    shapes = {shape.name: shape.sizes for shape in source.shapes}
    require_supported(source.ranges, options)
    validate_ranges(source.ranges, shapes)
    validate_usual(source.usual, source.ranges)
    for each in source.usual:
        if lacks := [own.name for own in free(source.ranges) if own.name not in each.sizes]:
            raise BadInputError(f"a usual size lacks {lacks[0]!r}. Give it a size for each range.")
    ranged = {(axis.input, axis.index) for each in source.ranges for axis in each.axes}
    for shape in source.shapes:
        if any(size < 1 and (shape.name, n) not in ranged for n, size in enumerate(shape.sizes)):
            raise BadInputError(
                f"every size in the shape of {shape.name!r} must be positive. Only a range may "
                "start from 0, as in --dim past=0..512."
            )

"""Gives each symbolic size without a range its one value, from whatever the user gave."""

import shlex
from collections.abc import Mapping, Sequence

from trimfleet.core.errors import BadInputError
from trimfleet.core.inputs import (
    UNNAMED,
    Input,
    Shape,
    as_flag,
    as_sample,
    require_fit,
    unambiguous,
    values_by_symbol,
)
from trimfleet.core.text.units import format_shape


def _given(
    each: Input, shape: Shape | None, sampled: Shape | None, dims: Mapping[str, int]
) -> Shape | None:
    """The shape from --shape, or else the sample's."""
    if shape is None:
        if sampled is not None:
            require_fit(each, sampled, f"{as_sample(each, sampled)},", dims)
        return sampled
    if sampled is not None and shape != sampled:
        raise BadInputError(
            f"{as_flag(each, shape)} conflicts with {as_sample(each, sampled)}. Drop --shape, or "
            "change the sample."
        )
    require_fit(each, shape, as_flag(each, shape), dims)
    return shape


def _missing(each: Input, sizes: Sequence[int | str]) -> str:
    example = tuple(size if isinstance(size, int) else 1 for size in sizes) or (1, 8)
    ways = [f"--shape {shlex.quote(f'{each.name}={format_shape(example)}')}"]
    unknown = list(dict.fromkeys(size for size in sizes if isinstance(size, str)))
    if unknown and UNNAMED not in unknown:
        ways.insert(0, " ".join(f"--dim {shlex.quote(f'{symbol}=1')}" for symbol in unknown))
    unnamed = "" if ways[1:] else " --dim sets only sizes that have a name."
    return (
        f"input {each.name!r} has the symbolic shape {each.shape_in_words}. Give the sizes to tune "
        f"for, as in {' or '.join(ways)}, or a sample with --inputs. For many sizes, give a range "
        f"such as 1..256 in the place of a number.{unnamed}"
    )


def resolve(
    inputs: Sequence[Input],
    shapes: Mapping[str, Shape],
    dims: Mapping[str, int],
    sampled: Mapping[str, Shape],
    defaults: Mapping[str, Shape],
) -> dict[str, Shape]:
    """Every input's shape. A size that one input's shape gives a name holds for the others too.

    `defaults` supply the sizes that nothing else does.
    """
    found = {}
    for each in inputs:
        if (shape := _given(each, shapes.get(each.name), sampled.get(each.name), dims)) is not None:
            found[each.name] = shape
    known = {**unambiguous(values_by_symbol(inputs, found)), **dims}
    problems = []
    for each in (each for each in inputs if each.name not in found):
        declared = each.sizes or ()
        sizes = [
            known.get(size, default) if isinstance(size, str) else size
            for size, default in zip(declared, defaults.get(each.name, declared), strict=True)
        ]
        if each.sizes is None or any(isinstance(size, str) for size in sizes):
            problems.append(_missing(each, sizes))
        else:
            found[each.name] = tuple(map(int, sizes))
    if problems:
        raise BadInputError("\n".join(problems))
    return found

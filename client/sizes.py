"""Fixes the symbolic sizes of a model's inputs, from whatever the user gave."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from trimfleet.core.errors import BadInputError
from trimfleet.core.text.units import format_shape

T = TypeVar("T")
Shape = tuple[int, ...]
UNNAMED = "?"
_MAX_LISTED = 20


@dataclass(frozen=True)
class Input:
    """As the model declares it. A size is a number or a name; no `sizes` means any rank."""

    name: str
    sizes: tuple[int | str, ...] | None
    dtype: str

    @property
    def is_fixed(self) -> bool:
        return self.sizes is not None and all(isinstance(size, int) for size in self.sizes)

    def named(self, shape: Sequence[T]) -> list[tuple[str, T]]:
        """The value that `shape` gives each named size."""
        pairs = zip(self.sizes or (), shape, strict=False)
        return [(size, n) for size, n in pairs if isinstance(size, str) and size != UNNAMED]

    def fits(self, shape: Sequence[object]) -> bool:
        return self.sizes is None or (
            len(shape) == len(self.sizes)
            and all(isinstance(a, str) or a == b for a, b in zip(self.sizes, shape, strict=True))
        )


def symbols_of(inputs: Sequence[Input]) -> list[str]:
    sizes = (size for each in inputs for size in each.sizes or ())
    return list(dict.fromkeys(s for s in sizes if isinstance(s, str) and s != UNNAMED))


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return f"{names[:_MAX_LISTED]}{more}"


def require_known(inputs: Sequence[Input], shapes: Sequence[str], dims: Sequence[str]) -> None:
    names, symbols = list(dict.fromkeys(each.name for each in inputs)), symbols_of(inputs)
    for name in shapes:
        if name not in names:
            raise BadInputError(f"--shape names {name!r}, but the inputs are {_some(names)}")
    for name in dims:
        if name not in symbols:
            known = f"the named sizes are {_some(symbols)}"
            raise BadInputError(
                f"--dim names {name!r}, but {known if symbols else 'no input has a named size'}"
            )


def misfit(origin: str, each: Input) -> BadInputError:
    return BadInputError(
        f"{origin} does not fit the model's {format_shape(each.sizes or ())}. "
        "Only symbolic sizes can be chosen."
    )


def _given(
    each: Input, shape: Shape | None, sampled: Shape | None, dims: Mapping[str, int]
) -> Shape | None:
    flag = f"--shape {each.name}={format_shape(shape or ())}"
    sample = f"the sample of {each.name!r}, which is {format_shape(sampled or ())}"
    if shape is not None and sampled is not None and shape != sampled:
        raise BadInputError(f"{flag} conflicts with {sample}. Drop --shape, or change the sample.")
    given, origin = (sampled, f"{sample},") if shape is None else (shape, flag)
    if given is None:
        return None
    if not each.fits(given):
        raise misfit(origin, each)
    for symbol, size in each.named(given):
        if dims.get(symbol, size) != size:
            raise BadInputError(
                f"--dim {symbol}={dims[symbol]} conflicts with {origin} where {symbol} is {size}. "
                "Give only one of them."
            )
    return given


def _missing(each: Input, sizes: Sequence[int | str]) -> str:
    example = tuple(size if isinstance(size, int) else 1 for size in sizes) or (1, 8)
    ways = [f"--shape {shlex.quote(f'{each.name}={format_shape(example)}')}"]
    unknown = list(dict.fromkeys(size for size in sizes if isinstance(size, str)))
    if unknown and UNNAMED not in unknown:
        ways.insert(0, " ".join(f"--dim {shlex.quote(f'{symbol}=1')}" for symbol in unknown))
    shown = format_shape(each.sizes) if each.sizes else "unknown"
    unnamed = "" if ways[1:] else " --dim sets only sizes that have a name."
    return (
        f"input {each.name!r} has the symbolic shape {shown}. Give the sizes to tune for, as in "
        f"{' or '.join(ways)}, or a sample with --inputs. For many sizes, give a range such as "
        f"1..256 in the place of a number.{unnamed}"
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
    found, seen = {}, defaultdict[str, set[int]](set)
    for each in inputs:
        if (shape := _given(each, shapes.get(each.name), sampled.get(each.name), dims)) is not None:
            found[each.name] = shape
            for symbol, size in each.named(shape):
                seen[symbol].add(size)
    # Exporters reuse a name for sizes that differ, so that is allowed, but settles nothing.
    known = {symbol: min(sizes) for symbol, sizes in seen.items() if len(sizes) == 1}
    known.update(dims)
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

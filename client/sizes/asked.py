"""The sizes that a caller asks for, from any of the forms that `Entry` takes."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trimfleet.core.errors import BadInputError
from trimfleet.core.ranges import Usual
from trimfleet.core.text import size_text
from trimfleet.core.text.size_text import Dim, Size

GivenSize = int | str | range | Sequence[int]
GivenUsual = str | Mapping[str, int] | tuple[Mapping[str, int], float] | Usual


@dataclass(frozen=True)
class Asked:
    """The caller's --shape, --dim and --usual, parsed but not yet checked against a model."""

    shapes: dict[str, tuple[Size, ...]]
    dims: dict[str, Dim]
    usual: tuple[Usual, ...]


def _size(given: Any) -> Size:
    if isinstance(given, str):
        return size_text.parse_size(given)
    if isinstance(given, range):
        if given.step != 1 or not given:
            raise BadInputError(f"{given} is empty or skips sizes. Give (low, high).")
        return size_text.between(given[0], given[-1])
    if isinstance(given, tuple | list) and len(given) == 2:
        return size_text.between(*map(operator.index, given))
    if not 0 < operator.index(given) < 2**62:
        raise TypeError
    return operator.index(given)


def _shape(given: Any) -> tuple[Size, ...]:
    return size_text.parse_sizes(given) if isinstance(given, str) else tuple(map(_size, given))


def _dim(given: Any) -> Dim:
    return size_text.parse_dim_value(given) if isinstance(given, str) else _size(given)


def _each(what: str, read: Any, given: Mapping[str, Any] | None) -> dict[str, Any]:
    found = {}
    for name, value in (given or {}).items():
        try:
            found[name] = read(value)
        except BadInputError as error:
            raise BadInputError(f"in {what} {name!r}: {error}") from None
        except TypeError:
            raise BadInputError(
                f"{what} {name!r} takes whole numbers above zero, or ranges such as (1, 256), "
                f"not {value!r}"
            ) from None
    return found


def _usual(given: Any) -> Usual:
    if isinstance(given, str):
        return size_text.parse_usual(given)
    try:
        if isinstance(given, Usual):
            given = given.sizes, given.weight
        sizes, weight = (given, 1) if isinstance(given, Mapping) else given
        whole = {name: operator.index(size) for name, size in sizes.items()}
    except (TypeError, ValueError, AttributeError):
        raise BadInputError(
            "a usual size is whole numbers by name, as {'length': 24}, or those and a weight, as "
            f"({{'length': 24}}, 5), and not {given!r}"
        ) from None
    return Usual(whole, size_text.require_weight(weight))


def asked_for(
    shapes: Mapping[str, Sequence[GivenSize]] | None,
    dims: Mapping[str, GivenSize] | None,
    usual: Sequence[GivenUsual] | None,
) -> Asked:
    several = [usual] if isinstance(usual, str | Mapping | Usual) else usual or ()
    return Asked(
        _each("the shape of", _shape, shapes),
        _each("the size", _dim, dims),
        tuple(map(_usual, several)),
    )

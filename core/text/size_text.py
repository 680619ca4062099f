"""Sizes, ranges of sizes and usual sizes, as people type them."""

import contextlib
import math
import re
from dataclasses import dataclass

from trimfleet.core.errors import BadInputError
from trimfleet.core.ranges import Usual

LARGEST = 2**31 - 1
"""The highest end that a range may have."""
_SIZE = "0*[1-9][0-9]{0,9}"
_USUAL = "such as batch=1,length=24, or with a weight batch=1,length=24:5"


@dataclass(frozen=True)
class Between:
    """Every size from `low` to `high`, both included."""

    low: int
    high: int

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"


@dataclass(frozen=True)
class Sum:
    """A size that is the sum of others. Each term is a size's name or a number."""

    terms: tuple[str, ...]

    def __str__(self) -> str:
        return "+".join(self.terms)


Size = int | Between
Dim = Size | Sum


def between(low: int, high: int) -> Size:
    """The checked range from `low` to `high`, or just the size if the two are equal."""
    if min(low, high) < 0:
        raise BadInputError(f"the range {low}..{high} has a negative end. Sizes start from 0.")
    if low > high:
        raise BadInputError(f"the range {low}..{high} is reversed. Write {high}..{low}.")
    if not high:
        raise BadInputError("the range 0..0 holds only empty inputs. Raise its end, as in 0..512.")
    if high > LARGEST:
        raise BadInputError(
            f"the range {low}..{high} ends above {LARGEST:,}. End it at the largest size that "
            "you serve, since the model is checked there."
        )
    return low if low == high else Between(low, high)


def sum_in(text: str) -> Sum:
    return Sum(tuple(term.strip() for term in text.split("+")))


def parse_size(text: str) -> Size:
    """Reads a size or a range, such as 8 or 1..256."""
    if re.fullmatch(_SIZE, text.strip()):
        return int(text)
    if ends := re.fullmatch(r"(-?[0-9]{1,30})\s*\.\.\s*(-?[0-9]{1,30})", text.strip()):
        return between(int(ends[1]), int(ends[2]))
    raise BadInputError(
        f"{text!r} is not a positive size, such as 8, or a range with both ends, such as 1..256"
    )


def parse_sizes(text: str) -> tuple[Size, ...]:
    parts = re.split("[xX×,]", text.strip(" []()"))
    if not all(".." in part or re.fullmatch(_SIZE, part.strip()) for part in parts):
        raise BadInputError(
            f"{text!r} is not positive sizes or ranges, such as 1x3x224x224 or 1..8x3x224x224"
        )
    return tuple(map(parse_size, parts))


def parse_shape(text: str) -> tuple[str, tuple[Size, ...]]:
    """Reads NAME=1x3x224x224. ONNX names may hold any character, so the last `=` divides."""
    name, _, sizes = (part.strip() for part in text.rpartition("="))
    if not name:
        raise BadInputError(f"{text!r} is not a name and positive sizes, such as x=1x3x224x224")
    try:
        return name, parse_sizes(sizes)
    except BadInputError as error:
        raise BadInputError(f"in {text!r}: {error}") from None


def parse_dim_value(text: str) -> Dim:
    """Reads a size, a range or a sum, such as 8, 1..256 or past+length."""
    if ".." in text or not any(map(str.isalpha, text)):
        return parse_size(text)
    if not all((found := sum_in(text)).terms):
        raise BadInputError(f"{text!r} is not a sum of sizes, such as past+length")
    return found


def parse_dim(text: str) -> tuple[str, Dim]:
    name, _, size = (part.strip() for part in text.rpartition("="))
    if not name:
        raise BadInputError(
            f"{text!r} is not a name and a positive size or a range, such as batch=1 or batch=1..32"
        )
    try:
        return name, parse_dim_value(size)
    except BadInputError as error:
        raise BadInputError(f"in {text!r}: {error}") from None


def require_weight(weight: object) -> float:
    if isinstance(weight, str) or hasattr(weight, "__float__"):
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            if 0 < (number := float(weight)) < math.inf:
                return number
    raise BadInputError(
        f"the weight of a usual size is a finite number above zero, such as 5, not {weight!r}"
    )


def parse_named_sizes(text: str) -> dict[str, int]:
    """Reads text such as batch=1,length=24."""
    return _named_sizes(text, text, "such as batch=1,length=24")


def _named_sizes(pairs: str, text: str, example: str) -> dict[str, int]:
    sizes = {}
    for pair in pairs.split(","):
        name, _, size = (part.strip() for part in pair.rpartition("="))
        if not name or not re.fullmatch("[0-9]{1,30}", size):
            raise BadInputError(f"{text!r} is not names and sizes, {example}")
        if name in sizes:
            raise BadInputError(f"{text!r} names {name!r} twice. Give it one size at a time.")
        sizes[name] = int(size)
    return sizes


def parse_usual(text: str) -> Usual:
    """Reads sizes with an optional weight, such as batch=1,length=24:5.

    A name may hold a colon, so only one after the last `=` starts the weight.
    """
    head, equals, tail = text.rpartition("=")
    last, colon, weight = tail.partition(":")
    sizes = _named_sizes(f"{head}{equals}{last}", text, _USUAL)
    return Usual(sizes, require_weight(weight.strip()) if colon else 1.0)

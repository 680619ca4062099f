"""The sizes and tokens of the API's pages."""

import re
from collections.abc import Sequence
from typing import TypeVar

from trimfleet.core.errors import BadInputError

T = TypeVar("T")
_USUAL_PAGE, _LARGEST_PAGE = 100, 500


def page_size(asked: int) -> int:
    if asked < 0:
        raise BadInputError("page_size cannot be negative")
    return min(asked or _USUAL_PAGE, _LARGEST_PAGE)


def offset_of(token: str) -> int | None:
    if token and not re.fullmatch("[0-9]{1,18}", token):
        raise BadInputError("page_token is not one that this scheduler gave out")
    return int(token) if token else None


def page_of(items: Sequence[T], token: str, asked: int) -> tuple[Sequence[T], str]:
    """One page of the items, and the next page's token, which is empty after the last."""
    after = offset_of(token) or 0
    end = after + page_size(asked)
    return items[after:end], str(end) if len(items) > end else ""

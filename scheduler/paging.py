"""The sizes and tokens of the API's pages."""

import re

from trimfleet.core.errors import BadInputError

_USUAL_PAGE, _LARGEST_PAGE = 100, 500


def page_size(asked: int) -> int:
    if asked < 0:
        raise BadInputError("page_size cannot be negative")
    return min(asked or _USUAL_PAGE, _LARGEST_PAGE)


def offset_of(token: str) -> int | None:
    if token and not re.fullmatch("[0-9]{1,18}", token):
        raise BadInputError("page_token is not one that this scheduler gave out")
    return int(token) if token else None

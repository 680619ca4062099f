"""The rules for tags, the KEY=VALUE pairs that describe a job."""

from collections.abc import Mapping

from trimfleet.core.errors import BadInputError

_MOST_TAGS, _LONGEST = 64, 256


def validate_tags(tags: Mapping[str, str]) -> None:
    if not isinstance(tags, Mapping) or not all(
        isinstance(text, str) for pair in tags.items() for text in pair
    ):
        raise BadInputError('tags map text to text, as in {"project": "search"}')
    if len(tags) > _MOST_TAGS or any(
        len(text) > _LONGEST for pair in tags.items() for text in pair
    ):
        raise BadInputError(
            f"a job has at most {_MOST_TAGS} tags, with {_LONGEST} characters for a key or a value"
        )
    for key, value in tags.items():
        if not key or key != key.strip() or "=" in key or not (key + value).isprintable():
            raise BadInputError(
                f"{key!r}={value!r} is not a tag, such as project=search. A key is not empty, has "
                "no = and no space at its ends, and all characters must be printable."
            )


def parse_tag(text: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise BadInputError(f"{text!r} is not a tag, such as project=search")
    validate_tags({key: value})
    return key, value

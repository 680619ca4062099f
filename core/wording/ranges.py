"""A model's ranges in words, the same in the summary and in the report."""

from collections.abc import Sequence

from trimfleet.core.ranges import Range

MEAN = "the weighted mean over the usual sizes"


def _in_words(each: Range) -> str:
    total = " + ".join(each.terms)
    is_named_so = total.replace(" ", "") == each.name.replace(" ", "")
    origin = f" ({total})" if each.terms and not is_named_so else ""
    return f"{each.name}={each.low}..{each.high}{origin}"


def ranges_in_words(ranges: Sequence[Range]) -> str:
    return ", ".join(map(_in_words, ranges))

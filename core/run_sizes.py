"""The sizes at which a tuned model with ranges is measured, and the batches that are tried."""

import itertools
from collections.abc import Mapping
from numbers import Integral

from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import Manifest
from trimfleet.core.range_rules import require_chosen
from trimfleet.core.ranges import Axis, Range, free
from trimfleet.core.text.user_text import listed

MOST_BATCHES = 12


def sizes_for(
    manifest: Manifest, given: Mapping[str, int] | None, model: str = "the model"
) -> dict[str, int]:
    """A size for each free range: the given one, or else that of the heaviest usual size.

    A model without ranges has no sizes.
    """
    given = dict(given or {})
    if given and not manifest.ranges:
        raise BadInputError(
            f"{model} was tuned for fixed sizes, so it takes no --sizes. Drop that, or tune it "
            "for a range, as in --dim batch=1..32."
        )
    for name, size in given.items():
        if not isinstance(size, Integral) or isinstance(size, bool):
            raise BadInputError(f"the size of {name!r} must be a whole number, not {size!r}")
    try:
        require_chosen(given, manifest.ranges, "--sizes")
    except BadInputError as error:
        raise BadInputError(f"{model}: {error}") from None
    return manifest.commonest_sizes | {name: int(size) for name, size in given.items()}


def batch_range(manifest: Manifest, name: str = "") -> Range | None:
    """The named range, or else that of the first input's first axis, as in `batch_of`."""
    ranges = {each.name: each for each in free(manifest.ranges)}
    if name and name not in ranges:
        known = f"Its ranges are {listed([*map(repr, ranges)], len(ranges))}."
        raise BadInputError(
            f"--batch names {name!r}, but the model has no such range to choose a size in. "
            + (known if ranges else "It was tuned for fixed sizes.")
        )
    if name or not ranges or len(manifest.inputs[0].shape) < 2:
        return ranges.get(name)
    first = Axis(manifest.inputs[0].name, 0)
    return next((each for each in ranges.values() if first in each.axes), None)


def leading_ranges(manifest: Manifest) -> list[str]:
    """The names of the free ranges on the first axis of an input with two axes or more."""
    firsts = {Axis(port.name, 0) for port in manifest.inputs if len(port.shape) > 1}
    return [each.name for each in free(manifest.ranges) if firsts.intersection(each.axes)]


def batches_in(batch: Range, usual: int, most: int = MOST_BATCHES) -> list[int]:
    """The range's ends, the `usual` size, and round sizes between, about evenly by ratio."""
    low, high, bits = max(1, batch.low), batch.high, batch.high.bit_length()
    if high - low < most:
        return list(range(low, high + 1))
    finest = [n for power in range(bits) for n in (2**power, 3 * 2**power)]
    coarser = ([2**power for power in range(0, bits, step)] for step in range(1, bits + 1))
    kept = {low, high, max(low, usual)}
    choices = (
        sorted(kept | {n for n in sizes if low < n < high})
        for sizes in itertools.chain([finest], coarser)
    )
    return next((each for each in choices if len(each) <= most), sorted(kept))

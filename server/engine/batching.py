"""Whether a model's requests may share a run, and whether two of them should."""

from collections.abc import Sequence

import numpy as np

from trimfleet.core.errors import TrimfleetError
from trimfleet.core.manifest import Manifest
from trimfleet.core.ranges import Axis, Range, free
from trimfleet.runtime.tensors import Array
from trimfleet.server.engine.profiling import Costs, Measure, sample

# Kernels for another batch size round otherwise, and narrow types magnify that.
_ROUNDING = 0.02
# A batch must take at most this share of the time of its parts.
_WORTHWHILE = 0.9
# A batch may take this share of the time that its first request has left. The rest is for waiting.
_OF_SLACK = 0.5


def _leading_range(manifest: Manifest) -> Range | None:
    """The range that is the first axis of every input, and nothing else."""
    firsts = {Axis(port.name, 0) for port in manifest.inputs}
    terms = {term for each in manifest.ranges for term in each.terms}
    fitting = (r for r in free(manifest.ranges) if set(r.axes) == firsts and r.name not in terms)
    return next((each for each in fitting if each.high >= 2 * max(1, each.low)), None)


def _is_near(got: Array, want: Array) -> bool:
    if got.shape != want.shape or want.dtype.kind != "f":
        return np.array_equal(got, want)
    return bool(np.abs(got - want).max(initial=0) <= _ROUNDING * np.abs(want).max(initial=0))


def _beyond(x: Array, value: int) -> Array:
    """A neighbour below or above every sample's values, which moves a minimum, maximum or scale."""
    return np.full_like(x, max(0, value) if x.dtype.kind in "ub" else value)


def _rows_are_independent(manifest: Manifest, batch: Range, measure: Measure, cores: int) -> bool:
    """A request's answer must be what it is alone, and not change by a bit with its neighbour."""
    rows = max(1, batch.low)
    sizes = manifest.commonest_sizes | {batch.name: rows}
    own, one = (sample(manifest, sizes, seed) for seed in range(2))
    own = {name: x + 1 if x.dtype.kind == "u" else x for name, x in own.items()}
    neighbours = [one, *({name: _beyond(x, end) for name, x in own.items()} for end in (-50, 100))]

    def answer(*feeds: dict[str, Array]) -> list[Array]:
        return measure({name: np.concatenate([f[name] for f in feeds]) for name in own}, cores)[0]

    alone = answer(own)
    if any(output.shape[:1] != (rows,) for output in alone):
        return False
    firsts = [[x[:rows] for x in answer(own, neighbour)] for neighbour in neighbours]
    seconds = [[x[rows:] for x in answer(neighbour, own)] for neighbour in neighbours]
    return all(
        _is_near(got, want) and all(np.array_equal(got, other) for other in others)
        for place in (firsts, seconds)
        for want, got, *others in zip(alone, *place, strict=True)
    )


def most_rows(manifest: Manifest, measure: Measure, cores: int) -> int:
    """The largest batch that requests may be joined into, or 0 if they may not."""
    batch = _leading_range(manifest)
    try:
        return batch.high if batch and _rows_are_independent(manifest, batch, measure, cores) else 0
    except TrimfleetError:  # The model does not take such a batch.
        return 0


def should_join(costs: Costs, waiting: int, added: int, slack_s: float, target_s: float) -> bool:
    """Whether to add a request to a waiting batch. Both are given by their inputs' elements.

    A batch that is late already may take as long as one that has just arrived.
    """
    apart_s = costs.on_one_core_s(waiting) + costs.on_one_core_s(added)
    if costs.on_one_core_s(waiting + added) > _WORTHWHILE * apart_s:
        return False
    if slack_s < costs.least_s(waiting):
        slack_s = target_s
    return costs.least_s(waiting + added) <= _OF_SLACK * slack_s


def joined(waiting: Sequence[Array], added: Sequence[Array]) -> list[Array]:
    return [np.concatenate(pair) for pair in zip(waiting, added, strict=True)]

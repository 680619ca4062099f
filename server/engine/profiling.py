"""Measures a model on this host, to estimate what each request will cost."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from trimfleet.core.errors import TrimfleetError
from trimfleet.core.manifest import STRING, Manifest
from trimfleet.core.ranges import free, shapes_at
from trimfleet.runtime.tensors import Array
from trimfleet.server.engine.policy import Profile, VersionChoice
from trimfleet.server.engine.runs import Feed, Runnable

Measure = Callable[[Feed, int], tuple[list[Array], Array]]
"""Runs the model on so many cores. Gives the outputs, and the seconds of each call."""

_RUNS, _SIZES = 4, 5
# A size that would take longer than this on one core is estimated from a smaller one.
_LONGEST_S = 0.5
# No more cores are tried once doubling them twice has left more than this share of the time.
_NO_GAIN = 0.9
_UNKNOWN_S = 1e-3


def input_shapes_at(manifest: Manifest, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    """A range that is not among `sizes` has the sample's size."""
    return shapes_at(manifest.ranges, manifest.input_shapes, sizes)


def elements_at(manifest: Manifest, sizes: Mapping[str, int]) -> int:
    """The number of elements in all the inputs together."""
    return sum(map(math.prod, input_shapes_at(manifest, sizes).values()))


def sample(manifest: Manifest, sizes: Mapping[str, int], seed: int = 0) -> dict[str, Array]:
    """Inputs that suit most models: positive numbers, and integers that serve as ids or masks."""
    random, feed = np.random.default_rng(seed), {}
    shapes = input_shapes_at(manifest, sizes)
    for port in manifest.inputs:
        shape = shapes[port.name]
        if port.name in manifest.small_inputs and shape == port.shape:
            values = np.broadcast_to(manifest.small_inputs[port.name], shape)
        elif port.dtype == STRING:
            values = np.full(shape, "a")
        elif port.dtype.startswith("float"):
            values = random.uniform(0.1, 1 + seed, shape)
        else:
            values = random.integers(0, 2, shape or (1,))
            values[..., :1] = 1  # So that no mask is empty.
        dtype = object if port.dtype == STRING else port.dtype
        feed[port.name] = np.array(values, dtype).reshape(shape)
    return feed


def _sizes_to_profile(manifest: Manifest) -> list[dict[str, int]]:
    """The sample's, the usual ones, and some from the lowest to the highest, smallest first."""
    ranges = free(manifest.ranges)
    steps = [
        {r.name: round(max(1, r.low) ** (1 - share) * r.high**share) for r in ranges}
        for share in np.linspace(0, 1, _SIZES).tolist()
    ]
    usual = sorted(manifest.usual, key=lambda each: -each.weight)[:_SIZES]
    found = [*steps, {}, *(each.sizes for each in usual)]
    by_count = {elements_at(manifest, sizes): sizes for sizes in found}
    return [by_count[count] for count in sorted(by_count)]


class Costs:
    """A model's profiles, by the number of elements in a request's inputs.

    With a `problem`, no run succeeded, and the one profile is a guess.
    """

    def __init__(self, profiles: Mapping[int, Profile], problem: str = "") -> None:
        self.problem = problem
        self._elements = sorted(profiles)
        self._profiles = [profiles[count] for count in self._elements]

    def of(self, elements: int) -> tuple[Profile, float]:
        """The nearest profile, and the factor by which this request's times differ from it.

        Between two profiles the time is interpolated. Beyond the last it grows in proportion.
        """
        place = bisect.bisect_left(self._elements, elements)
        if place == 0:
            return self._profiles[0], 1.0
        low, below = self._elements[place - 1], self._profiles[place - 1]
        if place == len(self._elements):
            return below, elements / max(1, low)
        high, above = self._elements[place], self._profiles[place]
        share = (elements - low) / (high - low)
        seconds = (1 - share) * below.on_one_core_s + share * above.on_one_core_s
        nearest = below if elements * elements < low * high else above
        return nearest, seconds / nearest.on_one_core_s

    def on_one_core_s(self, elements: int) -> float:
        profile, scale = self.of(elements)
        return profile.on_one_core_s * scale

    def least_s(self, elements: int) -> float:
        profile, scale = self.of(elements)
        return profile.least_s * scale


def _profile(
    feed: Feed, counts: Sequence[int], measure: Measure, choice: VersionChoice | None
) -> Profile:
    """A call's time is the least of a few runs, since other requests may run meanwhile."""
    measured: dict[int, Array] = {}
    for count in counts:
        measured[count] = np.min([measure(feed, count)[1] for _ in range(_RUNS)], 0) + 1e-9
        totals = [each.sum() for each in measured.values()]
        if len(totals) > 2 and min(totals[-2:]) > _NO_GAIN * totals[-3]:
            break
    return Profile(measured, choice)


def measure_costs(
    runnable: Runnable, cores: int, measure: Measure, choice: VersionChoice | None
) -> Costs:
    """Sizes and samples that the model refuses are left out. If all are, the cost is a guess."""
    manifest, problem = runnable.manifest, ""
    profiles: dict[int, Profile] = {}
    counts = sorted({cores, *(2**power for power in range(cores.bit_length()))})
    if runnable.exact_cores:
        counts = [runnable.exact_cores]
    for sizes in _sizes_to_profile(manifest):
        elements = elements_at(manifest, sizes)
        if profiles and Costs(profiles).on_one_core_s(elements) > _LONGEST_S:
            break
        try:
            profiles[elements] = _profile(sample(manifest, sizes), counts, measure, choice)
        except TrimfleetError as error:
            problem = str(error)
    if profiles:
        return Costs(profiles)
    calls = len(runnable.calls)
    guess = Profile({1: np.full(calls, _UNKNOWN_S / calls)})
    return Costs({elements_at(manifest, {}): guess}, problem)

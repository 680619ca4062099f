"""Times several builds of one model in short paired turns, and checks their outputs.

A host's speed drifts by more than the builds differ. So each round gives every build one short
turn, in a new order, and two builds are compared by the median of their ratios within a round.
"""

import functools
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.cost_models import Model
from trimfleet.runtime import load

Call = Callable[[], Any]
_TURN_S, _GLANCE_S = 0.04, 0.01
_LEAST_CALLS, _LEAST_ROUNDS = 2, 5
# Relative RMS errors. Two correct runs of an int8 model round some values differently.
_FLOAT_ERROR, _INT8_ERROR = 1e-3, 0.1


@dataclass(frozen=True)
class Turns:
    """Each build's milliseconds in every round, by the build's label."""

    rounds_ms: dict[str, list[float]]

    def ms(self, label: str) -> float:
        return statistics.median(self.rounds_ms[label])

    def _ratios(self, label: str, other: str) -> list[float]:
        return [a / b for a, b in zip(self.rounds_ms[label], self.rounds_ms[other], strict=True)]

    def ratio(self, label: str, other: str) -> float:
        return statistics.median(self._ratios(label, other))

    def spread(self, label: str, other: str) -> float:
        """The interquartile range of the rounds' ratios."""
        low, _, high = statistics.quantiles(self._ratios(label, other))
        return high - low


def _median_ms(call: Call, turn_s: float) -> float:
    call()  # It wakes the threads, and brings the weights back into the caches.
    times: list[float] = []
    while len(times) < _LEAST_CALLS or sum(times) < turn_s:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def paired_turns(
    calls: Mapping[str, Sequence[Call]], weights: Sequence[float], total_s: float
) -> Turns:
    """Each build has a call for each size, and its time is their mean with these `weights`."""
    rounds_ms: dict[str, list[float]] = {label: [] for label in calls}
    chance, end, rounds = random.Random(0), time.monotonic() + total_s, 0
    while rounds < _LEAST_ROUNDS or time.monotonic() < end:
        for label in chance.sample(list(calls), len(calls)):
            harness.until_idle(_GLANCE_S)
            times = [_median_ms(call, _TURN_S / len(weights)) for call in calls[label]]
            rounds_ms[label].append(statistics.fmean(times, weights))
        rounds += 1
    return Turns(rounds_ms)


def _rms_error(got: Any, want: Any) -> float:
    """A NaN counts as infinite, since `max` may pass over it."""
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    return float(np.nan_to_num(error, nan=np.inf))


def timed_and_checked(
    model: Model, folders: Mapping[str, Path], total_s: float
) -> tuple[Turns, harness.Figures]:
    """The turns of these tuned folders, and how far the worst is from ONNX Runtime's outputs."""
    session = harness.session_of(model.path)
    feeds = model.feeds(session)
    wanted = [session.run(None, feed)[0] for feed in feeds]
    del session
    loaded = {label: load(folder) for label, folder in folders.items()}
    error = max(
        _rms_error(build.run(feed)[0], want)
        for build in loaded.values()
        for feed, want in zip(feeds, wanted, strict=True)
    )
    calls = {
        label: [functools.partial(build.run, feed) for feed in feeds]
        for label, build in loaded.items()
    }
    check = {"error": error, "right": error < (_INT8_ERROR if model.int8 else _FLOAT_ERROR)}
    return paired_turns(calls, model.weights, total_s), check

"""An open-loop load generator: requests arrive when they are due, however slow the server is."""

import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence

_SHORTEST_SLEEP_S = 5e-5


def arrivals(rate: float, seed: int, gaps: Sequence[float] = ()) -> Iterator[float]:
    """An endless series of arrival times, in seconds from the start.

    The same seed at another rate only stretches them.
    """
    chance = random.Random(seed)
    steps = itertools.cycle(gaps) if gaps else iter(lambda: chance.expovariate(1), None)
    return (moment / rate for moment in itertools.accumulate(steps))


def percentile(values: Sequence[float], share: float) -> float:
    """The least value that `share` percent of them do not exceed."""
    return sorted(values)[max(0, math.ceil(len(values) * share / 100 - 1e-9) - 1)]


def serve(
    requests: Sequence[tuple[float, Callable[[], object]]], began: float, until: float
) -> list[tuple[float, float | None]]:
    """Runs the requests one at a time, in order of arrival.

    `began` and `until` are `time.monotonic`'s, and arrivals count from `began`. Returns each
    request's latency, and the seconds of its call alone: None if `until` came first.
    """
    results: list[tuple[float, float | None]] = []
    for arrival_s, call in requests:
        if (early_s := began + arrival_s - time.monotonic()) > 0:
            time.sleep(max(early_s, _SHORTEST_SLEEP_S))
        if answered := (start := time.monotonic()) < until:
            call()
        end = time.monotonic()
        results.append((end - began - arrival_s, end - start if answered else None))
    return results

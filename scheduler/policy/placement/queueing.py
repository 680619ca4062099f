"""How much load a device carries within its SLOs, by simulation and by real runs. Pure."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
CALLS, _MOST_CALLS, _HALVINGS = 40_000, 400_000, 9
_FIRST_STEP = 1.1


@dataclass(frozen=True)
class Stream:
    """One model's traffic. `service_ms` are calls' own times, in the order of a real run.

    In an engine calls run side by side, and each takes only `busy_ms` of the whole device's time.
    """

    rate: float
    slo_ms: float
    service_ms: Sequence[float]
    gaps: Floats | None = None
    busy_ms: float | None = None


@dataclass(frozen=True)
class Calls:
    """Simulated calls in order of arrival, in milliseconds. `owner` numbers each one's stream."""

    arrival: Floats
    service: Floats
    owner: NDArray[np.int64]
    horizon_ms: float


def draw_calls(streams: Sequence[Stream], calls: int) -> Calls:
    """About so many, or enough to cover the traces."""
    chance, total = np.random.default_rng(0), sum(stream.rate for stream in streams)
    traced = max(0 if s.gaps is None else len(s.gaps) / s.rate for s in streams)
    horizon_s = min(max(calls / total, traced), _MOST_CALLS / total)
    moments, services = [], []
    for stream in streams:
        count = max(1, round(stream.rate * horizon_s))
        gaps = (
            chance.exponential(size=count) if stream.gaps is None else np.resize(stream.gaps, count)
        )
        moments.append(1e3 * np.cumsum(gaps) / stream.rate)
        services.append(np.resize(np.array(stream.service_ms), count))
    order = np.argsort(np.concatenate(moments), kind="stable")
    arrival, service = np.concatenate(moments)[order], np.concatenate(services)[order]
    owner = np.repeat(np.arange(len(streams)), list(map(len, moments)))[order]
    return Calls(arrival, service, owner, 1e3 * horizon_s)


def highest_scale(meets: Callable[[float], bool], most: float) -> float:
    low, high = 0.0, most
    for _ in range(_HALVINGS):
        low, high = (middle, high) if meets(middle := (low + high) / 2) else (low, middle)
    return low


def _lane_scale(streams: Sequence[Stream], percentile: float, calls: int) -> float:
    drawn = draw_calls(streams, calls)
    arrival, service, owner = drawn.arrival, drawn.service, drawn.owner
    done = np.cumsum(service)

    def meets(scale: float) -> bool:
        # Lindley's recursion for one queue, in closed form.
        latency = done + np.maximum.accumulate(arrival / scale - (done - service)) - arrival / scale
        return all(
            np.percentile(latency[owner == n], percentile) <= s.slo_ms
            for n, s in enumerate(streams)
        )

    return highest_scale(meets, float(drawn.horizon_ms / done[-1]))


def simulated_scale(
    lanes: Sequence[Sequence[Stream]], percentile: float, calls: int = CALLS
) -> float:
    """The highest multiple of their rates at which all streams meet their SLOs; 0 if none."""
    return min(_lane_scale(streams, percentile, calls) for streams in lanes)


def next_scale(runs: Sequence[tuple[float, bool]], guess: float, precision: float) -> float | None:
    """The scale to try next, or None once two runs bracket the limit within `precision`.

    Each of the `runs` has a scale, and whether it met the SLOs.
    """
    high = min((scale for scale, met in runs if not met), default=math.inf)
    low = max((scale for scale, met in runs if met and scale < high), default=0.0)
    if high <= low * precision:
        return None
    if low * precision**0.5 < guess < high / precision**0.5:
        return guess
    if low and high < math.inf:
        return math.sqrt(low * high)
    step = float(_FIRST_STEP**2 ** max(0, len(runs) - 2))
    return low * step if low else high / step


def busiest(gaps: Floats, span: float) -> tuple[float, ...]:
    """The gaps of the trace's densest stretch of that length, for a run shorter than the trace."""
    moments = np.cumsum(gaps)
    if moments[-1] <= span:
        return tuple(gaps.tolist())
    ends = np.searchsorted(moments, moments + span)
    first = int(np.argmax(ends - np.arange(len(gaps))))
    return (0.0, *gaps[first + 1 : ends[first]].tolist(), span)

"""Times calls in turns, so that a noisy moment falls on all of them alike."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence

from trimfleet.agent.workers.gpu_call import GpuCall
from trimfleet.agent.workers.steps import RunWindow

Call = Callable[[], object]
_IDLE_LOOK_S, _IDLE_PATIENCE_S = 0.01, 1.0
_GPU_BATCH_S = 0.01
_FEWEST_ROUNDS, _AFFORDABLE_S = 3, 2.0
# A turn is steady once this share of its window is over, and its last calls are this close.
_STEADY_SHARE, _STEADY_CALLS, _STEADY_RATIO = 0.25, 3, 1.05


class Mix:
    """Calls with weights, such as a model's at its usual sizes. Its time is their weighted mean.

    Called, it makes the one that is furthest behind its share.
    """

    def __init__(self, weighted: Iterable[tuple[Call, float]]) -> None:
        self.weighted = list(weighted)
        self._owed = [0.0] * len(self.weighted)

    def __call__(self) -> None:
        self._owed = [owed + each[1] for owed, each in zip(self._owed, self.weighted, strict=True)]
        index = self._owed.index(max(self._owed))
        self._owed[index] -= sum(weight for _, weight in self.weighted)
        self.weighted[index][0]()


def mixed(weighted: Sequence[tuple[Call, float]]) -> Call:
    return weighted[0][0] if len(weighted) == 1 else Mix(weighted)


def _host_seconds(call: Call, runs: int) -> float:
    start = time.perf_counter()
    for _ in range(runs):
        call()
    return time.perf_counter() - start


def mean_seconds(call: Call, runs: int) -> float:
    if isinstance(call, Mix):
        return sum(weight * mean_seconds(each, runs) for each, weight in call.weighted)
    if isinstance(call, GpuCall):
        return call.mean_seconds(runs)
    elapsed = _host_seconds(call, runs)
    if elapsed <= 0:
        raise RuntimeError("the clock reports that no time has passed")
    return elapsed / runs


def runs_in(window_s: float, seconds: float) -> int:
    return min(math.ceil(window_s / seconds), 10_000)


def once(call: Call) -> float:
    """The seconds that one timing of it takes."""
    return _host_seconds(functools.partial(mean_seconds, call, 1), 1)


def affordable(rounds: int, seconds: float) -> int:
    """Fewer rounds, for a call that takes many `seconds`."""
    return max(_FEWEST_ROUNDS, min(rounds, int(_AFFORDABLE_S / seconds)))


def median_and_spread_ms(seconds: Sequence[float]) -> tuple[float, float]:
    """The spread is the interquartile range."""
    low, median, high = statistics.quantiles(seconds, method="inclusive")
    return 1e3 * median, 1e3 * (high - low)


def in_turns(calls: Sequence[Call], runs: int, rounds: int) -> list[list[float]]:
    """Seconds per run, for each call and round. The order flips, since going first matters."""
    seconds: list[list[float]] = [[] for _ in calls]
    for number in range(rounds):
        for index in sorted(range(len(calls)), reverse=number % 2 == 1):
            seconds[index].append(mean_seconds(calls[index], runs))
    return seconds


def _wait_until_idle() -> None:
    deadline = time.monotonic() + _IDLE_PATIENCE_S
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_IDLE_LOOK_S)
        if time.process_time() - before < _IDLE_LOOK_S / 10:
            return


def _is_steady(times: Sequence[float]) -> bool:
    last = times[-_STEADY_CALLS:]
    return len(last) == _STEADY_CALLS and max(last) <= _STEADY_RATIO * min(last)


def _turn(call: Call, window_s: float, *, until_steady: bool) -> float:
    call()
    began, times = time.perf_counter(), [mean_seconds(call, 1)]
    end = time.perf_counter() + window_s
    while (now := time.perf_counter()) < end:
        if until_steady and now - began >= _STEADY_SHARE * window_s and _is_steady(times):
            break
        times.append(mean_seconds(call, 1))
    return statistics.median(times)


def apart_in_turns(
    calls: Sequence[Call], window_s: float, rounds: int, *, until_steady: bool = False
) -> list[list[float]]:
    """For different runtimes, each of whose threads spin for a while after a call.

    A turn begins once the process is idle, with an untimed call to wake the threads, and gives
    the median of the calls in its window. `until_steady` ends a turn early once its calls agree.
    The number of turns stays, since the noise is judged from how they differ.
    """
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, results in zip(calls, seconds, strict=True):
            _wait_until_idle()
            results.append(_turn(call, window_s, until_steady=until_steady))
    return seconds


def median_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def sustain(call: Call, seconds: float) -> RunWindow:
    batch = 1
    if isinstance(call, GpuCall):  # Waiting for each kernel would leave the GPU idle in between.
        call, batch = call.batch(_GPU_BATCH_S)
    runs, began, cpu_before = 0, time.monotonic(), time.process_time()
    while time.monotonic() - began < seconds:
        call()
        runs += batch
    return RunWindow(began, time.monotonic(), runs, time.process_time() - cpu_before)


def windows_in_turns(calls: Sequence[Call], seconds: float) -> list[list[RunWindow]]:
    """Two windows for each call, in an order that cancels a steady drift such as warming up."""
    windows: list[list[RunWindow]] = [[] for _ in calls]
    for index in (*range(len(calls)), *reversed(range(len(calls)))):
        windows[index].append(sustain(calls[index], seconds))
    return windows

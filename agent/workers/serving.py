"""Runs tuned models under load. Each lane is a thread, with cores and workers of its own."""

import functools
import heapq
import itertools
import os
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from trimfleet.agent.workers import timing
from trimfleet.agent.workers.exercise import loaded
from trimfleet.agent.workers.steps import RunWindow, Serve, ServedAll
from trimfleet.core.load import Lane, Served, Tenant
from trimfleet.runtime.load_generator import arrivals, percentile, serve

Call = Callable[[], object]
Results = list[tuple[float, float | None]]
_WARM_UP_S, _HEAD_START_S = 0.15, 0.02
# A load that is too much for the device is cut off this long after its last arrival, as a share.
_GRACE = 0.25
_LEAST_CALLS, _MOST_SERVICES = 10, 2000


def cut_off_s(seconds: float) -> float:
    return (1 + _GRACE) * seconds + 1


def _due(tenant: Tenant, seconds: float) -> list[float]:
    """At least one, so that a rare model is seen at all."""
    moments = arrivals(tenant.rate, tenant.seed, tenant.gaps)
    return [*itertools.takewhile(lambda moment: moment < seconds, moments)] or [seconds / 2]


def calls_due(lane: Lane, seconds: float) -> list[tuple[float, int]]:
    """Each call's moment and the number of its tenant, in order."""
    dues = ([(at, n) for at in _due(t, seconds)] for n, t in enumerate(lane.tenants) if t.rate)
    return list(heapq.merge(*dues))


def _back_to_back(call: Call, until: float) -> Results:
    results: Results = []
    while time.monotonic() < until or len(results) < _LEAST_CALLS:
        results.append((seconds := timing.mean_seconds(call, 1), seconds))
    return results


class _CommonStart:
    """The moment at which all lanes begin together, once each is warm."""

    def __init__(self, lanes: int) -> None:
        self.barrier, self.at, self.cpu_s = threading.Barrier(lanes, self._now), 0.0, 0.0

    def _now(self) -> None:
        self.at, self.cpu_s = time.monotonic() + _HEAD_START_S, time.process_time()


def _lane(
    lane: Lane, calls: Sequence[Call], cores: Sequence[int], seconds: float, start: _CommonStart
) -> list[Results]:
    try:
        os.sched_setaffinity(0, cores)  # This thread's, which the pool's workers follow.
        order = calls_due(lane, seconds)
        for call in calls:
            timing.sustain(call, _WARM_UP_S)
    except BaseException:
        start.barrier.abort()
        raise
    start.barrier.wait()
    time.sleep(max(0.0, start.at - time.monotonic()))
    if not order:
        return [_back_to_back(calls[0], start.at + seconds)]
    results = serve([(at, calls[n]) for at, n in order], start.at, start.at + cut_off_s(seconds))
    time.sleep(max(0.0, start.at + seconds - time.monotonic()))
    return [
        [r for (_, n), r in zip(order, results, strict=True) if n == tenant]
        for tenant in range(len(calls))
    ]


def _summary(results: Results, seconds: float, share: float) -> Served:
    latencies = [1e3 * latency for latency, _ in results]
    services = [1e3 * own for _, own in results if own is not None]
    kept = tuple(services[:: len(services) // _MOST_SERVICES + 1])
    return Served(
        len(services),
        len(services) / seconds,
        statistics.median(latencies),
        percentile(latencies, share),
        kept,
    )


def serve_load(step: Serve) -> ServedAll:
    load, cores, names = step.load, sorted(os.sched_getaffinity(0)), itertools.count()
    start = _CommonStart(len(load.lanes))
    firsts = itertools.accumulate((x.threads for x in load.lanes), initial=0)
    lanes = []
    for lane, first in zip(load.lanes, firsts, strict=False):
        own = cores if step.gpu else cores[first : first + lane.threads]
        if not step.gpu:  # ONNX Runtime's workers have the cores of the thread that loads a model.
            os.sched_setaffinity(0, own)
        models = [
            loaded(t.files, lane.threads, t.sizes, f"model {next(names)}") for t in lane.tenants
        ]
        calls = [functools.partial(model.run, feed) for model, feed in models]
        lanes.append((lane, calls, own))
    os.sched_setaffinity(0, cores)
    with ThreadPoolExecutor(len(lanes)) as pool:
        futures = [pool.submit(_lane, *lane, load.seconds, start) for lane in lanes]
        # A lane that only met the broken barrier must not hide the cause.
        futures_by_blame = sorted(
            futures, key=lambda f: isinstance(f.exception(), threading.BrokenBarrierError)
        )
        ended, cpu_s = time.monotonic(), time.process_time() - start.cpu_s
    for future in futures_by_blame:
        future.result()
    served = [
        _summary(each, ended - start.at, load.percentile) for f in futures for each in f.result()
    ]
    return ServedAll(
        tuple(served), RunWindow(start.at, ended, max(1, sum(each.calls for each in served)), cpu_s)
    )

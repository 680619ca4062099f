"""Runs tuned models under load in the server's engine."""

import collections
import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

from trimfleet.agent.workers.exercise import feed_for, lay_out
from trimfleet.agent.workers.serving import calls_due, cut_off_s
from trimfleet.agent.workers.steps import RunWindow, Serve, ServedAll
from trimfleet.core.load import Served, Tenant
from trimfleet.runtime.load_generator import percentile
from trimfleet.server import Engine, OverloadedError
from trimfleet.server.engine import dispatcher

Submit = Callable[..., Future[Any]]
"""`Engine.submit`, with the model and its inputs given."""

_PROBE_S, _LEAST_LONE_CALLS = 0.08, 3
# A call without an answer counts as at least this many times its target.
_MISSED = 2


@dataclass
class Caller:
    """One tenant's side of a load.

    `latencies_s` has those of its answered calls, and `unanswered` the moments when the others
    were due.
    """

    submit: Submit
    target_ms: float
    service_ms: tuple[float, ...]
    busy_ms: float
    latencies_s: list[float] = field(default_factory=list)
    unanswered: list[float] = field(default_factory=list)
    error: BaseException | None = None

    def hear(self, due: float, answer: Future[Any]) -> None:
        if answer.cancelled():
            self.unanswered.append(due)
        elif error := answer.exception():
            self.error = error
        else:
            self.latencies_s.append(time.monotonic() - due)

    def summary(self, began: float, ended: float, share: float) -> Served:
        if self.error:
            raise self.error
        calls, latencies = len(self.latencies_s), [1e3 * each for each in self.latencies_s]
        latencies += [max(1e3 * (ended - due), _MISSED * self.target_ms) for due in self.unanswered]
        median, tail = statistics.median(latencies), percentile(latencies, share)
        return Served(calls, calls / (ended - began), median, tail, self.service_ms, self.busy_ms)


def _lone_ms(submit: Submit) -> tuple[float, ...]:
    times: list[float] = []
    until = time.monotonic() + _PROBE_S
    while (began := time.monotonic()) < until or len(times) < _LEAST_LONE_CALLS:
        submit().result()
        times.append(1e3 * (time.monotonic() - began))
    return tuple(times)


def _busy_ms(submit: Submit, cores: int) -> float:
    """Keeps one call more than there are cores in the engine, which never refuses so few."""
    began = time.monotonic()
    pending, calls = collections.deque(submit() for _ in range(cores + 1)), cores + 1
    while pending:
        pending.popleft().result()
        if time.monotonic() < began + _PROBE_S:
            pending.append(submit())
            calls += 1
    return 1e3 * (time.monotonic() - began) / calls


def _caller(engine: Engine, name: str, tenant: Tenant) -> Caller:
    """Adds the tenant's model to the engine. Timing its calls also warms it up."""
    lay_out(tenant.files, name)
    manifest = engine.add(name, name, tenant.target_ms / 1e3).manifest
    submit = functools.partial(engine.submit, name, feed_for(manifest, tenant.sizes))
    return Caller(submit, tenant.target_ms, _lone_ms(submit), _busy_ms(submit, engine.cores))


def offer(calls: Sequence[tuple[float, Caller]], began: float, until: float) -> None:
    """Submits each call when it is due, counted from `began`, and gives up on all at `until`."""
    pending: set[Future[Any]] = set()  # No others are kept, since an answer holds its outputs.
    for moment, caller in calls:
        due, answer = began + moment, None
        if (early_s := due - time.monotonic()) > 0:
            time.sleep(early_s)
        if time.monotonic() < until:
            with contextlib.suppress(OverloadedError):
                answer = caller.submit(arrived=due)
        if answer is None:
            caller.unanswered.append(due)
            continue
        pending.add(answer)
        answer.add_done_callback(functools.partial(caller.hear, due))
        answer.add_done_callback(pending.discard)
    for answer in wait(pending.copy(), max(0.0, until - time.monotonic())).not_done:
        answer.cancel()


def serve_in_engine(step: Serve) -> ServedAll:
    load, (lane,) = step.load, step.load.lanes
    dispatcher.library()  # It runs the C compiler, so it comes before processes are forbidden.
    with Engine(lane.threads) as engine:
        callers = [_caller(engine, f"model {n}", t) for n, t in enumerate(lane.tenants)]
        calls = [(moment, callers[n]) for moment, n in calls_due(lane, load.seconds)]
        # The last calls get the time to finish, however slow their model is.
        slowest_s = max(engine.cores * caller.busy_ms for caller in callers) / 1e3
        began, cpu_s = time.monotonic(), time.process_time()
        offer(calls, began, began + cut_off_s(load.seconds) + slowest_s)
        time.sleep(max(0.0, began + load.seconds - time.monotonic()))
        ended, cpu_s = time.monotonic(), time.process_time() - cpu_s
    served = tuple(caller.summary(began, ended, load.percentile) for caller in callers)
    return ServedAll(served, RunWindow(began, ended, max(1, sum(s.calls for s in served)), cpu_s))

"""Counts requests for Prometheus."""

import asyncio
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram

from trimfleet.core.errors import BadInputError, NotFoundError, UnavailableError
from trimfleet.server.engine.served import OverloadedError
from trimfleet.server.protocol.limits import TooLargeError, TooSlowError

NO_MODEL = ""
"""The label of a request that names none of the models. A client's own text is never a label."""
_OUTCOMES: dict[str, tuple[type[BaseException], ...]] = {
    "bad_request": (BadInputError, NotFoundError, TooLargeError, TooSlowError),
    "overloaded": (OverloadedError,),
    "unavailable": (UnavailableError,),
    "cancelled": (asyncio.CancelledError, ConnectionError),
    "failed": (BaseException,),
}
_BUCKETS_S = [round(step * 10.0**power, 4) for power in range(-4, 1) for step in (2, 5, 10)]


class Tally:
    """The counts and the latencies of requests, with each model's series looked up in advance."""

    def __init__(self, names: Iterable[str], registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"trimfleet_server_{name}", meaning, labels, registry=registry)

        requests = counter("requests", "Requests for inference.", "model", "outcome")
        late = counter("late_requests", "Answers that missed their model's target.", "model")
        seconds = Histogram(
            "trimfleet_server_request_seconds",
            "From a request's arrival to its answer.",
            ["model"],
            registry=registry,
            buckets=_BUCKETS_S,
        )
        self._answered = {
            name: (requests.labels(name, "ok"), seconds.labels(name), late.labels(name))
            for name in names
        }
        self._refused = {
            (name, outcome): requests.labels(name, outcome)
            for name in (*self._answered, NO_MODEL)
            for outcome in _OUTCOMES
        }

    def answered(self, name: str, seconds: float, target_s: float) -> None:
        count, latency, late = self._answered[name]
        count.inc()
        latency.observe(seconds)
        if seconds > target_s:
            late.inc()

    def refused(self, name: str, error: BaseException) -> None:
        outcome = next(key for key, kinds in _OUTCOMES.items() if isinstance(error, kinds))
        self._refused[name, outcome].inc()

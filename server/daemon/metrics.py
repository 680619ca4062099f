"""The server's metrics that are read from its engine whenever Prometheus asks."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trimfleet.server.engine.engine import Engine
from trimfleet.server.protocol.limits import Limits

_PREFIX = "trimfleet_server_"
_OF_MODELS = (
    ("pending_requests", "pending", "Requests that the engine has not answered yet."),
    ("target_seconds", "target_s", "The model's latency target."),
    ("latency_alone_seconds", "latency_s", "What the model took when it was loaded."),
)
_COUNTS = (
    ("blocks", "blocks", "Runs of kernel calls that were scheduled as a unit."),
    ("blocks_ended_early", "blocks_ended_early", "Blocks that were cut short."),
    ("other_version_calls", "other_versions", "Calls that ran another kernel than their plan's."),
    ("batched_requests", "batched", "Requests that joined another's run."),
    ("deciding_seconds", "deciding_s", "Time spent between blocks."),
)


class EngineMetrics(Collector):
    """A Prometheus collector of an engine's models and activity."""

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine, self._limits = engine, limits

    def collect(self) -> Iterator[Metric]:
        for name, field, meaning in _OF_MODELS:
            family = GaugeMetricFamily(_PREFIX + name, meaning, labels=["model"])
            for model, served in self._engine.models.items():
                family.add_metric([model], getattr(served, field))
            yield family
        activity = self._engine.activity()
        for name, field, meaning in _COUNTS:
            yield CounterMetricFamily(_PREFIX + name, meaning, getattr(activity, field))
        meaning = "How much longer than in their profiles calls have lately taken."
        yield GaugeMetricFamily(f"{_PREFIX}slowdown_ratio", meaning, activity.slowdown)
        meaning = "What requests and their answers hold."
        yield GaugeMetricFamily(f"{_PREFIX}in_flight_bytes", meaning, self._limits.in_flight)

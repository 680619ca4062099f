"""A scheduler's Prometheus metrics. No label names a job, a user or an agent, so they stay few."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from trimfleet.core.fleet import AgentStatus, DeviceState, PoolStatus
from trimfleet.core.job import JobState
from trimfleet.core.ranking import Place, Stage
from trimfleet.core.trial import Outcome
from trimfleet.scheduler.data.totals import Totals


def _by(family: Any, values: Mapping[Any, float], kinds: Iterable[str]) -> Any:
    for kind in kinds:
        family.add_metric([str(kind)], values[kind])
    return family


@dataclass(frozen=True)
class Snapshot:
    """The scheduler at one moment. Counters come from the store, so a restart keeps them."""

    totals: Totals
    agents: Sequence[AgentStatus]
    places: Sequence[Place]
    pools: Sequence[PoolStatus] = ()

    def _pool_gauges(self) -> Iterator[Metric]:
        for name, said in (
            ("wanted", "Agents that the plan asks of a pool."),
            ("starting", "A pool's allocations that have no agent yet."),
            ("ready", "A pool's connected agents."),
            ("retry_in_s", "How long a failing pool still backs off."),
        ):
            family = GaugeMetricFamily(
                f"trimfleet_pool_{name.replace('_in_s', '_seconds')}", said, labels=["pool"]
            )
            values = {pool.name: getattr(pool, name) for pool in self.pools}
            yield _by(family, values, values)

    def collect(self) -> Iterator[Metric]:
        totals, devices = self.totals, [each for agent in self.agents for each in agent.devices]
        states = (
            ("jobs", "state", totals.jobs, JobState),
            ("ranked_jobs", "stage", Counter(each.stage for each in self.places), Stage),
            ("agents", "state", Counter(each.state for each in self.agents), DeviceState),
            ("devices", "state", Counter(each.state for each in devices), DeviceState),
        )
        for name, label, counts, kinds in states:
            said = f"{name.replace('_', ' ').capitalize()} by {label}."
            yield _by(GaugeMetricFamily(f"trimfleet_{name}", said, labels=[label]), counts, kinds)
        for name, said, count in (
            ("jobs_without_agent", "Jobs that wait for a suitable agent.", totals.without_agent),
            ("queued_attempts", "Work that devices hold.", sum(each.queued for each in devices)),
        ):
            yield GaugeMetricFamily(f"trimfleet_{name}", said, count)
        if self.pools:
            yield from self._pool_gauges()
        trials = CounterMetricFamily("trimfleet_trials", "Trials by outcome.", labels=["outcome"])
        yield _by(trials, totals.trials, Outcome)
        energy = CounterMetricFamily("trimfleet_energy_joules", "Agents' work.", labels=["source"])
        yield _by(energy, totals.joules, sorted(totals.joules))
        for name, said, value in (
            ("dropped_candidates", "Candidates that the filter dropped.", totals.dropped),
            ("cpu_seconds", "Jobs' CPU time, on agents and the scheduler.", totals.cpu_s),
            ("device_seconds", "Jobs' time on devices.", totals.device_s),
            ("unmetered_cpu_seconds", "Agents' work with no energy figure.", totals.unmetered_s),
            ("money", "What jobs cost, at the agents' prices.", totals.money),
        ):
            if value is not None:
                yield CounterMetricFamily(f"trimfleet_{name}", said, value)

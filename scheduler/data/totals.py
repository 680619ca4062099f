"""Counts and costs, added up over jobs."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from trimfleet.core.cost import Cost, EnergySource
from trimfleet.core.job import Job, JobState


@dataclass(frozen=True)
class Spent:
    """What a team has spent in some period."""

    device_s: float = 0.0
    measured_j: float = 0.0
    estimated_j: float = 0.0
    money: float = 0.0

    @property
    def joules(self) -> float:
        """Energy from both sources. A quota needs one figure; a report keeps them apart."""
        return self.measured_j + self.estimated_j


def figures_of_cost(cost: Cost, currency: str) -> dict[str, float]:
    figures = defaultdict(
        float, cpu_s=cost.cpu_s, device_s=cost.device_s, unmetered_s=cost.unmetered_s
    )
    for entry in cost.energy:
        figures[f"joules/{entry.source}"] += entry.joules
    if cost.money is not None:
        figures[f"money/{currency}"] = cost.money
    return dict(figures)


def figures_of(job: Job) -> dict[str, float]:
    """What the job adds to `Totals`. The store keeps these names, so they cannot change."""
    return {
        f"jobs/{job.state}": 1,
        "dropped": job.progress.filtering.dropped,
        **figures_of_cost(job.usage.agents, job.currency),
        "cpu_s": job.usage.cpu_s,  # With the scheduler's.
        **{f"trials/{outcome}": count for outcome, count in job.progress.outcomes.items()},
    }


@dataclass
class Totals:
    """The figures of the live page and the metrics.

    `joules` are the agents', by source. A source that never gave a figure is not among them.
    `money` leaves out what is in another currency than `currency`.
    """

    jobs: Counter[JobState] = field(default_factory=Counter)
    trials: Counter[str] = field(default_factory=Counter)
    joules: defaultdict[EnergySource, float] = field(default_factory=lambda: defaultdict(float))
    without_agent: int = 0
    dropped: int = 0
    cpu_s: float = 0.0
    device_s: float = 0.0
    unmetered_s: float = 0.0
    money: float | None = None
    currency: str = ""

    def add(self, figures: Mapping[str, float]) -> None:
        """Adds figures that are named as by `figures_of`."""
        for name, amount in figures.items():
            kind, _, which = name.partition("/")
            if kind == "jobs":
                self.jobs[JobState(which)] += round(amount)
            elif kind == "trials":
                self.trials[which] += round(amount)
            elif kind == "joules":
                self.joules[EnergySource(which)] += amount
            elif kind == "money" and which in ("", self.currency):
                self.money = (self.money or 0.0) + amount
        self.dropped += round(figures.get("dropped", 0))
        self.cpu_s += figures.get("cpu_s", 0.0)
        self.device_s += figures.get("device_s", 0.0)
        self.unmetered_s += figures.get("unmetered_s", 0.0)

"""Jobs that run at the same time take turns at a workload that they share, and pool its trials."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from trimfleet.core.trial import Trial


class SharedWorkloads:
    """Which job measures which workload. Only jobs of one `scope` share their trials."""

    def __init__(self) -> None:
        self._members: dict[Hashable, dict[str, frozenset[str]]] = defaultdict(dict)
        self._scopes: dict[str, Hashable] = {}
        self._claims: dict[str, frozenset[str]] = {}
        self._news: dict[str, list[Trial]] = {}

    def join(self, job: str, scope: Hashable, workloads: Iterable[str]) -> None:
        self.leave(job)
        self._scopes[job], self._claims[job], self._news[job] = scope, frozenset(), []
        self._members[scope][job] = frozenset(workloads)

    def leave(self, job: str) -> None:
        if job in self._scopes:
            scope = self._scopes.pop(job)
            del self._members[scope][job], self._claims[job], self._news[job]
            if not self._members[scope]:
                del self._members[scope]

    def _others(self, job: str) -> dict[str, frozenset[str]]:
        return {
            other: each for other, each in self._members[self._scopes[job]].items() if other != job
        }

    def busy(self, job: str, ignored: frozenset[str]) -> frozenset[str]:
        """The workloads that other jobs have claimed, except the `ignored` jobs."""
        return frozenset().union(
            *(self._claims[other] for other in self._others(job).keys() - ignored)
        )

    def claim(self, job: str, workloads: Iterable[str]) -> None:
        """Claims these workloads for the job, in place of what it had claimed before."""
        self._claims[job] = frozenset(workloads)

    def publish(self, job: str, trial: Trial) -> None:
        for other, workloads in self._others(job).items():
            if trial.candidate.workload in workloads:
                self._news[other].append(trial)

    def take_news(self, job: str) -> list[Trial]:
        """The trials of the job's workloads that other jobs have made since the last call."""
        news, self._news[job] = self._news[job], []
        return news

"""Adds up where a running job's time goes, and names what holds it up. Pure."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from trimfleet.core.forecast import Bottleneck, Shortfall
from trimfleet.core.trial import Trial
from trimfleet.scheduler.data.timing import Size, TaskTiming
from trimfleet.scheduler.policy.forecast.costs import Costs
from trimfleet.scheduler.policy.forecast.work import around

_WINDOW, _LEAST_TRIALS = 200, 12
_SHORT = 0.7
# One agent is to blame if it has this much of the excess, and is so much slower than the others.
_MOST, _SLOWER = 0.6, 2.0
_WORDS = {
    Bottleneck.BUILDING: "compiling code on the agents. Their hosts may be busy with other work",
    Bottleneck.RUNNING: "timing code on the agents. Their devices may be busy with other work",
    Bottleneck.TRANSFER: (
        "waiting for the agents to answer. The network may be slow, or their hosts busy"
    ),
    Bottleneck.SEARCH: "choosing what to try next. The scheduler's host may be busy",
    Bottleneck.STORE: "saving results. The scheduler's disk or database may be slow",
}


def _parts(*seconds: float) -> dict[Bottleneck, float]:
    return dict(zip(_WORDS, seconds, strict=False))


@dataclass(frozen=True)
class _Span:
    """A stretch of a job's time, by cause.

    `seconds` are those of an `agent`'s device, and `due` is what was forecast for the trial that it
    gave, if any. Without an agent they are the scheduler's, during which every device waits.
    """

    seconds: Mapping[Bottleneck, float]
    agent: str = ""
    due: Mapping[Bottleneck, float] = field(default_factory=dict)


class JobProfile:
    """A job's time by task and by cause, beside what the forecast expected."""

    def __init__(self) -> None:
        self.expect(Costs(), {})

    def expect(self, costs: Costs, sizes: Mapping[str, Size]) -> None:
        """Begins anew, for these workloads."""
        self._costs, self._tasks = costs, {workload: TaskTiming(s) for workload, s in sizes.items()}
        self._recent: deque[_Span] = deque(maxlen=_WINDOW)
        self.totals = dict.fromkeys(_WORDS, 0.0)
        self.seen_s = self.expected_s = 0.0

    def add(self, part: Bottleneck, seconds: float) -> None:
        self.totals[part] += seconds
        self._recent.append(_Span({part: seconds}))

    def held(self, agent: str, seconds: float, trial: Trial | None) -> None:
        """A device was busy for so long since its last answer, as the scheduler saw it."""
        if trial is None or (task := self._tasks.get(trial.candidate.workload)) is None:
            self._recent.append(_Span({Bottleneck.TRANSFER: seconds}, agent))
            return
        cost, first = trial.cost, not (task.trials or trial.rival or trial.cost.build_s)
        due = self._costs.trial(task.size, first=first)
        task.trials, task.first = task.trials + 1, task.first or first
        task.build_s += cost.build_s
        task.run_s += cost.device_s - cost.build_s
        self.seen_s, self.expected_s = self.seen_s + seconds, self.expected_s + due.seconds
        # An agent overlaps its attempts, so the wait of one may be below zero; their sum is not.
        took = _parts(cost.build_s, cost.device_s - cost.build_s, seconds - cost.device_s)
        self._recent.append(_Span(took, agent, _parts(due.build_s, due.run_s, due.wait_s)))

    def task_timings(self) -> tuple[TaskTiming, ...]:
        """Each task's timing.

        Waits belong to no one trial, so they are shared out among the trials that were built.
        """
        tasks = [task for task in self._tasks.values() if task.trials]
        wait_s = max(0.0, self.seen_s - sum(task.seconds for task in tasks))
        built = sum(task.trials - task.first for task in tasks) or 1
        return tuple(replace(t, wait_s=wait_s * (t.trials - t.first) / built) for t in tasks)

    def _slow_agent(self, excess_s: float) -> str:
        took, due = dict[str, float](), dict[str, float]()
        for span in (each for each in self._recent if each.agent):
            took[span.agent] = took.get(span.agent, 0) + sum(span.seconds.values())
            due[span.agent] = due.get(span.agent, 0) + sum(span.due.values())
        worst = max(took, key=lambda agent: took[agent] - due[agent])
        others_took, others_due = sum(took.values()) - took[worst], sum(due.values()) - due[worst]
        if not others_due or took[worst] - due[worst] < _MOST * excess_s:
            return ""
        slower = took[worst] / due[worst] / (others_took / others_due) if due[worst] else math.inf
        how = (
            f"takes {slower:.1f} times as long as the others"
            if due[worst]
            else "takes work and finishes none"
        )
        return f"the agent {worst} {how}" if slower > _SLOWER else ""

    def shortfall(self, devices: int) -> Shortfall | None:
        """What slows the job down, if its latest trials came well below the forecast rate.

        Time in which other jobs had the devices does not count.
        """
        if (trials := sum(bool(span.due) for span in self._recent)) < _LEAST_TRIALS:
            return None
        costs = self._costs
        took, due = dict.fromkeys(_WORDS, 0.0), dict.fromkeys(_WORDS, 0.0)
        due[Bottleneck.SEARCH] = trials * costs.search_s
        due[Bottleneck.STORE] = trials * costs.store_s
        for span in self._recent:
            for totals, parts in ((took, span.seconds), (due, span.due)):
                for part, seconds in parts.items():
                    totals[part] += seconds / (devices if span.agent else 1)
        share = sum(due.values()) / max(sum(took.values()), 1e-9)
        if share > min(_SHORT, around(1, costs.spread).low):
            return None
        part = max(took, key=lambda part: took[part] - due[part])
        why = f"The largest delay is in {_WORDS[part]}"
        if slow := self._slow_agent(devices * (sum(took.values()) - sum(due.values()))):
            part, why = Bottleneck.AGENT, f"The main cause is that {slow}"
        return Shortfall(part, share, f"The job runs at {share:.0%} of the expected speed. {why}.")

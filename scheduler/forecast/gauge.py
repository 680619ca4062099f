"""Adds up where a running job's time goes, and names what holds it up."""

import contextlib
import math
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from trimfleet.core.forecast import Bottleneck, Shortfall
from trimfleet.core.trial import Trial
from trimfleet.scheduler.forecast.costs import Costs
from trimfleet.scheduler.forecast.timing import TaskTiming
from trimfleet.scheduler.forecast.work import around

_WINDOW, _LEAST_TRIALS = 200, 12
_SHORT = 0.7
# One agent is to blame if it has this much of the excess, and is so much slower than the others.
_MOST, _SLOWER = 0.6, 2.0
_WORDS = {
    Bottleneck.BUILDING: "building takes",
    Bottleneck.RUNNING: "running takes",
    Bottleneck.TRANSFER: "transfers, and waits on the agents' hosts, take",
    Bottleneck.SEARCH: "the search takes",
    Bottleneck.STORE: "the store takes",
}


@dataclass(frozen=True)
class _Spell:
    """Seconds of an `agent`'s device, with a trial of `workload` to show for them or none.

    Without an agent they are the scheduler's, during which every device waits.
    """

    seconds: Mapping[Bottleneck, float]
    agent: str = ""
    workload: str = ""


class Gauge:
    def __init__(self) -> None:
        self.totals: Counter[Bottleneck] = Counter()
        self.tasks: dict[str, TaskTiming] = {}
        self.seen_s = self.expected_s = 0.0
        self._expected: Mapping[str, TaskTiming] = {}
        self._recent: deque[_Spell] = deque(maxlen=_WINDOW)

    def expect(self, trials: Mapping[str, TaskTiming]) -> None:
        """One trial of each workload, from now on."""
        self._expected, self.tasks = trials, {w: TaskTiming(t.size) for w, t in trials.items()}
        self.totals.clear()
        self._recent.clear()

    def add(self, part: Bottleneck, seconds: float) -> None:
        self.totals[part] += seconds  # type: ignore[assignment]
        self._recent.append(_Spell({part: seconds}))

    @contextlib.contextmanager
    def timing(self, part: Bottleneck) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.add(part, time.monotonic() - began)

    def held(self, agent: str, seconds: float, trial: Trial | None) -> None:
        """A device was busy for so long since its last answer, as the scheduler saw it."""
        if trial is None or trial.candidate.workload not in self.tasks:
            self._recent.append(_Spell({Bottleneck.TRANSFER: seconds}, agent))
            return
        workload, cost = trial.candidate.workload, trial.cost
        # An agent overlaps its attempts, so the wait of one may be below zero; their sum is not.
        parts = (cost.build_s, cost.device_s - cost.build_s, seconds - cost.device_s)
        task, expected = self.tasks[workload], self._expected[workload]
        task.trials, task.build_s, task.run_s = (
            task.trials + 1,
            task.build_s + parts[0],
            task.run_s + parts[1],
        )
        self.seen_s += seconds
        self.expected_s += expected.build_s + expected.run_s + expected.wait_s
        self._recent.append(_Spell(dict(zip(_WORDS, parts, strict=False)), agent, workload))

    def task_timings(self) -> tuple[TaskTiming, ...]:
        """The waits are shared out evenly, since they belong to no one trial."""
        tasks = [task for task in self.tasks.values() if task.trials]
        wait_s = max(0.0, self.seen_s - sum(task.build_s + task.run_s for task in tasks))
        trials = sum(task.trials for task in tasks)
        return tuple(
            TaskTiming(t.size, t.trials, t.build_s, t.run_s, wait_s * t.trials / trials)
            for t in tasks
        )

    def _forecast_for(self, spell: _Spell) -> dict[Bottleneck, float]:
        trial = self._expected.get(spell.workload)
        return (
            dict(zip(_WORDS, (trial.build_s, trial.run_s, trial.wait_s), strict=False))
            if trial
            else {}
        )

    def _slow_agent(self, excess_s: float) -> str:
        took, due = dict[str, float](), dict[str, float]()
        for spell in (each for each in self._recent if each.agent):
            took[spell.agent] = took.get(spell.agent, 0) + sum(spell.seconds.values())
            due[spell.agent] = due.get(spell.agent, 0) + sum(self._forecast_for(spell).values())
        worst = max(took, key=lambda agent: took[agent] - due[agent])
        others_took, others_due = sum(took.values()) - took[worst], sum(due.values()) - due[worst]
        if not others_due or took[worst] - due[worst] < _MOST * excess_s:
            return ""
        slower = took[worst] / due[worst] / (others_took / others_due) if due[worst] else math.inf
        how = (
            f"takes {slower:.1f} times as long as the others"
            if due[worst]
            else "holds trials and finishes none"
        )
        return f"the agent {worst} {how}" * (slower > _SLOWER)

    def shortfall(self, costs: Costs, devices: int) -> Shortfall | None:
        """Over its latest trials. Time that other jobs had the devices does not count."""
        if (trials := sum(bool(spell.workload) for spell in self._recent)) < _LEAST_TRIALS:
            return None
        took, due = dict.fromkeys(_WORDS, 0.0), dict.fromkeys(_WORDS, 0.0)
        due[Bottleneck.SEARCH], due[Bottleneck.STORE] = (
            trials * costs.search_s,
            trials * costs.store_s,
        )
        for spell in self._recent:
            for totals, parts in ((took, spell.seconds), (due, self._forecast_for(spell))):
                for part, seconds in parts.items():
                    totals[part] += seconds / (devices if spell.agent else 1)
        share = sum(due.values()) / max(sum(took.values()), 1e-9)
        if share > min(_SHORT, around(1, costs.spread).low):
            return None
        part = max(took, key=lambda part: took[part] - due[part])
        why = f"{_WORDS[part]} {took[part] / trials:.2g} s a trial, not {due[part] / trials:.2g}"
        if slow := self._slow_agent(devices * (sum(took.values()) - sum(due.values()))):
            part, why = Bottleneck.AGENT, slow
        return Shortfall(part, share, f"at {share:.0%} of the forecast rate: {why}")

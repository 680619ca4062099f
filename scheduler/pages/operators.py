"""What a job's trials say about each of its operators."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from trimfleet.core.cost import Cost
from trimfleet.core.space import Task
from trimfleet.core.trial import Outcome, Trial
from trimfleet.filter.labels import cold_labels
from trimfleet.scheduler.tuners.standings import Standings

HOT, COLD, FAILED = HEATS = ("hot", "cold", "failed")
# The labels' curve takes memory by the square of the trials, so a long search goes in stretches.
_STRETCH = 500
# The strip of a task's trials, as the template draws it: failures on top, the best at the bottom.
_WIDTH, _STEP, _FAILED_Y, _SLOWEST_Y, _BEST_Y = 200, 10, 3, 9, 27
_SLOWEST = 4.0


@dataclass
class Operator:
    """One task's row in a report.

    `marks` has each trial's heat (hot, cold or failed), and its cost over the best. `speedup` is
    the first timed candidate's cost over the best. For a task that was tuned before, that candidate
    is the winner that it began from.
    """

    name: str
    calls: int | None
    dropped: int
    scaled_weight: float = 0.0
    marks: list[tuple[str, float | None]] = field(default_factory=list)
    cpu_s: dict[str, float] = field(default_factory=lambda: dict.fromkeys(HEATS, 0.0))
    cost: Cost = Cost()
    best_us: float | None = None
    speedup: float | None = None

    def count(self, heat: str) -> int:
        return sum(each == heat for each, _ in self.marks)

    def dots(self, heat: str) -> str:
        """The trials of one heat as an SVG path.

        Trials that fall on one pixel share a dot, which bounds the path's size.
        """
        step, places = min(_STEP, _WIDTH / max(len(self.marks), 1)), set()
        for number, (each, over_best) in enumerate(self.marks):
            if each == heat:
                height = math.log(min(max(over_best or 1, 1), _SLOWEST), _SLOWEST)
                y = _BEST_Y - round(height * (_BEST_Y - _SLOWEST_Y)) if over_best else _FAILED_Y
                places.add((round(number * step) + 3, y))
        return "".join(f"M{x} {y}h0" for x, y in sorted(places))


def _unseen_rival(trial: Trial) -> Trial | None:
    """Stands in for another job's trial of the rival, with the time that it showed in this one."""
    if not (trial.rival and trial.measurements and (last := trial.measurements[-1]).ratio):
        return None
    shown = replace(last, latency_us=last.latency_us / last.ratio, ratio=None)
    return replace(trial, candidate=trial.rival, rival=None, measurements=(shown,))


def _fill(operator: Operator, trials: Sequence[Trial]) -> None:
    standings, places = Standings(), []
    for trial in trials:
        if not standings.can_place(trial) and (rival := _unseen_rival(trial)):
            standings.add(rival)
        places.append(len(standings.history))
        standings.add(trial)
    history, cold = standings.history, list[bool]()
    stretch = math.ceil(len(history) / math.ceil(len(history) / _STRETCH))
    for start in range(0, len(history), stretch):
        cold += cold_labels(history[start : start + stretch]).tolist()
    for trial, place in zip(trials, places, strict=True):
        heat = FAILED if trial.outcome is not Outcome.OK else COLD if cold[place] else HOT
        cost_us = history[place][1]
        operator.marks.append((heat, cost_us / standings.best_us if cost_us else None))
        operator.cpu_s[heat] += trial.cost.cpu_s
    costs = [trial.cost for trial in trials]
    operator.cost = Cost(
        cpu_s=sum(cost.cpu_s for cost in costs),
        unmetered_s=sum(cost.unmetered_s for cost in costs),
        energy=tuple(entry for cost in costs for entry in cost.energy),
    )
    if standings.best:
        timed = (t.latency_us for t in reversed(trials) if t.candidate == standings.best)
        operator.best_us = next(timed, None)
        operator.speedup = next(cost for _, cost in history if cost) / standings.best_us


def operators_of(
    tasks: Mapping[str, Task], trials: Iterable[Trial], dropped: Mapping[str, int]
) -> list[Operator]:
    """A row for each task, starting with those that take most of an inference."""
    by_workload: dict[str, list[Trial]] = {workload: [] for workload in tasks}
    for trial in trials:
        by_workload.setdefault(trial.candidate.workload, []).append(trial)
    operators = []
    for workload, own in by_workload.items():
        task = tasks.get(workload)
        name, calls = (task.name, task.weight) if task else (workload[:16], None)
        scaled_weight = task.scaled_weight if task else 0.0
        operators.append(Operator(name, calls, dropped.get(workload, 0), scaled_weight))
        if own:
            _fill(operators[-1], own)
    return sorted(operators, key=lambda each: -(each.best_us or 0) * each.scaled_weight)

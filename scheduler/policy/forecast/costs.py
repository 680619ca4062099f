"""Regressions of what trials and a job's other phases take, on past jobs' timings. Pure.

Each is a non-negative least-squares fit that is drawn towards a more general one: a family's
towards the site's, and the site's towards figures from a two-core Zen 3 host.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trimfleet.scheduler.data.timing import (
    CHECKING,
    DELIVERING,
    IMPORTING,
    MEASURING,
    Size,
    TaskTiming,
    Timing,
)

Features = dict[str, float]
_Row = tuple[Features, float, float]
"""One observation: its features, the seconds that were seen, and their likely relative error."""

_BUILD, _RUN, _WAIT = "build_s", "run_s", "wait_s"
_SHIPPED: dict[str, Features] = {
    _BUILD: {"kind": 0.08},
    _RUN: {"kind": 0.07, "weight_gb": 3.0, "activation_gb": 3.0}
    | {"gflop": 0.04, "root_gflop": 0.04, "first_gflop": 0.1},
    _WAIT: {"kind": 0.015},
    IMPORTING: {"one": 0.3, "tasks": 0.02, "weight_gb": 35.0},
    CHECKING: {"one": 0.3, "tasks": 0.07, "gflop": 0.07, "weight_gb": 10.0},
    MEASURING: {"one": 0.3, "trials": 0.002, "trials_s": 0.04},
    DELIVERING: {
        "one": 2.5,
        "tasks": 0.005,
        "gflop": 0.25,
        "weight_gb": 24.0,
        "activation_gb": 2.5,
    },
}
# Relative errors: of one trial, of a task's or a phase's mean, and of a coefficient's prior.
_TRIAL_ERROR, _ROW_ERROR, _PRIOR_ERROR = 0.6, 0.15, 0.7
# The spread of a forecast that has only the shipped figures, or only other families' jobs.
_SHIPPED_SPREAD, _FOREIGN_SPREAD, _LEAST_SPREAD = 0.7, 0.45, 0.06


def _sized(size: Size) -> Features:
    figures = {
        "gflop": size.flops,
        "weight_gb": size.weight_bytes,
        "activation_gb": size.activation_bytes,
    }
    return {name: value / 1e9 for name, value in figures.items()}


def _of_trial(part: str, task: Size, first: float) -> Features:
    """The regression's features for one part of a trial.

    A task's `first` trial computes its reference output, and was built with the first check.
    """
    if part != _RUN:
        return {f"kind {task.kind}": 1 - first}
    # A long kernel is timed fewer times than a short one, so the cost grows by less than its size.
    gflop = {"first_gflop": first * task.flops / 1e9, "root_gflop": math.sqrt(task.flops / 1e9)}
    return {f"kind {task.kind}": 1.0} | gflop | _sized(task)


def _of_phase(model: Size, trials: float, trials_s: float) -> Features:
    return {"one": 1.0, "tasks": model.tasks, "trials": trials, "trials_s": trials_s} | _sized(
        model
    )


def _coefficient(line: Features, name: str) -> float:
    """A feature's coefficient. A kind of task that has none of its own gets that of all kinds."""
    return line.get(name, line.get(name.partition(" ")[0], 0.0))


def _value(line: Features, features: Features) -> float:
    return sum(_coefficient(line, name) * value for name, value in features.items())


def _fitted(prior: Features, rows: Sequence[_Row]) -> Features:
    if not rows or not any(seconds for _, seconds, _ in rows):
        return prior
    from scipy.optimize import nnls  # Not loaded by a scheduler that has no history.

    names = sorted(
        {name for features, *_ in rows for name in features if _coefficient(prior, name)}
    )
    design = np.array([[features.get(name, 0.0) for name in names] for features, *_ in rows])
    seconds, errors = np.array([row[1:] for row in rows]).T
    centre = np.array([_coefficient(prior, name) for name in names])
    # First the speed of the hardware, then how that is spread over the features.
    speed = float(np.average(seconds / (design @ centre), weights=errors**-2.0))
    line = centre = centre * speed
    for _ in range(2):  # Errors are relative to what is expected, which the first pass finds.
        weights, pull = 1 / (errors * (design @ line)), 1 / (_PRIOR_ERROR * centre)
        stacked = np.vstack([design * weights[:, None], np.diag(pull)]) * centre
        line = centre * np.maximum(
            1e-3, nnls(stacked, np.concatenate([seconds * weights, centre * pull]))[0]
        )
    return {name: speed * value for name, value in prior.items()} | dict(
        zip(names, map(float, line), strict=True)
    )


def _trials_s(tasks: Iterable[TaskTiming]) -> float:
    return sum(task.seconds for task in tasks)


def _rows(name: str, timing: Timing) -> list[_Row]:
    if name in (_BUILD, _RUN, _WAIT):
        return [
            (
                _of_trial(name, t.size, t.first / t.trials),
                getattr(t, name) / t.trials,
                math.hypot(_ROW_ERROR, _TRIAL_ERROR / math.sqrt(t.trials)),
            )
            for t in timing.tasks
            if t.trials > (0 if name == _RUN else t.first)
        ]
    features = _of_phase(timing.size, timing.trials, _trials_s(timing.tasks))
    error = _ROW_ERROR * (1 if timing.alone else 3)
    return [(features, timing.phases[name], error)] if name in timing.phases else []


@dataclass(frozen=True)
class Costs:
    """A fitted model of how long trials and a job's other phases take.

    `search_s` and `store_s` are for one trial. `spread` is that of a whole job's forecast.
    """

    lines: dict[str, Features] = field(default_factory=lambda: _SHIPPED)
    search_s: float = 0.005
    store_s: float = 0.005
    trials_a_task: float = 3.5
    watts: float | None = None
    spread: float = _SHIPPED_SPREAD
    history: int = 0

    def trial(self, task: Size, *, first: bool = False) -> TaskTiming:
        build_s, run_s, wait_s = (
            _value(self.lines[n], _of_trial(n, task, first)) for n in (_BUILD, _RUN, _WAIT)
        )
        return TaskTiming(task, 1, build_s, run_s, wait_s, first)

    def trials_s(self, task: Size, trials: float, first: float) -> float:
        return (
            first * self.trial(task, first=True).seconds
            + (trials - first) * self.trial(task).seconds
        )

    def phase_s(self, name: str, model: Size, trials: float = 0, trials_s: float = 0) -> float:
        return _value(self.lines[name], _of_phase(model, trials, trials_s))

    def _miss(self, timing: Timing) -> float:
        """The logarithm of what the job took over what these costs make of it."""
        trials_s = sum(self.trials_s(t.size, t.trials, t.first) for t in timing.tasks)
        phases_s = sum(
            self.phase_s(name, timing.size, timing.trials, trials_s) for name in timing.phases
        )
        took_s = _trials_s(timing.tasks) + sum(timing.phases.values())
        return math.log(max(took_s, 1e-3) / max(trials_s + phases_s, 1e-3))

    def _refitted(self, timings: Sequence[Timing]) -> "Costs":
        def usual(figure: Callable[[Timing], float | None]) -> float | None:
            known = [value for timing in timings if (value := figure(timing))]
            return statistics.median(known) if known else None

        return Costs(
            {
                name: _fitted(line, [r for t in timings for r in _rows(name, t)])
                for name, line in self.lines.items()
            },
            search_s=usual(lambda t: t.trials and t.search_s / t.trials) or self.search_s,
            store_s=usual(lambda t: t.trials and t.store_s / t.trials) or self.store_s,
            trials_a_task=usual(lambda t: t.trials_a_task) or self.trials_a_task,
            watts=usual(lambda t: t.watts),
        )

    def of_site(self, timings: Sequence[Timing]) -> "Costs":
        """These costs refitted on other families' jobs, for a family that has none yet."""
        return (
            replace(self._refitted(timings), spread=_FOREIGN_SPREAD, watts=None)
            if timings
            else self
        )

    def of_family(self, timings: Sequence[Timing], folds: int = 4) -> "Costs":
        """These costs refitted on a family's own jobs.

        The spread is cross-validated: it is that of forecasts for jobs which the fit had not seen.
        """
        misses = []
        if len(timings) > 1:
            for fold in range(min(folds, len(timings))):
                without = self._refitted([t for n, t in enumerate(timings) if n % folds != fold])
                misses += [without._miss(timing) for timing in timings[fold::folds]]
        variance = (sum(miss**2 for miss in misses) + (self.spread / 2) ** 2) / (len(misses) + 1)
        spread = max(_LEAST_SPREAD, math.sqrt(variance))
        return (
            replace(self._refitted(timings), spread=spread, history=len(timings))
            if timings
            else self
        )

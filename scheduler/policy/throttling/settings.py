"""Chooses the next setting to sample, by constrained Bayesian optimisation. Pure.

The optimiser is made anew from the points each time, so a resumed job goes on where it was.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from bayes_opt import BayesianOptimization
from bayes_opt.acquisition import ExpectedImprovement
from scipy.optimize import NonlinearConstraint
from sklearn.gaussian_process.kernels import DotProduct, Matern

from trimfleet.core.load import GPU_CLOCK, POWER_LIMIT, Control
from trimfleet.core.serving import Point

_BLIND, _NOISE = 2, 0.025
# A power limit acts by lowering the core clock. Where that can be set itself, the limit only gives
# finer steps, so it is left alone until this share of the samples is spent.
_LIMIT_AFTER = 0.8


def _process(plane: float, bowl: float, reach: float, noise: Any) -> dict[str, Any]:
    """The parameters of a Gaussian process.

    In logarithms, latency is nearly a plane and energy a bowl. The Matérn part learns the rest.
    Fifteen points are too few to fit the kernel's own parameters too.
    """
    slopes = DotProduct(0.0, "fixed")
    kernel = plane * slopes + bowl * slopes**2 + 0.1 * Matern(reach, nu=2.5) + 4.0
    return {"kernel": kernel, "alpha": noise**2, "optimizer": None, "normalize_y": False}


class _OnGrid(ExpectedImprovement):  # type: ignore[misc]
    """Expected improvement times the chance of meeting the SLO, over the settings not yet tried."""

    def __init__(self, grid: Any) -> None:
        super().__init__(xi=0.0)
        self._grid, self.choice = grid, 0

    def suggest(self, gp: Any, target_space: Any, **_: Any) -> Any:
        constraint = target_space.constraint
        gp.fit(target_space.params, target_space.target)
        constraint.fit(target_space.params, target_space.constraint_values)
        if (best := target_space.max()) and best["target"] is not None:
            self.y_max = best["target"]
            scores = self.base_acq(*gp.predict(self._grid, return_std=True)) * constraint.predict(
                self._grid
            )
        else:  # Nothing has met it, so the closest is looked for.
            mean, deviation = constraint.model[0].predict(self._grid, return_std=True)
            scores = deviation - mean
        self.choice = int(np.argmax(scores))
        return self._grid[self.choice]


def _coordinates(controls: Sequence[Control], settings: Sequence[Mapping[str, int]]) -> Any:
    """The settings as points, with each control from -0.5 to 0.5 on a logarithmic scale."""
    logs = np.log([[setting[control.name] for control in controls] for setting in settings])
    low, high = (np.log([control.values[end] for control in controls]) for end in (0, -1))
    return (logs - low) / (high - low) - 0.5


def _untried(
    controls: Sequence[Control], points: Sequence[Point], samples: int
) -> list[dict[str, int]]:
    highest, tried = {c.name: c.values[-1] for c in controls}, [point.setting for point in points]
    every = (
        dict(zip(highest, values, strict=True))
        for values in itertools.product(*(c.values for c in controls))
    )
    untried = [each for each in every if each not in tried]
    if {GPU_CLOCK, POWER_LIMIT} <= highest.keys() and len(points) < _LIMIT_AFTER * samples:
        return [each for each in untried if each[POWER_LIMIT] == highest[POWER_LIMIT]] or untried
    return untried


def next_setting(
    controls: Sequence[Control], points: Sequence[Point], slo_ms: float, samples: int, seed: int
) -> dict[str, int] | None:
    """The setting to sample next, or None once every setting has been tried.

    `points` must have at least one of the job's `samples`.
    """
    if not (untried := _untried(controls, points, samples)):
        return None
    varied = [control for control in controls if len(control.values) > 1]
    grid, seen = _coordinates(varied, untried), _coordinates(varied, [p.setting for p in points])
    if len(points) <= _BLIND:
        # Of a few at random, the furthest from those tried.
        some = np.random.default_rng([seed % 2**63, len(points)]).integers(len(grid), size=4)
        distances = np.linalg.norm(grid[some, None] - seen, axis=2).min(axis=1)
        return untried[int(some[np.argmax(distances)])]
    acquisition, bounds = _OnGrid(grid), {control.name: (-1.0, 1.0) for control in varied}
    optimiser = BayesianOptimization(
        None, bounds, acquisition, NonlinearConstraint(None, -np.inf, 0.0), verbose=0
    )
    # The further a tail is from its median, the less it would repeat.
    jitter = np.hypot(_NOISE, [0.25 * math.log(p.tail_ms / p.median_ms) for p in points])
    optimiser.set_gp_params(**_process(0.05, 0.2, 1.2, _NOISE))
    optimiser.constraint.model[0].set_params(**_process(0.3, 0.01, 1.5, jitter))
    for place, point in zip(seen, points, strict=True):
        saving = math.log(points[0].energy_mj / point.energy_mj)
        lateness = math.log(point.tail_ms / slo_ms)
        optimiser.register(dict(zip(bounds, place, strict=True)), saving, lateness)
    optimiser.suggest()
    return untried[acquisition.choice]

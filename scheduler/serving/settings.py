"""Chooses the next setting to sample, by constrained Bayesian optimisation. Pure.

The optimiser is made anew from the points each time, so a resumed job goes on where it was.
"""

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from bayes_opt import BayesianOptimization
from bayes_opt.acquisition import ExpectedImprovement
from scipy.optimize import NonlinearConstraint
from sklearn.gaussian_process.kernels import ConstantKernel, DotProduct, Matern, WhiteKernel

from trimfleet.core.load import Control
from trimfleet.core.serving import Point

_BLIND = 3


def _kernel(dimensions: int) -> Any:
    """In logarithms, latency and energy are nearly planes. The Matérn part learns the bends."""
    bends = ConstantKernel(0.5, (0.02, 20)) * Matern([1.0] * dimensions, (0.4, 4), nu=2.5)
    return (
        bends
        + ConstantKernel(1.0, "fixed") * DotProduct(1.0, "fixed")
        + WhiteKernel(0.003, (1e-4, 0.05))
    )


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
    """From -0.5 to 0.5, by ratios."""
    logs = np.log([[setting[control.name] for control in controls] for setting in settings])
    low, high = (np.log([control.values[end] for control in controls]) for end in (0, -1))
    return (logs - low) / (high - low) - 0.5


def next_setting(
    controls: Sequence[Control], points: Sequence[Point], slo_ms: float, seed: int
) -> dict[str, int] | None:
    """After at least one point. None once every setting has been tried."""
    names, tried = (
        [control.name for control in controls],
        {frozenset(p.setting.items()): p for p in points},
    )
    every = (
        dict(zip(names, values, strict=True))
        for values in itertools.product(*(c.values for c in controls))
    )
    if not (untried := [each for each in every if frozenset(each.items()) not in tried]):
        return None
    varied = [control for control in controls if len(control.values) > 1]
    grid, seen = (
        _coordinates(varied, untried),
        _coordinates(varied, [p.setting for p in tried.values()]),
    )
    if len(tried) <= min(_BLIND, len(varied)):
        # Of a few at random, the furthest from those tried.
        some = np.random.default_rng([seed, len(tried)]).integers(len(grid), size=4)
        distances = np.linalg.norm(grid[some, None] - seen, axis=2).min(axis=1)
        return untried[int(some[np.argmax(distances)])]
    acquisition, limit = _OnGrid(grid), NonlinearConstraint(None, -np.inf, math.log(slo_ms))
    bounds = {control.name: (-1.0, 1.0) for control in varied}
    optimiser = BayesianOptimization(
        None, bounds, acquisition, limit, random_state=seed % 2**32, verbose=0
    )
    settings = {"kernel": _kernel(len(varied)), "n_restarts_optimizer": 0}
    optimiser.set_gp_params(**settings)
    optimiser.constraint.model[0].set_params(**settings)
    for place, point in zip(seen, tried.values(), strict=True):
        optimiser.register(
            dict(zip(bounds, place, strict=True)),
            -math.log(point.energy_mj),
            math.log(point.tail_ms),
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # With so few points, a fit often ends on a bound.
        optimiser.suggest()
    return untried[acquisition.choice]

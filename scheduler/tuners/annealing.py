"""AutoTVM's method: simulated annealing over an XGBoost model of the task's trials."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import xgboost
from numpy.typing import NDArray

from trimfleet.core.space import Candidate, Space
from trimfleet.scheduler.tuners.base import Tuner
from trimfleet.scheduler.tuners.lattice import Point
from trimfleet.scheduler.tuners.standings import Standings

Points = NDArray[np.int64]
_RANDOM_FIRST, _EXPLORING = 8, 0.05
_CHAINS, _STEPS, _HOTTEST = 32, 16, 0.2
_TREES = {"max_depth": 3, "eta": 0.3, "nthread": 1, "tree_method": "exact", "verbosity": 0}
_ROUNDS = 20


class Annealing(Tuner):
    """A tuner that searches a learnt cost model by simulated annealing.

    Points are rows of one length here: a sketch with fewer knobs has zeros at its end.
    """

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._width = max(map(len, self.lattice.extents), default=0) + 1
        # One more than the longest, so that even a sketch without knobs has one to turn.
        self._extents = np.array(
            [[*e, *[1] * (self._width - len(e))] for e in self.lattice.extents]
        )

    def _rows(self, points: Iterator[Point]) -> Points:
        return np.array([[*p, *[0] * (self._width + 1 - len(p))] for p in points])

    def _fit(self, standings: Standings) -> Any:
        """Fits trees to each trial's speed as a share of the best's, or zero for a failure."""
        rows = self._rows(self.lattice.point(each) for each, _ in standings.history)
        speeds = [standings.best_us / cost if cost else 0 for _, cost in standings.history]
        return xgboost.train(_TREES, xgboost.DMatrix(rows, speeds, nthread=1), _ROUNDS)

    def _anneal(self, model: Any, chains: Points, chance: np.random.Generator) -> Iterator[Point]:
        """Every point that the chains looked at, the most promising first."""
        scores, each = model.inplace_predict(chains), np.arange(len(chains))
        seen, seen_scores = [chains], [scores]
        turnable = np.array([max(1, len(extents)) for extents in self.lattice.extents])
        for temperature in np.linspace(_HOTTEST, _HOTTEST / _STEPS, _STEPS):
            knobs, moved = chance.integers(turnable[chains[:, 0]]), chains.copy()
            moved[each, knobs + 1] = chance.integers(self._extents[chains[:, 0], knobs])
            offers = model.inplace_predict(moved)
            taken = chance.random(len(chains)) < np.exp(
                np.minimum(offers - scores, 0) / temperature
            )
            chains, scores = (
                np.where(taken[:, None], moved, chains),
                np.where(taken, offers, scores),
            )
            seen.append(moved)
            seen_scores.append(offers)
        for row in np.concatenate(seen)[np.argsort(-np.concatenate(seen_scores), kind="stable")]:
            yield tuple(row[: len(self.lattice.extents[row[0]]) + 1].tolist())

    def propose(self, standings: Standings, count: int) -> list[Candidate]:
        chance, lattice = self.chance(standings), self.lattice
        anywhere = lattice.shuffled(chance)
        if standings.best is None or len(standings.history) < _RANDOM_FIRST:
            return lattice.untried(anywhere, standings, count)
        origins = itertools.chain([lattice.point(standings.best)], lattice.shuffled(chance))
        chains = self._rows(itertools.islice(origins, _CHAINS))
        generator = np.random.default_rng(chance.getrandbits(64))
        ranked = lattice.untried(
            itertools.chain(self._anneal(self._fit(standings), chains, generator), anywhere),
            standings,
            count,
        )
        for other in lattice.untried(lattice.shuffled(chance), standings, count):
            if chance.random() < _EXPLORING and other not in ranked:
                ranked[chance.randrange(len(ranked))] = other
        return ranked

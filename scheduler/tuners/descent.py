"""The default tuner: the starts, then the best's neighbours in the order of a cost model."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from trimfleet.core.space import Candidate
from trimfleet.scheduler.tuners.base import Tuner
from trimfleet.scheduler.tuners.lattice import Point, first_untried
from trimfleet.scheduler.tuners.standings import Standings

# In logarithms of cost: the effect of one knob, that of knobs together, and a timing's noise.
_ALONE, _TOGETHER, _NOISE = 0.06, 0.06, 0.03
# Beyond this it does not matter how slow a candidate is, and it should not bend the model.
_SLOWEST = 0.4
_OPTIMISM, _PER_STEP = 1.0, 0.02


def _covariance(a: NDArray[np.int64], b: NDArray[np.int64]) -> NDArray[np.float64]:
    """The Gaussian process's kernel, in which neighbouring values of a knob behave alike."""
    steps = abs(a[:, None] - b[None])
    alike = np.where(steps == 0, 1.0, 0.7**steps / 1.4)
    together: NDArray[np.float64] = (0.5 + 0.5 * alike).prod(2)
    return _ALONE**2 * alike.sum(2) + _TOGETHER**2 * together  # type: ignore[no-any-return]


class Descent(Tuner):
    """A tuner that tries the starts, and then searches around the best candidate."""

    uses_starts = follows_network = True

    def _around(self, centre: Point) -> list[Point]:
        """The points that differ in one knob by any amount, or in two knobs by a step each."""
        extents = enumerate(self.lattice.extents[centre[0]], 1)
        single = [(at, n) for at, extent in extents for n in range(extent) if n != centre[at]]
        steps = [(at, n) for at, n in single if abs(n - centre[at]) == 1]
        pairs = [dict(pair) for pair in itertools.combinations(steps, 2) if len(dict(pair)) == 2]
        changes = [*(dict([each]) for each in single), *pairs]
        return [tuple(change.get(at, n) for at, n in enumerate(centre)) for change in changes]

    def _neighbours(self, centre: Candidate, standings: Standings) -> Iterator[Candidate]:
        """The centre's untried neighbours, best first by a Gaussian process's optimistic guess."""
        origin = self.lattice.point(centre)
        alike = [(c, cost) for c, cost in standings.history if c.sketch == centre.sketch]
        tried = {self.lattice.point(candidate): cost for candidate, cost in alike}
        points = [point for point in self._around(origin) if point not in tried]
        if not points:
            return
        self.chance(standings).shuffle(points)
        timed = {point: cost for point, cost in tried.items() if cost} or {origin: 1.0}
        known, asked = np.array(list(timed))[:, 1:], np.array(points)[:, 1:]
        costs = np.log(np.array(list(timed.values())) / min(timed.values())).clip(max=_SLOWEST)
        among = _covariance(known, known) + _NOISE**2 * np.eye(len(known))
        across = _covariance(known, asked)
        weights = np.linalg.solve(among, across)
        mean = costs.mean() + (costs - costs.mean()) @ weights
        variance = _covariance(asked[:1], asked[:1])[0] - (weights * across).sum(0)
        steps = np.sqrt(abs(asked - origin[1:])).sum(1)
        hope = mean - _OPTIMISM * np.sqrt(variance.clip(min=0)) + _PER_STEP * steps
        for at in np.argsort(hope, kind="stable"):
            yield self.lattice.candidate(points[at])

    def propose(self, standings: Standings, count: int) -> list[Candidate]:
        starts = self.space.starts
        centres = [standings.best] if standings.best else starts
        neighbours = (self._neighbours(centre, standings) for centre in centres)
        return first_untried(itertools.chain(starts, *neighbours), standings, count)

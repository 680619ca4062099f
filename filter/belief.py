"""What the network and a task's trials say of the candidates that were not tried.

The network gives a Gaussian process over the logarithm of cost: a mean for each candidate, and how
its errors go together with the others'. Each trial then corrects all candidates that are like it.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from trimfleet.core.device import hardware_of
from trimfleet.core.space import Candidate, Space
from trimfleet.core.subject import History, Subject
from trimfleet.filter.labels import Floats
from trimfleet.filter.network import FREEDOM, NOISE, OWN_SHARE, Network, Prediction, covariance
from trimfleet.filter.shortlist import Shortlist

# A challenger takes the lead only if it is faster by this much.
_MARGIN = 0.01
# The network's errors are so many times larger on hardware that it has no trials of.
_ELSEWHERE = 1.3
# Of the task's unknown scale, in the logarithm's square: so large that it says nothing.
_SCALE_VARIANCE = 10.0
_CAUTION, _SAFE_FAILURE = 0.4, 0.2
# In standard deviations. A candidate that is far slower than predicted has a fault of its own,
# and does not show that its opposite would be as much faster.
_WORST_MISS = 2.0
_LATEST = 96


@dataclass(frozen=True)
class Chance:
    """An untried candidate, and the share of the task's time that its trial is expected to save."""

    candidate: Candidate
    gain: float


def _expected_gain(lead: Floats, spread: Floats) -> Floats:
    """The mean of a normal distribution's positive part. A softplus is within 2% of the spread."""
    gain: Floats = spread * np.logaddexp(0, 1.7 * lead / spread) / 1.7
    return gain


class _Posterior:
    """The process over some candidates, conditioned on one of them at a time."""

    def __init__(self, found: Prediction, stretch: float) -> None:
        self._doubts, self._stretch = found.doubts.astype(float), stretch**2
        self.mean, self._factors = found.cost.astype(float), list[Floats]()
        self._own = self._stretch * OWN_SHARE * self._doubts[:, 0] ** 2
        self._variance = self._stretch * found.variance + _SCALE_VARIANCE
        self._surprise, self._seen = 0.0, 0

    def _covariance(self, at: int) -> Floats:
        row = covariance(self._doubts[[at]], self._doubts, np.exp)[0]
        row = self._stretch * row + _SCALE_VARIANCE
        row[at] += self._own[at]
        for factor in self._factors:
            row -= factor[at] * factor
        return np.asarray(row)

    def observe(self, at: int, log_cost: float | None = None, noise: float = NOISE) -> None:
        """Without a cost, it only takes away the doubt that a trial would."""
        row = self._covariance(at)
        spread = math.sqrt(max(row[at], 0) + noise**2)
        self._factors.append(row / spread)
        self._variance -= self._factors[-1] ** 2
        if log_cost is None:
            return
        if not self._seen:  # The first sets the scale.
            self.mean += log_cost - self.mean[at]
        miss = min(_WORST_MISS, (log_cost - self.mean[at]) / spread)
        self.mean += miss * self._factors[-1]
        self._surprise, self._seen = self._surprise + miss**2, self._seen + 1

    def spread_from(self, at: int) -> Floats:
        """Of each one's difference from that candidate. It shrinks if trials came out as predicted.

        It never grows: one wild candidate, or one noisy timing, would keep the search going.
        """
        variance = self._variance + self._variance[at] - 2 * self._covariance(at)
        surprise = min(1, (FREEDOM + self._surprise) / (FREEDOM + self._seen - 1))
        return np.asarray(np.sqrt(surprise * variance.clip(min=1e-8)))


class Belief:
    """One task's space as the network ranks it. `likeliest` is its choice before any trial."""

    def __init__(self, network: Network, subject: Subject, space: Space, seed: int) -> None:
        self._network, self._subject = network, subject
        self._shortlist = Shortlist.of(network, subject, space, seed)
        self._stretch = 1.0 if hardware_of(subject.device_class) in network.hardware else _ELSEWHERE
        self.likeliest = self._safest(space.starts[0])

    def _safest(self, start: Candidate) -> Candidate:
        """To build untried. It departs from the sketch's own start only as far as the network is
        sure, since the best of many guesses is usually too hopeful.
        """
        found = Prediction.joined(
            [self._network.predict(self._subject, [start]), self._shortlist.found]
        )
        risks = found.cost + _CAUTION * _Posterior(found, self._stretch).spread_from(0)
        at = int(np.where(found.failure < _SAFE_FAILURE, risks, np.inf).argmin())
        return self._shortlist.candidate(at - 1) if at else start

    def _given(self, history: History, best: Candidate, others: Prediction) -> _Posterior:
        """Over the others, and after them the timed candidates, of which the best is the last."""
        timed = {c.key: (c, cost) for c, cost in history if cost}
        last = timed.pop(best.key)
        candidates, costs = zip(*[*timed.values(), last][-_LATEST:], strict=True)
        measured = self._network.predict(self._subject, candidates)
        posterior = _Posterior(Prediction.joined([others, measured]), self._stretch)
        # The others were timed against the best, so all of a ratio's noise is theirs.
        posterior.observe(-1, math.log(costs[-1]), noise=0)
        for at, cost in enumerate(costs[:-1], len(others.cost)):
            posterior.observe(at, math.log(cost))
        return posterior

    def lead(self, candidate: Candidate, history: History, best: Candidate) -> float:
        """The share of the best's time that an untried candidate is thought to save."""
        mean = self._given(history, best, self._network.predict(self._subject, [candidate])).mean
        return 1 - math.exp(mean[0] - mean[-1])

    def chances(
        self, history: History, best: Candidate, tried: Collection[str], count: int
    ) -> Sequence[Chance]:
        """The trials that are worth most, best first. Each is chosen as if those before it had run,
        so that they differ.
        """
        shortlist = self._shortlist.around(best)
        size, posterior = len(shortlist), self._given(history, best, shortlist.found)
        works, chances = 1 - shortlist.found.failure, list[Chance]()
        while len(chances) < count and works.any():
            lead = posterior.mean[-1] - posterior.mean[:size] - _MARGIN
            gains = works * _expected_gain(lead, posterior.spread_from(-1)[:size])
            at = int(np.where(works > 0, gains, -1).argmax())
            works[at], candidate = 0, shortlist.candidate(at)
            if candidate.key not in tried:
                chances.append(Chance(candidate, 1 - math.exp(-gains[at])))
                posterior.observe(at)
        return chances

"""A genetic search: children of the fastest so far, by crossover and mutation."""

import itertools
import random
from collections.abc import Iterator

from trimfleet.core.space import Candidate
from trimfleet.scheduler.tuners.base import Tuner
from trimfleet.scheduler.tuners.lattice import Point
from trimfleet.scheduler.tuners.standings import Standings

_POPULATION, _MUTATION = 8, 0.15
# A small space runs out of new children, and random candidates follow.
_TRIES_FOR_EACH = 8


class Genetic(Tuner):
    """A tuner that breeds new candidates from the fastest so far."""

    def _children(self, fitness: dict[Point, float], chance: random.Random) -> Iterator[Point]:
        parents, weights = list(fitness), list(fitness.values())
        while True:
            mother, father = chance.choices(parents, weights, k=2)
            father = father if father[0] == mother[0] else mother
            pairs = zip(mother[1:], father[1:], self.lattice.extents[mother[0]], strict=True)
            genes = (
                chance.randrange(extent) if chance.random() < _MUTATION else chance.choice(pair)
                for *pair, extent in pairs
            )
            yield (mother[0], *genes)

    def propose(self, standings: Standings, count: int) -> list[Candidate]:
        chance = self.chance(standings)
        points = self.lattice.shuffled(chance)
        timed = [(candidate, cost) for candidate, cost in standings.history if cost]
        if len(timed) >= _POPULATION:
            fastest = sorted(timed, key=lambda each: each[1])[:_POPULATION]
            fitness = {self.lattice.point(candidate): 1 / cost for candidate, cost in fastest}
            children = itertools.islice(self._children(fitness, chance), _TRIES_FOR_EACH * count)
            points = itertools.chain(children, points)
        return self.lattice.untried(points, standings, count)

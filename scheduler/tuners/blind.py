"""The two tuners that learn nothing."""

from trimfleet.core.space import Candidate
from trimfleet.scheduler.tuners.base import Tuner
from trimfleet.scheduler.tuners.standings import Standings


class RandomSearch(Tuner):
    def propose(self, standings: Standings, count: int) -> list[Candidate]:
        return self.lattice.untried(self.lattice.shuffled(self.chance(standings)), standings, count)


class GridSearch(Tuner):
    """A tuner that takes the candidates in order.

    It goes on after the farthest trial, and comes round to what the filter dropped at the end.
    """

    def propose(self, standings: Standings, count: int) -> list[Candidate]:
        lattice = self.lattice
        done = (lattice.index_of(lattice.point(each)) for each, _ in standings.history)
        after = max(done, default=-1) + 1
        points = (lattice.point_at((after + step) % lattice.size) for step in range(lattice.size))
        return lattice.untried(points, standings, count)

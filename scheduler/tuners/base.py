"""What a tuner is."""

import random
from abc import ABC, abstractmethod
from typing import ClassVar

from trimfleet.core.space import Candidate, Space
from trimfleet.scheduler.tuners.lattice import Lattice
from trimfleet.scheduler.tuners.standings import Standings


class Tuner(ABC):
    """Proposes one task's candidates. The same seed and trials must give the same proposals.

    One that `uses_starts` proposes them first; the others are given more trials to get going. One
    that `follows_network` is asked only where the network cannot rank the task's space.
    """

    uses_starts: ClassVar[bool] = False
    follows_network: ClassVar[bool] = False

    def __init__(self, space: Space, seed: int) -> None:
        self.space, self.seed, self.lattice = space, seed, Lattice(space)

    def chance(self, standings: Standings) -> random.Random:
        """A random generator for the next proposals.

        It differs after every trial, so that what the filter dropped does not keep coming.
        """
        return random.Random(f"{self.seed} {self.space.fallback.workload} {len(standings.tried)}")

    @abstractmethod
    def propose(self, standings: Standings, count: int) -> list[Candidate]:
        """Up to `count` distinct untried candidates, likeliest first; none if none is left.

        Not all of them will be measured: the filter asks for several times what it keeps.
        """

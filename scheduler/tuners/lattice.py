"""A space's candidates as points: a sketch's index, then the index of each knob's value."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator

from trimfleet.core.space import Candidate, Space
from trimfleet.scheduler.tuners.standings import Standings

Point = tuple[int, ...]


class Lattice:
    """Converts between a space's candidates, their points, and the points' indices."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self.extents = [tuple(len(knob.values) for knob in s.knobs) for s in space.sketches]
        self._sizes = list(map(math.prod, self.extents))
        self.size = sum(self._sizes)

    def candidate(self, point: Point) -> Candidate:
        sketch = self._space.sketches[point[0]]
        knobs = {k.name: k.values[at] for k, at in zip(sketch.knobs, point[1:], strict=True)}
        return Candidate(self._space.fallback.workload, sketch.name, sketch.version, knobs)

    def point(self, candidate: Candidate) -> Point:
        """The nearest point, for a candidate of any version of a sketch that the space has."""
        number = [sketch.name for sketch in self._space.sketches].index(candidate.sketch)
        point = [number]
        for knob in self._space.sketches[number].knobs:
            value = candidate.knobs.get(knob.name, knob.values[0])
            if value not in knob.values:
                value = min((abs(other - value), other) for other in knob.values)[1]
            point.append(knob.values.index(value))
        return tuple(point)

    def point_at(self, index: int) -> Point:
        """The point with that index, in the order in which the last knob turns fastest."""
        number = 0
        while index >= self._sizes[number]:
            index, number = index - self._sizes[number], number + 1
        digits = []
        for extent in reversed(self.extents[number]):
            index, digit = divmod(index, extent)
            digits.append(digit)
        return (number, *reversed(digits))

    def index_of(self, point: Point) -> int:
        index = 0
        for digit, extent in zip(point[1:], self.extents[point[0]], strict=True):
            index = index * extent + digit
        return sum(self._sizes[: point[0]]) + index

    def shuffled(self, chance: random.Random) -> Iterator[Point]:
        """Every point once. Fisher and Yates's shuffle, with only the swapped places stored."""
        swapped: dict[int, int] = {}
        for place in range(self.size):
            other = chance.randrange(place, self.size)
            yield self.point_at(swapped.get(other, other))
            swapped[other] = swapped.pop(place, place)

    def untried(self, points: Iterable[Point], standings: Standings, count: int) -> list[Candidate]:
        return first_untried(map(self.candidate, points), standings, count)


def first_untried(offers: Iterable[Candidate], standings: Standings, count: int) -> list[Candidate]:
    def fresh() -> Iterator[Candidate]:
        seen = set(standings.tried)
        for candidate in offers:
            if (key := candidate.key) not in seen:
                seen.add(key)
                yield candidate

    return list(itertools.islice(fresh(), count))

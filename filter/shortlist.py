"""Searches a task's whole space with the network alone, for the candidates that could be best."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trimfleet.core.space import Candidate, Sketch, Space
from trimfleet.core.subject import Subject
from trimfleet.filter.labels import Floats
from trimfleet.filter.network import Network, Prediction

Indices = NDArray[np.int64]
# A space of no more candidates is ranked one by one. A larger one is sampled, and then climbed.
_SMALL, _SAMPLED, _ROUNDS, _KEPT = 2500, 800, 2, 600


class _Grid:
    """One sketch's candidates, each known by its index in the grid of the knobs' values."""

    def __init__(self, network: Network, subject: Subject, sketch: Sketch) -> None:
        self._network, self._subject, self.sketch = network, subject, sketch
        self._shape = tuple(len(knob.values) for knob in sketch.knobs)

    def index_of(self, candidate: Candidate) -> Indices:
        places = [knob.values.index(candidate.knobs[knob.name]) for knob in self.sketch.knobs]
        return np.array([np.ravel_multi_index(places, self._shape)])

    def knobs(self, indices: Indices) -> dict[str, Indices]:
        places = zip(self.sketch.knobs, np.unravel_index(indices, self._shape), strict=True)
        return {knob.name: np.array(knob.values)[at] for knob, at in places}

    def predicted(self, indices: Indices) -> tuple[Indices, Prediction]:
        """Without those that the sketch would decline."""
        what = self._subject, self.sketch.name, self.sketch.version, self.knobs(indices)
        inputs = self._network.encoder.encode_columns(*what, len(indices))
        return indices[~inputs.declined], self._network.run(inputs.rows(~inputs.declined))

    def neighbours(self, indices: Indices) -> Indices:
        """Those that differ from one of these in one knob, by any amount."""
        found = []
        for axis, places in enumerate(np.unravel_index(indices, self._shape)):
            steps = np.arange(self._shape[axis]) - places[:, None]
            found.append((indices[:, None] + steps * math.prod(self._shape[axis + 1 :])).ravel())
        return np.unique(np.concatenate(found))

    def _champions(self, indices: Indices, cost: Floats) -> Indices:
        """For each value of each knob, the best that has it. So no kind of candidate dies out."""
        ranked = indices[np.argsort(cost, kind="stable")]
        firsts = (np.unique(p, return_index=True)[1] for p in np.unravel_index(ranked, self._shape))
        return ranked.take(np.unique(np.concatenate(list(firsts))))

    def searched(self, starts: list[Candidate], seed: int) -> tuple[Indices, Prediction]:
        size = math.prod(self._shape)
        if size <= _SMALL:
            return self.predicted(np.arange(size))
        chance = np.random.default_rng([seed % 2**32, zlib.crc32(self._subject.workload.encode())])
        near_starts = [self.neighbours(self.index_of(start)) for start in starts]
        asked = np.unique(np.concatenate([chance.integers(size, size=_SAMPLED), *near_starts]))
        indices, found = self.predicted(asked)
        for _ in range(_ROUNDS):
            fresh = np.setdiff1d(self.neighbours(self._champions(indices, found.cost)), asked)
            (more, of_more), asked = self.predicted(fresh), np.concatenate([asked, fresh])
            indices, found = np.concatenate([indices, more]), Prediction.joined([found, of_more])
        hopeful = np.argsort(found.cost - np.sqrt(found.variance), kind="stable")[:_KEPT]
        kept = np.isin(indices, self._champions(indices, found.cost))
        kept[hopeful] = True
        if near_starts:  # The first build stays near the first start.
            kept |= np.isin(indices, near_starts[0])
        return indices[kept], found.rows(kept)


@dataclass(frozen=True)
class Shortlist:
    """Candidates of a space, each as its sketch's number and its index, with what was `found`."""

    space: Space
    grids: list[_Grid]
    sketches: Indices
    indices: Indices
    found: Prediction

    @staticmethod
    def of(network: Network, subject: Subject, space: Space, seed: int) -> "Shortlist":
        grids = [_Grid(network, subject, sketch) for sketch in space.sketches]
        searched = [
            grid.searched([s for s in space.starts if _is_in(grid.sketch, s)], seed)
            for grid in grids
        ]
        indices, found = zip(*searched, strict=True)
        sketches = np.repeat(np.arange(len(grids)), list(map(len, indices)))
        return Shortlist(space, grids, sketches, np.concatenate(indices), Prediction.joined(found))

    def __len__(self) -> int:
        return len(self.indices)

    def candidate(self, at: int) -> Candidate:
        grid = self.grids[self.sketches[at]]
        knobs = {name: int(value) for name, value in grid.knobs(self.indices[at]).items()}
        return Candidate(self.space.fallback.workload, grid.sketch.name, grid.sketch.version, knobs)

    def around(self, best: Candidate) -> "Shortlist":
        """With the neighbours of a candidate that trials have shown to be good."""
        number = next((n for n, g in enumerate(self.grids) if _is_in(g.sketch, best)), None)
        if number is None:
            return self
        grid, known = self.grids[number], self.indices[self.sketches == number]
        more, found = grid.predicted(np.setdiff1d(grid.neighbours(grid.index_of(best)), known))
        return Shortlist(
            self.space,
            self.grids,
            np.concatenate([self.sketches, np.full(len(more), number)]),
            np.concatenate([self.indices, more]),
            Prediction.joined([self.found, found]),
        )


def _is_in(sketch: Sketch, candidate: Candidate) -> bool:
    inside = all(candidate.knobs.get(knob.name) in knob.values for knob in sketch.knobs)
    return inside and candidate.sketch == sketch.name

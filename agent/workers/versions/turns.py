"""Times kernels' versions inside their model, in turns, at each count of cores and pressure."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from trimfleet.agent.workers.versions.pressure import Neighbour, buffer_for, pinned
from trimfleet.compiler.check.checking import Check
from trimfleet.runtime.native import NativeModel
from trimfleet.runtime.tensors import Array
from trimfleet.runtime.versions import VersionedModel

PRESSURES = (0.0, 0.5, 1.0)
_MOST_ROUNDS = 40
_CLOCK_S = 1e-9

Entrants = Mapping[str, Sequence[int]]
"""The versions to time, by their kernel's symbol. Each list begins with 0."""


def core_counts(threads: int) -> tuple[int, ...]:
    """1, 2, 4 and so on, and `threads` itself."""
    return tuple(sorted({threads, *(2**power for power in range(threads.bit_length()))}))


def lineups(entrants: Entrants) -> list[dict[str, int]]:
    """One for each run that it takes: the n-th has each kernel's n-th entrant, if there is one."""
    runs = max(map(len, entrants.values()))
    return [{s: each[n] for s, each in entrants.items() if n < len(each)} for n in range(runs)]


class VersionTimer:
    """Times a model's calls on the first of the device's `cores`, with a neighbour on the rest."""

    def __init__(
        self, model: NativeModel, check: Check, threads: int, cores: Sequence[int], cache_bytes: int
    ) -> None:
        self.counts, self._cores, self._feeds = core_counts(threads), cores, check.usual
        buffer = buffer_for(cache_bytes)
        self._models = [VersionedModel(model, count) for count in self.counts]
        self._neighbours = [Neighbour(buffer, cores[count:]) for count in self.counts]

    def _run(self, column: int, lineup: Mapping[str, int]) -> dict[str, float]:
        """The mean seconds of a call, by symbol. With ranges, over the usual sizes."""
        model, seconds, weights = self._models[column], defaultdict(list), defaultdict(list)
        model.use(lineup)
        for feed, weight in self._feeds:
            self._neighbours[column].before_run()
            for symbol, took in model.timed_calls(feed):
                seconds[symbol].append(weight * max(took, _CLOCK_S))
                weights[symbol].append(weight)
        return {symbol: sum(each) / sum(weights[symbol]) for symbol, each in seconds.items()}

    def _round(self, runs: Sequence[Mapping[str, int]], first: int) -> dict[str, Array]:
        """Seconds by symbol, and then by run, pressure and count of cores."""
        shape = len(runs), len(PRESSURES), len(self.counts)
        found = defaultdict[str, Array](lambda: np.zeros(shape))
        for column, count in enumerate(self.counts):
            for row, pressure in enumerate(PRESSURES):
                with self._neighbours[column].pressing(pressure), pinned(self._cores[:count]):
                    self._run(column, {})  # The caches settle under this pressure.
                    for number in np.roll(range(len(runs)), -first):
                        for symbol, took in self._run(column, runs[number]).items():
                            found[symbol][number, row, column] = took
        return found

    def turns(self, entrants: Entrants, least_rounds: int, seconds: float) -> dict[str, Array]:
        """The turns of each kernel that ran: by round, entrant, pressure and count of cores.

        Each round begins with another entrant, since going first matters.
        """
        runs, rounds, end = lineups(entrants), list[dict[str, Array]](), time.monotonic() + seconds
        while len(rounds) < least_rounds or (time.monotonic() < end and len(rounds) < _MOST_ROUNDS):
            rounds.append(self._round(runs, len(rounds)))
        return {
            symbol: np.stack([each[symbol][: len(versions)] for each in rounds])
            for symbol, versions in entrants.items()
            if symbol in rounds[0]
        }

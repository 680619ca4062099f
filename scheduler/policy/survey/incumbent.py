"""The kernels that the model has, and the verdicts on those that challenge them inside it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from trimfleet.core.model import Evaluation, Selection
from trimfleet.core.space import Candidate

# Kernels that each gain are kept, unless the whole model is slower with them by more than chance.
_CLEARLY_SLOWER = 1.02


@dataclass(frozen=True)
class Overruling:
    """A candidate that won its trial but lost inside the model, and the one that stays."""

    loser: Candidate
    upheld: Candidate


class Incumbent:
    """The selection that was last judged as a whole model, and the `first` that was.

    `latency_ms` is the first's, times the ratios that were timed in turns since, so the host's
    drift is not in it. `measured_ms` is what the clock last said.
    """

    def __init__(self, selection: Selection, latency_ms: float) -> None:
        self.first = self.selection = selection
        self.latency_ms = self.measured_ms = latency_ms

    def judge(
        self, challenger: Selection, found: Evaluation, has_failed: Callable[[Candidate], bool]
    ) -> list[Overruling]:
        """Takes each of the challenger's kernels that made the model faster. Returns the others.

        Where single calls were not timed, they stand or fall together. A kernel that has failed a
        trial since never stays.
        """
        pairs = list(zip(challenger.candidates, self.selection.candidates, strict=True))
        contested = [
            Overruling(new, old) for new, old in pairs if new != old and not has_failed(old)
        ]
        if found.changes and found.ratio:
            losers = [each for each in contested if found.changes.get(each.loser.workload, 0) > 0]
            without = found.ratio - sum(found.changes[each.loser.workload] for each in losers)
            losers = contested if without > _CLEARLY_SLOWER else losers
        else:
            losers = contested if found.chosen else []
        lost = {each.loser.workload for each in losers}
        self.selection = Selection(
            tuple(old if new.workload in lost else new for new, old in pairs)
        )
        if found.changes:
            self.latency_ms *= 1 + sum(c for w, c in found.changes.items() if w not in lost)
        elif found.ratio is None or math.isinf(self.latency_ms):
            self.latency_ms = found.latency_ms
        elif not found.chosen:
            self.latency_ms *= found.ratio
        self.measured_ms = found.latency_ms
        return losers

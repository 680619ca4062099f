"""Versions of a kernel, which share its weights: what an agent is offered, and what it keeps."""

from msgspec import Struct

from trimfleet.core.space import Candidate
from trimfleet.core.text.units import counted

MOST_VERSIONS, MOST_OFFERED = 8, 64
"""For one workload."""


class VersionOffer(Struct, frozen=True):
    """Candidates to time beside a selection's kernels. A workload keeps `most`, with its own."""

    most: int
    candidates: tuple[Candidate, ...] = ()


class VersionsKept(Struct, frozen=True):
    """What came of an offer.

    Of a model's `kernels`, `with_versions` kept more than their own. `timed` and `kept` count the
    other versions, and `wrong` those that failed a check. `greatest_gain` is the largest share of
    a kernel's time that a kept version saved, at any count of cores and any pressure.
    """

    kernels: int = 0
    with_versions: int = 0
    timed: int = 0
    kept: int = 0
    wrong: int = 0
    greatest_gain: float = 0.0

    def __str__(self) -> str:
        wrong = f"; {self.wrong} failed the check" if self.wrong else ""
        if not self.timed:
            return "none kept: no other candidate could be built for the same packed weights"
        if not self.kept:
            return f"none kept: of {self.timed} timed, none is faster by more than the noise{wrong}"
        return (
            f"kept {counted(self.kept, 'extra version')}, for {self.with_versions} of "
            f"{counted(self.kernels, 'kernel')}; at best, one saves {self.greatest_gain:.0%} of "
            f"its kernel's time{wrong}"
        )

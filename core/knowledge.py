"""What a scheduler has learnt, as its users see it: filters and records."""

from enum import StrEnum, auto

from msgspec import Struct


class FilterMode(StrEnum):
    """Which candidate filter a job uses, if any."""

    ON = auto()
    OFF = auto()
    PUBLISHED = auto()
    """The network, the training and the rule of the Trimmer paper."""


class FilterVersion(Struct, frozen=True):
    """One trained or imported network of the filter.

    Version 0 is the one that ships with trimfleet. `origin` says in words how it was made. The
    newest that was `adopted` is in use. A training that made nothing better is not adopted.
    """

    number: int
    mode: FilterMode
    at: float
    origin: str
    adopted: bool = True


class FilterQuality(Struct, frozen=True):
    """A filter's verdicts on stored trials, each from the trials of its task before it.

    `dropped` is the share of all that it would drop, and `precision` the share of those that were
    cold. `near_best_dropped` is the share that it would drop of those within 5% of their best.
    """

    version: int
    trials: int
    workloads: int
    cold: float
    dropped: float
    precision: float | None = None
    near_best_dropped: float | None = None
    failures_dropped: float | None = None


class Imported(Struct, frozen=True):
    """The outcome of importing records.

    `known` counts those that were there already. `problems` describes the first damaged lines.
    """

    added: int = 0
    known: int = 0
    damaged: int = 0
    problems: tuple[str, ...] = ()

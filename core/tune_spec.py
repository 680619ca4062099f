"""What a tuning job is asked to do, and which such requests make sense."""

from collections.abc import Iterable
from enum import StrEnum, auto

from msgspec import Struct, field
from msgspec.structs import force_setattr, replace

from trimfleet.core.budget import Budget, require_positive
from trimfleet.core.cost import Objective
from trimfleet.core.errors import BadInputError
from trimfleet.core.knowledge import FilterMode
from trimfleet.core.model import Options, Source
from trimfleet.core.precision import Precision
from trimfleet.core.precision_rules import validate_precision
from trimfleet.core.range_rules import validate_sizes
from trimfleet.core.space import PLAIN
from trimfleet.core.text.units import parse_target
from trimfleet.core.trial import Limits
from trimfleet.core.versions import MOST_VERSIONS


class Strategy(StrEnum):
    """How trials are divided among tasks: by their expected gain, or one task after another."""

    SURVEY = auto()
    SEQUENTIAL = auto()


class StopRule(StrEnum):
    """When gains count as ended: once more are unlikely, by the paper's rule too, or never."""

    AUTO = auto()
    PUBLISHED = auto()
    BUDGET = auto()


def _sketch_names(names: Iterable[str]) -> tuple[str, ...]:
    """The distinct names, sorted."""
    if isinstance(names, str):
        raise BadInputError(f"exclude_sketches takes a list of names, such as [{names!r}]")
    return tuple(sorted(set(names)))


class Search(Struct, frozen=True):
    """How a job searches: its tuner, filter, strategy and stopping rule.

    `tuner` may name several, with commas between them, which then race. `retune` ignores known
    trials, and what it measures takes their place. `patience` is the sequential strategy's early
    stop, in trials without a gain, and `plateau` that of a job which competes, in intervals. For
    both, 0 means the default.

    No candidate of a sketch in `exclude_sketches` is tried or delivered, whoever measured it. The
    model keeps up to `versions` kernels for each workload, for a server to choose between.
    """

    tuner: str = "auto"
    filter: FilterMode = FilterMode.ON
    retune: bool = False
    strategy: Strategy = Strategy.SURVEY
    stop: StopRule = StopRule.AUTO
    patience: int = 0
    plateau: int = 0
    exclude_sketches: tuple[str, ...] = ()
    versions: int = 1

    def __post_init__(self) -> None:
        # Sorted, so that the same names in another order resume the same job.
        force_setattr(self, "exclude_sketches", _sketch_names(self.exclude_sketches))

    def excluding(self, sketches: Iterable[str]) -> "Search":
        """The same search, without these sketches either."""
        names = _sketch_names(self.exclude_sketches + _sketch_names(sketches))
        return replace(self, exclude_sketches=names)

    @property
    def tuners(self) -> list[str]:
        return list(dict.fromkeys(name.strip() for name in self.tuner.split(",")))


def validate_versions(versions: int, target: str) -> None:
    if type(versions) is not int or not 1 <= versions <= MOST_VERSIONS:
        raise BadInputError(
            f"versions is a whole number from 1 to {MOST_VERSIONS}, not {versions!r}"
        )
    if versions > 1 and target != "cpu":
        raise BadInputError("--versions is for CPUs. Leave it out with --target cuda.")


class TuneSpec(Struct, frozen=True):
    """A request to tune one model. `threads` 0 means all that the device has."""

    source: Source
    budget: Budget = field(default_factory=Budget)
    threads: int = 0
    seed: int = 0
    limits: Limits = field(default_factory=Limits)
    objective: Objective = Objective.LATENCY
    options: Options = field(default_factory=Options)
    search: Search = field(default_factory=Search)
    priority: float = 1.0

    @property
    def blobs(self) -> tuple[str, ...]:
        return self.source.blobs

    def _validate_search(self) -> None:
        search, sequential = self.search, self.search.strategy == Strategy.SEQUENTIAL
        if search.stop == StopRule.BUDGET and self.budget.limits == Budget():
            raise BadInputError("--stop budget needs --time, --trials, --energy or --money")
        if search.stop == StopRule.BUDGET and sequential and self.budget.trials is None:
            raise BadInputError("--strategy sequential with --stop budget needs --trials to divide")
        if search.patience and not sequential:
            raise BadInputError("--patience is for --strategy sequential. Add that, or drop it.")
        if PLAIN in search.exclude_sketches:
            raise BadInputError(
                f"the sketch {PLAIN!r} cannot be excluded: a task falls back to it when no other "
                "sketch is left"
            )
        surveyed = {
            "--stop published": search.stop == StopRule.PUBLISHED,
            "--inferences": self.budget.inferences,
            "--plateau": search.plateau,
        }
        for flag, given in surveyed.items():
            if given and sequential:
                raise BadInputError(
                    f"{flag} needs epochs, which --strategy sequential lacks. Drop one of the two."
                )

    def validate(self) -> None:
        self._validate_search()
        if parse_target(self.options.target) != self.options.target:
            raise BadInputError(f"write the target as {parse_target(self.options.target)!r}")
        if self.options.target != "cpu" and self.threads > 1:
            raise BadInputError("--threads is for CPUs. Leave it out with --target cuda.")
        options = replace(self.options, precision=Precision(self.options.precision))
        validate_precision(options, calibrated=bool(self.source.calibration))
        validate_versions(self.search.versions, self.options.target)
        self.budget.validate()
        limits = self.limits
        require_positive(
            priority=self.priority, timeout_s=limits.timeout_s, memory_bytes=limits.memory_bytes
        )
        counts = {
            "threads": self.threads,
            "patience": self.search.patience,
            "plateau": self.search.plateau,
        }
        for name, count in counts.items():
            if count < 0:
                raise BadInputError(f"{name} cannot be negative")
        validate_sizes(self.source, self.options)

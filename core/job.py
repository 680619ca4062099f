"""A job as its owner sees it."""

from enum import StrEnum, auto

from msgspec import Struct, field

from trimfleet.core.cost import Usage
from trimfleet.core.errors import BadInputError
from trimfleet.core.forecast import Forecast
from trimfleet.core.model import Evaluation
from trimfleet.core.precision import Narrowing, Offer
from trimfleet.core.ranking import Form
from trimfleet.core.serving import Colocated, ColocateSpec, Throttled, ThrottleSpec
from trimfleet.core.space import SketchFailure
from trimfleet.core.teams import team_or_own
from trimfleet.core.tune_spec import TuneSpec


class JobState(StrEnum):
    RUNNING = auto()
    PAUSED = auto()
    DONE = auto()
    FAILED = auto()
    CANCELLED = auto()


class StopReason(StrEnum):
    """Why a job stopped tuning."""

    TIME = auto()
    TRIALS = auto()
    GOAL = auto()
    CONVERGED = auto()
    NOTHING_TO_TUNE = auto()
    INTERRUPTED = auto()
    ENERGY = auto()
    MONEY = auto()
    BREAK_EVEN = auto()
    PUBLISHED_RULE = auto()
    PLATEAU = auto()
    OUTRACED = auto()
    UNFINISHED = auto()
    """The best model so far, of a job that went on."""


class Selector(Struct, frozen=True):
    """Which devices may do a job: those of the class, if given, on agents with all the labels."""

    device_class: str = ""
    labels: dict[str, str] = {}

    def __str__(self) -> str:
        labels = ", ".join(f"{key}={value}" for key, value in self.labels.items())
        wanted = (self.device_class and f"class {self.device_class}", labels and f"labels {labels}")
        return " and ".join(filter(None, wanted))


class Filtering(Struct, frozen=True):
    """What the candidate filter has done in a job.

    `audited` counts the candidates that it would have dropped, but that were measured to check it;
    `audited_cold` of them turned out cold. `cpu_s` is the part of the job's CPU time that went into
    filtering and training.
    """

    dropped: int = 0
    audited: int = 0
    audited_cold: int = 0
    stepped_back: bool = False
    cpu_s: float = 0.0

    def __add__(self, later: "Filtering") -> "Filtering":
        return Filtering(
            dropped=self.dropped + later.dropped,
            audited=self.audited + later.audited,
            audited_cold=self.audited_cold + later.audited_cold,
            stepped_back=later.stepped_back,
            cpu_s=self.cpu_s + later.cpu_s,
        )


class Progress(Struct):
    """How far a tuning job has come.

    `first_ms` is the model before tuning, and `latency_ms` that times the gains which were measured
    in turns since. `measuring_s` is the CPU time of the epochs' measurements of the whole model.

    The others are by workload. `dropped` has the filter's count. `overruled` has the key of a
    candidate that won its trial but lost inside the model, and `upheld` the other one's.
    """

    tasks: int = 0
    active_tasks: int = 0
    epoch: int = 0
    outcomes: dict[str, int] = {}
    first_ms: float | None = None
    latency_ms: float | None = None
    filtering: Filtering = Filtering()
    measuring_s: float = 0.0
    form: Form = Form()
    dropped: dict[str, int] = {}
    overruled: dict[str, str] = {}
    upheld: dict[str, str] = {}

    @property
    def trials(self) -> int:
        return sum(self.outcomes.values())


class Narrowed(Struct, frozen=True):
    """What a job made of its `precision`: the offer that it took, as far as it was widened since.

    Without an `offer` the model keeps its own types. `notes` say how `auto` chose.
    """

    offer: Offer | None = None
    notes: tuple[str, ...] = ()

    @property
    def narrowing(self) -> Narrowing:
        return self.offer.narrowing if self.offer else Narrowing()


class Result(Struct, frozen=True):
    """What a tuning job delivered, and why it stopped.

    `untuned` tasks were never measured; `fallbacks` had no candidate that worked. `payback` counts
    the inferences that save, against ONNX Runtime, the time that the job took. It is None unless
    the model was clearly faster.
    """

    evaluation: Evaluation
    stop_reason: StopReason
    threads: int
    untuned: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ()
    plain_operators: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    payback: int | None = None
    sketch_failures: tuple[SketchFailure, ...] = ()


class Failure(Struct, frozen=True):
    """Why a job failed. `reason` is that of a `TrimfleetError`."""

    reason: str
    message: str


Spec = TuneSpec | ThrottleSpec | ColocateSpec


def _one_of(*kinds: Spec | None) -> Spec:
    if not any(kinds):
        raise BadInputError("the job has no kind that is known here. Set `tune`, or upgrade.")
    return next(filter(None, kinds))


class Job(Struct):
    """One piece of work for the fleet: tuning a model, throttling one, or colocating several.

    One of `tune`, `throttle` and `colocate` is set, and has its outcome in `result`, `throttled` or
    `colocated`. `activity` says in words what the job is doing or waiting for. `group` is shared by
    the jobs of one submission. `pausing` holds until a pause takes effect. A `racing` job is one of
    several in its group that tune one model, each with its own tuner. `analysis` is the digest of a
    blob with its tasks, once the model is imported. `narrowed` is set before that, if the job may
    narrow the model's layers.
    """

    id: str
    name: str
    tune: TuneSpec | None = None
    created_at: float = 0.0
    owner: str = ""
    group: str = ""
    selector: Selector = field(default_factory=Selector)
    state: JobState = JobState.RUNNING
    pausing: bool = False
    activity: str = ""
    device_class: str = ""
    progress: Progress = field(default_factory=Progress)
    usage: Usage = field(default_factory=Usage)
    result: Result | None = None
    failure: Failure | None = None
    racing: bool = False
    analysis: str = ""
    forecast: Forecast | None = None
    throttle: ThrottleSpec | None = None
    throttled: Throttled | None = None
    colocate: ColocateSpec | None = None
    colocated: Colocated | None = None
    narrowed: Narrowed | None = None
    team: str = ""
    """The one in the submitter's certificate, if that names any."""
    tags: dict[str, str] = {}
    """They describe the job, for totals of usage. Unlike labels, they select no agents."""
    currency: str = ""
    """Of all its money: the site's when it was submitted. Empty in a job stored by 0.1.0."""
    pause_reason: str = ""
    """Why the scheduler pauses or has paused it, as when its team's quota ran out."""

    @property
    def team_or_own(self) -> str:
        return team_or_own(self.team, self.owner)

    @property
    def spec(self) -> Spec:
        return _one_of(self.tune, self.throttle, self.colocate)

    @property
    def tuning(self) -> TuneSpec:
        """The `TuneSpec`, for code that only a tuning job should reach."""
        if self.tune is None:
            raise BadInputError(f"job {self.id} does not tune a model")
        return self.tune

    @property
    def race(self) -> str:
        """A key that the jobs of one race share. It is empty for a job that is in none."""
        return f"{self.group} {self.selector} {self.name}" if self.racing else ""

    @property
    def title(self) -> str:
        return f"{self.name} ({self.tuning.search.tuner})" if self.racing else self.name


class Member(Struct, frozen=True):
    """One model of a submission."""

    name: str
    tune: TuneSpec
    labels: dict[str, str] = {}
    tags: dict[str, str] = {}


class Submission(Struct, frozen=True):
    """A request for one or more jobs.

    It gives a job for each model and tuner on each of `device_classes`, or with `every_class` on
    each class that is connected. All of them are one group, and share the limits of the budget. To
    `throttle` or `colocate` is one job.
    """

    request_id: str
    name: str
    tune: TuneSpec | None = None
    resume: bool = False
    labels: dict[str, str] = {}
    device_classes: tuple[str, ...] = ()
    every_class: bool = False
    spent_s: float = 0.0
    others: tuple[Member, ...] = ()
    throttle: ThrottleSpec | None = None
    colocate: ColocateSpec | None = None
    tags: dict[str, str] = {}

    @property
    def spec(self) -> Spec:
        return _one_of(self.tune, self.throttle, self.colocate)

    @property
    def members(self) -> tuple[Member, ...]:
        if not self.tune:
            return ()
        return (Member(self.name, self.tune, self.labels, self.tags), *self.others)

    def tags_for(self, name: str) -> dict[str, str]:
        """Those of the model with that name."""
        return next((each.tags for each in self.others if each.name == name), self.tags)


class Event(Struct, frozen=True):
    """A step in a job's history. `number` counts from 1 within the job."""

    number: int
    at: float
    kind: str
    message: str
    figures: dict[str, float] = {}

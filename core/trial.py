"""One candidate's way out to an agent, and what comes back."""

from enum import StrEnum, auto

from msgspec import Struct, field

from trimfleet.core.cost import Cost, Objective, Payer
from trimfleet.core.space import Candidate

THROTTLED, SHARED = "throttled", "shared"
"""A trial's flags."""


class Outcome(StrEnum):
    """How a trial ended. `INVALID` means that the sketch declined the knobs' values."""

    OK = auto()
    INVALID = auto()
    COMPILE_ERROR = auto()
    RUNTIME_ERROR = auto()
    TIMEOUT = auto()
    OUT_OF_MEMORY = auto()
    WRONG_RESULT = auto()


class Purpose(StrEnum):
    """Why a measurement was taken."""

    SCREEN = auto()
    """A first short timing, enough to dismiss a clearly slow candidate."""
    CONFIRM = auto()
    """The longer timing of a candidate that passed the screen."""
    ENERGY = auto()
    """Windows long enough for a meter, for an objective that needs one."""


class Limits(Struct, frozen=True):
    """The time and memory that a candidate may take.

    They apply to its build and to its run, each by itself; never to waiting.
    """

    timeout_s: float = 30.0
    memory_bytes: int = 4 * 2**30


class Conditions(Struct, frozen=True):
    """How a candidate is timed.

    Weights rotate through `footprint_bytes` of copies, to be as cold as inside the model.
    """

    threads: int
    footprint_bytes: int = 0
    objective: Objective = Objective.LATENCY


class Attempt(Struct, frozen=True):
    """A request to measure. `rival` is the task's best so far, to be timed in turns with it."""

    id: str
    candidate: Candidate
    definition: bytes
    conditions: Conditions
    limits: Limits = field(default_factory=Limits)
    rival: Candidate | None = None
    payer: Payer | None = None


class Measurement(Struct, frozen=True):
    """One timing of a candidate.

    `ratio` is the median over rounds of the candidate's time divided by the rival's. `energy_ratio`
    is the like for `energy_uj`, the measured energy of one call.
    """

    purpose: Purpose
    latency_us: float
    runs: int
    ratio: float | None = None
    energy_uj: float | None = None
    energy_ratio: float | None = None


class Calibration(Struct, frozen=True):
    """A fixed kernel's median time, and its interquartile range as a share of that."""

    latency_us: float
    noise: float


class Trial(Struct, frozen=True):
    """The result of an attempt: a candidate's outcome, measurements and cost.

    `resources` are what a GPU kernel needs. `flags` name what may have disturbed the
    trial: "throttled" by heat or the power brake, or "shared" with another process.
    """

    candidate: Candidate
    outcome: Outcome
    conditions: Conditions
    limits: Limits
    agent: str = ""
    error: str = ""
    measurements: tuple[Measurement, ...] = ()
    rival: Candidate | None = None
    cost: Cost = Cost()
    resources: dict[str, int] = {}
    flags: tuple[str, ...] = ()

    @property
    def latency_us(self) -> float | None:
        return self.measurements[-1].latency_us if self.measurements else None

    @property
    def is_doubtful(self) -> bool:
        """Whether its flags may have changed what it says.

        A task's first timing is compared with nothing, and only sets the scale of the later ones.
        """
        return bool(self.flags) and (self.rival is not None or self.outcome is not Outcome.OK)

    def holds_under(self, limits: Limits, objective: Objective = Objective.LATENCY) -> bool:
        """Whether a job with these limits and this objective can reuse the trial.

        A failure says nothing about higher limits, nor a success about another objective. A
        candidate that no agent answered for may have had bad luck, and so may a doubtful one.
        """
        if self.is_doubtful:
            return False
        if self.outcome is Outcome.OK:
            return self.conditions.objective is objective
        if self.outcome is Outcome.TIMEOUT:
            return limits.timeout_s <= self.limits.timeout_s
        if self.outcome is Outcome.INVALID:
            return True
        # The limit on memory is also that on files, where it shows as any kind of error.
        return bool(self.agent) and limits.memory_bytes <= self.limits.memory_bytes

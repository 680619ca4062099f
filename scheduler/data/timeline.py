"""What a running job tells its observers. Forecasts are made from these events."""

from dataclasses import dataclass
from typing import Protocol

from trimfleet.core.forecast import Bottleneck
from trimfleet.core.job import Job, StopReason
from trimfleet.core.model import Analysis
from trimfleet.core.trial import Trial


@dataclass(frozen=True)
class ClassChosen:
    """The job has been given a device class."""


@dataclass(frozen=True)
class ModelChecked:
    """The model has passed its first check, and trials may begin."""


@dataclass(frozen=True)
class PhaseBegan:
    name: str


@dataclass(frozen=True)
class PhaseEnded:
    name: str


@dataclass(frozen=True)
class SchedulerBusy:
    """The scheduler worked on the job, while the job's devices waited."""

    part: Bottleneck
    seconds: float


@dataclass(frozen=True)
class DeviceBusy:
    """A device worked on the job since its last answer. `trial` is None if that gave no result."""

    agent: str
    seconds: float
    trial: Trial | None


@dataclass(frozen=True)
class Left:
    """The job needs no more devices, for whatever reason."""


@dataclass(frozen=True)
class ModelImported:
    """The model's tasks are known.

    Unless the model had to be `uploaded`, the agent had it cached. `members` counts the jobs that
    share its budget.
    """

    analysis: Analysis
    uploaded: bool
    members: int


@dataclass(frozen=True)
class ModelDelivered:
    """The job has delivered its model."""

    reason: StopReason


TimelineEvent = (
    ClassChosen | ModelChecked | PhaseBegan | PhaseEnded | SchedulerBusy | DeviceBusy | Left
)
Milestone = ModelImported | ModelDelivered


class Observer(Protocol):
    """Something that follows a job's timeline."""

    def see(self, job: Job, event: TimelineEvent) -> None:
        """Hears of an event. It must be quick, since some events come with every trial."""

    async def reach(self, job: Job, milestone: Milestone) -> None:
        """Hears of a milestone. It may use the store, and the job waits for it."""

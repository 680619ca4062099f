"""What an agent and its fork server say to each other: one JSON line for each message."""

from enum import StrEnum, auto

from msgspec import Raw, Struct

from trimfleet.agent.workers.steps import AnyStep, Serve
from trimfleet.core.trial import Limits

SIGN_OF_LIFE_S = 1.0
"""A fork server that has work says something this often."""


class Start(Struct, frozen=True, tag=True):
    """A request to perform a step. `uuid` names the GPU that the step runs on, if any."""

    id: int
    step: AnyStep
    cores: tuple[int, ...]
    limits: Limits
    uuid: str = ""

    @property
    def owns_cores(self) -> bool:
        return self.step.timed and not self.uuid

    @property
    def held(self) -> bool:
        return isinstance(self.step, Serve) and self.step.held


class Cancel(Struct, frozen=True, tag=True):
    """A request to drop the step whose `Start` had this id. That still gets its one reply."""

    id: int


class Ending(StrEnum):
    """How a step ended."""

    DONE = auto()
    REFUSED = auto()
    """A `TrimfleetError`, whose reason is in the reply."""
    INVALID = auto()
    WRONG = auto()
    FAILED = auto()
    """Any other exception, or a crash."""
    TIMEOUT = auto()
    OUT_OF_MEMORY = auto()
    KILLED = auto()
    """Within its limits, it was killed or refused memory by the system."""
    LOST_FOLDER = auto()
    """It failed, and its scratch folder had been deleted under it."""


class Reply(Struct):
    """The fork server's answer to a `Start`.

    `cpu_s` includes the fork server's time since its last reply.

    `rested_s` is how long its child had held a GPU, idle, since the step before. Id 0 ends the
    server's start-up, and -1 is a mere sign of life. `made` is the digest of the step's `RESULT`,
    as the child wrote it. `gpus_held` has a GPU's UUID for each child that is now on one, and the
    server speaks whenever that changes.
    """

    id: int
    ending: Ending
    value: Raw = Raw(b"null")
    reason: str = ""
    message: str = ""
    cpu_s: float = 0.0
    wall_s: float = 0.0
    ended_at: float = 0.0
    rested_s: float = 0.0
    made: str = ""
    gpus_held: tuple[str, ...] = ()

"""The audit log: who did what."""

from enum import StrEnum, auto

from msgspec import Struct


class Action(StrEnum):
    """What an entry records. Entries hold it as text, since a newer scheduler may know more."""

    SUBMIT = auto()
    DOWNLOAD = auto()
    PAUSE = auto()
    RESUME = auto()
    CANCEL = auto()
    DELETE = auto()
    DRAIN = auto()
    IMPORT = auto()
    PRUNE = auto()
    TRAIN = auto()
    REFUSED = auto()
    """A user asked for another team's job."""


class AuditEntry(Struct, frozen=True):
    """One thing that someone did, such as the `action` "delete".

    `team` is the user's, and empty for an admin. `job` is the id of the job that it was done to,
    if any, and `job_team` that job's team.
    """

    at: float
    user: str
    team: str
    action: str
    job: str = ""
    job_team: str = ""
    detail: str = ""

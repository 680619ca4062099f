"""The audit log: who did what."""

from msgspec import Struct


class AuditEntry(Struct, frozen=True):
    """One thing that someone did, such as the `action` "delete".

    `team` is the user's. `job` is the id of the job that it was done to, if any, and `job_team`
    that job's team.
    """

    at: float
    user: str
    team: str
    action: str
    job: str = ""
    job_team: str = ""
    detail: str = ""

"""The rule of each of the scheduler's RPCs. An RPC that has none is refused."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from trimfleet.core.audit import Action
from trimfleet.core.text.units import counted
from trimfleet.transport.identity import Role


class Scope(Enum):
    """What an RPC's answer is limited to, for a user of a site that has teams."""

    SITE = auto()
    """Nothing: the answer is of the whole site, and names no job."""
    JOB = auto()
    """The job in the request's `id`. The handler is not called unless the caller may see it."""
    NAMED_JOB = auto()
    """Likewise for the request's `job`, an id or a name. The handler always gets an id."""
    TEAMS = auto()
    """The caller's teams. The handler filters by `Teams.visible_to`."""
    BLOBS = auto()
    """The blobs that the caller may use. The handler asks `GuardedBlobService`."""


class About(Enum):
    """Which jobs an audited call is recorded for, with one entry each."""

    SCOPE = auto()
    """The job of the rule's scope, if it has one."""
    NEW_JOBS = auto()
    """The response's `jobs`."""
    BLOB = auto()
    """Each team's newest job that has the request's `digest`."""


@dataclass(frozen=True)
class Audited:
    """What the audit log keeps of a call that succeeds.

    `detail` gets the request and the (first) response. `when` gets the request.
    """

    action: Action
    detail: Callable[[Any, Any], str] = lambda *_: ""
    about: About = About.SCOPE
    when: Callable[[Any], bool] = lambda _: True


@dataclass(frozen=True)
class Rule:
    """Who may call an RPC, what it is limited to, and what is audited of it."""

    roles: tuple[Role, ...]
    scope: Scope
    audit: Audited | None = None


def _download(what: str) -> Audited:
    return Audited(Action.DOWNLOAD, lambda *_: what)


_BLOB = Audited(Action.DOWNLOAD, lambda request, _: f"blob {request.digest}", About.BLOB)
_SUBMISSION = Audited(Action.SUBMIT, about=About.NEW_JOBS)
_DRAINING = Audited(
    Action.DRAIN, lambda request, done: done.agent.name + (", undone" if request.undo else "")
)
_RECORDS = Audited(Action.IMPORT, lambda _, done: counted(done.imported.added, "record"))
_PRUNING = Audited(
    Action.PRUNE, lambda _, done: counted(done.trials, "trial"), when=lambda r: not r.dry_run
)
_TRAINING = Audited(Action.TRAIN, lambda _, done: f"filter {done.version.number}")
_FILTER = Audited(Action.IMPORT, lambda _, done: f"filter {done.version.number}")

_USERS, _ADMINS = (Role.USER, Role.ADMIN), (Role.ADMIN,)

RULES = {
    # BlobService
    "HasBlob": Rule(_USERS, Scope.BLOBS),
    "PutBlob": Rule(_USERS, Scope.BLOBS),
    "GetBlob": Rule(_USERS, Scope.BLOBS, _BLOB),
    # SchedulerService
    "SubmitJob": Rule(_USERS, Scope.BLOBS, _SUBMISSION),
    "GetJob": Rule(_USERS, Scope.JOB),
    "ListJobs": Rule(_USERS, Scope.TEAMS),
    "WatchJob": Rule(_USERS, Scope.JOB),
    "PauseJob": Rule(_USERS, Scope.JOB, Audited(Action.PAUSE)),
    "ResumeJob": Rule(_USERS, Scope.JOB, Audited(Action.RESUME)),
    "CancelJob": Rule(_USERS, Scope.JOB, Audited(Action.CANCEL)),
    "DeleteJob": Rule(_USERS, Scope.JOB),  # The store audits it in the same transaction.
    "DownloadResult": Rule(_USERS, Scope.JOB, _download("model")),
    "ListRanking": Rule(_USERS, Scope.TEAMS),
    "MeasureModel": Rule(_USERS, Scope.BLOBS),
    "ListAgents": Rule(_USERS, Scope.SITE),
    "DrainAgent": Rule(_ADMINS, Scope.SITE, _DRAINING),
    "RegisterAgent": Rule((Role.AGENT, Role.ADMIN), Scope.SITE),
    # HistoryService
    "ListUsage": Rule(_USERS, Scope.TEAMS),
    "ExportTrials": Rule(_USERS, Scope.NAMED_JOB, _download("trials")),
    "ExplainTask": Rule(_USERS, Scope.NAMED_JOB),
    "RepeatTrial": Rule(_USERS, Scope.NAMED_JOB),
    "RetimeModel": Rule(_USERS, Scope.NAMED_JOB),
    "ExportReport": Rule(_USERS, Scope.NAMED_JOB, _download("report")),
    "ListAudit": Rule(_USERS, Scope.TEAMS),
    # KnowledgeService
    "ExportRecords": Rule(_USERS, Scope.TEAMS, _download("records")),
    "ImportRecords": Rule(_ADMINS, Scope.SITE, _RECORDS),
    "PruneRecords": Rule(_ADMINS, Scope.SITE, _PRUNING),
    "ListFilters": Rule(_USERS, Scope.SITE),
    "TrainFilter": Rule(_ADMINS, Scope.SITE, _TRAINING),
    "EvaluateFilter": Rule(_USERS, Scope.TEAMS),
    "ExportFilter": Rule(_USERS, Scope.SITE, _download("filter")),
    "ImportFilter": Rule(_ADMINS, Scope.SITE, _FILTER),
    # SiteService
    "ListPools": Rule(_USERS, Scope.SITE),
    "ListQuotas": Rule(_USERS, Scope.TEAMS),
    "AnalyzeModel": Rule(_USERS, Scope.BLOBS),
    "PlanJobs": Rule(_USERS, Scope.BLOBS),
}

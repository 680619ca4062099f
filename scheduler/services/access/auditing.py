"""Writes the audit log's entries for calls, and deletes the old ones."""

import asyncio
import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import structlog

from trimfleet.core.audit import Action, AuditEntry
from trimfleet.core.errors import TrimfleetError
from trimfleet.core.job import Job
from trimfleet.core.teams import team_or_own
from trimfleet.scheduler.data.teams import audit_entry
from trimfleet.scheduler.services.access.rules import About, Audited
from trimfleet.scheduler.store import Store
from trimfleet.transport.identity import Identity

_HOUR_S, _REFUSALS_AN_HOUR = 3600, 20

log = structlog.get_logger()


@dataclass(frozen=True)
class AdmittedCall:
    """An RPC that its rule has let in. It has a `job` if that rule is scoped by one."""

    caller: Identity
    request: Any
    job: Job | None


class Auditor:
    """Turns calls into entries of the store's audit log."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._hour = 0
        self._refused: dict[tuple[str, str], set[str]] = defaultdict(set)

    async def _jobs(
        self, audit: Audited, call: AdmittedCall, response: Any
    ) -> list[tuple[str, str]]:
        """The id and the team of each job that the call was about."""
        if audit.about is About.NEW_JOBS:
            return [(job.id, team_or_own(job.team, job.owner)) for job in response.jobs]
        if audit.about is About.BLOB:
            visible = self._store.teams.visible_to(call.caller)
            return await self._store.job_blobs.newest_of_each_team(call.request.digest, visible)
        return [(call.job.id, call.job.team_or_own)] if call.job else []

    async def record(self, audit: Audited, call: AdmittedCall, response: Any) -> None:
        """Raises if a download cannot be recorded, so that its data does not leave.

        A change has been made by now, and its caller must hear that. Its entry goes to the
        scheduler's own log instead.
        """
        if not audit.when(call.request):
            return
        detail = audit.detail(call.request, response)
        jobs = await self._jobs(audit, call, response) or [("", "")]
        entries = [audit_entry(call.caller, audit.action, *job, detail=detail) for job in jobs]
        if audit.action is Action.DOWNLOAD:
            await self._store.audit.add(*entries)
        else:
            await self._add_or_log(entries)

    async def _add_or_log(self, entries: list[AuditEntry]) -> None:
        try:
            await self._store.audit.add(*entries)
        except TrimfleetError as error:
            log.error("not in the audit log", entries=entries, error=str(error))

    async def record_refusal(self, caller: Identity, job: Job, method: str) -> None:
        """Within an hour, each job counts once for a caller, and only the first few jobs do."""
        if (hour := int(time.time() // _HOUR_S)) != self._hour:
            self._hour = hour
            self._refused.clear()
        tried = self._refused[caller.team, caller.name]
        if job.id not in tried and len(tried) < _REFUSALS_AN_HOUR:
            tried.add(job.id)
            entry = audit_entry(caller, Action.REFUSED, job.id, job.team_or_own, detail=method)
            await self._add_or_log([entry])


async def keep_audit_pruned(store: Store, keep_s: float) -> None:
    """Deletes the entries that are older than `keep_s`, every hour."""
    while True:
        with contextlib.suppress(TrimfleetError):  # The next hour tries again.
            await store.audit.prune(time.time() - keep_s)
        await asyncio.sleep(_HOUR_S)

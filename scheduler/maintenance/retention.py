"""Deletes ended jobs: when asked to, and at the age that the config sets."""

import asyncio
import time
from collections.abc import Sequence

import structlog

from trimfleet.core.audit import Action, AuditEntry
from trimfleet.core.errors import NotFoundError, TrimfleetError, WrongStateError
from trimfleet.core.job import Job
from trimfleet.scheduler.data.teams import audit_entry
from trimfleet.scheduler.maintenance.sweeping import Sweeper
from trimfleet.scheduler.store import UNFINISHED, Store
from trimfleet.transport.identity import Identity

_JOBS_AT_ONCE = 50
_SOONEST_S, _LATEST_S = 1.0, 3600.0
_BY_AGE = "(scheduler)"
"""Who the audit log says has deleted an old job. No certificate can have this name."""

log = structlog.get_logger()


class Retention:
    """Deletes jobs with their files, and says so in the audit log."""

    def __init__(self, store: Store, sweeper: Sweeper) -> None:
        self._store, self._sweeper = store, sweeper

    async def _delete(self, jobs: Sequence[Job], entries: Sequence[AuditEntry]) -> list[Job]:
        digests = await self._store.delete(entries)
        deleted = [job for job in jobs if job.id in digests]
        try:
            await self._sweeper.clear_away(deleted, set[str]().union(*digests.values()))
        except (OSError, TrimfleetError) as error:
            log.warning("a deleted job's files are left for the next sweep", error=str(error))
        return deleted

    async def delete(self, job_id: str, caller: Identity) -> Job:
        """Returns the job as it was."""
        job = await self._store.job(job_id)
        self._store.teams.require_may_change(caller, job)
        if job.state in UNFINISHED:
            raise WrongStateError(
                f"job {job_id} is {job.state}, and only an ended job can be deleted. End it first "
                f"with `trimfleet cancel {job_id}`."
            )
        entry = audit_entry(caller, Action.DELETE, job.id, job.team_or_own, detail=job.name)
        # Shielded: a caller that hangs up must not leave the files behind.
        if not await asyncio.shield(self._delete([job], [entry])):
            raise NotFoundError(f"there is no job {job_id!r}")
        return job

    async def delete_ended_before(self, moment: float) -> None:
        after = 0
        while True:
            jobs, after = await self._store.ended_before(moment, _JOBS_AT_ONCE, after)
            if not after:
                return
            now, action = time.time(), Action.DELETE.value
            entries = [
                AuditEntry(now, _BY_AGE, "", action, j.id, j.team_or_own, f"{j.name}, for its age")
                for j in jobs
            ]
            if deleted := await self._delete(jobs, entries):
                log.info("deleted old jobs", jobs=len(deleted))

    async def keep_deleting(self, keep_s: float) -> None:
        """Deletes each job once it has ended `keep_s` ago, at most a tenth of that late."""
        while True:
            try:
                await self.delete_ended_before(time.time() - keep_s)
            except TrimfleetError as error:
                log.warning("old jobs were not deleted", error=str(error))
            await asyncio.sleep(min(max(keep_s / 10, _SOONEST_S), _LATEST_S))

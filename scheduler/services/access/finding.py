"""Finds the job that a request names, among those that its caller may see."""

import contextlib

from trimfleet.core.errors import BadInputError, NotFoundError
from trimfleet.core.job import Job, JobState
from trimfleet.scheduler.services.access.auditing import Auditor
from trimfleet.scheduler.store import Store
from trimfleet.transport.identity import Identity

_HINTED = 5


class JobFinder:
    """Looks jobs up for callers. Another team's job gives the same error as an unknown one."""

    def __init__(self, store: Store, auditor: Auditor) -> None:
        self._store, self._teams, self._auditor = store, store.teams, auditor

    def _limit(self, caller: Identity) -> str:
        """A sentence that says what the caller cannot see, if there is any such thing."""
        if self._teams.visible_to(caller) is None:
            return ""
        if caller.team:
            return f" You see only the jobs of the team {caller.team}."
        return " Your certificate names no team, so you see only your own jobs."

    async def with_id(self, job_id: str, caller: Identity, method: str) -> Job:
        if self._teams.visible_to(caller) is None:
            return await self._store.job(job_id)
        with contextlib.suppress(NotFoundError):
            job = await self._store.job(job_id)
            if self._teams.may_see(caller, job):
                return job
            await self._auditor.record_refusal(caller, job, method)
        raise NotFoundError(
            f"there is no job {job_id!r}.{self._limit(caller)} `trimfleet jobs` lists them."
        )

    async def with_id_or_name(self, wanted: str, caller: Identity, method: str) -> Job:
        """A name is one of the caller's own, and must leave no doubt which job it means."""
        with contextlib.suppress(NotFoundError):
            return await self.with_id(wanted, caller, method)
        visible = self._teams.visible_to(caller)
        if job := await self._store.newest_named(caller.name, wanted, visible):
            alike = [
                each
                for each in await self._store.group(job.group)
                if wanted in (each.name, each.title)
                and each.state is not JobState.FAILED
                and self._teams.may_see(caller, each)
            ]
            if len(alike) > 1:
                listed = ", ".join(f"{j.id} ({j.title} on {j.device_class})" for j in alike)
                raise BadInputError(
                    f"several jobs are named {wanted!r}. Give one of their ids: {listed}"
                )
            return job
        newest, _ = await self._store.page(_HINTED, None, teams=visible)
        listed = ", ".join(f"{each.id} ({each.title})" for each in newest)
        hint = f"The newest: {listed}" if listed else "Check --scheduler or --state."
        raise NotFoundError(
            f"no job has the id {wanted!r}, and none of your own has that name."
            f"{self._limit(caller)} {hint}"
        )

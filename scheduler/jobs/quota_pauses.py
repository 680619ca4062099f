"""Pauses the running jobs of a team whose quota has run out."""

import asyncio
import contextlib

from trimfleet.core.errors import TrimfleetError
from trimfleet.scheduler.jobs.manager import Jobs
from trimfleet.scheduler.quotas.quotas import Quotas

_LOOK_EVERY_S = 1.0


async def _pause_those_over(jobs: Jobs, quotas: Quotas) -> None:
    going_on = [job for job in jobs.running() if not job.pausing]
    spent = {team: await quotas.why_spent(team) for team in {job.team_or_own for job in going_on}}
    for job in going_on:
        if reason := spent[job.team_or_own] or quotas.why_uncounted(job):
            await jobs.pause_because(job.id, reason)


async def keep_to_quotas(jobs: Jobs, quotas: Quotas) -> None:
    while True:
        with contextlib.suppress(TrimfleetError):  # While the store fails, no job gets far either.
            await _pause_those_over(jobs, quotas)
        await asyncio.sleep(_LOOK_EVERY_S)

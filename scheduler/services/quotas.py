"""The quotas that `trimfleet quota` shows."""

import time

from trimfleet.core.errors import WrongStateError
from trimfleet.core.history import Grouping
from trimfleet.core.quota import Quota
from trimfleet.core.teams import team_or_own
from trimfleet.scheduler.jobs.manager import Jobs
from trimfleet.scheduler.policy.periods import period_around
from trimfleet.scheduler.quotas.quotas import Quotas
from trimfleet.scheduler.store import Store
from trimfleet.transport.identity import Identity, Role


class QuotaList:
    """The teams that a caller may ask about, and the quota of each."""

    def __init__(self, store: Store, jobs: Jobs, quotas: Quotas) -> None:
        self._store, self._jobs, self._quotas = store, jobs, quotas

    async def teams_for(self, caller: Identity) -> list[str]:
        """A user's own. For an admin, each that is configured, runs a job or did this month."""
        if not self._store.teams.in_use:
            raise WrongStateError(
                "this scheduler has no teams, and so no quotas. See `use_teams` in its config."
            )
        if caller.role is not Role.ADMIN:
            return [team_or_own(caller.team, caller.name)]
        since, _ = period_around(time.time(), "month")
        recent = (total.key for total in await self._store.usage.totals(Grouping.TEAM, since))
        running = (job.team_or_own for job in self._jobs.running())
        return sorted({*self._store.teams.configured, *recent, *running})

    async def of(self, team: str) -> Quota:
        running = sum(job.team_or_own == team for job in self._jobs.running())
        return await self._quotas.of(team, running)

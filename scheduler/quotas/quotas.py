"""Tells what a team has used of its quota, and why it may do no more."""

import time
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from trimfleet.core.cost import EnergySource
from trimfleet.core.errors import LimitError, UnsuitableHostError
from trimfleet.core.fleet import Description
from trimfleet.core.job import Job
from trimfleet.core.quota import Allowance, Quota
from trimfleet.core.text.units import counted
from trimfleet.core.text.user_text import listed
from trimfleet.scheduler.data.teams import Team
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.policy.periods import period_around
from trimfleet.scheduler.quotas.storage import Storage
from trimfleet.scheduler.store import Store

_RENEWED = {
    "device_s": "device time (`max_device_time`)",
    "energy_j": "energy (`max_energy`)",
    "money": "money (`max_money`)",
}
_NO_ENERGY = (
    "`max_energy` cannot be counted on {}: no meter. An admin must add one, or `watts_per_core` "
    "to the agent's config, or drop the limit"
)
_NO_PRICE = (
    "`max_money` cannot be counted on {}: no price. An admin must add `price_per_hour` to the "
    "agent's config, or drop the limit"
)
_NAMED_AGENTS = 3


def _limits_spending(team: Team) -> bool:
    return (team.max_device_time, team.max_energy, team.max_money) != (None, None, None)


def _allowance(used: float, limit: float | None) -> Allowance:
    """With plain numbers: a config's kinds of quantity cannot be sent."""
    return Allowance(float(used), None if limit is None else float(limit))


def _named(agents: Collection[Description]) -> str:
    names = sorted(agent.name for agent in agents)
    return f"{counted(len(names), 'agent')} ({listed(names, _NAMED_AGENTS)})"


class Quotas:
    """The teams' quotas. All use is read from the store and the disk, so it outlives a restart."""

    def __init__(
        self, store: Store, fleet: Fleet, storage: Storage, clock: Callable[[], float] = time.time
    ) -> None:
        self._store, self._fleet, self._clock = store, fleet, clock
        self._teams = fleet.config.site_teams()
        self.storage = storage

    def _agents(self) -> list[Description]:
        return [each.links[0].description for each in self._fleet.agents.values() if each.links]

    def _uncounted(self, team: Team) -> list[tuple[str, list[Description]]]:
        """For each limit that some connected agents give no figure for: words, and those agents."""
        agents, found = self._agents(), []
        if team.max_energy is not None:
            without = (each for each in agents if each.energy_source is EnergySource.ABSENT)
            found.append((_NO_ENERGY, [each for each in without if not each.metered_gpus]))
        if team.max_money is not None:
            found.append((_NO_PRICE, [each for each in agents if each.unpriced]))
        return [(words, lacking) for words, lacking in found if lacking]

    def _notes(self, team: Team) -> tuple[str, ...]:
        return tuple(words.format(_named(lacking)) for words, lacking in self._uncounted(team))

    async def _spending(self, team: Team) -> Quota:
        since, until = period_around(self._clock(), team.period)
        currency = self._fleet.currency
        spent = await self._store.usage.spent(team.name, since, until, currency)
        return Quota(
            team.name,
            team.weight,
            team.period,
            until,
            currency,
            device_s=_allowance(spent.device_s, team.max_device_time),
            energy_j=_allowance(spent.joules, team.max_energy),
            money=_allowance(spent.money, team.max_money),
        )

    async def of(self, name: str, running: int) -> Quota:
        team = self._teams.named(name)
        return replace(
            await self._spending(team),
            stored_bytes=_allowance(await self.storage.used(name), team.max_stored),
            running_jobs=_allowance(running, team.max_running_jobs),
            notes=self._notes(team),
        )

    async def why_spent(self, name: str) -> str:
        """Why the team may use no devices until its quota renews. It is empty if the team may."""
        if not _limits_spending(team := self._teams.named(name)):
            return ""
        quota = await self._spending(team)
        spent = [
            f"{quota.in_words(field)} in {words}"
            for field, words in _RENEWED.items()
            if getattr(quota, field).is_spent
        ]
        if not spent:
            return ""
        return (
            f"team {name} has used {' and '.join(spent)} for this {team.period}. "
            f"The quota renews on {quota.renewal}"
        )

    def why_uncounted(self, job: Job) -> str:
        """Why the job must not go on, if its work so far lacks a figure that its quota counts."""
        team, cost = self._teams.named(job.team_or_own), job.usage.agents
        lacks = {_NO_ENERGY: not cost.energy, _NO_PRICE: cost.money is None}
        for words, agents in self._uncounted(team):
            if cost.device_s and lacks[words]:
                return f"team {team.name}'s {words.format(_named(agents))}"
        return ""

    async def require_unspent(self, name: str) -> None:
        """Before any new work on a device."""
        if why := await self.why_spent(name):
            raise LimitError(f"{why}, or an admin can raise it.")
        for words, lacking in self._uncounted(self._teams.named(name)):
            if len(lacking) == len(self._agents()):
                raise UnsuitableHostError(f"team {name}'s {words.format(_named(lacking))}.")

    async def require_room(self, name: str, running: Iterable[Job], more: int) -> None:
        """Before `more` jobs of the team start or resume, beside the site's `running` ones."""
        await self.require_unspent(name)
        limit = self._teams.named(name).max_running_jobs
        own = sum(job.team_or_own == name for job in running)
        if limit is not None and own + more > limit:
            raise LimitError(
                f"team {name} runs {counted(own, 'job')} of at most {limit} (`max_running_jobs`), "
                f"which leaves no room for {more} more. Wait for some to end, or pause or cancel "
                "them."
            )

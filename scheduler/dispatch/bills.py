"""Costs that come with no trial or answer that a job takes, until they are booked."""

import asyncio

from trimfleet.core.cost import Cost, Payer
from trimfleet.core.teams import team_or_own
from trimfleet.transport.identity import Identity


class Bills:
    """Names the payers of the scheduler's requests, and collects what they still owe.

    `site` tells this scheduler's payers from those of another that uses the same agent.
    """

    def __init__(self, site: str) -> None:
        self.site = site
        self.unbooked: dict[Payer, Cost] = {}
        self.added = asyncio.Event()

    def of_job(self, job: str) -> Payer:
        return Payer(self.site, job=job)

    def of_caller(self, caller: Identity, command: str) -> Payer:
        """For work outside any job."""
        team = team_or_own(caller.team, caller.name)
        return Payer(self.site, owner=caller.name, team=team, command=command)

    def add(self, payer: Payer | None, cost: Cost) -> None:
        if payer and payer.site == self.site and (cost.cpu_s or cost.device_s):
            self.unbooked[payer] = self.unbooked.get(payer, Cost()) + cost
            self.added.set()

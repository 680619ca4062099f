"""Writes the fleet's bills to the jobs and the teams that owe them."""

import asyncio

import structlog

from trimfleet.core.cost import Cost, Payer
from trimfleet.core.errors import TrimfleetError
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.jobs.manager import Jobs
from trimfleet.scheduler.store import Store

_RETRY_S = 2.0

log = structlog.get_logger()


class Bookkeeper:
    """Books each bill once. One that the store refuses is kept for another try."""

    def __init__(self, fleet: Fleet, jobs: Jobs, store: Store) -> None:
        self._bills, self._currency = fleet.bills, fleet.currency
        self._jobs, self._store = jobs, store
        self._booking = asyncio.Lock()

    async def _book(self, payer: Payer, cost: Cost) -> None:
        if payer.job:
            await self._jobs.charge(payer.job, cost)
            return
        await self._store.usage.charge(
            cost,
            team=payer.team,
            owner=payer.owner,
            name=f"({payer.command})",
            currency=self._currency,
        )

    async def book_all(self) -> bool:
        """Returns whether the store took every bill."""
        booked = True
        async with self._booking:
            for payer in list(self._bills.unbooked):
                cost = self._bills.unbooked.pop(payer)
                try:
                    await self._book(payer, cost)
                except TrimfleetError as error:
                    log.warning("a cost is not booked yet", job=payer.job, reason=str(error))
                    self._bills.add(payer, cost)
                    booked = False
        return booked

    async def keep_booked(self) -> None:
        while True:
            await self._bills.added.wait()
            self._bills.added.clear()
            # Shielded, or a scheduler that stops would lose the bill in hand.
            if not await asyncio.shield(self.book_all()):
                await asyncio.sleep(_RETRY_S)

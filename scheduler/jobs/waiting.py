"""How a job waits for devices: its owner is told, its clock stops, and there is a deadline."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable

from trimfleet.core.errors import TrimfleetError
from trimfleet.scheduler.dispatch.calling import Caller, DeviceQuery
from trimfleet.scheduler.dispatch.fleet import STARTING, Fleet
from trimfleet.scheduler.dispatch.links import Link
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.jobs.runner import PausedError

WAITING = "waiting for an agent"
"""How the activity of a job begins while no device fits. A metric counts such jobs."""


class JobCaller(Caller):
    """Waits for devices and calls them, for one job.

    It gives up once its waits since `renew_patience` add up to `wait_for_agent` seconds.
    """

    def __init__(self, fleet: Fleet, journal: Journal) -> None:
        super().__init__(fleet)
        self._journal, self._waited_s = journal, 0.0

    def renew_patience(self) -> None:
        self._waited_s = 0.0

    @contextlib.asynccontextmanager
    async def turn(self, link: Link) -> AsyncIterator[None]:
        """Around a call that adds its cost to the job's usage. It waits for the team's turn.

        Within a team, calls go by priority and then by the jobs' age, so that a job which is nearly
        done does not wait for later jobs' imports. Until its first trial, the job's clock leaves
        out what other teams have made it wait: they must not use up its whole `--time`.
        """
        job = self._journal.job
        rank = (-job.tune.priority if job.tune else -1.0, job.created_at)
        async with self._fleet.dispatcher.turn(link, job.team_or_own, rank) as turn:
            if not job.progress.trials:
                self._journal.set_clock_back(turn.held_up_s)
            before_s = job.usage.agents.device_s
            yield
            turn.device_s = job.usage.agents.device_s - before_s

    async def _pause(self, query: DeviceQuery) -> None:
        fleet, journal = self._fleet, self._journal
        if journal.job.pausing:
            raise PausedError
        waiting = f"{WAITING}{query.in_words()} ({fleet.summary()})"
        if self._waited_s > (limit_s := fleet.config.wait_for_agent):
            raise TrimfleetError(f"gave up after {limit_s:g} s of {waiting}")
        await journal.doing(STARTING if fleet.starting else waiting)
        before = time.monotonic()
        # An embedded agent's start-up is part of the job.
        with contextlib.nullcontext() if fleet.closed else journal.clock_stopped():
            await super()._pause(query)
        self._waited_s += time.monotonic() - before

    async def wait(
        self, query: DeviceQuery, enough: Callable[[], bool] = lambda: False
    ) -> list[Link]:
        activity = self._journal.job.activity
        links = await super().wait(query, enough)
        await self._journal.doing(activity)
        return links

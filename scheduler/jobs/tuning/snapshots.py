"""Builds a job's best model so far, while the job goes on tuning."""

import asyncio
import contextlib

from trimfleet.core.errors import WrongStateError
from trimfleet.core.job import StopReason
from trimfleet.core.model import Selection
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.jobs.runner import PausedError
from trimfleet.scheduler.jobs.tuning.delivery import Delivery
from trimfleet.scheduler.jobs.tuning.devices import UpgradedError
from trimfleet.scheduler.jobs.tuning.preparation import PreparedJob
from trimfleet.scheduler.jobs.tuning.share import JobShare


class Snapshots:
    """Builds one snapshot at a time. Callers that ask meanwhile share it."""

    def __init__(
        self, prepared: PreparedJob, journal: Journal, delivery: Delivery, share: JobShare
    ) -> None:
        self._prepared, self._survey = prepared, prepared.survey
        self._journal, self._job = journal, journal.job
        self._delivery, self._share = delivery, share
        self._building: asyncio.Task[None] | None = None
        self._built: Selection | None = None

    async def _build(self) -> None:
        with contextlib.suppress(UpgradedError, PausedError):
            selection = self._survey.selection()
            built, _ = await self._delivery.build(self._prepared, StopReason.UNFINISHED)
            self._job.result = await self._delivery.describe(built, self._prepared.analysis)
            self._built = selection
            latency_ms = self._job.result.evaluation.latency_ms
            await self._journal.note(
                "snapshot", f"built the best model so far: {latency_ms:.3g} ms"
            )

    async def take(self) -> None:
        """Makes the best model so far the job's result."""
        if self._survey.selection() == self._built:
            return
        if self._building is None or self._building.done():
            if not self._share.affords_delivery(self._delivery.expected_s):
                raise WrongStateError(
                    f"job {self._job.id} has only the budget for its final build, which comes "
                    "soon. Wait for that."
                )
            self._building = asyncio.create_task(self._build())
        await asyncio.wait([task := self._building])
        if not task.cancelled():
            task.result()

    def cancel(self) -> None:
        if self._building:
            self._building.cancel()

"""What every kind of job does alike: it runs, can be paused, and ends in a committed state."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from trimfleet.core.job import Failure, JobState
from trimfleet.proto.status import explained
from trimfleet.scheduler.data.timeline import Left
from trimfleet.scheduler.jobs.journal import Journal

T = TypeVar("T")
# The time left shrinks when another job of the group comes to know what its delivery takes.
_LOOK_EVERY_S = 1.0


class PausedError(Exception):
    """A pause came, and the job has nothing to deliver first."""


class Runner(ABC):
    """Carries one job out."""

    pausing_note, paused_note = "pausing", "paused"

    def __init__(self, journal: Journal) -> None:
        self._journal, self._job = journal, journal.job
        self._pausing, self._has_left = asyncio.Event(), False

    @abstractmethod
    async def _work(self) -> tuple[JobState, str]:
        """Returns the state that the job ends in, and what it found, in words."""

    def _release(self) -> None:
        """Gives back what the job holds. It is called once."""
        self._journal.emit(Left())

    def leave(self) -> None:
        """Releases what the job holds, once. It also serves a job cancelled before it ran."""
        if not self._has_left:
            self._has_left = True
            self._release()

    async def pause(self, reason: str = "") -> None:
        """The `reason` is for a pause that no user has asked for."""
        job = self._job
        job.pausing, job.pause_reason = True, reason or job.pause_reason
        self._pausing.set()
        await self._journal.note("pausing", ": ".join(filter(None, (self.pausing_note, reason))))

    async def run(self) -> None:
        try:
            state, said = await self._work()
            self._journal.end(state)
        except PausedError:
            self._journal.end(JobState.PAUSED)
            said = self.paused_note
        except Exception as raised:
            error = explained(raised)
            said = str(error)
            self._journal.end(JobState.FAILED, Failure(error.reason, said))
        finally:
            self.leave()
        await self._journal.conclude(said)

    async def _unless_stopped(
        self, work: Coroutine[Any, Any, T], time_left_s: Callable[[], float] = lambda: math.inf
    ) -> T | None:
        """The result of `work`; or None, if a pause or the end of the time has cancelled it."""
        task, paused = asyncio.create_task(work), asyncio.create_task(self._pausing.wait())
        try:
            while not (task.done() or paused.done()) and (left_s := time_left_s()) > 0:
                limit_s = min(left_s, _LOOK_EVERY_S) if left_s < math.inf else None
                await asyncio.wait([task, paused], timeout=limit_s, return_when="FIRST_COMPLETED")
        finally:
            paused.cancel()
            task.cancel()
            await asyncio.wait([task])
        return None if task.cancelled() else task.result()

"""Waits for a device, calls it, and calls again if it is lost."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from trimfleet.core.errors import TrimfleetError, UnavailableError
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.dispatch.links import Link

T = TypeVar("T")
LOOK_EVERY_S, _RETRY_PAUSE_S = 1.0, 0.3
# A call that fails on this many devices, or loses this many agents in a row, is itself the cause.
MAX_FAULTS, _MAX_LOSSES = 3, 20
Errors = tuple[type[Exception], ...]


@dataclass(frozen=True)
class DeviceQuery:
    """The devices that a caller waits for.

    `find` lists those that are ready, and `require_hope` raises if none will come. Both get the
    seconds waited so far. `in_words` describes them, to follow the words "an agent".
    """

    find: Callable[[float], list[Link]]
    require_hope: Callable[[float], None]
    in_words: Callable[[], str] = lambda: ""


class Caller:
    """Waits for devices and calls them, for one job or one request."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def _pause(self, query: DeviceQuery) -> None:
        await self._fleet.change(LOOK_EVERY_S)

    async def wait(
        self, query: DeviceQuery, enough: Callable[[], bool] = lambda: False
    ) -> list[Link]:
        """Returns once there are devices, or once `enough` says that none is needed."""
        began = time.monotonic()
        while not (links := query.find(time.monotonic() - began)) and not enough():
            query.require_hope(time.monotonic() - began)
            await self._pause(query)
        return links

    def _at_work(self, link: Link) -> bool:
        return self._fleet.links.get(link.name) is link and not link.backed_off

    async def unless_lost(self, link: Link, work: Awaitable[T], watch: Callable[[], None]) -> T:
        """Gives the work up if the device is lost or backs off, or if `watch` raises."""
        with link.calling():
            task = asyncio.ensure_future(work)
            try:
                while not task.done() and self._at_work(link):
                    watch()
                    await asyncio.wait([task], timeout=LOOK_EVERY_S)
                if not task.done() or task.cancelled():
                    raise UnavailableError(f"{link.agent.name} was lost or backed off")
                return task.result()
            finally:
                task.cancel()

    async def call(
        self,
        choose: Callable[[Sequence[Link]], Awaitable[Link]],
        work: Callable[[Link], Awaitable[T]],
        *,
        faults: Errors = (),
        max_faults: int = MAX_FAULTS,
        transient: Errors = (),
        progress: Callable[[], int] = lambda: 0,
    ) -> T:
        """Does `work` on the device that `choose` gives, and begins again if that is lost.

        `faults` are errors that another device might not have; `choose` gets the devices that had
        one. `transient` errors count as losses do. Work that keeps what it has done counts that in
        `progress`, and losses are forgiven whenever it changes.
        """
        faulty: list[Link] = []
        losses = Counter[int]()  # By the progress at which they came.
        while True:
            link = await choose(faulty)
            try:
                return await work(link)
            except faults:
                faulty.append(link)
                if len(faulty) >= max_faults:
                    raise
            except transient:
                losses[progress()] += 1
                if losses[progress()] >= _MAX_LOSSES:
                    raise
            except UnavailableError as error:
                if not (link.backed_off or link.stopping or self._fleet.stopping):
                    losses[progress()] += 1
                if losses[progress()] >= _MAX_LOSSES:
                    raise TrimfleetError(
                        f"agents were lost {_MAX_LOSSES} times while they held this job's model. "
                        f"Their logs may say why, such as a lack of memory. The last time: {error}"
                    ) from None
            await asyncio.sleep(_RETRY_PAUSE_S)

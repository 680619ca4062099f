"""Gathers the attempts that can share a child, until each of them is built or has left."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field

from trimfleet.agent.workers.protocol import Reply
from trimfleet.agent.workers.steps import Run, Timings

LARGEST_GROUP = 16


@dataclass(frozen=True)
class Member:
    """A built candidate in a group. `timings` becomes None if it has to run alone.

    `unpaid` is the group's. It has the steps whose members have all left, for the next that leaves.
    """

    run: Run
    bill: list[tuple[Reply, bool]]
    timings: asyncio.Future[Timings | None]
    unpaid: list[tuple[Reply, bool]] = field(default_factory=list)


TimeTogether = Callable[[Sequence[Member]], Coroutine[None, None, None]]
"""Sets the `timings` of those members that it can."""


class Group:
    """Attempts that wait for each other's builds, and are then timed together.

    The wait costs nothing: a timed step needs every core, so it would queue behind those builds.
    """

    def __init__(self, time_together: TimeTogether) -> None:
        self._time_together = time_together
        self._joined = self.present = 0
        self._members: list[Member] = []
        self._timing: asyncio.Task[None] | None = None
        self._unpaid: list[tuple[Reply, bool]] = []

    @property
    def has_room(self) -> bool:
        return self._timing is None and self._joined < LARGEST_GROUP

    def enter(self) -> None:
        self._joined += 1
        self.present += 1

    def leave(self) -> None:
        self.present -= 1
        self._start_if_built()

    async def time(self, run: Run, bill: list[tuple[Reply, bool]]) -> Timings | None:
        """Adds the candidate's share to its `bill`. Returns None if it has to run alone."""
        member = Member(run, bill, asyncio.get_running_loop().create_future(), self._unpaid)
        self._members.append(member)
        self._start_if_built()
        try:
            return await member.timings
        finally:
            self._members.remove(member)
            if self._timing and not self._members and self._timing.cancel():
                await asyncio.wait([self._timing])  # For what its child has cost.
            bill += self._unpaid
            self._unpaid.clear()

    def _start_if_built(self) -> None:
        if self._timing is None and 0 < self.present == len(self._members):
            self._timing = asyncio.create_task(self._time_together(tuple(self._members)))
            self._timing.add_done_callback(self._release)

    def _release(self, timing: asyncio.Task[None]) -> None:
        error = None if timing.cancelled() else timing.exception()
        for member in self._members:
            if member.timings.done():
                continue
            if error:
                member.timings.set_exception(error)
            else:
                member.timings.set_result(None)


class Gathering:
    """One device's newest group for each `key`, which says what its attempts have in common."""

    def __init__(self) -> None:
        self._newest: dict[bytes, Group] = {}

    @contextlib.contextmanager
    def joined(self, key: bytes, time_together: TimeTogether) -> Iterator[Group]:
        """Around an attempt's build and its call of `Group.time`."""
        group = self._newest.get(key)
        if group is None or not group.has_room:
            group = self._newest[key] = Group(time_together)
        group.enter()
        try:
            yield group
        finally:
            group.leave()
            if not group.present and self._newest.get(key) is group:
                del self._newest[key]

"""Lets a call on a device wait for its team's turn, as `fair_machine` decides."""

import asyncio
import contextlib
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from trimfleet.core.errors import UnavailableError
from trimfleet.scheduler.dispatch.fair_machine import Call, FairDispatch
from trimfleet.scheduler.dispatch.links import Link
from trimfleet.scheduler.dispatch.machine import Command


@dataclass
class Turn:
    """A call's turn at a device.

    `held_up_s` is the part of its wait that other teams caused. The caller sets `device_s` if the
    agent has said what the call took. Otherwise its share of the device's time meanwhile counts.
    """

    held_up_s: float = 0.0
    device_s: float = 0.0


class Turns:
    """The calls that wait for a device or run on one, on a site with teams."""

    def __init__(self, dispatch: FairDispatch, obey: Callable[[Sequence[Command]], None]) -> None:
        self._dispatch, self._obey = dispatch, obey
        self._answers: dict[str, asyncio.Future[bool]] = {}
        self._used_ms = defaultdict[str, Counter[str]](Counter)  # By class and team.

    def answer(self, call: str, *, admitted: bool) -> None:
        if not self._answers[call].done():  # Its task may have been cancelled just now.
            self._answers[call].set_result(admitted)

    def charge(self, link: Link, team: str, device_s: float) -> None:
        self._dispatch.charge(link.name, team, device_s)
        self._used_ms[link.device_class][team] += round(1e3 * device_s)

    async def _wait(self, link: Link, call: Call) -> Turn:
        used, asked_at = self._used_ms[link.device_class], time.monotonic()
        own, everyone = used[call.team], used.total()
        self._obey(self._dispatch.ask(call))
        if not await self._answers[call.name]:
            raise UnavailableError(f"{link.agent.name} takes no more work")
        own, everyone = used[call.team] - own, used.total() - everyone
        return Turn((time.monotonic() - asked_at) * (1 - own / everyone) if everyone else 0.0)

    @contextlib.asynccontextmanager
    async def turn(self, link: Link, team: str, rank: tuple[float, ...]) -> AsyncIterator[Turn]:
        call = Call(uuid.uuid4().hex, team, link.name, rank)
        self._answers[call.name] = asyncio.get_running_loop().create_future()
        try:
            with link.calling():  # It counts as load, so that waiting calls are spread out.
                turn = await self._wait(link, call)
            began = time.monotonic()
            try:
                yield turn
            finally:
                if turn.device_s:
                    turn.device_s = min(turn.device_s, time.monotonic() - began)
                    self.charge(link, team, turn.device_s)
                else:
                    turn.device_s = self._dispatch.keep_advance(call)
                    self._used_ms[link.device_class][team] += round(1e3 * turn.device_s)
        finally:
            self._obey(self._dispatch.call_ended(call))
            del self._answers[call.name]

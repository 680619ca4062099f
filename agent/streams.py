"""The Measure streams that an agent is serving."""

import asyncio
import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any

import structlog

from trimfleet.agent.charges import Charges
from trimfleet.core.cost import Cost, Payer
from trimfleet.core.errors import LimitError
from trimfleet.core.trial import Attempt, Trial
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb

Measure = Callable[[Attempt], Awaitable[Trial]]
_HEARTBEAT_S, _DRAIN_LOOK_S = 2.0, 0.2
_REVOKED = "its machine is being given up"

log = structlog.get_logger()


class _Stream:
    """One open Measure call.

    Attempts go to the workers as they come, which queue them for the device.
    """

    def __init__(self, limit: int, charge: Callable[[Payer, Cost], None]) -> None:
        self._limit, self._charge = limit, charge
        self.device = self.site = ""
        self._payers: dict[str, Payer | None] = {}
        self.running: dict[str, asyncio.Future[Trial]] = {}
        self.news: asyncio.Queue[tuple[str, asyncio.Future[Any]] | None] = asyncio.Queue()

    def note(self, attempt_id: str, task: asyncio.Future[Any]) -> None:
        self.news.put_nowait((attempt_id, task))

    def answer(self, attempt_id: str) -> Trial:
        del self._payers[attempt_id]
        return self.running.pop(attempt_id).result()

    def drop(self, attempt_id: str) -> None:
        """A trial that is ready but not sent is charged here. Unfinished work charges itself."""
        task, payer = self.running.pop(attempt_id), self._payers.pop(attempt_id)
        if task.cancel() or task.cancelled() or task.exception():
            return
        if payer:
            self._charge(payer, task.result().cost)

    async def receive(
        self, requests: AsyncIterator[pb.MeasureRequest], measure_on: Callable[[str], Measure]
    ) -> None:
        measure = None
        async for request in requests:
            if measure is None:
                measure, self.device = measure_on(request.device), request.device
                self.site = request.site
                self.news.put_nowait(None)
            for withdrawn in request.withdrawn:
                if withdrawn in self.running:
                    self.drop(withdrawn)
            if len(self.running) + len(request.batch) > self._limit:
                raise LimitError(
                    f"over {self._limit} attempts would be queued, which `max_batch` in the "
                    "agent's config forbids. Send more as results come back."
                )
            for attempt in (parse(each, Attempt) for each in request.batch):
                if attempt.id not in self.running:
                    task = self.running[attempt.id] = asyncio.ensure_future(measure(attempt))
                    self._payers[attempt.id] = attempt.payer
                    task.add_done_callback(functools.partial(self.note, attempt.id))


class Streams:
    """All open Measure calls, and the state that they report: backed off, or draining."""

    def __init__(self, max_batch: int) -> None:
        self._max_batch = max_batch
        self._open: set[_Stream] = set()
        self._backed_off: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._draining = False
        self._calls, self._wanted_at = 0, time.monotonic()
        self._revoked = ""
        self._charges = Charges()
        self.observers: list[Callable[[str, Trial], None]] = []

    def queued(self, device: str) -> int:
        """Safe to call from another thread."""
        return sum(len(each.running) for each in self._open.copy() if each.device == device)

    def backed_off(self, device: str) -> bool:
        return bool(self._why_backed_off(device))

    def _why_backed_off(self, device: str) -> str:
        return "; ".join(filter(None, list(self._backed_off.get(device, {}).values())))

    def _announce(self) -> None:
        for stream in self._open:
            stream.news.put_nowait(None)

    def charge(self, payer: Payer, cost: Cost) -> None:
        """Tells the payer's scheduler of a cost that no answer carries: now, or when it is back."""
        self._charges.add(payer, cost)
        self._announce()

    def back_off(self, devices: Sequence[str], reason: str, by: str = "") -> None:
        """An empty reason takes back only the one that was given `by` the same."""
        log.info("backing off" if reason else "taking work again", devices=devices, reason=reason)
        for device in devices:
            self._backed_off[device][by] = reason
        self._announce()

    @contextlib.contextmanager
    def other_call(self) -> Iterator[None]:
        """Work outside any stream, which draining waits for too."""
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            self.note_wanted()

    @property
    def _busy(self) -> bool:
        return bool(self._calls or any(stream.running for stream in self._open))

    def note_wanted(self) -> None:
        self._wanted_at = time.monotonic()

    async def idled(self, seconds: float) -> None:
        """Returns once nobody has wanted the agent for so long."""
        while self._busy or time.monotonic() - self._wanted_at < seconds:
            await asyncio.sleep(_DRAIN_LOOK_S)

    async def hand_back(self) -> None:
        """Drains a machine that may be gone before its queue is done, by giving that up."""
        self._revoked = _REVOKED
        await self.drain()

    async def drain(self) -> None:
        self._draining = True
        self._announce()
        # Two quiet looks, since a batch or a download may already be on its way.
        quiet = 0
        while quiet < 2:
            await asyncio.sleep(_DRAIN_LOOK_S)
            quiet = 0 if self._busy else quiet + 1

    async def serve(
        self, requests: AsyncIterator[pb.MeasureRequest], measure_on: Callable[[str], Measure]
    ) -> AsyncIterator[pb.MeasureResponse]:
        stream, listening = _Stream(self._max_batch, self.charge), True
        receiving = asyncio.create_task(stream.receive(requests, measure_on))
        receiving.add_done_callback(functools.partial(stream.note, ""))
        self._open.add(stream)
        try:
            while listening or stream.running:
                news = None
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_HEARTBEAT_S):
                        news = await stream.news.get()
                if news is None:
                    reason = self._revoked or self._why_backed_off(stream.device)
                    yield message(
                        pb.MeasureResponse,
                        backed_off=reason,
                        draining=self._draining,
                        charges=self._charges.take(stream.site) if stream.site else [],
                    )
                elif news[1] is receiving:
                    listening = False
                    receiving.result()
                elif stream.running.get(news[0]) is news[1]:
                    trial = stream.answer(news[0])
                    self.note_wanted()
                    for observe in self.observers:
                        observe(stream.device, trial)
                    yield message(pb.MeasureResponse, attempt_id=news[0], trial=trial)
        finally:
            self._open.remove(stream)
            for attempt_id in list(stream.running):
                stream.drop(attempt_id)
            if not receiving.cancel() and not receiving.cancelled():
                receiving.exception()  # Seen, so that asyncio does not log it.

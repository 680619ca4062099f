"""Polls NVML for all of a host's GPUs in one thread, since a call can take milliseconds."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from trimfleet.agent.gpus import Card
from trimfleet.agent.meters.counter_steps import Reading
from trimfleet.agent.meters.nvml import meter_of

LOOK_EVERY_S, READ_EVERY_S = 0.1, 0.01
SILENT_AFTER_S = 10.0


@dataclass(frozen=True)
class Look:
    """What NVML said of a GPU just after `at`, with its meter's readings since the look before.

    `processes` is None if NVML does not list them.
    """

    at: float
    processes: int | None
    throttled: bool
    readings: Sequence[Reading]


class WatchedGpu:
    """One GPU under watch. Its `listeners` are given each look, on the event loop.

    `read_meter` and `look` call NVML, so after start-up only the watch's thread may call them.
    """

    def __init__(self, card: Card) -> None:
        self.card, self.listeners = card, list[Callable[[Look], None]]()
        self.meter, self.no_meter = meter_of(card)
        self.close_readers = 0
        self._readings: list[Reading] = []
        self._heard = asyncio.Event()
        self.latest = self.look()

    def read_meter(self) -> None:
        if self.meter:
            began, joules = time.monotonic(), self.meter.read()
            self._readings.append(Reading(began, time.monotonic(), joules))

    def look(self) -> Look:
        at = time.monotonic()
        self.read_meter()
        readings, self._readings = self._readings, []
        processes = self.card.processes()
        count = None if processes is None else len(processes)
        return Look(at, count, self.card.is_throttled(), readings)

    def hear(self, look: Look) -> None:
        self.latest = look
        for listener in self.listeners:
            listener(look)
        self._heard.set()
        self._heard = asyncio.Event()

    @property
    def is_silent(self) -> bool:
        """Whether a call to NVML hangs, as it can once a GPU has fallen off its bus."""
        return time.monotonic() - self.latest.at > SILENT_AFTER_S

    async def looked_after(self, moment: float) -> None:
        """Returns once the listeners have had a look from after `moment`, or NVML is silent."""
        while self.latest.at < moment and not self.is_silent:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._heard.wait(), SILENT_AFTER_S)

    @contextlib.contextmanager
    def read_closely(self) -> Iterator[None]:
        """Within it, the meter is read often enough to tell when its counter steps."""
        self.close_readers += 1
        try:
            yield
        finally:
            self.close_readers -= 1


def _poll(
    gpus: Sequence[WatchedGpu], tell: Callable[[WatchedGpu, Look], object], stop: threading.Event
) -> None:
    """Looks at one GPU at a time, so that slow calls leave no long gap between close readings."""
    due = dict.fromkeys(gpus, 0.0)
    while not stop.is_set():
        began, close = time.monotonic(), [gpu for gpu in gpus if gpu.close_readers]
        for gpu in close:
            gpu.read_meter()
        gpu = min(due, key=due.__getitem__)
        if due[gpu] <= time.monotonic():
            due[gpu] = time.monotonic() + LOOK_EVERY_S
            tell(gpu, gpu.look())
        wake_at = min(*due.values(), began + (READ_EVERY_S if close else LOOK_EVERY_S))
        stop.wait(wake_at - time.monotonic())


async def keep_watching(gpus: Sequence[WatchedGpu]) -> None:
    """Runs the thread until it is cancelled, and raises what the thread does."""
    loop, stop = asyncio.get_running_loop(), threading.Event()
    news: asyncio.Queue[tuple[WatchedGpu, Look] | Exception] = asyncio.Queue()

    def send(item: tuple[WatchedGpu, Look] | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(news.put_nowait, item)

    def run() -> None:
        try:
            _poll(gpus, lambda gpu, look: send((gpu, look)), stop)
        except Exception as error:
            send(error)

    if not gpus:
        return
    # Not one of asyncio's threads, which would keep the agent from exiting while a call hangs.
    threading.Thread(target=run, name="nvml", daemon=True).start()
    try:
        while not isinstance(item := await news.get(), Exception):
            item[0].hear(item[1])
        raise item
    finally:
        stop.set()

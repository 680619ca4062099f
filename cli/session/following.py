"""Follows jobs to their end, and pauses them on Ctrl-C."""

import contextlib
import queue
import signal
import threading
from collections.abc import Callable, Iterator, Sequence

from trimfleet.cli.output.progress import Display, say
from trimfleet.client import Client
from trimfleet.core.errors import WrongStateError
from trimfleet.core.job import Event, Job, JobState

_TICK_S = 0.25
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def interruption() -> Iterator[list[int]]:
    """Yields a list that the first interrupt fills. A second one raises as usual."""
    caught: list[int] = []

    def handle(number: int, _frame: object) -> None:
        if caught:
            raise KeyboardInterrupt
        caught.append(number)

    previous = [signal.signal(number, handle) for number in _SIGNALS]
    try:
        yield caught
    finally:
        for number, handler in zip(_SIGNALS, previous, strict=True):
            signal.signal(number, handler)


def follow(
    client: Client,
    jobs: Sequence[Job],
    caught: Sequence[int] = (),
    check: Callable[[], None] | None = None,
) -> dict[str, Job]:
    """The jobs by id, once none is running. They are paused when `caught` fills.

    `check` raises if waiting has become pointless.
    """
    check = check or (lambda: None)
    changes: queue.SimpleQueue[tuple[Job, list[Event]] | Exception] = queue.SimpleQueue()

    def relay(job: Job) -> None:
        try:
            for change in client.watch(job.id):
                changes.put(change)
        except Exception as error:
            changes.put(error)

    for job in jobs:
        threading.Thread(target=relay, args=(job,), daemon=True).start()
    latest, pausing = {job.id: job for job in jobs}, False
    with Display(jobs) as display:
        while any(job.state is JobState.RUNNING for job in latest.values()):
            check()
            if caught and not pausing:
                say("stopping with the best so far; Ctrl-C again quits at once")
                pausing = True
                for job in jobs:
                    with contextlib.suppress(WrongStateError):  # It has just ended.
                        client.pause(job.id)
            try:
                change = changes.get(timeout=_TICK_S)
            except queue.Empty:
                continue
            if isinstance(change, Exception):
                check()
                raise change
            latest[change[0].id] = change[0]
            display.show(*change)
    return latest

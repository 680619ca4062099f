"""A child that runs many steps on one GPU, since a CUDA context costs far more than a candidate.

It ends with the first step that does not end well: a fault leaves its context useless, and a wrong
result may mean that memory was overwritten.
"""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from trimfleet.agent.workers.child import ANSWER_FD, Child
from trimfleet.agent.workers.protocol import Ending, Reply, Start
from trimfleet.agent.workers.steps import RESULT

_REQUESTS_FD, _DONE_FD = ANSWER_FD + 1, ANSWER_FD + 2
# A library that it has loaded stays loaded.
_MOST_STEPS = 300
# Shorter than another trimfleet on this host waits for the GPU.
_IDLE_S = 10


def _folders(start: Start) -> set[tuple[str, int]]:
    """Paths and inodes: the right to read a folder does not pass to one that replaces it."""
    folders = set()
    for path in map(os.path.dirname, start.step.reads()):
        with contextlib.suppress(OSError):
            folders.add((path, os.stat(path).st_ino))
    return folders


def _pipe(reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> tuple[int, int]:
    """Each end closes with its owner."""
    ends = os.pipe()
    reader.callback(os.close, ends[0])
    writer.callback(os.close, ends[1])
    return ends


class ResidentChild(Child):
    """A child that stays after a step, and takes the next one for the same GPU."""

    def __init__(self, start: Start, work: Callable[[Start], Reply], scratch: Path) -> None:
        self._folders, self._steps, self._billed_s = _folders(start), 1, 0.0
        self._rests_since = self._rested_s = 0.0
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            requests, self._requests = _pipe(theirs, ours)
            self._done_fd, done = _pipe(ours, theirs)
            os.set_blocking(self._done_fd, False)
            super().__init__(start, work, scratch, (requests, done))
            self._held.enter_context(ours.pop_all())

    def _reads(self) -> list[str]:
        return [path for path, _ in self._folders]

    def _serve(self, work: Callable[[Start], Reply]) -> None:
        start, requests = self.start, open(_REQUESTS_FD, "rb")  # noqa: SIM115
        while self._answer_to(start, work).ending is Ending.DONE:
            os.write(_DONE_FD, b".")
            start = msgspec.json.decode(requests.readline(), type=Start)

    @property
    def wake_fds(self) -> tuple[int, ...]:
        return self.ended_fd, self._done_fd

    def pause(self) -> Reply | None:
        """The step's reply if the child waits for another; otherwise it must be finished."""
        try:
            if self._verdict is not None or not os.read(self._done_fd, 1):
                return None
        except BlockingIOError:
            return None
        reply = self._read_answer()
        if reply is None or reply.ending is not Ending.DONE:
            return None
        reply = self._concluded(reply, sum(self._process.cpu_times()[:2]))
        self._rests_since = time.monotonic()
        return reply

    def _concluded(self, reply: Reply, cpu_s: float) -> Reply:
        spent_s, self._billed_s = max(0.0, cpu_s - self._billed_s), cpu_s
        reply = super()._concluded(reply, spent_s)
        reply.rested_s = self._rested_s
        return reply

    def is_spent(self) -> bool:
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        idle_s = time.monotonic() - self._rests_since
        return ended is not None or self._steps >= _MOST_STEPS or idle_s > _IDLE_S

    def takes(self, start: Start) -> bool:
        return start.step.resident and _folders(start) <= self._folders and not self.is_spent()

    def resume(self, start: Start) -> None:
        self.start, self._began, self._steps = start, time.monotonic(), self._steps + 1
        self._rested_s = self._began - self._rests_since
        os.ftruncate(self._answer, 0)
        with contextlib.suppress(OSError):  # If it has died meanwhile, the step ends as a crash.
            Path(self._scratch, RESULT).unlink(missing_ok=True)
            os.write(self._requests, msgspec.json.encode(start) + b"\n")

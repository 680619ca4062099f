"""The fork server: imports TVM once, then forks a child for each step that the agent sends.

It has one thread and never runs a kernel, which keeps forking safe. It ends with its input.
"""

import contextlib
import gc
import importlib
import math
import os
import resource
import select
import shutil
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import msgspec
import psutil

from trimfleet.agent.workers.child import Child
from trimfleet.agent.workers.environment import PLUGINS_VARIABLE
from trimfleet.agent.workers.protocol import SIGN_OF_LIFE_S, Cancel, Ending, Reply, Start
from trimfleet.agent.workers.resident import ResidentChild
from trimfleet.agent.workers.steps import Serve
from trimfleet.core.errors import UnsuitableHostError
from trimfleet.core.system.cpu_time import UnchargedCpuTime
from trimfleet.core.system.host import ensure_home
from trimfleet.core.system.locks import CoreLock, GpuLock
from trimfleet.server.engine import dispatcher

_WATCH_EVERY_S = 0.05
_MOST_DESCRIPTORS = 2**20


def _compete(a: Start, b: Start) -> bool:
    """A step on a GPU leaves the cores to builds and to other GPUs' steps."""
    overlap = not set(a.cores).isdisjoint(b.cores)
    return overlap and (a.owns_cores or b.owns_cores or a.uuid == b.uuid)


def _lock_for(start: Start) -> CoreLock:
    if start.held:
        return CoreLock((), exclusive=True)
    if start.uuid:
        return GpuLock(start.cores, start.uuid)
    return CoreLock(start.cores, exclusive=start.step.timed)


def _build_engine() -> None:
    """Built here when it is first needed, it spares each later child a run of the C compiler."""
    with contextlib.suppress(UnsuitableHostError, OSError):  # The child tries again, and says why.
        dispatcher.library()


class ForkServer:
    """Queues the steps that it is sent, and forks a child for each when its device is free.

    `memory_bytes` bounds what all children use together.
    """

    def __init__(
        self, work: Callable[[Start], Reply], scratch: Path, memory_bytes: float, replies: BinaryIO
    ) -> None:
        self._memory_bytes = memory_bytes
        self._alone: set[int] = set()
        self._work, self._scratch, self._replies = work, scratch, replies
        self._waiting: dict[int, Start] = {}
        self._locks: dict[int, CoreLock] = {}
        self._children: dict[int, Child] = {}
        self._resting: dict[str, ResidentChild] = {}
        self._cpu_time = UnchargedCpuTime()
        warming_up = resource.getrusage(resource.RUSAGE_CHILDREN)  # It ran the C compiler.
        self._unbilled_s = warming_up.ru_utime + warming_up.ru_stime
        self._spoke_at = 0.0
        self._told_held: tuple[str, ...] = ()

    def serve(self) -> None:
        decoder, unread = msgspec.json.Decoder(Start | Cancel), b""
        try:
            while True:
                self._admit()
                if self._gpus_held() != self._told_held:
                    self._reply(Reply(-1, Ending.DONE))
                poll = select.poll()
                waking = (fd for child in self._children.values() for fd in child.wake_fds)
                for descriptor in (0, *waking):
                    poll.register(descriptor, select.POLLIN)
                busy = self._children or self._waiting or self._resting
                ready = dict(poll.poll(1000 * _WATCH_EVERY_S if busy else None))
                for child in list(self._children.values()):
                    if ready.keys().isdisjoint(child.wake_fds):
                        child.enforce_limits()
                    else:
                        self._reply(self._rest(child) or self._bury(child))
                for uuid in [uuid for uuid, each in self._resting.items() if each.is_spent()]:
                    self._retire(uuid)
                self._make_room()
                if busy and time.monotonic() - self._spoke_at > SIGN_OF_LIFE_S:
                    self._reply(Reply(-1, Ending.DONE))
                if 0 in ready:
                    if not (data := os.read(0, 2**20)):
                        return
                    *lines, unread = (unread + data).split(b"\n")
                    for line in lines:
                        self._receive(decoder.decode(line))
        except BrokenPipeError:
            return
        finally:
            for child in list(self._children.values()):
                self._bury(child)
            for uuid in list(self._resting):
                self._retire(uuid)

    def _receive(self, request: Start | Cancel) -> None:
        if isinstance(request, Start):
            self._waiting[request.id] = request
        elif request.id in self._children:
            self._reply(self._bury(self._children[request.id]))
        elif self._waiting.pop(request.id, None):
            if request.id in self._locks:
                self._locks.pop(request.id).release()
            self._reply(Reply(request.id, Ending.FAILED, message="it was dropped before it began"))

    def _make_room(self) -> None:
        """A child that is not over its own limit is not at fault: it starts again, by itself."""
        if len(self._children) < 2 or self._memory_bytes == math.inf:
            return
        shared = psutil.Process().memory_info().rss
        used = shared + sum(max(0, c.memory_bytes - shared) for c in self._children.values())
        if used > self._memory_bytes:
            youngest = list(self._children.values())[-1]
            self._unbilled_s += self._bury(youngest).cpu_s
            self._alone.add(youngest.start.id)
            self._waiting = {youngest.start.id: youngest.start, **self._waiting}

    def _admit(self) -> None:
        """Starts steps in the order of their arrival on each set of cores."""
        blocked: list[Start] = []
        self._alone &= {*self._waiting, *self._children}
        # One whose device is held for it goes first: those before it wait for that very lock.
        for start in sorted(self._waiting.values(), key=lambda start: not start.held):
            if self._children and not self._alone.isdisjoint({start.id, *self._children}):
                return
            beside = [c.start for c in self._children.values() if _compete(c.start, start)]
            room = 1 if any(s.step.timed for s in (start, *beside)) else len(start.cores)
            if len(beside) < room and not any(_compete(start, other) for other in blocked):
                if start.id not in self._locks:
                    self._locks[start.id] = _lock_for(start)
                if self._locks[start.id].try_acquire():
                    self._fork(self._waiting.pop(start.id))
                    continue
            blocked.append(start)

    def _fork(self, start: Start) -> None:
        if start.uuid in self._resting and self._resting[start.uuid].takes(start):
            runner = self._children[start.id] = self._resting.pop(start.uuid)
            runner.resume(start)
            return
        self._retire(start.uuid)  # A GPU may be set to allow only one context.
        if isinstance(start.step, Serve) and start.step.in_engine:
            _build_engine()
        kind = ResidentChild if start.uuid and start.step.resident else Child
        try:
            self._children[start.id] = kind(start, self._work, self._scratch)
        except OSError as error:
            self._locks.pop(start.id).release()
            message = f"cannot start a worker: {error}"
            self._reply(Reply(start.id, Ending.REFUSED, reason="unsuitable_host", message=message))

    def _rest(self, child: Child) -> Reply | None:
        if not isinstance(child, ResidentChild) or (reply := child.pause()) is None:
            return None
        self._resting[child.start.uuid] = child
        del self._children[child.start.id]
        self._locks.pop(child.start.id).release()
        return reply

    def _retire(self, uuid: str) -> None:
        if runner := self._resting.pop(uuid, None):
            self._unbilled_s += runner.finish().cpu_s

    def _bury(self, child: Child) -> Reply:
        reply = self._children.pop(child.start.id).finish()
        self._locks.pop(child.start.id).release()
        return reply

    def _gpus_held(self) -> tuple[str, ...]:
        children = (*self._children.values(), *self._resting.values())
        return tuple(sorted(child.start.uuid for child in children if child.start.uuid))

    def _reply(self, reply: Reply) -> None:
        reply.gpus_held = self._told_held = self._gpus_held()
        reply.cpu_s += self._cpu_time.settle() + self._unbilled_s
        self._unbilled_s, self._spoke_at = 0.0, time.monotonic()
        _send(self._replies, reply)


def _send(replies: BinaryIO, reply: Reply) -> None:
    replies.write(msgspec.json.encode(reply) + b"\n")
    replies.flush()


def main() -> None:
    # Libraries print; only replies may reach the agent.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # Slurm signals every process of a job. Only the agent may act on that, or a candidate that was
    # running would seem to have crashed.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ensure_home()
    sys.modules["torch"] = None  # type: ignore[assignment]  # TVM would spend seconds on it.
    # Each build's lock holds two descriptors for every core: over 1,024 in all, from 22 cores on.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _MOST_DESCRIPTORS), hard))
    scratch = Path(sys.argv[1], "children")
    shutil.rmtree(scratch, ignore_errors=True)  # What the children of a killed server left.
    gc.disable()  # Imports leave little garbage, and each collection would walk all that they made.
    try:
        scratch.mkdir(0o700, parents=True, exist_ok=True)
        work = importlib.import_module(sys.argv[3])
        for plugin in filter(None, os.environ.get(PLUGINS_VARIABLE, "").split(",")):
            importlib.import_module(plugin.strip())
        work.warm_up(scratch)
    except Exception as error:
        _send(replies, Reply(0, Ending.FAILED, message=f"{type(error).__name__}: {error}"))
        return
    gc.freeze()  # A collection in a child would copy every page that holds an object.
    gc.enable()
    _send(replies, Reply(0, Ending.DONE))
    ForkServer(work.perform, scratch, float(sys.argv[2]), replies).serve()


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):  # The agent has gone.
        main()
    os._exit(0)

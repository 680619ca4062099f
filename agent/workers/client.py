"""The agent's end of the fork server."""

import asyncio
import contextlib
import itertools
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Self

import msgspec

from trimfleet.agent.workers.environment import child_environment
from trimfleet.agent.workers.protocol import SIGN_OF_LIFE_S, Cancel, Ending, Reply, Start
from trimfleet.agent.workers.steps import AnyStep
from trimfleet.core.errors import DiskFullError, UnsuitableHostError
from trimfleet.core.system.cpu_time import UnchargedCpuTime
from trimfleet.core.trial import Limits

_MAX_REPLY_BYTES = 2**28
_LEAST_FREE_BYTES = 2**24
_SILENCES = 10


class _Connection:
    """One life of the fork server."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process = process
        self.answers: dict[int, asyncio.Future[Reply | None]] = {}
        self.ready = self.expect(0)
        self.unclaimed_cpu_s = 0.0
        self.gpus_held: tuple[str, ...] = ()
        self.reading = asyncio.create_task(self._read())

    def expect(self, request: int) -> asyncio.Future[Reply | None]:
        """Resolves to None if the server dies first."""
        self.answers[request] = asyncio.get_running_loop().create_future()
        return self.answers[request]

    def send(self, request: Start | Cancel) -> None:
        assert self.process.stdin is not None
        if not self.process.stdin.is_closing():
            self.process.stdin.write(msgspec.json.encode(request) + b"\n")

    async def _line(self) -> bytes:
        """A server that has work and stays silent is killed, since it enforces all deadlines."""
        assert self.process.stdout is not None
        line, silences = asyncio.ensure_future(self.process.stdout.readline()), 0
        while not (await asyncio.wait([line], timeout=SIGN_OF_LIFE_S))[0]:
            silences = silences + 1 if self.answers and self.ready.done() else 0
            if silences == _SILENCES:
                self.process.kill()
        return line.result()

    async def _read(self) -> None:
        while (line := await self._line()).endswith(b"\n"):
            reply = msgspec.json.decode(line, type=Reply)
            self.gpus_held = reply.gpus_held
            answer = self.answers.pop(reply.id, None)
            if answer is None or answer.done():
                self.unclaimed_cpu_s += reply.cpu_s
            else:
                answer.set_result(reply)
        await self.process.wait()
        self.gpus_held = ()
        for answer in self.answers.values():
            if not answer.done():
                answer.set_result(None)


class Workers:
    """Sends steps to the fork server, which it starts when need be.

    `work` names the module whose `perform` the children call.
    """

    def __init__(
        self,
        scratch: Path,
        memory_bytes: int | None = None,
        work: str = "trimfleet.agent.workers.work",
    ) -> None:
        self._command = [sys.executable, "-P", "-m", "trimfleet.agent.workers.server"]
        self._command += [str(scratch), str(memory_bytes or "inf"), work]
        self._scratch, self._ids, self._cpu_time = scratch, itertools.count(1), UnchargedCpuTime()
        self._starting = asyncio.Lock()
        self._connection: _Connection | None = None

    async def __aenter__(self) -> Self:
        await self._connect()  # It warms up while the agent and its scheduler find each other.
        return self

    async def __aexit__(self, *_: object) -> None:
        connection = self._connection
        assert connection is not None and connection.process.stdin is not None
        connection.process.stdin.close()
        # A ready server buries its children first; one that is still importing has none.
        await asyncio.wait([connection.reading], timeout=5 if connection.ready.done() else 0)
        with contextlib.suppress(ProcessLookupError):
            connection.process.kill()
        await connection.reading

    async def _connect(self) -> _Connection:
        async with self._starting:
            if self._connection is None or self._connection.reading.done():
                process = await asyncio.create_subprocess_exec(
                    *self._command,
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    env=child_environment(),
                    limit=_MAX_REPLY_BYTES,
                    start_new_session=True,
                )
                self._connection = _Connection(process)
            return self._connection

    async def _try(self, start: Start, unreturned: Callable[[Reply], None]) -> Reply | None:
        connection = await self._connect()
        ready = await asyncio.shield(connection.ready)
        if ready is not None and ready.ending is not Ending.DONE:
            raise UnsuitableHostError(
                f"the compiler cannot start ({ready.message}). Reinstall trimfleet's dependencies."
            )
        if ready is None or connection.reading.done():
            return None
        answer = connection.expect(start.id)
        connection.send(start)
        try:
            reply = await asyncio.shield(answer)
        except asyncio.CancelledError:
            connection.send(Cancel(start.id))
            # The server kills the child at once, and says what it had used.
            if reply := await answer:
                unreturned(self._with_own_time(reply, connection))
            raise
        return reply and self._with_own_time(reply, connection)

    def _with_own_time(self, reply: Reply, connection: _Connection) -> Reply:
        reply.cpu_s += self._cpu_time.settle() + connection.unclaimed_cpu_s
        connection.unclaimed_cpu_s = 0.0
        return reply

    def children_on(self, uuid: str) -> int:
        """How many children are on this GPU, as the fork server last said."""
        return self._connection.gpus_held.count(uuid) if self._connection else 0

    def disk_problem(self) -> str:
        nearest = next(path for path in (self._scratch, *self._scratch.parents) if path.exists())
        if shutil.disk_usage(nearest).free >= _LEAST_FREE_BYTES:
            return ""
        return f"the disk of {self._scratch.parent} is full. Free space, or lower `cache`."

    async def perform(
        self,
        step: AnyStep,
        cores: tuple[int, ...],
        limits: Limits,
        uuid: str = "",
        unreturned: Callable[[Reply], None] = lambda _: None,
    ) -> Reply:
        """Runs a step in a child. The reply's `cpu_s` includes the agent's own time.

        If this raises or is cancelled, `unreturned` first gets the reply, for what the step cost.
        """
        for _ in range(3):  # The server's death is not the fault of the steps that it held.
            if reply := await self._try(
                Start(next(self._ids), step, cores, limits, uuid), unreturned
            ):
                # A step that failed on a full disk says nothing about its candidate.
                if reply.ending is not Ending.DONE and (problem := self.disk_problem()):
                    unreturned(reply)
                    raise DiskFullError(problem)
                return reply
        raise UnsuitableHostError("the compiler's process keeps dying. See the agent's log.")

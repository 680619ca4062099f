"""One forked child, from the fork server's side: start it, watch its limits, and bury it."""

import contextlib
import ctypes
import fcntl
import functools
import os
import resource
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import msgspec
import psutil

from trimfleet.agent.workers import sandbox
from trimfleet.agent.workers.environment import process_name
from trimfleet.agent.workers.protocol import Ending, Reply, Start
from trimfleet.agent.workers.steps import RESULT
from trimfleet.core.text.units import format_bytes

ANSWER_FD = 3
_PR_SET_PDEATHSIG, _PR_SET_NAME, _MFD_CLOEXEC = 1, 15, 1
_OUTPUT_TAIL_BYTES = 600
_MAX_ANSWER_BYTES = 2**26
_system_paths = functools.cache(sandbox.system_paths)
_libc = ctypes.CDLL(None, use_errno=True)


def _memory_file(name: bytes) -> int:
    """A file that a full disk cannot spoil. conda-forge's Python lacks `os.memfd_create`."""
    descriptor: int = _libc.memfd_create(name, _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Child:
    """A forked process that performs one step. `inherited` descriptors follow the answer's in it.

    Only the child holds the writing end of `ended_fd`'s pipe, so the pipe hangs up when it dies.
    Unlike a pidfd, that works under every Python and kernel.
    """

    def __init__(
        self,
        start: Start,
        work: Callable[[Start], Reply],
        scratch: Path,
        inherited: Sequence[int] = (),
    ) -> None:
        self.start = start
        self._verdict: Reply | None = None
        _system_paths()  # Worked out once, here, for all children.
        with contextlib.ExitStack() as held:  # A child that cannot start leaves nothing behind.
            scratch.mkdir(0o700, parents=True, exist_ok=True)  # The cache may have been deleted.
            self._scratch = tempfile.mkdtemp(dir=scratch)
            held.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            held.callback(os.close, answer := _memory_file(b"answer"))
            held.callback(os.close, output := _memory_file(b"output"))
            self._answer, self._output = answer, output
            self.ended_fd, alive = os.pipe()
            held.callback(os.close, self.ended_fd)
            self._began, parent = time.monotonic(), os.getpid()
            try:
                self.pid = os.fork()
                if self.pid == 0:
                    self._become_child(work, parent, (*inherited, alive))
            finally:
                os.close(alive)
            try:
                self._process = psutil.Process(self.pid)
            except OSError:
                self.kill()
                os.waitpid(self.pid, 0)
                raise
            self._held = held.pop_all()

    def _become_child(
        self, work: Callable[[Start], Reply], parent: int, inherited: Sequence[int]
    ) -> NoReturn:
        status = 1
        try:
            wanted = (os.open(os.devnull, os.O_RDONLY), self._output, self._output, self._answer)
            # First out of the way, so that none is overwritten before it has moved.
            spares = [fcntl.fcntl(each, fcntl.F_DUPFD, 16) for each in (*wanted, *inherited)]
            for number, spare in enumerate(spares):
                os.dup2(spare, number, inheritable=number < ANSWER_FD)
            # Only up to the highest in use: conda-forge's Python makes a system call for each.
            os.closerange(len(spares), max(map(int, os.listdir("/proc/self/fd"))) + 1)
            os.setsid()  # So that one signal ends it together with any linker that it has started.
            _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == parent:
                self._confine()
                self._serve(work)
            status = 0
        except BaseException as error:
            os.write(2, repr(error).encode())
        finally:
            os._exit(status)

    def _confine(self) -> None:
        start, writes = self.start, [self._scratch, os.devnull, *self.start.step.writes()]
        os.sched_setaffinity(0, start.cores)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # If the host runs out of memory, this should go first.
            Path("/proc/self/oom_score_adj").write_text("1000")
        os.chdir(self._scratch)
        tempfile.tempdir = os.environ["TMPDIR"] = self._scratch
        # No file can be larger than the memory that it is made in.
        most = resource.getrlimit(resource.RLIMIT_FSIZE)[1] % 2**64
        resource.setrlimit(resource.RLIMIT_FSIZE, (min(most, start.limits.memory_bytes),) * 2)
        if start.uuid:
            os.environ["CUDA_VISIBLE_DEVICES"] = start.uuid
            _libc.prctl(_PR_SET_NAME, process_name(start.uuid).encode())
        sandbox.confine([*_system_paths(), *self._reads()], writes, for_gpu=bool(start.uuid))

    def _reads(self) -> list[str]:
        return self.start.step.reads()

    def _serve(self, work: Callable[[Start], Reply]) -> None:
        self._answer_to(self.start, work)

    @staticmethod
    def _answer_to(start: Start, work: Callable[[Start], Reply]) -> Reply:
        reply = work(start)
        os.pwrite(ANSWER_FD, msgspec.json.encode(reply), 0)
        return reply

    @property
    def wake_fds(self) -> tuple[int, ...]:
        """One of these becomes readable when the step is over."""
        return (self.ended_fd,)

    def kill(self) -> None:
        for send in (os.killpg, os.kill):  # It may not have its own group yet.
            with contextlib.suppress(ProcessLookupError):
                send(self.pid, signal.SIGKILL)

    @property
    def memory_bytes(self) -> int:
        return int(self._process.memory_info().rss)

    def enforce_limits(self) -> None:
        """Memory is watched rather than capped: address-space limits misjudge threads and LLVM."""
        limits = self.start.limits
        if self._verdict is not None:
            return
        if time.monotonic() - self._began > limits.timeout_s:
            self._verdict = self._timeout()
        elif self.memory_bytes > limits.memory_bytes:
            self._verdict = self._out_of_memory()
        else:
            return
        self.kill()

    def _timeout(self) -> Reply:
        message = f"took over {self.start.limits.timeout_s:g} s"
        return Reply(self.start.id, Ending.TIMEOUT, message=message)

    def _out_of_memory(self) -> Reply:
        limit = format_bytes(self.start.limits.memory_bytes)
        message = f"used over {limit} of memory"
        return Reply(self.start.id, Ending.OUT_OF_MEMORY, message=message)

    def _crash(self, code: int) -> Reply:
        size = os.fstat(self._output).st_size
        tail = os.pread(self._output, _OUTPUT_TAIL_BYTES, max(0, size - _OUTPUT_TAIL_BYTES))
        if code == -signal.SIGKILL or b"bad_alloc" in tail:
            message = "was killed by the system, or refused memory; the host may be short of memory"
            return Reply(self.start.id, Ending.KILLED, message=message)
        how = f"crashed: {signal.strsignal(-code)}" if code < 0 else f"exited with status {code}"
        said = " ".join(tail.decode(errors="replace").split())
        return Reply(self.start.id, Ending.FAILED, message=f"{how}. {said}".strip())

    def _keep_result(self) -> None:
        """Children cannot write to the cache, so that none can spoil another's work."""
        made, home = Path(self._scratch, RESULT), self.start.step.result()
        if not home or not os.path.lexists(made) or os.path.exists(home):
            return
        # A link would make the agent read, on the child's behalf, what the child may not.
        with contextlib.suppress(OSError):
            entries = list(made.iterdir()) if made.is_dir() and not made.is_symlink() else [made]
            if all(entry.is_file() and not entry.is_symlink() for entry in entries):
                made.rename(home)

    def _read_answer(self) -> Reply | None:
        size = min(os.fstat(self._answer).st_size, _MAX_ANSWER_BYTES)
        try:
            return msgspec.json.decode(os.pread(self._answer, size, 0), type=Reply)
        except msgspec.DecodeError:
            return None

    def _concluded(self, reply: Reply, cpu_s: float) -> Reply:
        wall_s = time.monotonic() - self._began
        if reply.ending is Ending.DONE and wall_s > self.start.limits.timeout_s:
            reply = self._timeout()  # It ended between two looks.
        if reply.ending is Ending.DONE:
            self._keep_result()
        elif not os.path.isdir(self._scratch):
            reply = Reply(
                self.start.id, Ending.LOST_FOLDER, message="its scratch folder was deleted"
            )
        reply.id, reply.wall_s, reply.cpu_s = self.start.id, wall_s, cpu_s
        reply.ended_at = self._began + wall_s
        return reply

    def finish(self) -> Reply:
        """Ends the child if it still lives."""
        self.kill()
        _, status, usage = os.wait4(self.pid, 0)
        reply = self._verdict or self._read_answer()
        reply = reply or self._crash(os.waitstatus_to_exitcode(status))
        reply = self._concluded(reply, usage.ru_utime + usage.ru_stime)
        self._held.close()
        return reply

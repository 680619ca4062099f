"""Builds c/dispatcher.c, lends it threads, and hears from it which requests have finished."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import trimfleet.runtime
from trimfleet.core.errors import UnsuitableHostError, brief
from trimfleet.runtime.native import function_of, open_library
from trimfleet.server.engine.policy import Rules

SOURCES = Path(__file__).with_name("c")
MOST_CORES = 256
RunWhole = ctypes.CFUNCTYPE(None, ctypes.c_int64)
_ADDRESS = ctypes.c_void_p


class Runner(ctypes.Structure):
    """How to run a model: `struct runner` of c/dispatcher.c."""

    _fields_ = (
        *((name, _ADDRESS) for name in ("engine", "begin", "perform", "end", "version")),
        ("run_whole", RunWhole),
        ("one_at_a_time", ctypes.c_bool),
    )


class Submission(ctypes.Structure):
    """A request: `struct submission` of c/dispatcher.c."""

    _fields_ = (
        *((name, _ADDRESS) for name in ("runner", "profile", "data", "values", "seconds")),
        ("ticket", ctypes.c_int64),
        *((name, ctypes.c_double) for name in ("scale", "deadline", "target")),
        ("exact_cores", ctypes.c_int),
    )


class Counts(ctypes.Structure):
    """What the dispatcher has done so far: `struct counts` of c/dispatcher.c.

    `other_versions` counts the calls that ran another kernel than their plan's own. `slowdown` is
    the estimate of interference: how much longer than in their profiles calls have lately taken.
    `deciding_s` is the time spent between blocks.
    """

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("blocks", "blocks_ended_early", "other_versions")),
        *((name, ctypes.c_double) for name in ("slowdown", "deciding_s")),
    )


def compiled(source: Path) -> ctypes.CDLL:
    """A C file as a loaded library. It may include the files of c/ and of the runtime."""
    includes = (SOURCES, Path(trimfleet.runtime.__file__).with_name("c"))
    command = [*shlex.split(os.environ.get("CC") or "cc"), "-std=gnu11", "-O2", "-fPIC", "-shared"]
    command += ["-pthread", *(f"-I{folder}" for folder in includes), str(source)]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        try:
            subprocess.run([*command, "-o", library], capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            said = getattr(error, "stderr", b"").decode(errors="replace")
            raise UnsuitableHostError(
                "the server compiles its C dispatcher when it starts, and that failed: "
                f"{said.strip() or brief(error)}. Install a C compiler, for example with "
                "`apt install gcc libc6-dev`, or name one in the CC variable."
            ) from None
        return open_library(library.read_bytes(), source)


@functools.cache
def library() -> ctypes.CDLL:
    """Built once for each process. One that is to start no other process calls this first."""
    return compiled(SOURCES / "dispatcher.c")


def _function(name: str, result: Any, *args: Any) -> Any:
    """One that never waits for long, so it keeps the GIL. Getting that back could take longer."""
    return ctypes.PYFUNCTYPE(result, *args)((f"dispatcher_{name}", library()))


class Dispatcher:
    """The C dispatcher, with a thread for each core.

    `collect` calls `finished` with each request's ticket, and whether it had enough memory.
    """

    def __init__(self, cores: int, rules: Rules, finished: Callable[[int, bool], None]) -> None:
        self._finished = finished
        new = _function("new", _ADDRESS, _ADDRESS, ctypes.c_int, ctypes.c_int)
        self._submit = _function("submit", ctypes.c_bool, _ADDRESS, ctypes.POINTER(Submission))
        self._withdraw = _function("withdraw", ctypes.c_bool, _ADDRESS, ctypes.c_int64)
        self._count = _function("count", None, _ADDRESS, ctypes.POINTER(Counts))
        work = function_of(library(), "dispatcher_work", None, _ADDRESS, ctypes.c_int)
        self.pipe, self._writing = os.pipe()
        self._address = new(ctypes.byref(rules.as_c()), cores, self._writing)
        if not self._address:
            raise MemoryError
        self._workers = [
            threading.Thread(target=work, args=(self._address, core), daemon=True)
            for core in range(cores)
        ]
        for thread in self._workers:
            thread.start()

    def submit(self, submission: Submission) -> None:
        if not self._submit(self._address, submission):
            raise MemoryError

    def withdraw(self, ticket: int) -> bool:
        """Takes back a request, unless it has begun."""
        return bool(self._withdraw(self._address, ticket))

    def counts(self) -> Counts:
        self._count(self._address, counts := Counts())
        return counts

    def collect(self) -> bool:
        """Waits until some requests have finished. False once the dispatcher has stopped."""
        tickets = os.read(self.pipe, 4096)  # A ticket is written whole, so no read ends within one.
        for ticket in memoryview(tickets).cast("q"):
            self._finished(abs(ticket), ticket > 0)
        return bool(tickets)

    def stop(self) -> None:
        """No request may be left."""
        _function("close", None, _ADDRESS)(self._address)
        for thread in self._workers:
            thread.join()
        os.close(self._writing)

    def free(self) -> None:
        """After `stop`, once nothing collects."""
        os.close(self.pipe)
        _function("free", None, _ADDRESS)(self._address)

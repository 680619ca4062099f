"""A scheduler and one agent, as processes of their own, for as long as they are needed."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from trimfleet.core.errors import BadInputError, TrimfleetError, error_for
from trimfleet.core.files import try_lock
from trimfleet.core.host import default_state

_LOCK, _SOCKET = "embedded.lock", "embedded.socket"
_STOP_PATIENCE_S = 10
_MAX_SOCKET_FOLDER = 70  # A socket's path must fit 107 bytes.


@contextlib.contextmanager
def _turn(state: Path, say: Callable[[str], None]) -> Iterator[None]:
    path = state / _LOCK
    try:
        state.mkdir(parents=True, exist_ok=True)
        lock = try_lock(path)
    except OSError as error:
        raise BadInputError(
            f"cannot use {state}: {error.strerror}. Give another --state."
        ) from None
    if lock is None:
        say(f"waiting for another trimfleet to finish with {state}")
        lock = path.open("ab")
        fcntl.flock(lock, fcntl.LOCK_EX)
    with lock:
        yield


def _running_in(state: Path) -> str:
    """The address of the embedded scheduler that holds the state folder, if one does."""
    with contextlib.suppress(OSError):
        if (lock := try_lock(state / _LOCK)) is None:
            return f"unix:{(state / _SOCKET).resolve(strict=True)}"
        lock.close()
    return ""


@contextlib.contextmanager
def _daemon(role: str, *args: str) -> Iterator[subprocess.Popen[str]]:
    # In a session of its own, Ctrl-C reaches only us, and the job can still deliver.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", f"trimfleet.{role}", *args],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        try:
            process.communicate(timeout=_STOP_PATIENCE_S)  # Closing its input tells it to stop.
        except subprocess.TimeoutExpired:
            process.kill()
            process.communicate()


def _await_ready(process: subprocess.Popen[str]) -> None:
    assert process.stdout is not None
    reason, _, problem = process.stdout.readline().strip().partition(" ")
    if reason != "ready":
        raise error_for(reason, problem or "the embedded fleet could not start; see above for why")


class EmbeddedFleet:
    """`waited_s` is how long another one kept the state folder."""

    def __init__(
        self, address: str, processes: dict[str, subprocess.Popen[str]], waited_s: float
    ) -> None:
        self.address, self._processes, self.waited_s = address, processes, waited_s

    def check(self) -> None:
        """Raises if a daemon has died, since nothing will bring it back."""
        for role, process in self._processes.items():
            if process.poll() is not None:
                raise TrimfleetError(
                    f"the embedded {role} has died. Run the same command to resume."
                )


@contextlib.contextmanager
def embedded_fleet(
    state: str | os.PathLike[str] | None = None,
    say: Callable[[str], None] = lambda _: None,
    agent_config: str | os.PathLike[str] = "",
    *,
    join: bool = False,
) -> Iterator[EmbeddedFleet]:
    """Waits, and tells `say`, while another embedded fleet uses the same state folder.

    With `join` it yields that other one instead, which lasts only as long as its own command.
    """
    folder = Path(state or default_state()).absolute()
    if join and (address := _running_in(folder)):
        yield EmbeddedFleet(address, {}, 0.0)
        return
    began = time.monotonic()
    with _turn(folder, say), contextlib.ExitStack() as stack:
        waited_s = time.monotonic() - began
        short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_SOCKET_FOLDER
        sockets = tempfile.mkdtemp(prefix="trimfleet-", dir=None if short else "/tmp")
        stack.callback(shutil.rmtree, sockets, ignore_errors=True)
        agent, scheduler = f"unix:{sockets}/agent", f"unix:{sockets}/scheduler"
        processes = {
            "agent": stack.enter_context(
                _daemon("agent", agent, str(folder), os.fspath(agent_config))
            ),
            "scheduler": stack.enter_context(_daemon("scheduler", scheduler, str(folder), agent)),
        }
        for process in processes.values():
            _await_ready(process)
        (link := folder / _SOCKET).unlink(missing_ok=True)
        link.symlink_to(scheduler.removeprefix("unix:"))
        stack.callback(link.unlink, missing_ok=True)
        yield EmbeddedFleet(scheduler, processes, waited_s)

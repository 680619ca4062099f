"""A scheduler and one agent, as processes of their own, for as long as they are needed."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from trimfleet.core.errors import BadInputError, TrimfleetError, error_for
from trimfleet.core.system.files import try_lock
from trimfleet.core.system.host import default_state
from trimfleet.core.text.config import Prices, read_toml
from trimfleet.core.text.currencies import DEFAULT_CURRENCY, currency_of

_LOCK, _SOCKET, _CONFIG = "embedded.lock", "embedded.socket", "embedded-agent.toml"
_STOP_PATIENCE_S, _LOOK_EVERY_S = 10, 0.1
_MAX_SOCKET_FOLDER = 70  # A socket's path must fit 107 bytes.


def _turn(state: Path, say: Callable[[str], None], *, join: bool) -> BinaryIO | str:
    """The state folder's lock; or with `join`, the address of a `tune` that holds it."""
    for waited in itertools.count():
        try:
            state.mkdir(parents=True, exist_ok=True)
            if lock := try_lock(state / _LOCK):
                (state / _SOCKET).unlink(missing_ok=True)
                return lock
        except OSError as error:
            raise BadInputError(
                f"cannot use {state}: {error.strerror}. Give another --state."
            ) from None
        if join and (state / _SOCKET).exists():
            return f"unix:{(state / _SOCKET).resolve()}"
        if not waited:
            say(f"waiting for another trimfleet to finish with {state}")
        time.sleep(_LOOK_EVERY_S)
    raise AssertionError("the count has no end")


def _config_for(state: Path, given: str, *, join: bool) -> str:
    """A config may change the device class, so a look at past jobs uses the last one again."""
    link = state / _CONFIG
    if join:
        return given or (str(link.resolve()) if link.exists() else "")
    link.unlink(missing_ok=True)
    if given:
        link.symlink_to(os.path.abspath(given))
    return given


def _currency_in(config: str) -> str:
    with contextlib.suppress(BadInputError):  # The agent says what is wrong with its config.
        if config:
            return currency_of(read_toml(Prices, Path(config)).sign)
    return DEFAULT_CURRENCY


@contextlib.contextmanager
def _daemon(role: str, *args: str) -> Iterator[subprocess.Popen[str]]:
    # In a session of its own, Ctrl-C reaches only us, and the job can still deliver.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", f"trimfleet.{role}", *args],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Its threads spin once numpy is imported.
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
    """A running scheduler and its agent, as `embedded_fleet` yields them.

    `address` is its scheduler's. `waited_s` is how long another one kept the state folder.
    """

    address: str
    waited_s: float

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
    *,
    agent_config: str | os.PathLike[str] | None = None,
    join: bool = False,
    say: Callable[[str], None] = lambda _: None,
) -> Iterator[EmbeddedFleet]:
    """Waits, and tells `say`, while another embedded fleet uses the same state folder.

    With `join` it yields that other one instead, which lasts only as long as its own command.
    """
    folder = Path(state or default_state()).absolute()
    began, turn = time.monotonic(), _turn(folder, say, join=join)
    if isinstance(turn, str):
        yield EmbeddedFleet(turn, {}, 0.0)
        return
    with turn, contextlib.ExitStack() as stack:
        waited_s = time.monotonic() - began
        config = _config_for(folder, os.fspath(agent_config or ""), join=join)
        short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_SOCKET_FOLDER
        sockets = tempfile.mkdtemp(prefix="trimfleet-", dir=None if short else "/tmp")
        stack.callback(shutil.rmtree, sockets, ignore_errors=True)
        agent, scheduler = f"unix:{sockets}/agent", f"unix:{sockets}/scheduler"
        processes = {
            "agent": stack.enter_context(_daemon("agent", agent, str(folder), config)),
            "scheduler": stack.enter_context(
                _daemon("scheduler", scheduler, str(folder), agent, _currency_in(config))
            ),
        }
        for process in processes.values():
            _await_ready(process)
        if not join:  # One that would join is itself too short-lived to be joined.
            (folder / _SOCKET).symlink_to(scheduler.removeprefix("unix:"))
            stack.callback((folder / _SOCKET).unlink, missing_ok=True)
        yield EmbeddedFleet(scheduler, processes, waited_s)

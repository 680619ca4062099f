"""A process that holds a device and its changed clocks, until its input closes.

That happens however the agent ends, kill -9 included. It reads one `Change`, and answers with one
line: `ready`, or what went wrong.
"""

import contextlib
import os
import select
import signal
import sys
import time
from pathlib import Path

import msgspec

from trimfleet.agent.clocks import changes
from trimfleet.core.errors import TrimfleetError, brief
from trimfleet.core.system.locks import CoreLock, GpuLock

READY = "ready"
RETRY_S, _LOOK_EVERY_S = 1.0, 0.02


def _say(line: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, f"{line}\n".encode())


def _restore(change: changes.Change, parent: int) -> None:
    """Keeps the device from other work for as long as that fails and the agent lives."""
    while True:
        with contextlib.suppress(TrimfleetError):
            changes.restore(Path(change.note), Path(change.cpufreq))
            return
        if os.getppid() != parent:
            return
        time.sleep(RETRY_S)


def _keep(change: changes.Change, parent: int) -> None:
    lock = (
        GpuLock(change.cores, change.uuid)
        if change.uuid
        else CoreLock(change.cores, exclusive=True)
    )
    while not lock.try_acquire():
        if select.select([0], [], [], _LOOK_EVERY_S)[0]:
            return
    try:
        changes.make(change)
        _say(READY)
        sys.stdin.buffer.read()
    except TrimfleetError as error:
        _say(brief(error))
    finally:
        _restore(change, parent)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    parent = os.getppid()
    if line := sys.stdin.buffer.readline():
        _keep(msgspec.json.decode(line, type=changes.Change), parent)

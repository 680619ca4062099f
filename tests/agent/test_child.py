"""Children start, end and leave nothing behind, under any Python and any user."""

import asyncio
import gc
import os
import resource
import select
import signal
import subprocess
import time

import psutil
import pytest

from trimfleet.agent.devices import discover_cpu
from trimfleet.agent.workers import protocol, steps
from trimfleet.agent.workers.child import Child
from trimfleet.agent.workers.client import Workers
from trimfleet.agent.workers.resident import ResidentChild
from trimfleet.core.trial import Limits

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
DEVICE = discover_cpu()
START = protocol.Start(1, steps.Calibrate(DEVICE.cpu, 1), DEVICE.cores, Limits())

# conda-forge's Python, run by a user id that has no passwd entry.
BARE_HOST = """\
import os, pwd, signal
for module, names in ((os, "memfd_create pidfd_open P_PIDFD"), (signal, "pidfd_send_signal")):
    for name in names.split():
        vars(module).pop(name, None)
pwd.getpwuid = {}.__getitem__
"""


def held_once_steady(process):
    """Earlier tests' files and children may still be closing."""
    gc.collect()
    last = None
    while (held := (process.num_fds(), process.children())) != last:
        last = held
        time.sleep(0.25)
    return held


@pytest.mark.parametrize("kind", [Child, ResidentChild])
@pytest.mark.parametrize("refused", [(os, "pipe"), (os, "fork"), (psutil, "Process")])
def test_a_child_that_cannot_start_leaves_nothing_behind(tmp_path, monkeypatch, kind, refused):
    def refuse(*_):
        raise OSError("the host has run out")

    process = psutil.Process()
    before = held_once_steady(process)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="run out"):
        patch.setattr(*refused, refuse)
        kind(START, lambda _: time.sleep(600), tmp_path)
    assert (process.num_fds(), process.children()) == before
    assert not list(tmp_path.iterdir())


def reply_of(work, folder):
    child = Child(START, work, folder)
    ended = select.select(child.wake_fds, [], [], 60)[0]
    reply = child.finish()
    assert ended
    return reply


def test_a_crash_is_noticed_while_a_program_that_the_child_started_lives_on(tmp_path):
    def crash(_):
        subprocess.Popen(["sleep", "600"], close_fds=False)
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # Another test's library may handle it.
        os.kill(os.getpid(), signal.SIGUSR1)

    assert signal.strsignal(signal.SIGUSR1) in reply_of(crash, tmp_path).message


def test_a_child_closes_its_parent_s_descriptors_without_trying_every_number(tmp_path, monkeypatch):
    def close_one_by_one(low, high):
        assert high < resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        closerange(low, high)

    def report(start):
        held = [os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")]
        return protocol.Reply(start.id, protocol.Ending.DONE, message=" ".join(held))

    closerange = os.closerange
    monkeypatch.setattr(os, "closerange", close_one_by_one)
    with (tmp_path / "secret").open("w"):
        reply = reply_of(report, tmp_path)
    assert "answer" in reply.message and "secret" not in reply.message


def test_a_kernel_is_built_and_run_without_linux_s_newer_calls_or_a_home(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(BARE_HOST)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("HOME", raising=False)

    async def calibrate():
        async with Workers(tmp_path) as workers:
            return await workers.perform(START.step, START.cores, Limits())

    reply = asyncio.run(calibrate())
    assert reply.ending is protocol.Ending.DONE, reply.message

import gc
import os
import subprocess
import time

import psutil
import pytest

from trimfleet.agent.devices import discover_cpu
from trimfleet.agent.neighbours import BackOff, Family
from trimfleet.agent.workers import protocol, steps, timing
from trimfleet.agent.workers.child import Child
from trimfleet.agent.workers.resident import ResidentChild
from trimfleet.core.system import locks
from trimfleet.core.system.locks import CoreLock
from trimfleet.core.trial import Limits


@pytest.fixture
def private_cores(tmp_path, monkeypatch):
    for core in (0, 1):
        (tmp_path / f"cpu{core}/topology").mkdir(parents=True)
    monkeypatch.setattr(locks, "SYSFS_CPU", tmp_path)


def test_a_timed_run_owns_its_cores_and_is_not_starved(private_cores):
    builds = [CoreLock([0, 1], exclusive=False) for _ in range(3)]
    run = CoreLock([1], exclusive=True)
    assert builds[0].try_acquire() and builds[1].try_acquire()
    assert not run.try_acquire()
    assert not builds[2].try_acquire(), "it must queue behind the waiting run"
    builds[0].release()
    builds[1].release()
    assert run.try_acquire()
    assert not builds[2].try_acquire()
    run.release()
    assert builds[2].try_acquire()


def test_a_clock_that_stands_still_gives_no_time(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: 1.0)
    with pytest.raises(RuntimeError, match="no time"):
        timing.mean_seconds(lambda: None, 3)


def test_turns_alternate_their_order():
    order = []
    timing.in_turns([lambda: order.append("a"), lambda: order.append("b")], runs=1, rounds=3)
    assert "".join(order) == "abbaab"


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("kind", [Child, ResidentChild])
@pytest.mark.parametrize(
    "refused",
    ["trimfleet.agent.workers.child._memory_file", "os.pipe", "os.fork", "psutil.Process"],
)
def test_a_child_that_cannot_start_leaves_nothing_behind(tmp_path, monkeypatch, kind, refused):
    def refuse(*_):
        raise OSError("the host has run out")

    device, process = discover_cpu(), psutil.Process()
    start = protocol.Start(1, steps.Calibrate(device.cpu, 1), device.cores, Limits())
    gc.collect()  # Or other tests' files might close meanwhile.
    before = process.num_fds(), process.children()
    with monkeypatch.context() as patched, pytest.raises(OSError, match="run out"):
        patched.setattr(refused, refuse)
        kind(start, lambda _: time.sleep(600), tmp_path)
    assert (process.num_fds(), process.children()) == before
    assert not list(tmp_path.iterdir())


def test_courtesy_ignores_a_blip_and_returns_only_once_it_is_quiet():
    courtesy, states = BackOff(), []
    for load in (1, 0, 1, 1, 0.3, 0, 0, 0):
        courtesy.see(load)
        states.append(int(courtesy.backed_off))
    assert states == [0, 0, 0, 1, 1, 1, 1, 0]


def test_an_agent_s_family_follows_births_and_deaths():
    family = Family()
    before = family.pids()
    assert os.getpid() in before and os.getppid() not in before
    script = "(echo $BASHPID; read line); :"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["bash", "-c", script], **pipes) as child:
        born = {child.pid, int(child.stdout.readline())}
        assert len(born) == 2 and born <= family.pids()
    assert not born & family.pids()

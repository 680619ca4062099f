"""Clocks are set and restored: on a cpufreq tree, and by the real binding on NVML's stand-in."""

import asyncio
import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.replay import DEVICE
from support import gpus, powercap, programs
from support.processes import TRIMFLEET, eventually
from trimfleet.agent.clocks import cpufreq
from trimfleet.agent.clocks.clocks import Clocks
from trimfleet.agent.config import AgentConfig
from trimfleet.core.errors import DeniedError
from trimfleet.core.system.locks import CoreLock, GpuLock

CORE = min(os.sched_getaffinity(0))
WANTED = {
    "cpu": {"cpu_clock_mhz": 1400},
    "gpu": {"gpu_clock_mhz": 1875, "memory_clock_mhz": 800, "power_limit_w": 130},
}
USUAL = {"cpu": {"2000000", "3200000"}, "gpu": {"core": 0, "memory": 0, "power": 250_000}}
LOWERED = {"cpu": {"1400000"}, "gpu": {"core": 1875, "memory": 800, "power": 130_000}}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return gpus.build_nvml(tmp_path_factory.mktemp("nvml")).parent


class Host:
    def __init__(self, folder, library, kind):
        self.folder, self.kind, self.uuid = folder, kind, f"GPU-{folder.name}"
        self.environment = os.environ | {"LD_LIBRARY_PATH": str(library), "FAKE_NVML": str(folder)}
        (folder / "agent").mkdir()
        (folder / "agent.toml").write_text('state = "."\ncpufreq = "cpufreq"')
        gpus.put_gpu(folder, 0, self.uuid)
        (folder / "0.power").write_text("250000")  # An administrator's, below the board's own.
        self._limits = powercap.cpufreq_tree(folder / "cpufreq", [CORE])

    def clocks(self):
        return self._limits() if self.kind == "cpu" else gpus.clocks_of(self.folder, 0)

    def hold(self, wanted=None):
        script = Path(gpus.__file__).with_name("holding_clocks.py")
        command = [
            sys.executable,
            "-P",
            script,
            self.folder,
            self.kind,
            json.dumps(WANTED[self.kind] if wanted is None else wanted),
        ]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(command, **pipes, text=True, env=self.environment)
        self.controls = json.loads(process.stdout.readline())
        assert process.stdout.readline() == "set\n", process.communicate()
        return process

    def is_held(self):
        lock = GpuLock((), self.uuid) if self.kind == "gpu" else CoreLock([CORE], exclusive=False)
        try:
            return not lock.try_acquire()
        finally:
            lock.release()


@pytest.fixture(params=["cpu", "gpu"])
def host(request, tmp_path, library):
    return Host(tmp_path, library, request.param)


@pytest.mark.parametrize("ending", ["success", "failure", "kill -9", "its keeper is killed"])
def test_clocks_hold_the_device_and_are_restored(host, ending):
    process = host.hold()
    assert host.clocks() == LOWERED[host.kind] and host.is_held()
    if ending == "kill -9":
        process.kill()
        eventually(lambda: host.clocks() == USUAL[host.kind])
    elif ending == "its keeper is killed":
        psutil.Process(process.pid).children()[0].kill()
        eventually(lambda: host.clocks() == USUAL[host.kind])  # With no wait for the measurement.
    process.communicate("fail\n" * (ending == "failure"))
    assert host.clocks() == USUAL[host.kind]
    assert not list(host.folder.glob("agent/clocks/*"))


@pytest.mark.parametrize("restorer", ["restore-clocks", "agent"])
def test_what_a_killed_agent_and_keeper_left_is_restored_at_the_next_start(host, restorer):
    process = host.hold()
    (keeper,) = psutil.Process(process.pid).children()
    keeper.suspend()
    process.kill()
    keeper.kill()
    process.communicate()
    assert host.clocks() == LOWERED[host.kind]
    command = (TRIMFLEET, restorer, "--config", host.folder / "agent.toml")
    if restorer == "agent":
        with programs.serving(
            host.folder / "log", *command, "--listen", programs.free_address(), env=host.environment
        ):
            pass
    else:
        assert "of 1 device" in programs.run(*command, env=host.environment).stdout
    assert host.clocks() == USUAL[host.kind]


def test_a_gpu_offers_what_it_can_and_says_why_not_the_rest(tmp_path, library):
    host = Host(tmp_path, library, "gpu")
    gpus.put_gpu(tmp_path, 0, host.uuid, sm=75)
    host.hold({}).communicate()
    assert host.controls["power_limit_w"] == [100, 130, 160, 190, 220, 250]
    assert len(host.controls["gpu_clock_mhz"]) <= 16 and host.controls["gpu_clock_mhz"][-1] == 1980
    assert host.controls["memory_clock_mhz"] == "Not Supported"
    (tmp_path / "unprivileged").touch()
    host.hold({}).communicate()
    assert all("lacks the privilege" in host.controls[name] for name in WANTED["gpu"])
    assert host.clocks() == USUAL["gpu"] and not list(tmp_path.glob("agent/clocks/*"))


def test_a_device_whose_clocks_are_stuck_backs_off_until_they_are_restored(tmp_path, library):
    process = (host := Host(tmp_path, library, "gpu")).hold()
    (tmp_path / "unprivileged").touch()
    process.stdin.close()
    assert "cannot be restored" in process.stdout.readline() and host.is_held()
    (tmp_path / "unprivileged").unlink()
    assert process.stdout.readline() == "''\n" and host.clocks() == USUAL["gpu"]
    assert process.wait() == 0


@pytest.mark.parametrize(
    ("settings", "related", "why"),
    [
        ({}, "0", "allow_clocks"),
        ({"allow_clocks": True}, "0 1", "outside the device"),
        ({"allow_clocks": True}, "7", "no policy"),
    ],
)
def test_clocks_are_left_alone_unless_allowed_and_the_device_s_own(
    tmp_path, settings, related, why
):
    limits = powercap.cpufreq_tree(tmp_path, [0])
    (tmp_path / "policy0/related_cpus").write_text(related)

    async def change():
        clocks = Clocks(AgentConfig(cpufreq=tmp_path, **settings), DEVICE, tmp_path, print)
        async with clocks.set_to(WANTED["cpu"]):
            pass

    with pytest.raises(DeniedError, match=why):
        asyncio.run(change())
    assert limits() == USUAL["cpu"]


def test_a_policy_that_cannot_be_restored_keeps_no_other_lowered(tmp_path):
    limits = powercap.cpufreq_tree(tmp_path, [1])
    cpufreq.cap(tmp_path, saved := cpufreq.read(tmp_path, [1]), 1000)
    with pytest.raises(FileNotFoundError):
        cpufreq.restore(tmp_path, {0: (1, 2)} | saved | {2: (1, 2)})
    assert limits() == USUAL["cpu"]


def test_cores_that_are_offline_do_not_keep_the_others_clocks_from_changing(tmp_path, monkeypatch):
    powercap.cpufreq_tree(tmp_path, [0, 2])
    # Core 1 would share the policy of core 0, and core 2 has its own.
    (tmp_path / "policy0/related_cpus").write_text("0 1\n")
    (tmp_path / "policy0/affected_cpus").write_text("0\n")
    read_text = Path.read_text

    def busy_if_offline(path):
        if path.parent.name == "policy2":
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        return read_text(path)

    monkeypatch.setattr(Path, "read_text", busy_if_offline)
    assert cpufreq.levels(tmp_path, [0])[-1] == 3200
    assert cpufreq.read(tmp_path, [0]) == {0: (2_000_000, 3_200_000)}

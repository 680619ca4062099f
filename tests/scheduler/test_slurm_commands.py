"""What the scheduler asks of Slurm, and how it reads each release's answers. Scripts stand in."""

import asyncio
import shlex
import time
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from support.stores import opened
from trimfleet.agent import allocated
from trimfleet.core.errors import TrimfleetError, UnavailableError
from trimfleet.core.text.config import Bytes
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.data.allocation import Allocation, Ending
from trimfleet.scheduler.data.pool import Pool
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.pools import slurm
from trimfleet.scheduler.pools.autoscaler import Autoscaler
from trimfleet.scheduler.pools.listing import UNREADABLE, SlurmJob, read_sacct, read_squeue
from trimfleet.scheduler.pools.orders import Orders
from trimfleet.scheduler.pools.tracking import track

ORDERS = Orders(SchedulerConfig(listen="127.0.0.1:1"))
ORDER = ORDERS.write(Pool("p"), "a")


class Commands:
    def __init__(self, folder):
        self._folder = folder
        for name in ("sbatch", "squeue", "sacct", "scancel"):
            self.answer(name, "")

    def answer(self, name, output, before=""):
        """`before` is a line of shell that may end the command early."""
        path = self._folder / name
        calls, output = shlex.quote(f"{path}.calls"), shlex.quote(output)
        path.write_text(f'#!/bin/sh\necho "$*" >>{calls}\n{before}\nprintf %s {output}\n')
        path.chmod(0o755)

    def calls(self, name):
        path = self._folder / f"{name}.calls"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


@pytest.fixture
def commands(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))  # So that no real one can be found.
    return Commands(tmp_path)


@pytest.mark.parametrize(
    ("unset", "success", "status_127", "killed"),
    [
        pytest.param("0", "0", "32512", "9", id="22.05"),
        pytest.param("-2", "0", "32512", "9", id="22.05, with no value"),
        pytest.param("0:0", "0:0", "127:0", "0:9", id="23.02 to 26.05"),
        pytest.param("", "0:0", "127:0", "0:9", id="23.02 to 26.05, with no value"),
    ],
)
def test_the_queue_of_each_release_is_read(commands, unset, success, status_127, killed):
    lines = [
        f"1|waits|PENDING|Resources|{unset}|N/A|(null)|",
        f"2|runs|RUNNING|None|{unset}|None|(null)|",
        f"3|left|COMPLETED|None|{success}|Unknown||",
        f"4|failed|FAILED|NonZeroExitCode|{status_127}|N/A|no python | anywhere|",
        f"5|taken|PREEMPTED|None|{killed}|2026-01-02T03:04:05|(null)|",
        f"6_[1-9%2]|some|one's|PENDING|ReqNodeNotAvail, UnavailableNodes:n[1-2]|{unset}|N/A||",
    ]
    commands.answer("squeue", "\n".join(lines) + "\n")
    jobs = asyncio.run(slurm.queue())
    assert jobs == {
        "waits": SlurmJob("1", "PENDING", "Resources"),
        "runs": SlurmJob("2", "RUNNING"),
        "left": SlurmJob("3", "COMPLETED"),
        "failed": SlurmJob("4", "FAILED", "NonZeroExitCode", 32512, False, "no python | anywhere"),
        "taken": SlurmJob("5", "PREEMPTED", status=9, preempted=True),
        "some|one's": SlurmJob("6_[1-9%2]", "PENDING", "ReqNodeNotAvail, UnavailableNodes:n[1-2]"),
    }
    assert "exit status 127" in str(jobs["failed"]) and "signal 9" in str(jobs["taken"])
    assert [name for name, job in jobs.items() if job.ended] == ["left", "failed", "taken"]


def test_the_accounts_are_read():
    jobs = read_sacct("1|CANCELLED by 1000|a\n2|OUT_OF_MEMORY|b|c\n3|RUNNING|d\n4|a\n")
    assert [(name, job.state, job.ended) for name, job in jobs.items()] == [
        ("a", "CANCELLED", True),
        ("b|c", "OUT_OF_MEMORY", True),
        ("d", "RUNNING", False),
        ("4|a", UNREADABLE, False),
    ]


@pytest.mark.parametrize(
    "line",
    [
        "7|trimfleet-a|RUNNING|None|zero|N/A|(null)|",
        "7|trimfleet-a|HIBERNATING|None|0:0|N/A|(null)|",
        "7 trimfleet-a R",
        "\x1b[1mWelcome to the cluster",
    ],
)
def test_an_unreadable_line_is_reported_and_its_allocation_is_kept(commands, tmp_path, line):
    async def look():
        with opened(tmp_path / "store.db") as store:
            running = Allocation("a", "p", "", 0, time.time(), "7", time.time(), time.time())
            await store.allocations.save([running])
            fleet = Fleet(SchedulerConfig(pools=(Pool("p", min_agents=1),)), None, None, ())
            autoscaler = Autoscaler(store, fleet, ORDERS, list)
            await autoscaler.adopt()
            commands.answer("squeue", f"{line}\n")
            for _ in range(2):
                await autoscaler._step()
            (status,) = autoscaler.statuses()
            assert status.ready == 1 and repr(line) in status.reason
            assert commands.calls("sbatch") == commands.calls("scancel") == []

            commands.answer("sacct", "7|NODE_FAIL|trimfleet-a\n")
            await autoscaler._track()
            assert [each.ending for each in await store.allocations.all()] == [Ending.REVOKED]

    with capture_logs() as logs:
        asyncio.run(look())
    assert sum(repr(line) in entry.get("error", "") for entry in logs) == 1


def test_an_allocation_that_stays_unreadable_is_given_up_in_time():
    (job,), pool = read_squeue("nonsense").values(), Pool("p")
    queued = Allocation("a", "p", "", 0, 0)
    track(queued, pool, job, pool.queue_time, silent_s=pool.queue_time)
    assert queued.counts and queued.started_at is None
    for _ in range(2):
        track(queued, pool, job, pool.queue_time + 1)
    assert queued.ending is Ending.LEFT
    silent = Allocation("b", "p", "", 0, 0, started_at=1, ready_at=2)
    track(silent, pool, job, 400, silent_s=398)
    assert silent.ending is Ending.FAILED and "nonsense" in silent.reason


def memory_asked(commands):
    return [
        [flag for flag in call if flag.startswith("--mem")] for call in commands.calls("sbatch")
    ]


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({}, ["--mem=0"]),
        ({"cores": 8}, ["--mem=8192M"]),
        ({"cores": 8, "memory": Bytes(20 * 10**9)}, ["--mem=19074M"]),
        ({"options": ("--mem-per-cpu=2G",)}, ["--mem-per-cpu=2G"]),
        ({"options": ("--mem=9G",)}, ["--mem=9G"]),
        ({"options": ("--mem-bind=local",)}, ["--mem=0", "--mem-bind=local"]),
    ],
)
def test_a_pool_asks_for_memory_once(commands, settings, flags):
    commands.answer("sbatch", "Checking your quota\n12;cluster\nDone\n")
    assert asyncio.run(slurm.submit(Pool("p", **settings), "name", ORDER)) == "12"
    assert memory_asked(commands) == [flags]


def test_only_the_default_memory_is_left_out_where_slurm_refuses_it(commands):
    refusal = "echo 'sbatch: error: Memory specification can not be satisfied' >&2; exit 1"
    commands.answer("sbatch", "12\n", f'case "$*" in *--mem=*) {refusal};; esac')
    assert asyncio.run(slurm.submit(Pool("p", cores=1), "name", ORDER)) == "12"
    with pytest.raises(TrimfleetError, match="Memory specification"):
        asyncio.run(slurm.submit(Pool("p", memory=Bytes(2**30)), "name", ORDER))
    assert memory_asked(commands) == [["--mem=4608M"], [], ["--mem=1024M"]]


def test_a_submission_without_an_id_may_have_been_made_and_is_not_repeated(commands):
    commands.answer("sbatch", "Queued, with all its memory\n")
    with pytest.raises(UnavailableError, match="no job id.*Queued"):
        asyncio.run(slurm.submit(Pool("p"), "name", ORDER))
    assert len(commands.calls("sbatch")) == 1


@pytest.mark.parametrize(("granted_mib", "share"), [("4352", 2**32), ("1", None), ("", None)])
def test_an_agent_keeps_its_children_within_its_allocation(monkeypatch, granted_mib, share):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", granted_mib)
    assert allocated._config(ORDER, Path("unused")).memory == share

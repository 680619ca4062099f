"""Real agents under a real scheduler, through the commands that users type."""

import os
import subprocess
import sys

import numpy as np
import pytest

from support import powercap
from support.processes import Command, eventually, with_plugin
from trimfleet.client import Budget, Search, StopRule
from trimfleet.proto.v1 import agent_pb2, agent_pb2_grpc
from trimfleet.runtime import load
from trimfleet.transport import channels

CORES = sorted(os.sched_getaffinity(0))


def test_a_session_at_the_terminal(site):
    site.start_scheduler()
    site.agent("worker", "--label", "rack=[b]")

    def run(*args, status=0):
        command = Command(*args, env={"TRIMFLEET_SCHEDULER": site.scheduler.address}).finish()
        assert command.status == status, command.stderr
        return command

    (job,) = run(
        "submit", site.model(), "--trials=3", "--stop=budget", "--label", "rack=[b]", "--json"
    ).lines
    assert "ONNX Runtime" in run("watch", job["id"]).stdout
    assert run("jobs").stdout.splitlines()[1].split()[:4] == [job["id"], "model1", "local", "done"]
    assert (
        run("download", job["id"], "--out", site.folder / "out", "--json").lines[0]["trials"] == 3
    )
    assert load(site.folder / "out").run({"x0": np.ones((21, 48), np.float32)})[0].shape == (21, 80)
    assert "rack=[b]" in run("agents").stdout
    (agent,) = run("drain", "worker", "--json").lines
    assert agent["state"] == "draining"
    assert agent["description"]["versions"]["sketches"]["tiled"] >= 1
    (waiting,) = run("submit", site.model(), "--json").lines
    run("pause", waiting["id"])
    run("watch", waiting["id"], status=130)
    assert run("resume", waiting["id"], "--json").lines[0]["state"] == "running"
    assert run("cancel", waiting["id"], "--json").lines[0]["state"] == "cancelled"
    assert "no job 'nope'" in run("watch", "nope", status=2).stderr


@pytest.mark.sweep
def test_tune_rides_out_a_scheduler_restart_and_an_agents_sigterm(site):
    site.start_scheduler()
    agent = site.agent("worker")
    flags = ("--scheduler", site.scheduler.address, "--trials", "20", "--stop", "budget", "--json")
    command = Command("tune", site.model(), "--out", site.folder / "out", *flags)
    command.wait_for("epoch 1:")
    (job,) = site.client.jobs()
    site.client.download(job.id, site.folder / "early")
    assert load(site.folder / "early").run({"x0": np.ones((21, 48), np.float32)})[0].shape == (
        21,
        80,
    )
    early = site.client.get(job.id)
    assert (early.state, early.result.stop_reason) == ("running", "unfinished")
    site.scheduler.kill()
    command.wait_for("lost the scheduler")
    site.scheduler.start()
    eventually(lambda: (s := site.status("worker")) and s.devices and s.devices[0].queued)
    assert agent.stop() == 0
    assert agent.family() == []
    agent.start()
    (line,) = command.finish().lines
    assert (command.status, line["trials"], line["outcomes"].get("runtime_error")) == (0, 20, None)


@pytest.mark.sweep
@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_an_agent_splits_its_cores_and_both_devices_work(site):
    client = site.start_scheduler()
    site.agent("split", config=f'cores = "{CORES[0]},{CORES[1]}"\ndevices = 2\nmemory = "2GiB"')
    eventually(lambda: (status := site.status("split")) and len(status.devices) == 2)
    (job,) = client.submit(
        site.model(), budget=Budget(trials=10), search=Search(stop=StopRule.BUDGET)
    )
    assert client.wait(job.id).result.threads == 1
    assert all(device.trials for device in site.status("split").devices)
    assert {trial["limits"]["memory_bytes"] for trial in site.trials(job)} == {2**31}


@pytest.mark.quiet
def test_an_agent_that_shares_its_host_backs_off(site):
    site.start_scheduler()
    site.agent("polite", "--cores", CORES[0], config="shared_host = true")
    spin = f"import os; os.sched_setaffinity(0, [{CORES[0]}])\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as neighbour:
        try:
            assert "other programs" in site.await_state("polite", "backed_off").reason
        finally:
            neighbour.kill()


@pytest.mark.sweep
def test_a_real_upgrade_in_mid_job_repeats_the_import_and_keeps_the_budget(site):
    client = site.start_scheduler()
    agent = site.agent("worker")
    (job,) = client.submit(
        site.model(), budget=Budget(trials=24), search=Search(stop=StopRule.BUDGET)
    )
    eventually(lambda: client.get(job.id).progress.trials)
    agent.stop()
    agent.environment = with_plugin("newer_sketches")
    agent.start()
    assert client.wait(job.id).progress.trials == 24
    assert len({trial["candidate"]["version"] for trial in site.trials(job)}) == 2


def test_too_large_a_graph_is_refused(site):
    client = site.start_scheduler()
    site.agent("worker", config="max_nodes = 1")
    failure = client.wait(client.submit(site.model())[0].id).failure
    assert (failure.reason, "max_nodes" in failure.message) == ("over_limit", True)


def test_doctor_says_what_works_and_how_to_mend_the_rest(tmp_path):
    well = Command("doctor", "--json").finish()
    assert well.status == 0
    assert {"build", "run", "meter", "isolate"} <= {line["area"] for line in well.lines}
    assert all(line["ok"] or line["fix"] for line in well.lines if line["area"] == "isolate")
    ill = Command("doctor", env={"PATH": str(tmp_path), "CC": ""}).finish()
    assert (ill.status, "Install a C compiler" in ill.stdout) == (1, True)


@pytest.mark.quiet
def test_an_agents_books_add_up_to_the_meters_known_total(site):
    def books():
        stub = agent_pb2_grpc.AgentServiceStub(channels.channel(agent.address))
        return stub.Describe(agent_pb2.DescribeRequest()).joules, package.joules + dram.joules

    client = site.start_scheduler()
    with powercap.live_tree(site.folder / "tree") as (package, dram):
        agent = site.agent("metered", config='powercap = "tree"')
        before, true_before = books()
        job = client.wait(
            client.submit(
                site.model(), budget=Budget(trials=16), search=Search(stop=StopRule.BUDGET)
            )[0].id
        )
        after, true_after = books()
    assert after["metered"] - before["metered"] == pytest.approx(true_after - true_before, rel=0.02)
    assert job.usage.energy_j == pytest.approx(after["work"])
    assert min(after["idle"], after["other_programs"]) >= 0
    assert after["work"] + after["idle"] + after["other_programs"] == pytest.approx(
        after["metered"]
    )

"""Each kind of failure, provoked in a real child of a real agent, over a real stream."""

import os
import platform

import grpc
import psutil
import pytest

from support.agents import running_agent
from support.processes import eventually
from trimfleet.core.device import Cpu
from trimfleet.core.space import Candidate
from trimfleet.core.trial import Attempt, Conditions, Limits, Trial
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb

TIGHT = {"hangs": Limits(timeout_s=2), "memory": Limits(memory_bytes=600 * 2**20)}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with running_agent(tmp_path_factory.mktemp("agent")) as running:
        yield running


@pytest.mark.parametrize(
    ("fault", "outcome", "cause"),
    [
        ("declines", "invalid", "declined on purpose"),
        ("build_raises", "compile_error", "raised on purpose"),
        ("build_crashes", "compile_error", "Aborted"),
        ("build_hangs", "timeout", "2 s; --trial-timeout"),
        ("build_eats_memory", "out_of_memory", "600 MiB"),
        ("run_crashes", "runtime_error", "Segmentation fault"),
        ("run_exits", "runtime_error", "exited with status 0"),
        ("run_hangs", "timeout", "2 s; --trial-timeout"),
        ("run_eats_memory", "out_of_memory", "--trial-memory"),
        ("run_forks", "runtime_error", "exited with status 77"),
        ("wrong_values", "wrong_result", "should be"),
        ("writes_nothing", "wrong_result", "never written"),
    ],
)
def test_a_failure_costs_one_trial(agent, fault, outcome, cause):
    (failed,) = agent.measure([agent.faulty(fault)], TIGHT.get(fault.split("_")[-1]))
    assert (failed.outcome, failed.latency_us) == (outcome, None)
    assert cause in failed.error
    assert not agent.workers()
    (good,) = agent.measure([agent.good])
    assert good.outcome == "ok"
    assert good.latency_us > 0


def test_unknown_knobs_and_versions_are_invalid(agent):
    workload, knobs = agent.task.workload, agent.good.knobs
    trials = agent.measure(
        [
            Candidate(workload, "tiled", agent.good.version, knobs | {"rows": 10**6}),
            Candidate(workload, "tiled", 999, knobs),
            Candidate("0" * 64, "tiled", agent.good.version, knobs),
        ]
    )
    assert [trial.outcome for trial in trials] == ["invalid"] * 3


@pytest.mark.sweep
def test_waiting_does_not_count_against_the_limit(agent):
    hangs = agent.faulty("run_hangs")
    agent.measure([agent.good])  # Built already, it still queues behind what hangs.
    stuck = agent.start([hangs, hangs], Limits(timeout_s=4))
    eventually(agent.workers)
    assert agent.measure([agent.good], Limits(timeout_s=3))[0].outcome == "ok"
    assert len(agent.trials(stuck)) == 2


def test_a_rival_is_timed_in_turns(agent):
    (trial,) = agent.measure([agent.good], rival=agent.task.space.fallback)
    assert [m.purpose for m in trial.measurements] == ["screen", "confirm"]
    assert trial.measurements[-1].ratio < 1


def test_ending_the_call_ends_its_children(agent):
    call = agent.start([agent.faulty("build_hangs")], Limits(timeout_s=500))
    eventually(agent.workers)
    call.cancel()
    eventually(lambda: not agent.workers(), 20)


def scratch_of(child):
    """None until it has moved there."""
    return child.cwd() if child.cwd() != child.parent().cwd() else None


def test_the_fork_servers_death_is_nobodys_outcome(agent):
    call = agent.start([agent.faulty("build_hangs")], Limits(timeout_s=3))
    (child,) = eventually(agent.workers)
    scratch, hard = eventually(lambda: scratch_of(child)), child.rlimit(psutil.RLIMIT_NOFILE)[1]
    agent.process.rlimit(psutil.RLIMIT_NOFILE, (256, hard))
    child.parent().kill()
    assert agent.trials(call)[0].outcome == "timeout"
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
    assert not os.path.exists(scratch)
    (server,) = agent.process.children()
    assert server.rlimit(psutil.RLIMIT_NOFILE)[0] > 256, "many cores' locks need more"


def test_a_child_that_the_system_kills_once_is_started_again(agent):
    call = agent.start([agent.faulty("build_hangs")], Limits(timeout_s=2))
    eventually(agent.workers)[0].kill()
    assert agent.trials(call)[0].outcome == "timeout"


def test_the_daemon_itself_never_loads_tvm(agent):
    assert not [m.path for m in agent.process.memory_maps() if "tvm" in m.path or "torch" in m.path]


def test_build_and_run_are_calls_of_their_own(agent):
    def build(candidate, **where):
        attempt = Attempt("", candidate, agent.task.definition, Conditions(1))
        return agent.stub.Build(message(pb.BuildRequest, device="cpu0", attempt=attempt, **where))

    def run(kernel):
        attempt = Attempt("", agent.good, agent.task.definition, Conditions(1))
        request = message(pb.RunRequest, device="cpu0", attempt=attempt, kernel=kernel)
        return parse(agent.stub.Run(request).trial, Trial)

    assert run(build(agent.good).kernel).latency_us > 0
    assert "on purpose" in build(agent.faulty("build_raises")).error
    isa = "armv8-a" if platform.machine() == "x86_64" else "x86-64"
    foreign = build(agent.task.space.fallback, cpu=Cpu("another", isa, 2**15, 2**19, 0))
    assert "linking failed" in run(foreign.kernel).error


def test_calibration_times_a_real_kernel(agent):
    assert agent.stub.Calibrate(pb.CalibrateRequest(device="cpu0")).calibration.latency_us > 0


def test_too_large_a_batch_is_refused(agent):
    with pytest.raises(grpc.RpcError, match="max_batch"):
        agent.measure([agent.good] * 1025)

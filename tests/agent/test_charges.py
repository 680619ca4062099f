"""A real agent reports the cost of work that no answer carries: once, and to its own site."""

import contextlib
import queue
import time

import grpc
import pytest

from benchmarks.daemons import layers
from support.agents import running_agent
from support.processes import eventually
from trimfleet.core.cost import Charge, Cost, Payer
from trimfleet.core.model import Source
from trimfleet.core.system.files import digest_of
from trimfleet.core.trial import Attempt, Conditions, Limits
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb

PAYER = Payer("ours", job="j1")
HELD_S = 0.5


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with running_agent(tmp_path_factory.mktemp("agent")) as running:
        yield running


@contextlib.contextmanager
def stream(agent, site="ours"):
    """Yields a function that sends a request's fields, and the call."""
    requests = queue.Queue()
    requests.put(pb.MeasureRequest(device="cpu0", site=site))
    call = agent.stub.Measure(iter(requests.get, None), timeout=120)
    try:
        yield lambda **fields: requests.put(message(pb.MeasureRequest, **fields)), call
    finally:
        call.cancel()
        requests.put(None)


def charged(call, at_least_s=1e-9):
    """Adds up charges until their steps have lasted so long."""
    total = Cost()
    while total.wall_s < at_least_s:
        for charge in (parse(each, Charge) for each in next(call).charges):
            assert charge.payer == PAYER
            total += charge.cost
    return total


def start_hanging(agent, send, count):
    """Returns once a child has run the attempts for a while. Their kernel is built before."""
    hangs = agent.faulty("run_hangs")
    what = (hangs, agent.task.definition, Conditions(1), Limits(timeout_s=500))
    agent.stub.Build(message(pb.BuildRequest, device="cpu0", attempt=Attempt("", *what)))
    send(batch=[Attempt(str(n), *what, payer=PAYER) for n in range(count)])
    eventually(agent.workers)
    time.sleep(HELD_S)


@pytest.mark.parametrize("count", [1, 3], ids=["alone", "sharing a child"])
def test_withdrawn_attempts_are_charged_for_their_child(agent, count):
    with stream(agent) as (send, call):
        start_hanging(agent, send, count)
        (child,) = agent.workers()
        used_s = sum(child.cpu_times()[:2])
        send(withdrawn=[str(n) for n in range(count)])
        cost = charged(call, HELD_S)
    assert cost.device_s >= HELD_S
    assert cost.cpu_s >= used_s


def test_a_charge_waits_for_its_own_sites_next_stream_and_comes_once(agent):
    with stream(agent) as (send, _):
        start_hanging(agent, send, 1)
    eventually(lambda: not agent.workers())
    with stream(agent, "theirs") as (_, call):
        assert not next(call).charges
    with stream(agent) as (_, call):
        assert charged(call, HELD_S).device_s >= HELD_S
    with stream(agent) as (_, call):
        assert not next(call).charges


def analyzing(agent, path):
    agent.upload(path)
    source = Source(digest_of(path))
    return agent.stub.Analyze.future(
        message(pb.AnalyzeRequest, device="cpu0", source=source, payer=PAYER)
    )


def test_an_import_that_fails_is_charged(agent, tmp_path):
    (tmp_path / "bad.onnx").write_bytes(b"no model")
    with stream(agent) as (_, call):
        assert analyzing(agent, tmp_path / "bad.onnx").code() is grpc.StatusCode.INVALID_ARGUMENT
        assert charged(call).cpu_s > 0


def test_an_import_that_is_cancelled_is_charged(agent, tmp_path):
    with stream(agent) as (_, call):
        importing = analyzing(agent, layers(tmp_path / "deep.onnx", 1, depth=40))
        (child,) = eventually(agent.workers)
        child.suspend()  # So that it cannot end first.
        importing.cancel()
        assert charged(call).build_s > 0

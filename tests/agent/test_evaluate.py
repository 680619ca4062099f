"""Each purpose of `Evaluate`, with a choice among selections."""

import pytest

from support import powercap
from support.agents import running_agent
from trimfleet.agent.workers.duel import charged
from trimfleet.core.cost import Objective
from trimfleet.core.model import Evaluation, Selection, Source
from trimfleet.core.system.files import digest_of
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    (config := folder / "agent.toml").write_text(f'powercap = "{folder}/tree"')
    with powercap.live_tree(folder / "tree"), running_agent(folder, config) as running:
        yield running


@pytest.mark.parametrize("objective", [Objective.LATENCY, Objective.EDP])
@pytest.mark.parametrize("flags", [{}, {"assess": True}, {"deliver": True}], ids=str)
def test_one_of_two_selections_is_timed_and_only_a_delivery_has_files(agent, flags, objective):
    request = message(
        pb.EvaluateRequest,
        device="cpu0",
        threads=1,
        source=Source(digest_of(agent.model)),
        selections=[Selection((agent.task.space.fallback,)), Selection((agent.good,))],
        objective=objective,
        **flags,
    )
    found = parse(agent.stub.Evaluate(request).evaluation, Evaluation)
    assert not found.problem
    assert found.chosen in (0, 1)
    assert found.latency_ms > 0
    assert bool(found.files) == ("deliver" in flags)


def test_two_selections_are_compared_kernel_by_kernel(agent):
    def compared(*candidates):
        selections = [Selection((each,)) for each in candidates]
        source = Source(digest_of(agent.model))
        request = message(pb.EvaluateRequest, device="cpu0", source=source, selections=selections)
        return parse(agent.stub.Evaluate(request).evaluation, Evaluation)

    found = compared(agent.task.space.fallback, agent.good)
    # The model is one kernel, so that kernel makes all of the difference.
    assert found.changes == {agent.task.workload: pytest.approx(found.ratio - 1)}
    assert found.chosen == (1 / found.ratio < 0.98)
    assert compared(agent.good, agent.good).changes == {}


def test_a_new_kernel_answers_for_the_call_after_it():
    calls = [("a", 1), ("new", 2), ("a", 4), ("a", 8), ("new", 16), ("other", 32), ("a", 64)]
    assert charged(calls, ["new", "other"]) == {"": 1 + 8, "new": 2 + 4 + 16, "other": 32 + 64}

"""Each purpose of `Evaluate`, with a choice among selections."""

import pytest

from support import powercap
from support.agents import running_agent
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

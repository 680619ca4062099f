"""What an agent's start costs, and who pays for it."""

from support.agents import running_agent
from trimfleet.core.model import Source
from trimfleet.core.system.files import digest_of
from trimfleet.proto.convert import message
from trimfleet.proto.v1 import agent_pb2 as pb


def test_the_next_import_pays_for_the_probe_and_no_later_one_does(tmp_path):
    (config := tmp_path / "agent.toml").write_text(f'powercap = "{tmp_path}/no meter"')
    with running_agent(tmp_path, config) as agent:
        agent.stub.Describe(pb.DescribeRequest())
        request = message(pb.AnalyzeRequest, device="cpu0", source=Source(digest_of(agent.model)))
        first, second = (agent.stub.Analyze(request).cost for _ in range(2))
    # With no meter, all of a step's own CPU time is unmetered.
    assert first.cpu_s > first.unmetered_s
    assert second.cpu_s == second.unmetered_s

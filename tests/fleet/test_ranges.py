"""A job with ranges from flags to report, with an agent whose times are made up."""

import json

import pytest
from msgspec.structs import replace

from benchmarks.replay import ReplayAgent
from support import models
from trimfleet.cli.main import main
from trimfleet.client import Budget, Entry
from trimfleet.core.errors import UnsuitableHostError
from trimfleet.core.model import Evaluation, SizeTiming
from trimfleet.proto.convert import message
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.proto.v1.scheduler_pb2 import SubmitJobRequest

NAME = "<b>[red]\x1b"
FOUND = Evaluation(
    latency_ms=2,
    reference_ms=4,
    by_size=(SizeTiming({NAME: 2}, 1, 2, 4), SizeTiming({NAME: 8}, 0, 9)),
    checked_sizes=tuple(f"{NAME}={n}" for n in (1, 2, 3, 5, 7, 8)),
)


class RangingAgent(ReplayAgent):
    is_old = False

    async def Analyze(self, request, context):
        response = await super().Analyze(request, context)
        response.analysis.ranged = not self.is_old
        return response

    async def Evaluate(self, request, context):
        found = FOUND if request.deliver else replace(FOUND, by_size=())
        return message(pb.EvaluateResponse, evaluation=found)


def test_ranges_from_flags_to_report(site, tmp_path, capsys, monkeypatch):
    agent = site.replay("a", 0, kind=RangingAgent)
    client = site.start_scheduler("a")
    model = models.tiny_cnn(tmp_path / "m.onnx", batch=f'"{NAME}"')
    asked = ["tune", str(model), f"--out={tmp_path}/o", "--trials=0", "--json"]
    asked += [f"--dim={NAME}=1..8", f"--usual={NAME}=2:5", "--scheduler", site.scheduler.address]
    assert main(asked) == 0
    printed = capsys.readouterr()
    line = json.loads(printed.out)
    assert line["by_size"] == [
        {"sizes": {NAME: 2}, "weight": 1, "latency_ms": 2, "reference_ms": 4, "ratio": 0.5},
        {"sizes": {NAME: 8}, "weight": 0, "latency_ms": 9, "reference_ms": None, "ratio": None},
    ]
    assert (line["ranges"][0]["high"], len(line["checked_sizes"])) == (8, 6)
    for text in (r"<b>[red]\x1b=1..8", "weighted mean", "0.50 times ONNX Runtime's 4", "6 sizes"):
        assert text in printed.err
    page = (tmp_path / "o/report.html").read_text()
    assert all(text in page for text in ("&lt;b&gt;[red]", "weighted mean", "Checked at 6 sizes"))
    assert "<b>[red]" not in page

    agent.is_old, settings = True, {"dims": {NAME: (1, 9)}, "budget": Budget(trials=0)}
    (job,) = client.submit(model, **settings)
    assert "too old for ranges" in client.wait(job.id).failure.message
    client.plan([Entry(model, dims=settings["dims"])])  # An embedded agent imports it instead.

    def as_an_old_scheduler(method, request, call=client._call):
        if isinstance(request, SubmitJobRequest):
            request = SubmitJobRequest.FromString(request.SerializeToString())
            request.tune.source.ClearField("ranges")
        return call(method, request)

    monkeypatch.setattr(client, "_call", as_an_old_scheduler)
    with pytest.raises(UnsuitableHostError, match="scheduler is too old for ranges"):
        client.submit(model, **settings)

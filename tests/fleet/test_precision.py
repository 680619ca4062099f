"""How a job chooses its narrow layers, with an agent whose errors and times are made up."""

import copy
import json
import math

import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.replay import ReplayAgent
from support.processes import eventually
from trimfleet.cli.main import main
from trimfleet.client import Budget, Search
from trimfleet.client.onnx_files import model_file
from trimfleet.core.errors import UnsuitableHostError
from trimfleet.core.model import Analysis, Evaluation, Selection
from trimfleet.core.precision import Accuracy, Layer, Narrowing, Offer, Precision
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.proto.v1.scheduler_pb2 import SubmitJobRequest

LAYERS = tuple("abcdefgh")
INT8 = Offer(Precision.INT8, Narrowing(int8=LAYERS), 0.01)
BFLOAT16 = Offer(Precision.BFLOAT16, Narrowing(bfloat16=LAYERS), 0.001)


class NarrowingAgent(ReplayAgent):
    """Each narrow layer adds its type's `error`, and saves its `saved_ms` of 10 ms."""

    def __init__(self, *args):
        super().__init__(*args)
        self.offers, self.calibrations, self.evaluated = (INT8,), 0, []
        self.error, self.saved_ms = (
            {"int8": 0.001, "bfloat16": 0.0001},
            {"int8": 1, "bfloat16": 0.5},
        )
        self.spoils = lambda selection: False

    async def Analyze(self, request, context):
        if not request.offers:
            return await super().Analyze(request, context)
        self.calibrations += 1
        return message(pb.AnalyzeResponse, analysis=Analysis((), 0, offers=self.offers))

    async def Evaluate(self, request, context):
        narrowing = parse(request.narrowing, Narrowing)
        self.evaluated.append(narrowing)
        types = dict.fromkeys(narrowing.int8, "int8") | dict.fromkeys(
            narrowing.bfloat16, "bfloat16"
        )
        found = Evaluation(latency_ms=10 - sum(self.saved_ms[each] for each in types.values()))
        if narrowing and (request.assess or request.deliver):
            error = sum(self.error[each] for each in types.values())
            if request.deliver and self.spoils(parse(request.selections[0], Selection)):
                error = 0.3
            found = replace(
                found, accuracy=Accuracy(error, 16, 0.5, not request.source.calibration)
            )
        if request.deliver:
            layers = (Layer(name, Precision(types.get(name, "float32")), 1, 10) for name in LAYERS)
            found = replace(found, layers=tuple(layers))
        return message(pb.EvaluateResponse, evaluation=found)


@pytest.fixture
def agent(site):
    made = site.replay("a", 0, kind=NarrowingAgent)
    site.start_scheduler("a")
    return made


def data_for(model):
    random = np.random.default_rng(0)
    return {each.name: random.random((4, *each.sizes)) for each in model_file.read(model).inputs}


def tuned(site, precision, *, calibrated=True, trials=0, **settings):
    model = site.model()
    settings |= {"calibration": data_for(model)} if calibrated else {}
    (job,) = site.client.submit(
        model, precision=precision, budget=Budget(trials=trials), **settings
    )
    return site.client.wait(job.id)


def test_layers_are_widened_until_the_bound_holds_and_the_user_hears(site, agent, tmp_path, capsys):
    agent.error["int8"] = 0.006
    np.savez(tmp_path / "data.npz", **data_for(model := site.model()))
    asked = ["tune", str(model), f"--out={tmp_path}/o", "--trials=0", "--json"]
    asked += ["--precision=int8", f"--calibration={tmp_path}/data.npz", "--max-error=3.2%"]
    assert main([*asked, "--scheduler", site.scheduler.address]) == 0
    assert [len(each.int8) for each in agent.evaluated] == [8, 6, 5, 5]
    printed = capsys.readouterr()
    line = json.loads(printed.out)
    assert (line["precision"], line["first_ms"], line["top1_agreement"]) == ("int8", 5, 0.5)
    assert line["relative_error"] == pytest.approx(0.03)
    assert line["layers"][-1] == {"task": "h", "precision": "float32", "calls": 1, "flops": 10}
    report = (tmp_path / "o/report.html").read_text()
    for said in (
        "int8 in 5 layers (62% of the arithmetic); float32 in f, g, h",
        "relative error 3% (the bound is 3.2%) on 16 held-out samples; top-1 agreement 50.0%",
        "3 layers went back to a wider type, to keep the error within 3.2%: h, g, f",
        "With every layer in int8 the error is 4.8%; --max-error 0.053 would allow that",
    ):
        assert said in printed.err
        assert said in report
    assert "<td>float32<td" in report


def test_a_model_that_cannot_be_narrowed_stays_float32_and_says_why(site, agent):
    agent.error["int8"] = math.nan
    job = tuned(site, "int8")
    assert job.result.evaluation.accuracy is None
    assert job.result.notes[0].startswith("the model stayed float32: no layer in int8 keeps")
    agent.offers = (Offer(Precision.INT8, Narrowing(), 0.0),)
    assert "it has no float32 convolution" in tuned(site, "int8").result.notes[0]
    agent.offers = ()
    untried, unchanged = tuned(site, "auto", calibrated=False).result.notes
    assert "did not try int8" in untried
    assert "keeps its own types" in unchanged


def test_auto_takes_the_fastest_within_the_bound(site, agent):
    agent.offers = (INT8, BFLOAT16)
    assert tuned(site, "auto").narrowed.offer == INT8

    agent.error["int8"] = 0.009
    job = tuned(site, "auto")
    assert (job.narrowed.offer, job.progress.first_ms) == (BFLOAT16, 6)
    assert job.result.notes == (
        "--precision auto chose bfloat16. Before tuning, float32 took 10 ms; int8 took 8 ms; "
        "bfloat16 took 6 ms",
    )

    agent.offers = (BFLOAT16,)
    assert "on random numbers" in tuned(site, "auto", calibrated=False).result.notes[-1]
    agent.saved_ms["bfloat16"] = 0.02
    job = tuned(site, "auto")
    assert (job.progress.first_ms, job.result.evaluation.latency_ms) == (10, 10)
    assert "no narrow type was clearly faster" in job.result.notes[0]


def test_a_build_beyond_the_bound_is_never_delivered(site, agent):
    def is_tuned(selection):
        return any(each.knobs != {"a": 4, "b": 4} for each in selection.candidates)

    class Sloped(type(agent.recording)):
        def look_up(self, candidate):
            return 1.0 + sum(candidate.knobs.values())

    agent.recording, agent.spoils = Sloped(agent.recording.analysis, {}), is_tuned
    result = tuned(site, "int8", trials=30, search=Search(stop="budget")).result
    assert result.evaluation.accuracy.relative_error < 0.02
    assert "rejected: it had an error of 30%, above the bound of 2%" in result.notes[0]

    agent.spoils = lambda selection: True
    job = tuned(site, "int8")
    assert job.result is None
    assert "error of 30%, above the bound of 2%; --max-error 0.3" in job.failure.message


def test_a_job_resumes_with_its_choice(site, agent):
    agent.error["int8"], agent.trial_s = 0.003, 0.05
    client, model = site.client, site.model()
    settings = {"precision": "int8", "calibration": data_for(model), "resume": True}
    settings |= {"budget": Budget(time_s=600), "search": Search(stop="budget")}
    (job,) = client.submit(model, **settings)
    eventually(lambda: client.get(job.id).progress.trials)
    client.pause(job.id)
    before = client.wait(job.id)
    agent.evaluated.clear()
    assert client.submit(model, **settings)[0].id == job.id
    eventually(lambda: client.get(job.id).progress.trials > before.progress.trials)
    client.pause(job.id)
    assert client.wait(job.id).result.notes == before.result.notes
    assert (agent.calibrations, set(agent.evaluated)) == (1, {Narrowing(int8=LAYERS[:6])})


def test_older_daemons_are_found_out(site, monkeypatch):
    site.replay("a", 0)
    client = site.start_scheduler("a")
    assert "agent is too old for --precision auto" in tuned(site, "auto").failure.message
    send = client._call

    def as_to_an_older_one(method, request):
        if isinstance(request, SubmitJobRequest):
            request = copy.deepcopy(request)
            request.tune.options.ClearField("precision")
        return send(method, request)

    monkeypatch.setattr(client, "_call", as_to_an_older_one)
    with pytest.raises(UnsuitableHostError, match="scheduler is too old.*trimfleet cancel"):
        client.submit(site.model(), precision="bfloat16")

"""Jobs that go without a sketch, because it is excluded or because it raises."""

import copy
import json

import pytest

from benchmarks.replay import Recording
from trimfleet.cli.main import main
from trimfleet.client import Budget, Entry, Search
from trimfleet.core.errors import BadInputError, UnsuitableHostError
from trimfleet.core.fleet import PROTOCOL, Versions
from trimfleet.core.model import Analysis
from trimfleet.core.space import PLAIN, Candidate, Knob, Sketch, Space, Task
from trimfleet.proto.v1.scheduler_pb2 import SubmitJobRequest

VERSIONS = Versions(PROTOCOL, sketches={"tiled": 1, "winograd": 1, "plain": 1, "lowering": 1})


def task(name, *sketches, **errors):
    described = tuple(Sketch(each, 1, (Knob("a", tuple(range(6))),)) for each in sketches)
    starts = tuple(Candidate(name, each, 1, {"a": 3}) for each in sketches)
    space = Space(described, starts, Candidate(name, PLAIN, 1), errors)
    return Task(name, name, b"", "conv", 1, 1, 1, space)


class WinogradWins(Recording):
    """Notes the sketch of every candidate that is timed, alone, as a rival or in a model."""

    seen: set = set()

    def look_up(self, candidate):
        self.seen.add(candidate.sketch)
        return 1.0 if candidate.sketch == "winograd" else 5.0


@pytest.fixture
def recording(site):
    tasks = (
        task("both", "winograd", "tiled", mine="KeyError: 'rows'"),
        task("only", "winograd", mine="KeyError: 'rows'"),
    )
    site.replay("a", 0, versions=VERSIONS).recording = made = WinogradWins(Analysis(tasks, 0), {})
    site.start_scheduler("a")
    return made


def test_an_excluded_sketch_is_never_run_whoever_measured_it(site, recording):
    client, model, budget = site.client, site.model(), Budget(trials=40)
    entries = [Entry(model, name="all"), Entry(model, name="some", exclude_sketches=["winograd"])]
    every, some = (client.wait(job.id) for job in client.submit_group(entries, budget=budget))
    assert (every.result.evaluation.latency_ms, every.result.fallbacks) == (0.002, ())
    assert (some.result.evaluation.latency_ms, some.result.fallbacks) == (0.01, ("only",))

    # The store now has winograd's trials for this model.
    recording.seen.clear()
    search = Search("auto,random,grid,genetic,annealing", exclude_sketches=["winograd"])
    for path in (model, site.model()):
        jobs = [client.wait(job.id) for job in client.submit(path, search=search, budget=budget)]
        assert {job.result.fallbacks for job in jobs} == {("only",)}
    assert recording.seen == {"tiled", PLAIN}

    (bare,) = client.submit(model, exclude_sketches=["winograd", "tiled"])
    assert client.wait(bare.id).result.fallbacks == ("both", "only")


def test_only_the_same_exclusions_resume_a_job(site):
    client, model = site.start_scheduler(), site.model()

    def job_for(*names):
        return client.submit(model, resume=True, exclude_sketches=names)[0].id

    both = job_for("tiled", "winograd")
    assert len({both, job_for(), job_for("winograd")}) == 3
    assert job_for("winograd", "tiled", "winograd") == both


def test_a_name_that_no_agent_has_is_refused(site):
    client, model = site.start_scheduler("a"), site.model()
    (early,) = client.submit(model, exclude_sketches=["winogard"])
    site.replay("a", versions=VERSIONS)
    listed = "there is no sketch 'winogard' to exclude. The sketches are tiled, winograd."
    assert client.wait(early.id).failure.message == listed
    with pytest.raises(BadInputError, match=listed):
        client.submit(model, exclude_sketches=["winogard"])
    with pytest.raises(BadInputError, match="'plain' cannot be excluded"):
        client.submit(model, exclude_sketches=["plain"])
    with pytest.raises(BadInputError, match="takes a list of names"):
        client.submit(model, exclude_sketches="winograd")


def test_a_scheduler_that_ignores_the_exclusion_is_found_out(site, monkeypatch):
    client = site.start_scheduler()
    send = client._call

    def as_to_an_older_one(method, request):
        if isinstance(request, SubmitJobRequest):
            request = copy.deepcopy(request)
            request.tune.search.ClearField("exclude_sketches")
        return send(method, request)

    monkeypatch.setattr(client, "_call", as_to_an_older_one)
    with pytest.raises(UnsuitableHostError, match="too old to exclude.*trimfleet cancel"):
        client.submit(site.model(), exclude_sketches=["winograd"])


def test_the_user_hears_of_a_sketch_that_raised(site, recording, tmp_path, capsys):
    asked = ["tune", str(site.model()), f"--out={tmp_path}/o", "--trials=2", "--json"]
    assert main([*asked, "--scheduler", site.scheduler.address, "--exclude-sketch=tiled"]) == 0
    printed = capsys.readouterr()
    line = json.loads(printed.out)
    failure = {"sketch": "mine", "tasks": ["both", "only"], "error": "KeyError: 'rows'"}
    assert (line["sketch_failures"], line["exclude_sketches"]) == ([failure], ["tiled"])
    said = "mine was left out of both, only, because it raised KeyError"
    assert printed.err.count(said) == 2, "in the progress and in the summary"
    assert said in (tmp_path / "o/report.html").read_text()

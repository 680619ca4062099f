"""A job with `--versions` has a result, whatever becomes of its versions."""

import asyncio
import copy
import json

import pytest

from benchmarks.replay import Recording, ReplayAgent
from support import landscape
from support.processes import eventually
from trimfleet.client import Budget, Entry, Search
from trimfleet.core.errors import BadInputError, UnsuitableHostError
from trimfleet.core.job import JobState
from trimfleet.core.model import Analysis
from trimfleet.proto.v1.scheduler_pb2 import SubmitJobRequest

SEARCH = Search(stop="budget", versions=3)


class Versioning(ReplayAgent):
    """Keeps all that it is offered, unless its `manner` is another."""

    async def start(self, address, blobs):
        self.manner, self.offers, self.store = "", [], blobs
        return await super().start(address, blobs)

    async def Evaluate(self, request, context):
        response = await super().Evaluate(request, context)
        found, offered = response.evaluation, request.HasField("versions")
        if request.deliver:
            manifest = {"whole": "" if self.manner == "regions" else "plan", "offered": offered}
            found.files["manifest.json"] = self.store.add(json.dumps(manifest).encode())
        if offered:
            self.offers.append(request.versions)
            while self.manner == "slow":
                await asyncio.sleep(0.02)
            if self.manner == "refuses":
                raise BadInputError("not today")
            if self.manner == "crashes":
                found.problem = "runtime error: on purpose"
            elif self.manner != "old":
                found.versions.timed = found.versions.kept = len(request.versions.candidates)
        return response


@pytest.fixture
def agent(site):
    made, task = site.replay("a", kind=Versioning, trial_s=0), landscape.task("a")
    costs = {each.key: 10.0 for each in landscape.everything(task)}
    made.recording = Recording(Analysis((task,), 0), {"a": costs})
    site.start_scheduler("a")
    return made


def test_versions_are_added_or_the_result_says_why_not(site, agent):
    model = site.model()

    def tuned(search=SEARCH, **budget):
        (job,) = site.client.submit(model, search=search, budget=Budget(**budget))
        return site.client.wait(job.id)

    plain = tuned(Search(stop="budget"), trials=8).result
    assert (plain.evaluation.versions, plain.notes, agent.offers) == (None, (), [])
    warm = tuned(trials=0).result  # The candidates are those of the first job's trials.
    assert (warm.evaluation.versions.kept, agent.offers[0].most) == (6, 3)
    assert warm.evaluation.files["manifest.json"] != plain.evaluation.files["manifest.json"]

    said = {"old": "agent is too old", "crashes": "on purpose", "regions": "as one plan"}
    said["refuses"] = "not today"
    cases = [*((manner, None, why) for manner, why in said.items()), ("", 5, "--time ran out")]
    for agent.manner, time_s, why in cases:
        job = tuned(trials=0, time_s=time_s)
        assert (job.state, job.result.evaluation.versions) == (JobState.DONE, None)
        assert any(why in note for note in job.result.notes)
    assert len(agent.offers) == 4


def test_a_job_that_is_paused_while_they_are_timed_gets_them_once_resumed(site, agent):
    client, agent.manner = site.client, "slow"
    entry, search = Entry(site.model(), versions=2), Search(stop="budget")
    (job,) = client.submit_group([entry], search=search, budget=Budget(trials=8))
    eventually(lambda: agent.offers)
    client.pause(job.id)
    paused = client.wait(job.id)
    assert (paused.state, paused.result.evaluation.versions) == (JobState.PAUSED, None)
    agent.manner = ""
    client.resume(job.id)
    done = client.wait(job.id)
    assert (done.state, done.result.evaluation.versions.kept) == (JobState.DONE, 4)
    assert not done.result.notes


def test_bad_counts_and_an_older_scheduler_are_refused(site, monkeypatch):
    client = site.start_scheduler()
    for count in (0, 9, 2.0, "2"):
        with pytest.raises(BadInputError, match="from 1 to 8"):
            client.submit_group([Entry(site.model(), versions=count)])
    send = client._call

    def as_to_an_older_one(method, request):
        if isinstance(request, SubmitJobRequest):
            request = copy.deepcopy(request)
            request.tune.search.ClearField("versions")
        return send(method, request)

    monkeypatch.setattr(client, "_call", as_to_an_older_one)
    with pytest.raises(UnsuitableHostError, match="too old for --versions.*trimfleet cancel"):
        client.submit(site.model(), search=Search(versions=2))

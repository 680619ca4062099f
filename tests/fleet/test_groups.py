"""Several models or tuners in one submission, on a real scheduler with replaying agents."""

import asyncio
import json

import pytest
from msgspec.structs import asdict, replace

from benchmarks.replay import ReplayAgent
from support.processes import Command, eventually
from trimfleet.client import Budget, Entry, Search, winners
from trimfleet.core.cost import Component, Cost, Energy, EnergySource, Phase
from trimfleet.core.errors import BadInputError
from trimfleet.proto.convert import message
from trimfleet.proto.v1 import types_pb2

TIRELESS = Search(stop="budget")


def cost(seconds):
    energy = Energy(Component.CPU_PACKAGE, Phase.RUN, EnergySource.ESTIMATED, "", 10 * seconds)
    return Cost(seconds, seconds, seconds, 0, (energy,), seconds / 100)


class Billing(ReplayAgent):
    """A trial is billed a second, an import five and a delivery three."""

    async def measure(self, attempt):
        return replace(await super().measure(attempt), cost=cost(1))

    async def Analyze(self, request, context):
        return self.billed(await super().Analyze(request, context), 5)

    async def Evaluate(self, request, context):
        return self.billed(await super().Evaluate(request, context), 3 * request.deliver)

    def billed(self, response, seconds):
        response.cost.CopyFrom(message(types_pb2.Cost, **asdict(cost(seconds))))
        return response


def ended(client, jobs):
    jobs = [client.wait(job.id) for job in jobs]
    assert {job.state for job in jobs} == {"done"}, jobs
    return jobs


def events(client, job, kind):
    return [e for _, new in client.watch(job.id) for e in new if e.kind == kind]


def test_every_limit_is_shared(site):
    site.replay("a", kind=Billing)
    client = site.start_scheduler("a")
    for budget, reason, spent in (
        (Budget(trials=31), "trials", lambda job: job.progress.trials / 31),
        (Budget(energy_j=600), "energy", lambda job: job.usage.energy_j / 600),
        (Budget(money=0.6), "money", lambda job: job.usage.agents.money / 0.6),
    ):
        entries = [Entry(site.model()) for _ in range(3)]
        jobs = ended(client, client.submit_group(entries, budget=budget, search=TIRELESS))
        assert sum(map(spent, jobs)) == pytest.approx(1, abs=0 if budget.trials else 0.1, rel=1e-9)
        assert all(job.progress.trials and job.result.stop_reason == reason for job in jobs)
        assert events(client, jobs[0], "stopped")[0].figures["limit"] > 0
    (job,) = ended(client, client.submit(site.model(), budget=Budget(energy_j=20)))
    assert job.progress.trials == 0
    assert "untuned model" in job.result.notes[0]
    assert " J went before tuning could begin. Raise --energy" in job.result.notes[0]


def test_a_limit_that_nothing_counts_is_refused(site):
    site.replay("a")
    client = site.start_scheduler("a")
    for budget, said in (
        (Budget(energy_j=9), "watts_per_core"),
        (Budget(money=9), "price_per_hour"),
    ):
        failure = client.wait(client.submit(site.model(), budget=budget)[0].id).failure
        assert failure.reason == "bad_input" and said in failure.message
    with pytest.raises(BadInputError, match="more than one model is named"):
        client.submit_group([Entry(site.model(), name="twin") for _ in range(2)])


def test_shared_workloads_are_tuned_once_but_racers_keep_apart(site):
    site.replay("a")
    client, model = site.start_scheduler("a"), site.model()
    twins = ended(client, client.submit_group([Entry(model, name=name) for name in "ab"]))
    tried = [json.dumps(t["candidate"], sort_keys=True) for j in twins for t in site.trials(j)]
    assert len(tried) == len(set(tried)) > 3
    assert [job.result.untuned for job in twins] == [(), ()]

    racers = ended(client, client.submit(site.model(), search=Search("random, grid", plateau=1)))
    assert [job.tune.search.tuner for job in racers] == ["random", "grid"]
    for job in racers:
        assert sum(trial["rival"] is None for trial in site.trials(job)) == job.progress.tasks
        assert (job.result.stop_reason, job.progress.epoch) == ("plateau", 3)
    (winner,) = winners(racers)
    assert winner.progress.trials == sum(job.progress.trials for job in racers)


def test_a_suspension_is_seen_live_and_outlives_a_restart_as_does_the_budget(site):
    class Halting(ReplayAgent):
        async def measure(self, attempt):
            while halted and any(place.stage == "suspended" for place in await ranking()):
                await asyncio.sleep(0.05)
            return await super().measure(attempt)

    async def ranking():
        return await asyncio.to_thread(client.ranking)

    halted = True
    site.replay("a", kind=Halting)
    client, entries = site.start_scheduler("a"), [Entry(site.model(), priority=n) for n in (1, 2)]
    settings = {"budget": Budget(trials=120), "search": TIRELESS, "resume": True}
    jobs = client.submit_group(entries, **settings)
    waiting = eventually(lambda: [p for p in client.ranking() if p.form.suspended])[0]
    lines = Command("rank", "--scheduler", site.scheduler.address).finish().stdout.splitlines()
    assert [line.split()[3] for line in lines[1:] if waiting.job in line] == ["suspended"]
    site.scheduler.kill()
    halted = False
    site.scheduler.start()
    jobs = ended(client, jobs)
    assert sum(job.progress.trials for job in jobs) == 120
    first = events(client, client.get(waiting.job), "suspended")[0]
    assert first.figures["weight"] == waiting.weight and "score" in first.figures
    assert client.ranking() == []


def test_the_same_submission_continues_its_group(site):
    site.replay("a", labels={"rack": "1"})
    client = site.start_scheduler("a", "b")
    entries = [Entry(site.model(), labels={"rack": rack}) for rack in "12"]
    settings = {"budget": Budget(trials=20), "search": TIRELESS, "resume": True}
    first, second = client.submit_group(entries, **settings)
    assert client.wait(first.id).progress.trials == 15  # The rest is kept for the other.
    client.pause(second.id)
    client.wait(second.id)
    site.replay("b", labels={"rack": "2"})
    again = ended(client, client.submit_group(entries, **settings))
    assert [(job.id, job.progress.trials) for job in again] == [(first.id, 15), (second.id, 5)]

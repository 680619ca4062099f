"""What jobs and teams are billed for, how that is totalled, and in which currency."""

import asyncio
import csv
import io
import re
import socket
import urllib.request

import pytest
from msgspec.structs import replace

from benchmarks.replay import ReplayAgent
from support import teams
from support.processes import Command, eventually
from trimfleet.client import Budget, Search, StopRule
from trimfleet.core.errors import BadInputError, WrongStateError
from trimfleet.core.trial import Attempt
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb

TO_THE_END = Search(stop=StopRule.BUDGET)


class Priced(ReplayAgent):
    """Each trial costs a device second and 0.00002 in money. `answered` counts them."""

    answered = 0

    async def measure(self, attempt):
        trial = await super().measure(attempt)
        self.answered += 1
        return replace(trial, cost=replace(trial.cost, device_s=1.0, money=2e-5))


class Deaf(Priced):
    """Like a 0.1.0 agent, it sends no charges. It answers even withdrawn attempts, once `go`."""

    go, held = False, 0

    async def Measure(self, requests, context):
        attempts = asyncio.Queue()

        async def receive():
            async for request in requests:
                for each in request.batch:
                    attempts.put_nowait(parse(each, Attempt))
                    self.held += 1

        receiving = asyncio.create_task(receive())
        while not receiving.done():
            yield pb.MeasureResponse()
            await asyncio.sleep(0.05)
            while self.go and not attempts.empty():
                attempt = attempts.get_nowait()
                trial = await self.measure(attempt)
                yield message(pb.MeasureResponse, attempt_id=attempt.id, trial=trial)


def command(site, *args):
    return Command(*args, "--scheduler", site.scheduler.address).finish()


def device_s(client, job):
    return client.get(job.id).usage.agents.device_s


def test_results_that_come_after_a_cancel_are_billed_once(site):
    agent = site.replay("old", kind=Deaf)
    client = site.start_scheduler("old")
    (job,) = client.submit(site.model(), search=TO_THE_END, budget=Budget(trials=50))
    eventually(lambda: agent.held)
    assert client.cancel(job.id).usage.agents.device_s == 0
    agent.go = True
    eventually(lambda: device_s(client, job) == agent.held == agent.answered)
    (total,) = client.usage(by="team")
    assert (total.key, total.trials, total.device_s) == ("user/local", 0, agent.held)
    assert site.scheduler.rows("select sum(device_s) from spending") == [(agent.held,)]


def test_a_result_that_comes_second_is_billed_but_is_no_trial(site):
    slow, quick = site.replay("slow", kind=Deaf), site.replay("quick", kind=Priced)
    client = site.start_scheduler("slow", "quick")
    site.await_state("slow", "ready"), site.await_state("quick", "ready")
    (job,) = client.submit(site.model(), search=TO_THE_END, budget=Budget(trials=3))
    assert client.wait(job.id).progress.trials == 3
    slow.go = True
    assert slow.held
    eventually(lambda: device_s(client, job) == quick.answered + slow.held)
    assert client.get(job.id).progress.trials == 3


def test_tags_survive_a_resume_and_one_keys_rows_add_up(site):
    client, model = site.start_scheduler("a"), site.model()
    settings = {"budget": Budget(trials=2), "search": TO_THE_END, "resume": True}
    (job,) = client.submit(model, tags={"project": "typo", "ticket": "7"}, **settings)
    (again,) = client.submit(model, tags={"project": "=search"}, **settings)
    assert (again.id, again.tags) == (job.id, {"project": "=search", "ticket": "7"})
    site.replay("a", kind=Priced)
    assert client.wait(job.id).tags == again.tags
    client.wait(client.submit(site.model(), tags={"ticket": "8"}, **settings)[0].id)

    assert [each.key for each in client.usage(by="tag")] == [
        "project==search",
        "ticket=7",
        "ticket=8",
    ]
    text = command(site, "usage", "--by", "tag:project", "--csv").stdout
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [(row["tag"], row["jobs"], row["currency"]) for row in rows] == [
        ("", "1", "USD"),
        ("project==search", "1", "USD"),
    ]
    assert sum(float(row["money"]) for row in rows) == pytest.approx(client.usage()[0].money)
    with pytest.raises(BadInputError, match="as in tag:project"):
        client.usage(by="team:a")
    for tags in ({"a=b": "c"}, {"": "c"}, {"a": "b\n"}, {"a": 1}, {"a": "b" * 257}):
        with pytest.raises(BadInputError, match="tag"):
            client.submit(model, tags=tags)


def test_a_users_totals_cover_only_their_team(site):
    teams.start(site)
    ann, bob = teams.client_of(site, "ann", "vision"), teams.client_of(site, "bob", "speech")
    teams.tuned(ann, site.model(), tags={"project": "secret"})
    teams.tuned(bob, site.model())
    assert [each.key for each in bob.usage(by="team")] == ["speech"]
    assert [(each.key, each.jobs) for each in bob.usage(by="tag:project")] == [("", 1)]
    assert [each.key for each in ann.usage(by="tag:project")] == ["project=secret"]


def test_currencies_are_never_mixed(site):
    site.replay("plain", kind=Priced)
    site.replay("yen", currency="¥")
    client = site.start_scheduler("plain", "yen")
    assert "its prices are in ¥" in site.await_state("yen", "unfit").reason
    settings = {"budget": Budget(trials=2), "search": TO_THE_END}
    client.wait(client.submit(site.model(), **settings)[0].id)
    with pytest.raises(BadInputError, match="--money is in €, but `currency` is USD"):
        client.submit(site.model(), budget=Budget(money=5, currency="€"))
    (waiting,) = client.submit(site.model(), budget=Budget(money=5), labels={"no": "agent"})

    site.scheduler.process.terminate()
    site.scheduler.process.wait()
    client = site.start_scheduler("plain", config='currency = "eur"')
    with pytest.raises(WrongStateError, match="counts money in USD"):
        client.resume(waiting.id)
    assert client.wait(client.submit(site.model(), **settings)[0].id).currency == "EUR"
    rows = command(site, "usage").stdout.splitlines()[1:]
    assert [row.split()[-1] for row in rows] == ["€0.00004", "$0.00004"]


class Worker:
    """A real agent that charges a cent a second, and its metrics."""

    def __init__(self, site):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            self._address = f"127.0.0.1:{spare.getsockname()[1]}"
        self._site = site
        site.agent("worker", config=f'metrics = "{self._address}"\nprice_per_hour = "$36"')

    def metric(self, name):
        with urllib.request.urlopen(f"http://{self._address}/metrics") as answer:
            found = re.findall(rf"^trimfleet_agent_{name}\S* (\S+)", answer.read().decode(), re.M)
        return sum(map(float, found))

    def all_is_billed(self):
        billed_s = sum(each.device_s for each in self._site.client.usage())
        return billed_s == pytest.approx(self.metric("work_device_seconds_total"))


def test_a_real_agents_work_is_billed_whole(site):
    client, worker = site.start_scheduler(), Worker(site)
    (job,) = client.submit(site.model(), search=TO_THE_END, budget=Budget(trials=500))
    eventually(lambda: client.get(job.id).progress.trials, 120)
    eventually(lambda: worker.metric("queued_attempts") > 2, 120)
    client.cancel(job.id)
    eventually(lambda: not worker.metric("queued_attempts") and worker.all_is_billed())
    spent = client.get(job.id).usage.agents
    assert spent.money == pytest.approx(spent.device_s / 100)

    client.reproduce(job.id, 1)
    eventually(lambda: len(client.usage(by="model")) == 2 and worker.all_is_billed())
    jobs = {each.key: each.jobs for each in client.usage(by="model")}
    assert jobs == {"(reproduce)": 0, job.name: 1}

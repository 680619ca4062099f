"""Revocation, forecasts and plans, on real daemons."""

import json
import re
from urllib.request import ProxyHandler, build_opener

import pytest
from msgspec.structs import replace

from benchmarks.replay import ReplayAgent
from support.processes import Command, eventually
from trimfleet.client import Budget, Entry, JobState, Search, StopRule
from trimfleet.core.cost import Component, Energy, EnergySource, Phase
from trimfleet.core.errors import DeniedError, NotFoundError, UnsuitableHostError
from trimfleet.core.forecast import Bottleneck
from trimfleet.core.text.config import Tls
from trimfleet.proto.status import translated
from trimfleet.proto.v1 import scheduler_pb2, scheduler_pb2_grpc
from trimfleet.transport import authority, channels
from trimfleet.transport.credentials import Credentials
from trimfleet.transport.identity import Identity, Role

TIRELESS = Search("random", stop=StopRule.BUDGET)


class Priced(ReplayAgent):
    async def measure(self, attempt):
        trial = await super().measure(attempt)
        energy = Energy(Component.CPU_PACKAGE, Phase.RUN, EnergySource.ESTIMATED, "", 2.0)
        return replace(trial, cost=replace(trial.cost, cpu_s=1.0, energy=(energy,), money=0.01))


def submit(site, trials):
    return site.client.submit(site.model(), budget=Budget(trials=trials), search=TIRELESS)[0]


def page_at(url):
    with build_opener(ProxyHandler({})).open(url) as response:
        return response.read().decode()


def test_a_job_shows_what_is_left_and_names_a_slow_agent(site):
    agents = [site.replay(name, 0.02, Priced) for name in "ab"]
    client = site.start_scheduler("a", "b")
    for _ in range(3):
        assert client.wait(submit(site, 40).id).forecast is None
    (plan,) = client.plan([Entry(site.model())], budget=Budget(trials=400), search=TIRELESS)
    assert (plan.trials, plan.history, plan.mixes[0].fixed, plan.mixes[0].agents) == (400, 3, 2, {})
    assert plan.device_s.likely > 400 * 0.02 * 0.9 and plan.energy_j.likely > 400

    agents[0].trial_s, agents[1].trial_s = 0.02, 1.5
    job = submit(site, 240)

    def blamed():
        found = client.get(job.id).forecast
        return (
            found and found.shortfall and found.shortfall.bottleneck is Bottleneck.AGENT and found
        )

    forecast = eventually(blamed)
    assert "the agent b " in forecast.shortfall.message and 0 < forecast.trials < 240
    for estimate in (forecast.time_s, forecast.energy_j, forecast.money):
        assert 0 < estimate.low < estimate.likely < estimate.high
    jobs = ("jobs", "--scheduler", site.scheduler.address)
    url = re.search(r"url=(\S+)", site.scheduler.log.read_text())[1]
    for glance, asked in (
        (Command(*jobs).finish().stdout, Command(*jobs, "--forecast").finish().stdout),
        (page_at(url), page_at(f"{url}jobs/{job.id}")),
    ):
        assert "about " in glance and "slow" in glance and "the agent b " not in glance
        assert " left. Still to spend: " in asked and "The main cause is that the agent b " in asked
    assert client.cancel(job.id).forecast is None


def test_plan_from_the_command_line(site):
    site.replay("a")
    site.start_scheduler("a")
    site.await_state("a", "ready")
    flags = ("plan", site.model(), "--scheduler", site.scheduler.address, "--deadline")
    met, missed = (Command(*flags, *more).finish() for more in (["2h"], ["1s", "--json"]))
    assert met.status == 0 and "The cheapest within 2.0 h is 1 fixed" in met.stdout
    assert missed.status == 3 and not json.loads(missed.stdout)["mixes"][0]["meets_deadline"]
    with pytest.raises(UnsuitableHostError, match="no agent or pool could tune"):
        site.client.plan([Entry(site.model(), labels={"rack": "none"})])


def test_an_agent_with_notice_hands_its_queue_back_and_nothing_is_blamed(site):
    leaving = site.replay("a", 600, revocable=True)
    client = site.start_scheduler("a", "b")
    job = submit(site, 30)
    eventually(lambda: leaving.streams.queued("cpu0"))
    site.in_loop(leaving.streams.hand_back())  # It returns only once its queue is empty.
    assert "given up" in site.await_state("a", "backed_off").reason
    site.replay("b")
    assert client.wait(job.id).progress.outcomes == {"ok": 30}


def test_revocations_without_notice_blame_no_candidate(site):
    client = site.start_scheduler("a")
    job = submit(site, 10)
    for _ in range(3):
        doomed = site.replay("a", 600, revocable=True)
        eventually(lambda doomed=doomed: doomed.streams.queued("cpu0"))
        site.in_loop(site.unplug("a"))
    site.replay("a")
    job = client.wait(job.id)
    assert job.state is JobState.DONE and job.progress.outcomes == {"ok": 10}


def test_a_pool_s_certificate_is_good_only_for_its_own_live_allocation(site):
    for name in ("ca", "pools"):
        authority.create(site.folder / name, 1)
    authority.issue(
        site.folder / "ca", Identity(Role.SCHEDULER, "s"), ["localhost"], 1, site.folder / "s"
    )
    authority.issue(
        site.folder / "pools", Identity(Role.AGENT, "pool.old"), ["h"], 1, site.folder / "old"
    )
    site.start_scheduler(config='pool_ca = "pools"', tls=site.folder / "s")
    files = replace(Tls.in_folder(site.folder / "old"), ca=site.folder / "ca/ca.pem")
    with channels.channel(site.scheduler.address, Credentials(files)) as channel:
        register = scheduler_pb2_grpc.SchedulerServiceStub(channel).RegisterAgent
        for allocation, error in (
            ("old", NotFoundError),
            ("", DeniedError),
            ("other", DeniedError),
        ):
            with pytest.raises(error), translated("it"):
                register(
                    scheduler_pb2.RegisterAgentRequest(
                        address=f"unix:{site.folder}/x", allocation=allocation
                    )
                )

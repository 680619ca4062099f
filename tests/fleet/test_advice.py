"""Advice as jobs on a real scheduler, whose agents answer from a model of a device."""

import asyncio
import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.replay import DEVICE, ReplayAgent
from support.processes import Command, eventually
from trimfleet.client import Budget, JobState, Traffic
from trimfleet.core.cost import Cost, EnergySource
from trimfleet.core.errors import NotFoundError, UnsuitableHostError, WrongStateError
from trimfleet.core.load import Control, Load, Loaded, Served
from trimfleet.core.manifest import LIBRARY, MANIFEST, WEIGHTS, Manifest, Port
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb


def tuned_folder(folder, call_ms, batch=1):
    """Its library says how long a call takes."""
    folder.mkdir(parents=True)
    types = {field.name: field.type for field in dataclasses.fields(Manifest)}
    fields = {name: kind() for name, kind in types.items() if name != "relative_error"}
    fields |= {"inputs": (Port("x", (batch, 3), "float32"),), "threads": 1, "version": 1}
    for name, text in {
        MANIFEST: Manifest(**fields).dumps(),
        LIBRARY: call_ms,
        WEIGHTS: "none",
    }.items():
        (folder / name).write_text(str(text))
    return folder


class Modelled(ReplayAgent):
    """An M/M/1 queue for each lane. Below full clock, time rises and energy falls."""

    slower, price, long_runs_slower, loads = 1.0, 1.0, 1.0, 0

    async def start(self, address, blobs):
        self._blobs = blobs
        return await super().start(address, blobs)

    async def ListControls(self, request, context):
        controls = [Control("cpu_clock_mhz", (1000, 2000, 3000, 4000))]
        return message(
            pb.ListControlsResponse, controls=controls, energy_source=EnergySource.MEASURED
        )

    async def Serve(self, request, context):
        await asyncio.sleep(self.trial_s)
        load, served, self.loads = parse(request.load, Load), [], self.loads + 1
        clock = load.clocks.get("cpu_clock_mhz", 4000) / 4000
        slower = self.slower * (self.long_runs_slower if load.seconds >= 10 else 1) / clock
        for lane in load.lanes:
            times = [
                slower * float(self._blobs.path(t.files[LIBRARY]).read_text()) for t in lane.tenants
            ]
            busy = sum(t.rate * ms for t, ms in zip(lane.tenants, times, strict=True)) / 1e3
            for tenant, ms in zip(lane.tenants, times, strict=True):
                tail_ms = 4.6 * max(times) / max(1e-6, 1 - busy) if tenant.rate else ms
                services = np.random.default_rng(0).exponential(ms, 500).tolist()
                served.append(Served(500, tenant.rate or 1e3 / ms, ms, tail_ms, tuple(services)))
        loaded = Loaded(tuple(served), times[0] * clock**2, EnergySource.MEASURED, self.price)
        cost = Cost(wall_s=load.seconds, device_s=load.seconds, money=load.seconds)
        return message(pb.ServeResponse, loaded=loaded, cost=cost)


class WithEngine(Modelled):
    """Its engine is a queue that is `engine_slower` times as slow, or fails if that is None."""

    engine_slower, engine_loads = 1.0, 0

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.description = replace(self.description, runs_engine=True)

    async def Serve(self, request, context):
        engine = request.load.lanes[0].engine
        self.engine_loads += engine
        if engine and self.engine_slower is None:
            raise UnsuitableHostError("it has no compiler")
        self.slower = self.engine_slower if engine else 1.0
        answer = await super().Serve(request, context)
        for served in answer.loaded.served if engine else ():
            served.busy_ms = served.median_ms
        return answer


@pytest.mark.sweep
def test_throttling_survives_a_pause_a_restart_and_a_lost_agent(site):
    agent, client = site.replay("a", 0.15, Modelled), site.start_scheduler("a", "b")
    for batch in (1, 2, 4):
        tuned_folder(site.folder / "<b>" / f"b{batch}", 2 + batch, batch)
    job = client.throttle(site.folder / "<b>", slo_ms=12.5)

    def measured(count):
        return eventually(
            lambda: (
                (found := client.get(job.id).throttled)
                and len(found.points) >= count
                and found.points
            )
        )

    first = measured(2)
    assert client.get(job.id).forecast.time_s.likely > 0 and client.pause(job.id)
    assert client.wait(job.id).state is JobState.PAUSED
    assert client.throttle(site.folder / "<b>", slo_ms=12.5, resume=True).id == job.id
    measured(5)
    site.scheduler.kill()
    site.scheduler.start()
    measured(7)
    site.in_loop(site.unplug("a"))
    other = site.replay("b", 0, Modelled)
    found = client.wait(job.id).throttled
    assert found.points[: len(first)] == first and agent.loads + other.loads <= 12 + 2 + 3
    assert (
        found.best.setting == {"cpu_clock_mhz": 2000, "threads": 1, "batch": 4}
        and found.best.confirmed
    )
    assert found.saving == pytest.approx(1 - 0.75 / 3) and found.folder.endswith("b4")
    client.report(job.id, page := site.folder / "report.html")
    assert b"&lt;b&gt;" in page.read_bytes() and b"<b>" not in page.read_bytes()
    with pytest.raises(WrongStateError, match="advice"):
        client.download(job.id, site.folder / "out")

    flags = ("--scheduler", site.scheduler.address)
    late = Command(
        "throttle", site.folder / "<b>", "--slo", "1ms", "--money", "30", *flags
    ).finish()
    assert (
        late.status == 3
        and "NONE meets the SLO of 1 ms. The closest: CPU clock 4000 MHz, batch 1" in late.stdout
    )
    assert 20 <= next(client.jobs()).usage.agents.money <= 30
    assert "frequency-set --max 2000MHz" in Command("watch", job.id, *flags).finish().stdout


def test_models_go_where_they_are_cheapest_and_a_failed_confirmation_adds_devices(site):
    small = site.replay("small", 0, Modelled)
    large = site.replay(
        "large", 0, Modelled, devices=(replace(DEVICE, cpu=replace(DEVICE.cpu, model="large")),)
    )
    large.slower, large.price = 0.1, 3.5
    client = site.start_scheduler("small", "large")
    for name in ("small", "large"):
        site.await_state(name, "ready")
    rates = {"light": 10, "<i>": 20, "heavy": 700}
    traffic = [
        Traffic(tuned_folder(site.folder / n, 10), slo_ms=150, rate=r) for n, r in rates.items()
    ]

    def placed(traffic, **settings):
        job = client.wait(client.colocate(traffic, **settings).id)
        client.report(job.id, page := site.folder / "report.html")
        assert b"<i>" not in page.read_bytes()
        found = job.colocated
        return found, {
            (p.arrangement.device_class[:5], *p.arrangement.models): p.devices
            for p in found.placement
        }

    found, where = placed(traffic)
    assert where == {("large", "<i>", "heavy", "light"): 1} and (found.cost, found.apart_cost) == (
        3.5,
        5.5,
    )
    (only,) = found.placement
    assert not any(each.engine for each in found.arrangements) and "too old" in found.notes[0]
    assert found.confirmed and only.measured_scale == pytest.approx(
        only.arrangement.scale, rel=0.15
    )
    assert only.confirmation.money == pytest.approx(3.5e6 / 3600 / 730)
    assert placed(traffic[:2])[1] == {("repla", "<i>", "light"): 1}
    small.long_runs_slower = 2
    found, where = placed(traffic[:2], device_classes=[DEVICE.device_class()])
    assert sum(where.values()) > 1 and found.confirmed
    found, where = placed([traffic[0], dataclasses.replace(traffic[1], slo_ms=0.1)])
    assert not where and "to serve <i> within the SLO" in found.notes[-1]
    job = client.wait(client.colocate(traffic, budget=Budget(money=80)).id)
    assert job.usage.agents.money <= 80 and "money was spent" in job.colocated.notes[-1]
    job = client.wait(client.colocate(traffic, budget=Budget(money=3)).id)
    assert "was not measured" in job.failure.message and "money was spent" in job.failure.message


def test_the_server_is_placed_where_it_costs_no_more_and_only_new_agents_measure_it(site):
    site.replay("old", 0, Modelled)
    new, client = site.replay("new", 0, WithEngine), site.start_scheduler("old", "new")
    for name in ("old", "new"):
        site.await_state(name, "ready")
    folders = [tuned_folder(site.folder / name, 10) for name in ("<a>", "b", "c")]
    traffic = [Traffic(folder, slo_ms=150, rate=10) for folder in folders]

    def placed(traffic):
        job = client.wait(client.colocate(traffic).id)
        client.report(job.id, page := site.folder / "report.html")
        watched = Command("watch", job.id, "--scheduler", site.scheduler.address).finish().stdout
        (only,) = job.colocated.placement
        assert job.colocated.confirmed and only.devices == 1 and only.command in watched
        assert "&lt;a&gt;=150ms" in page.read_text() and "<a>" not in page.read_text()
        assert ("NOT MEASURED" in watched) == ("not measured" in page.read_text())
        return job.colocated, only, "NOT MEASURED" not in watched

    found, only, as_measured = placed(traffic[:2])
    assert only.arrangement.engine and as_measured and len(found.arrangements) == 3
    assert only.command.startswith(f"trimfleet serve '{folders[0]}' {folders[1]} --slo '<a>=150ms'")
    assert placed(traffic[:1])[1].arrangement.engine

    new.engine_slower = 4
    found, only, as_measured = placed(traffic[:2])
    assert any(each.engine for each in found.arrangements)
    assert not only.arrangement.engine and not as_measured

    new.engine_slower = None
    found, only, as_measured = placed(traffic)
    assert not as_measured and "in the server on 1 core does not run" in found.notes[0]


class LosesFiles(Modelled):
    async def Serve(self, request, context):
        if len(request.load.lanes[0].tenants) > 1:
            raise NotFoundError("the blob is damaged")
        return await super().Serve(request, context)


def test_a_lost_file_is_not_taken_for_models_that_cannot_share_a_device(site):
    site.replay("a", 0, LosesFiles)
    client = site.start_scheduler("a")
    folders = [tuned_folder(site.folder / f"model{ms}", ms) for ms in (1, 2)]
    job = client.wait(client.colocate([Traffic(f, slo_ms=100, rate=5) for f in folders]).id)
    assert job.failure and job.failure.reason == NotFoundError.reason

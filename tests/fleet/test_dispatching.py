"""How a real scheduler treats agents that differ, misbehave or go."""

import asyncio

import pytest
from msgspec.structs import replace

from benchmarks.replay import DEVICE, ReplayAgent
from support.processes import eventually
from trimfleet.client import Budget, Search
from trimfleet.core.errors import DiskFullError, NotFoundError
from trimfleet.core.fleet import Versions
from trimfleet.core.trial import Calibration

OTHER = replace(DEVICE, cpu=replace(DEVICE.cpu, model="other"))


def who_measured(site, **options):
    (job,) = site.client.submit(site.model(), budget=Budget(trials=20), **options)
    assert site.client.wait(job.id).state == "done"
    return {trial["agent"] for trial in site.trials(job)}


def ready(site, *names, config=""):
    site.start_scheduler(*names, config=config)
    for name in names:
        site.await_state(name, "ready")


def test_classes_never_mix_and_labels_select(site):
    site.replay("a", labels={"rack": "1"})
    site.replay("b", labels={"rack": "2"})
    site.replay("c", devices=(OTHER,), labels={"rack": "1"})
    ready(site, "a", "b", "c")
    jobs = site.client.submit(site.model(), every_class=True, budget=Budget(trials=20))
    jobs = [site.client.wait(job.id) for job in jobs]
    assert len({job.group for job in jobs}) == 1
    measured = {job.device_class: {t["agent"] for t in site.trials(job)} for job in jobs}
    assert measured == {DEVICE.device_class(): {"a", "b"}, OTHER.device_class(): {"c"}}
    assert who_measured(site, labels={"rack": "2"}) == {"b"}
    assert who_measured(site, device_classes=[OTHER.device_class()]) == {"c"}


def test_a_drained_agent_gets_no_work_even_after_a_restart(site):
    site.replay("a")
    site.replay("b")
    ready(site, "a", "b")
    assert site.client.drain("a").state == "draining"
    site.scheduler.kill()
    site.scheduler.start()
    site.await_state("a", "draining")
    assert who_measured(site) == {"b"}
    site.client.drain("a", undo=True)
    assert who_measured(site) == {"a", "b"}
    with pytest.raises(NotFoundError):
        site.client.drain("nobody")


def test_a_slow_agent_is_set_aside_while_others_can_work_and_until_it_recovers(site):
    site.replay("good")
    slow = site.replay("slow", labels={"only": "here"})
    slow.calibration = Calibration(300, 0.01)
    site.start_scheduler("good", "slow", config='calibrate_every = "0.2s"')
    eventually(lambda: who_measured(site) and site.status("slow").state == "set_aside")
    assert "3.0 times the usual" in site.status("slow").reason
    assert who_measured(site) == {"good"}
    assert who_measured(site, labels={"only": "here"}) == {"slow"}
    slow.calibration = Calibration(100, 0.01)
    site.await_state("slow", "ready")


class FillsUp(ReplayAgent):
    full = False

    async def Analyze(self, request, context):
        if self.full:
            raise DiskFullError("the disk is full")
        return await super().Analyze(request, context)


def test_an_agent_that_is_set_aside_keeps_a_call_that_failed_on_the_others(site):
    good, slow = site.replay("good", kind=FillsUp), site.replay("slow")
    slow.calibration = Calibration(300, 0.01)
    site.start_scheduler("good", "slow", config='calibrate_every = "0.2s"')
    eventually(lambda: who_measured(site) and site.status("slow").state == "set_aside")
    good.full = True
    assert who_measured(site) == {"good"}


def test_a_stragglers_work_moves_on(site):
    site.replay("stuck", trial_s=3600)
    site.replay("good")
    ready(site, "stuck", "good")
    (job,) = site.client.submit(site.model(), budget=Budget(trials=3))
    assert site.client.wait(job.id).state == "done"
    assert {trial["agent"] for trial in site.trials(job)} == {"good"}


class Mute(ReplayAgent):
    async def Measure(self, requests, context):
        await asyncio.sleep(3600)
        yield


def test_agents_that_do_not_fit_are_listed_with_the_reason(site):
    site.replay("good")
    site.replay("mute", kind=Mute)
    site.replay("old", versions=Versions(protocol=0))
    site.replay("broken", problem="the linker does not work")
    site.start_scheduler("good", "mute", "old", "broken", "absent")
    assert "Upgrade the agent" in site.await_state("old", "unfit").reason
    assert "linker" in site.await_state("broken", "unfit").reason
    assert who_measured(site) == {"good"}
    assert "cannot reach" in site.status("absent").reason
    eventually(lambda: "has not answered" in site.status("mute").reason)


@pytest.mark.sweep
def test_agents_are_upgraded_one_by_one_in_mid_job(site):
    newer = {
        "versions": Versions(1, sketches={"tiled": 2}),
        "devices": (replace(DEVICE, compiler="new"),),
    }
    for name in "ab":
        site.replay(name, trial_s=0.5)
    ready(site, "a", "b")
    (job,) = site.client.submit(
        site.model(), budget=Budget(trials=40), search=Search(stop="budget")
    )
    eventually(lambda: site.client.get(job.id).progress.trials)
    site.in_loop(site.unplug("a"))
    site.replay("a", versions=newer["versions"])
    eventually(lambda: f"tiled.v2 do not fit job {job.id}" in site.status("a").reason)
    for name in "ab":
        site.in_loop(site.unplug(name))
        site.replay(name, **newer)
    done = site.client.wait(job.id)
    assert (done.state, done.progress.trials) == ("done", 40)
    assert done.device_class == newer["devices"][0].device_class()


def test_a_candidate_that_takes_two_agents_down_is_not_sent_to_a_third(site):
    fallen = []

    class Fragile(ReplayAgent):
        async def measure(self, attempt):
            if attempt.candidate.workload[0] == "x" and attempt.candidate.knobs == {"a": 5, "b": 4}:
                fallen.append(self.description.name)
                self.falling = asyncio.create_task(site.unplug(self.description.name))
                await asyncio.sleep(3600)
            return await super().measure(attempt)

    for name in "abc":
        site.replay(name, kind=Fragile)
    ready(site, "a", "b", "c")
    (job,) = site.client.submit(site.model())
    assert site.client.wait(job.id).state == "done"
    (failed,) = [trial for trial in site.trials(job) if trial["outcome"] != "ok"]
    assert (failed["candidate"]["knobs"], len(fallen)) == ({"a": 5, "b": 4}, 2)
    assert "lost twice" in failed["error"]


def test_sigterm_waits_for_the_trials_that_are_out(site):
    agent = site.replay("a", trial_s=0.4)
    ready(site, "a")
    (job,) = site.client.submit(site.model())
    eventually(lambda: site.status("a").devices[0].queued == 4)
    before = len(site.trials(job))
    assert site.scheduler.stop() == 0
    assert len(site.trials(job)) >= before + 3
    agent.trial_s = 0.01
    site.scheduler.start()
    assert site.client.wait(job.id).state == "done"

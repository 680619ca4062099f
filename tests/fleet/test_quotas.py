"""Shares and quotas on a scheduler with certificates."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from support import teams
from support.processes import Command, eventually
from trimfleet.client import Budget, Entry, Search, StopRule
from trimfleet.core.errors import LimitError, UnsuitableHostError
from trimfleet.core.system.files import digest_of
from trimfleet.proto.v1 import scheduler_pb2

ENDLESS = {"budget": Budget(time_s=3600), "search": Search("random", stop=StopRule.BUDGET)}


def config(**keys):
    return 'use_teams = true\n[[teams]]\nname = "red"\n' + "".join(
        f"{key} = {value!r}\n" for key, value in keys.items()
    )


def run(site, *args):
    tls = teams.certificate(site, "user", "ann", "red")
    command = Command(*args, "--scheduler", site.scheduler.address, "--tls", tls)
    command.finish()
    return command.process.returncode, command.stdout + command.stderr


def test_a_team_that_runs_out_is_paused_with_its_model_and_resumes_once_it_has_more(site):
    agent = teams.start(site, config(max_device_time="0.5s", period="month"))
    agent.trial_s = 0.05
    ann, bob = teams.client_of(site, "ann", "red"), teams.client_of(site, "bob", "blue")
    job = ann.wait(ann.submit(model := site.model(), **ENDLESS)[0].id)
    assert (job.state, job.result.stop_reason) == ("paused", "interrupted")
    assert "of 0.5 s in device time" in job.pause_reason and "renews on" in job.pause_reason
    assert any(job.pause_reason in event.message for _, news in ann.watch(job.id) for event in news)
    status, said = run(site, "watch", job.id)
    assert status == 2 and "`max_device_time`" in said
    ann.download(job.id, site.folder / "out")
    teams.tuned(bob, site.model())

    teams.restart(site, config(max_device_time="0.5s"))
    ann = teams.client_of(site, "ann", "red")
    measuring = scheduler_pb2.MeasureModelRequest(files=job.result.evaluation.files)
    for call in (
        lambda: ann.resume(job.id),
        lambda: ann.submit(site.model()),
        lambda: ann._call(ann._jobs.MeasureModel, measuring),
        lambda: ann.reproduce(job.id, 1),
        lambda: ann.retime(job.id),
        lambda: ann.plan([Entry(model)]),
    ):
        with pytest.raises(LimitError, match="team red has used .* renews on"):
            call()
    status, said = run(site, "quota")
    assert status == 0 and "of 0.5 s" in said and "blue" not in said
    assert [quota.team for quota in site.client.quotas()] == ["blue", "red"]

    teams.restart(site, config(max_device_time="1h"))
    ann = teams.client_of(site, "ann", "red")
    assert not ann.resume(job.id).pause_reason
    eventually(lambda: ann.get(job.id).progress.trials > job.progress.trials)


def test_running_jobs_and_stored_bytes_are_limited_for_the_whole_team(site):
    agent = teams.start(site, config(max_running_jobs=1, max_stored="60kB"))
    ann, amy = (teams.client_of(site, name, "red") for name in ("ann", "amy"))
    agent.held = model = site.model()
    ann.submit(model, **ENDLESS)
    with pytest.raises(LimitError, match="runs 1 job of at most 1"):
        amy.submit(model, **ENDLESS)
    with pytest.raises(LimitError, match=r"no room for an upload.*its last use\.$"):
        amy.submit(site.model())
    (quota,) = amy.quotas()
    assert quota.running_jobs.used == 1
    assert model.stat().st_size <= quota.stored_bytes.used < 2 * model.stat().st_size


def test_a_limit_that_no_agent_can_count_refuses_the_teams_work(site):
    agent = teams.start(site, config(max_energy="1kWh"))
    ann = teams.client_of(site, "ann", "red")
    with pytest.raises(
        UnsuitableHostError, match=r"`max_energy` cannot be counted on 1 agent \(a\)"
    ):
        ann.submit(site.model())
    agent.description = replace(agent.description, unpriced=True)
    teams.restart(site, config(max_money=5))
    assert "`max_money` cannot be counted" in run(site, "quota")[1]


def test_another_teams_flood_of_imports_holds_no_job_up(site, monkeypatch):
    flood, importing, analyze = [site.model() for _ in range(8)], [], teams.Delivering.Analyze

    async def stuck_for_the_flood(agent, request, context):
        if request.source.blob in map(digest_of, flood):
            importing.append(request.source.blob)
            await asyncio.Event().wait()
        return await analyze(agent, request, context)

    monkeypatch.setattr(teams.Delivering, "Analyze", stuck_for_the_flood)
    teams.start(site)
    ann, bob = teams.client_of(site, "ann", "red"), teams.client_of(site, "bob", "blue")
    jobs = [ann.submit(model, priority=1000)[0] for model in flood]
    assert teams.tuned(bob, site.model()).progress.trials
    assert len(importing) == 2
    assert {place.team for place in ann.ranking()} == {"red"}
    assert "TEAM" in run(site, "rank")[1]
    for job in jobs[:3]:  # Two that import, and one that waits to.
        ann.cancel(job.id)
    eventually(lambda: digest_of(flood[4]) in importing)


def test_commands_that_wait_side_by_side_do_not_get_past_a_quota(site, monkeypatch):
    exercise = teams.Delivering.Exercise

    async def costly(agent, request, context):
        await asyncio.sleep(0.2)
        answer = await exercise(agent, request, context)
        answer.cost.device_s = 10
        return answer

    monkeypatch.setattr(teams.Delivering, "Exercise", costly)
    teams.start(site, config(max_device_time="15s"))
    ann = teams.client_of(site, "ann", "red")
    files = teams.tuned(ann, site.model()).result.evaluation.files

    def is_refused(_):
        request = scheduler_pb2.MeasureModelRequest(files=files)
        return bool(teams.error_of(lambda: ann._call(ann._jobs.MeasureModel, request)))

    with ThreadPoolExecutor(30) as pool:
        assert 15 <= sum(pool.map(is_refused, range(30))) < 30

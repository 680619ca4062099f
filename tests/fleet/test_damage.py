"""One bad record, attempt, blob or process must not stop the rest."""

import asyncio
import contextlib
import signal
import sqlite3
import time

import psutil
import pytest

from benchmarks.replay import ReplayAgent
from support import models
from support.processes import eventually
from trimfleet.client import Budget, JobState
from trimfleet.core.errors import BadInputError, LimitError
from trimfleet.core.system.files import digest_of


def test_a_damaged_job_is_skipped(site):
    site.replay("a")
    client = site.start_scheduler("a")
    damaged, sound = (client.wait(client.submit(site.model())[0].id) for _ in range(2))
    site.scheduler.signal_all(signal.SIGKILL)
    site.scheduler.process.wait()
    (path,) = site.folder.glob("scheduler*/**/*.db")
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("update jobs set body = substr(body, 1, 100) where id = ?", [damaged.id])
    site.scheduler.start()
    assert [job.id for job in client.jobs()] == [sound.id]
    assert "damaged job skipped" in site.scheduler.log.read_text()


@pytest.mark.sweep
def test_an_attempt_that_makes_agents_raise_is_given_up(site):
    class Raising(ReplayAgent):
        async def measure(self, attempt):
            if attempt.candidate.knobs == {"a": 4, "b": 5}:
                raise BadInputError("no")
            return await super().measure(attempt)

    site.replay("a", kind=Raising)
    client = site.start_scheduler("a")
    job = client.wait(client.submit(site.model(), budget=Budget(trials=16))[0].id)
    assert job.state is JobState.DONE and job.progress.outcomes["runtime_error"] >= 1


def test_a_damaged_blob_is_asked_for_again(site):
    client, model = site.start_scheduler("a"), site.model()
    (first,) = client.submit(model)
    (blob,) = site.folder.glob(f"scheduler*/**/{digest_of(model)}")
    blob.write_bytes(b"cut")
    site.replay("a")
    assert client.wait(first.id).state is JobState.FAILED
    assert client.wait(client.submit(model)[0].id).state is JobState.DONE


def test_one_agent_at_two_addresses_is_connected_once(site):
    site.replay("a")
    (site.folder / "alias.sock").symlink_to("a.sock")
    client = site.start_scheduler("a", "alias")
    eventually(lambda: sorted(agent.state for agent in client.agents()) == ["ready", "unfit"])
    assert client.drain("a").state == "draining"


def test_submissions_that_would_mislead_or_bloat_are_refused(site):
    client, model = site.start_scheduler(), site.model()
    for name, sizes in (("x" * 300, (1,)), ("x", (1,) * 100)):
        text = f"g (float[] {name}) => (float[] y) {{ y = Relu({name}) }}"
        with pytest.raises(LimitError):
            client.submit(models.save(site.folder / "any.onnx", text), shapes={name: sizes})
    client.submit(model, request_id="r", labels={"rack": "a"})
    for other in ({"labels": {"rack": "b"}}, {"labels": {"rack": "a"}, "device_classes": ["c"]}):
        with pytest.raises(BadInputError, match="used for another job"):
            client.submit(model, request_id="r", **other)


def test_waiting_for_an_agent_spends_none_of_the_time(site):
    class Vanishing(ReplayAgent):
        async def Evaluate(self, request, context):
            await asyncio.shield(site.unplug("a"))

    site.replay("a", kind=Vanishing)
    client = site.start_scheduler("a", "b")
    (job,) = client.submit(site.model(), budget=Budget(time_s=12, trials=6))
    eventually(
        lambda: (
            client.get(job.id).activity.startswith("waiting") and client.get(job.id).progress.tasks
        )
    )
    time.sleep(2.5)
    site.replay("b")
    assert client.wait(job.id).progress.trials == 6


@pytest.mark.sweep
def test_a_frozen_fork_server_is_replaced(site):
    client = site.start_scheduler()
    agent = site.agent("a")
    site.await_state("a", "ready")
    (server,) = psutil.Process(agent.process.pid).children()
    server.suspend()
    (job,) = client.submit(models.one_matmul(site.folder / "m.onnx"), budget=Budget(trials=1))
    assert client.wait(job.id).state is JobState.DONE
    assert not server.is_running()

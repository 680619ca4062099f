"""A scheduler's blobs: damaged, lost by an agent, backed up, or parted from their store."""

import asyncio
import json
import os
import shutil
import subprocess

import pytest

from benchmarks.damage import spoil
from benchmarks.replay import ReplayAgent
from support import models
from support.processes import TRIMFLEET, eventually
from trimfleet.client import Budget, Entry, JobState, Limits
from trimfleet.core.errors import NotFoundError
from trimfleet.core.manifest import WEIGHTS
from trimfleet.core.system.blobs import blobs_in
from trimfleet.scheduler.store.inventories import Inventories


def tuned(site, model=None, **settings):
    (job,) = site.client.submit(model or site.model(), budget=Budget(trials=0), **settings)
    assert (job := site.client.wait(job.id)).state is JobState.DONE, job.failure
    return job


def store_command(site, *args):
    command = [TRIMFLEET, "store", *map(str, args), "--state", site.scheduler.state, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return json.loads(done.stdout), done.stderr


def blobs_of(site):
    return site.scheduler.state / "scheduler/blobs"


def age(site):
    for path in blobs_of(site).rglob("*"):
        os.utime(path, (0, 0))


def test_a_backup_names_spoilt_blobs_and_tuning_again_mends_them(site):
    client, model = site.start_scheduler(), models.one_matmul(site.folder / "m.onnx")
    site.agent("a")
    job = tuned(site, model)
    damaged, missing = job.result.evaluation.files[WEIGHTS], job.analysis
    (blobs_of(site) / damaged).write_bytes(b"junk")
    spoil(blobs_of(site) / missing, "delete")
    with pytest.raises(NotFoundError, match="is damaged"):
        client.download(job.id, site.folder / "out")
    assert not (site.folder / "out").exists()

    copied, said = store_command(site, "backup", site.folder / "backup")
    assert copied["damaged"] == [{"digest": damaged, "jobs": [job.id]}]
    assert copied["missing"] == [{"digest": missing, "jobs": [job.id]}]
    assert f"damaged, and not copied: blob {damaged}, of job {job.id}" in said
    assert not (site.folder / "backup/scheduler/blobs" / damaged).exists()

    tuned(site, model)
    client.download(job.id, site.folder / "out")


def test_a_blob_that_an_agent_loses_in_mid_call_is_sent_again(site):
    class Forgetting(ReplayAgent):
        forgotten, limits = set(), []

        async def Analyze(self, request, context):
            blob = site.folder / "a-blobs" / request.source.blob
            if blob not in self.forgotten:
                self.forgotten.add(blob)
                await asyncio.to_thread(blob.unlink)
            if not blob.exists():
                raise NotFoundError("there is no such blob")
            self.limits.append(request.limits.memory_bytes)
            return await super().Analyze(request, context)

    agent, limits = site.replay("a", kind=Forgetting), Limits(memory_bytes=9 * 2**30)
    client = site.start_scheduler("a")
    tuned(site, limits=limits)
    assert client.plan([Entry(site.model())], limits=limits)
    assert (len(agent.forgotten), agent.limits) == (2, [9 * 2**30] * 2)


@pytest.mark.parametrize(
    "change",
    [
        "moved aside",
        *(
            pytest.param(each, marks=pytest.mark.sweep)
            for each in ("older backup", "moved aside under 0.1.0")
        ),
    ],
)
def test_another_store_deletes_none_of_the_models(site, change):
    site.replay("a")
    client, store = site.start_scheduler("a"), site.folder / "scheduler/scheduler/trimfleet.db"
    if change == "older backup":
        tuned(site)
        store_command(site, "backup", site.folder / "backup")
    job = tuned(site)
    site.scheduler.stop()
    (site.folder / "aside").mkdir()
    for path in store.parent.glob("trimfleet.db*"):
        shutil.move(path, site.folder / "aside")
    if change == "older backup":
        shutil.copy(site.folder / "backup/scheduler/trimfleet.db", store)
    if change.endswith("0.1.0"):
        shutil.rmtree(Inventories(blobs_of(site)).folder)
    age(site)
    files = {blobs_of(site) / digest for digest in job.result.evaluation.files.values()}

    site.scheduler.start()
    eventually(lambda: "gc --unknown" in site.scheduler.log.read_text())
    assert job.id not in [each.id for each in client.jobs()]
    assert files <= set(blobs_in(blobs_of(site)))
    assert store_command(site, "gc")[0]["unknown_blobs"] >= 2
    assert files <= set(blobs_in(blobs_of(site)))
    assert store_command(site, "gc", "--unknown")[0]["blobs"] >= 2
    assert not files <= set(blobs_in(blobs_of(site)))

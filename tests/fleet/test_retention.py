"""Deleting jobs, by hand and by age: what goes, what stays, and who may."""

import json
import subprocess

import pytest

from support import teams
from support.processes import TRIMFLEET, eventually
from support.stores import behind_its_back
from trimfleet.client import Budget, Entry, Search, StopRule
from trimfleet.core.errors import DeniedError, NotFoundError, WrongStateError
from trimfleet.core.manifest import WEIGHTS
from trimfleet.core.system.blobs import blobs_in
from trimfleet.proto.v1.blobs_pb2 import HasBlobRequest
from trimfleet.scheduler.store.inventories import Inventory


def folder_of(site):
    return site.scheduler.state / "scheduler/blobs"


def stored(site):
    return {path.name for path in blobs_in(folder_of(site))}


def deletions(site):
    return site.scheduler.rows("select user, job, job_team from audit where action = 'delete'")


def test_a_deleted_job_leaves_only_its_usage_and_its_trials(site):
    teams.start(site)
    ann, model = teams.client_of(site, "ann", "vision"), site.model()
    job = teams.tuned(ann, model, request_id="once", tags={"project": "x"})
    ann.download(job.id, site.folder / "out")
    usage = [ann.usage(by=by) for by in ("team", "tag")]
    assert stored(site) == set(Inventory.of(job).digests)

    with pytest.raises(DeniedError, match="belongs to ann"):
        teams.client_of(site, "bob", "vision").delete(job.id)
    tls = teams.certificate(site, "user", "ann", "vision")
    command = [TRIMFLEET, "delete", f"--scheduler={site.scheduler.address}", f"--tls={tls}"]
    mistyped = subprocess.run([*command, job.id, "nope"], capture_output=True, text=True)
    assert "there is no job 'nope'" in mistyped.stderr and ann.get(job.id)
    done = subprocess.run([*command, job.id, job.id, "--json"], capture_output=True, check=True)
    assert json.loads(done.stdout)["id"] == job.id

    assert [path for path in folder_of(site).rglob("*") if path.is_file()] == []
    assert list(ann.jobs()) == [] and site.scheduler.rows("select * from events") == []
    for call in (ann.get, ann.delete, ann.cancel, ann.trials):
        with pytest.raises(NotFoundError):
            call(job.id)
    assert [ann.usage(by=by) for by in ("team", "tag")] == usage
    assert deletions(site) == [("ann", job.id, "vision")]
    with pytest.raises(NotFoundError, match="has been deleted. To run it again"):
        ann.submit(model, budget=Budget(trials=6), request_id="once")
    again = teams.tuned(ann, model)
    before, after = ({json.dumps(t["candidate"]) for t in site.trials(j)} for j in (job, again))
    assert len(before) == 6 and not before & after


def test_a_blob_stays_while_another_job_or_a_fresh_upload_needs_it(site):
    teams.start(site)
    ann, bob = teams.client_of(site, "ann", "vision"), teams.client_of(site, "bob", "speech")
    model = site.model()
    hers, his = teams.tuned(ann, model), teams.tuned(bob, model)
    source, weights = his.tune.source.blob, his.result.evaluation.files[WEIGHTS]
    ann.delete(hers.id)
    assert stored(site) == set(Inventory.of(his).digests)
    for digest in (source, weights):
        assert not ann._blobs.HasBlob(HasBlobRequest(digest=digest)).present
    ann._upload(model)
    site.client.delete(his.id)
    assert stored(site) == {source}


def test_only_an_ended_job_is_deleted_and_its_group_still_counts_what_it_spent(site):
    teams.start(site)
    client, entries = site.client, [Entry(site.model()), Entry(site.model())]
    client.drain("a")
    search = Search(stop=StopRule.BUDGET)
    first, second = client.submit_group(entries, budget=Budget(trials=30), search=search)
    client.pause(second.id)
    assert client.wait(second.id).state == "paused"
    for job, state in ((first, "running"), (second, "paused")):
        with pytest.raises(WrongStateError, match=f"is {state}.*`trimfleet cancel {job.id}`"):
            client.delete(job.id)
    client.drain("a", undo=True)
    client.wait(first.id)
    spent = client.delete(first.id).progress.trials
    client.resume(second.id)
    assert client.wait(second.id).state == "done"
    assert spent >= 15 and len(site.trials(second)) <= 30 - spent


def test_ended_jobs_go_at_their_age_and_unfinished_ones_stay(site):
    agent = teams.start(site, 'use_teams = true\nkeep_jobs = "1h"')
    old, recent = (teams.tuned(site.client, site.model()) for _ in range(2))
    agent.held = site.model()
    (running,) = site.client.submit(agent.held)
    site.scheduler.kill()
    with behind_its_back(site.scheduler.state / "scheduler/trimfleet.db") as connection:
        connection.exec_driver_sql("update summaries set created_at = 0")
        aging = "update summaries set ended_at = ended_at - 3700 where id = ?"
        connection.exec_driver_sql(aging, (old.id,))
    teams.restart(site, 'use_teams = true\nkeep_jobs = "1h"')
    eventually(lambda: old.result.evaluation.files[WEIGHTS] not in stored(site))
    assert [job.id for job in site.client.jobs()] == [running.id, recent.id]
    assert set(Inventory.of(recent).digests) <= stored(site)
    assert deletions(site) == [("(scheduler)", old.id, "user/root")]

"""The job API of a real scheduler, with replaying agents."""

import resource
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from support import models
from support.processes import eventually
from trimfleet.client import Budget, Client, JobState, Search
from trimfleet.core import errors
from trimfleet.proto.v1 import blobs_pb2, blobs_pb2_grpc, scheduler_pb2, scheduler_pb2_grpc
from trimfleet.transport import channels


def test_a_request_id_gives_the_same_job_even_after_a_restart(site):
    client, model = site.start_scheduler(), site.model()
    (job,) = client.submit(model, request_id="r")
    site.scheduler.kill()
    site.scheduler.start()
    assert client.submit(model, request_id="r")[0].id == job.id
    with pytest.raises(errors.BadInputError, match="another job"):
        client.submit(model, request_id="r", seed=1)
    assert [each.id for each in client.jobs()] == [job.id]


def test_lists_are_paged_and_filtered(site):
    client, model = site.start_scheduler(), site.model()
    ids = [client.submit(model)[0].id for _ in range(5)][::-1]
    client.cancel(ids[1])
    stub, pages, token = (
        scheduler_pb2_grpc.SchedulerServiceStub(channels.channel(site.scheduler.address)),
        [],
        "",
    )
    while token or not pages:
        page = stub.ListJobs(scheduler_pb2.ListJobsRequest(page_size=2, page_token=token))
        pages.append([job.id for job in page.jobs])
        token = page.next_page_token
    assert pages == [ids[:2], ids[2:4], ids[4:]]
    assert [job.id for job in client.jobs(state=JobState.CANCELLED)] == [ids[1]]
    assert list(client.jobs(owner="nobody")) == []


def test_pause_resume_and_cancel(site):
    site.replay("a", trial_s=0.3)
    client = site.start_scheduler("a")
    (job,) = client.submit(site.model())
    eventually(lambda: client.get(job.id).progress.trials)
    client.pause(job.id)
    paused = client.wait(job.id)
    assert (paused.state, paused.result.stop_reason) == ("paused", "interrupted")
    assert client.pause(job.id).state == "paused"
    assert client.resume(job.id).state == client.resume(job.id).state == "running"
    eventually(lambda: client.get(job.id).progress.trials > paused.progress.trials)
    assert client.cancel(job.id).state == client.cancel(job.id).state == "cancelled"
    assert site.status("a").devices[0].queued == 0
    assert len(site.trials(job)) == client.get(job.id).progress.trials
    with pytest.raises(errors.WrongStateError, match="cancelled"):
        client.resume(job.id)
    with pytest.raises(errors.NotFoundError):
        client.cancel("nope")


def test_a_watch_rides_out_a_restart_and_sees_each_event_once(site):
    site.replay("a", trial_s=0.05)
    client, events = site.start_scheduler("a"), []
    (job,) = client.submit(site.model(), budget=Budget(trials=45), search=Search(stop="budget"))
    for _, new in client.watch(job.id):
        if "epoch" in {e.kind for e in new} - {e.kind for e in events}:
            site.scheduler.kill()
            site.scheduler.start()
        events += new
    assert [event.number for event in events] == list(range(1, len(events) + 1))
    assert {"resumed", "done"} <= {event.kind for event in events}
    assert len({str(trial["candidate"]) for trial in site.trials(job)}) == 45
    assert list(client.watch(job.id, after_event=len(events) - 1))[0][1] == events[-1:]


def test_closing_the_client_ends_its_watch_without_a_retry(site):
    client, said = site.start_scheduler(), []
    (job,) = client.submit(site.model())
    with Client(site.scheduler.address, say=said.append) as watcher:
        changes = watcher.watch(job.id)
        next(changes)
    with pytest.raises(errors.UnavailableError):
        list(changes)
    assert said == []


def test_a_job_says_what_it_waits_for_and_fails_at_the_deadline(site):
    site.replay("a", labels={"rack": "1"})
    client = site.start_scheduler("a", config='wait_for_agent = "3s"')
    (job,) = client.submit(site.model(), labels={"rack": "2"})
    eventually(lambda: "labels rack=2 (a is ready" in client.get(job.id).activity)
    assert "gave up after 3 s" in client.wait(job.id).failure.message


def test_waiting_spends_none_of_the_jobs_time_and_can_be_paused(site):
    client = site.start_scheduler("a")
    (job,) = client.submit(site.model(), budget=Budget(time_s=100))
    eventually(lambda: "unreachable" in client.get(job.id).activity)
    with pytest.raises(errors.WrongStateError, match="no model"):
        client.download(job.id, site.folder / "out")
    client.pause(job.id)
    assert (client.wait(job.id).state, client.get(job.id).result) == ("paused", None)
    site.replay("a")
    client.resume(job.id)
    assert client.wait(job.id).state == "done"


def test_limits_are_refused_with_their_key(site):
    client = site.start_scheduler(config='max_jobs_per_user = 2\nmax_upload = "100KB"')
    first, _ = client.submit(site.model(), device_classes=["one", "two"])
    with pytest.raises(errors.LimitError, match="max_jobs_per_user"):
        client.submit(site.model())
    client.cancel(first.id)
    assert client.submit(site.model())
    big = models.save(
        site.folder / "big.onnx",
        "g (float[1,200] x) => (float[1,200] y) { y = MatMul(x, w) }",
        w=(200, 200),
    )
    with pytest.raises(errors.LimitError, match="max_upload"):
        client.submit(big)


@pytest.mark.parametrize(
    ("digest", "chunk", "code"),
    [
        ("0" * 64, b"other data", "INVALID_ARGUMENT"),
        ("../trimfleet.db", b"", "INVALID_ARGUMENT"),
        ("0" * 64, bytes(2000), "RESOURCE_EXHAUSTED"),
    ],
    ids=["wrong digest", "no digest", "too large unannounced"],
)
def test_a_bad_upload_leaves_nothing(site, digest, chunk, code):
    site.start_scheduler(config='max_upload = "1KB"')
    stub = blobs_pb2_grpc.BlobServiceStub(channels.channel(site.scheduler.address))
    with pytest.raises(grpc.RpcError) as raised:
        stub.PutBlob(
            iter([blobs_pb2.PutBlobRequest(digest=digest), blobs_pb2.PutBlobRequest(chunk=chunk)])
        )
    assert raised.value.code().name == code
    assert not any(map(Path.is_file, (site.scheduler.state / "scheduler/blobs").rglob("*")))


def test_writes_that_fail_are_explained_and_damage_nothing(site):
    site.replay("a", trial_s=0.1)
    client = site.start_scheduler("a", config='log_level = "info"')
    (job,) = client.submit(site.model())
    eventually(lambda: client.get(job.id).progress.trials)
    # No file can grow past this, as on a full disk. The log is shorter, so it still works.
    scheduler, unlimited = psutil.Process(site.scheduler.process.pid), resource.RLIM_INFINITY
    scheduler.rlimit(resource.RLIMIT_FSIZE, (20_000, unlimited))
    with pytest.raises(errors.DiskFullError, match="Free space"):
        client.submit(site.model())
    assert "Check its disk" in client.wait(job.id).failure.message
    scheduler.rlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
    eventually(lambda: site.scheduler.rows("select state from jobs") == [("failed",)])
    assert site.scheduler.rows("pragma integrity_check") == [("ok",)]
    assert client.get(job.id).progress.trials == len(site.trials(job))
    assert client.wait(client.submit(site.model(), budget=Budget(trials=2))[0].id).state == "done"


def test_health_and_reflection(site):
    site.start_scheduler()
    channel = channels.channel(site.scheduler.address)
    assert (
        "trimfleet.proto.v1.SchedulerService"
        in ProtoReflectionDescriptorDatabase(channel).get_services()
    )
    answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert answer.status == health_pb2.HealthCheckResponse.SERVING

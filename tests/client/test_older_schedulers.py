"""An older scheduler drops the sizes that it is sent, and the client must notice."""

from unittest import mock

import pytest

from support.tuned_folders import tuned_folder
from trimfleet.client import Client, Traffic
from trimfleet.core.errors import UnsuitableHostError
from trimfleet.core.model import Performance
from trimfleet.proto.convert import message
from trimfleet.proto.v1 import history_pb2
from trimfleet.proto.v1 import scheduler_pb2 as pb

REFUSAL = r"^the scheduler is too old for ranges of sizes\. Upgrade it\.$"


def started_without_sizes(request, timeout):
    job = pb.Job(id="j1", state="JOB_STATE_RUNNING")
    kind = "throttle" if request.HasField("throttle") else "colocate"
    (spec := getattr(job, kind)).CopyFrom(getattr(request, kind))
    for model in [spec.model] if kind == "throttle" else spec.models:
        for variant in model.variants:
            variant.ClearField("sizes")
    return pb.SubmitJobResponse(jobs=[job])


@pytest.fixture
def scheduler(monkeypatch):
    stub = mock.Mock(SubmitJob=started_without_sizes)
    measured = Performance("a", "cpu", latency_ms=1, p99_ms=2, per_second=1000)
    stub.MeasureModel.return_value = message(pb.MeasureModelResponse, performance=measured)
    monkeypatch.setattr(Client, "_jobs", stub)
    monkeypatch.setattr(Client, "_upload", lambda *_: "0" * 64)
    return stub


@pytest.fixture
def client(scheduler, tmp_path):
    with Client(f"unix:{tmp_path}/unused") as client:
        yield client


def test_a_measurement_at_other_sizes_is_refused(client, tmp_path):
    with pytest.raises(UnsuitableHostError, match=REFUSAL):
        client.measure(tuned_folder(tmp_path / "ranged"))
    assert client.measure(tuned_folder(tmp_path / "fixed", (), ())).sizes == {}


@pytest.mark.parametrize(
    "start",
    [
        lambda client, folder: client.throttle(folder, slo_ms=10),
        lambda client, folder: client.colocate([Traffic(folder, slo_ms=10, rate=5)]),
    ],
    ids=["throttle", "colocate"],
)
def test_a_job_that_lost_its_sizes_is_cancelled(start, client, scheduler, tmp_path):
    assert start(client, tuned_folder(tmp_path / "fixed", (), ())).id == "j1"
    scheduler.CancelJob.assert_not_called()
    with pytest.raises(UnsuitableHostError, match=REFUSAL):
        start(client, tuned_folder(tmp_path / "ranged"))
    assert scheduler.CancelJob.call_args.args[0].id == "j1"


def test_a_job_that_lost_its_tags_is_refused(client, tmp_path):
    with pytest.raises(UnsuitableHostError, match=r"too old for --tag.*`trimfleet cancel j1`"):
        client.throttle(tuned_folder(tmp_path / "fixed", (), ()), slo_ms=10, tags={"a": "b"})


def test_totals_that_ignore_the_key_are_refused(client, monkeypatch):
    history = mock.Mock()
    history.ListUsage.return_value = history_pb2.ListUsageResponse()
    monkeypatch.setattr(Client, "_history", history)
    assert client.usage(by="label") == []
    with pytest.raises(UnsuitableHostError, match="too old for totals by label:rack"):
        client.usage(by="label:rack")

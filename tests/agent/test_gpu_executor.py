"""A real agent and its real children, on the stand-ins for NVML and CUDA."""

import contextlib
import functools
import shutil
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from support import gpus, models
from support.processes import TRIMFLEET, eventually
from support.programs import serving
from trimfleet.core.cost import Component, Phase
from trimfleet.core.fleet import Description
from trimfleet.core.model import Analysis, Source
from trimfleet.core.space import Candidate
from trimfleet.core.system.files import digest_of
from trimfleet.core.trial import Attempt, Conditions, Limits, Outcome, Trial
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.proto.v1 import agent_pb2_grpc, blobs_pb2_grpc
from trimfleet.transport import channels
from trimfleet.transport.transfer import put_requests

FIRST, SECOND, WATTS = "GPU-first", "GPU-second", 200


class Host:
    def __init__(self, folder, process, channel):
        self.folder, self.process = folder, psutil.Process(process.pid)
        self.stub, model = agent_pb2_grpc.AgentServiceStub(channel), models.one_matmul(folder / "m")
        blobs_pb2_grpc.BlobServiceStub(channel).PutBlob(put_requests(model, digest_of(model)))
        request = message(pb.AnalyzeRequest, device=FIRST, source=Source(digest_of(model)))
        (self.task,) = parse(self.stub.Analyze(request).analysis, Analysis).tasks
        self.good = self.task.space.starts

    def faulty(self, fault):
        return Candidate(self.task.workload, "gpu_faulty", 1, {"fault": fault})

    def attempt(self, candidate, name="0", timeout_s=30):
        return Attempt(name, candidate, self.task.definition, Conditions(1), Limits(timeout_s))

    def start(self, *attempts, device=FIRST):
        return self.stub.Measure(iter([message(pb.MeasureRequest, device=device, batch=attempts)]))

    def measure(self, candidate, device=FIRST, **limits):
        return trial_from(self.start(self.attempt(candidate, **limits), device=device))

    def runners(self, uuid=FIRST):
        found = []
        for child in self.process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [child.pid] * (child.name() == f"trimfleet{uuid[-6:]}")
        return found


def trial_from(call):
    return next(parse(each.trial, Trial) for each in call if each.HasField("trial"))


def reason_from(call):
    return next(each.backed_off for each in call if each.backed_off or each.HasField("trial"))


@pytest.fixture(scope="module")
def host():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder, address = Path(name), f"unix:{name}/agent"
        (folder / "driver").mkdir()
        environment = gpus.stand_in_host(folder / "driver") | {"PATH": "/usr/bin:/bin"}
        put = functools.partial(gpus.put_gpu, folder / "driver", joules=gpus.RUNNING, watts=WATTS)
        put(0, FIRST)
        put(1, SECOND, joules=-1, watts=-1)
        command = (TRIMFLEET, "agent", "--listen", address, "--state", folder / "state")
        with (
            serving(folder / "log", *command, env=environment) as process,
            channels.channel(address) as channel,
        ):
            made = Host(folder, process, channel)
            made.set_first = functools.partial(put, 0, FIRST)
            yield made
        assert "Traceback" not in (folder / "log").read_text()


def test_each_gpu_is_a_device_named_by_its_uuid(host):
    described = parse(host.stub.Describe(pb.DescribeRequest()).description, Description)
    assert [device.id for device in described.devices] == ["cpu0", FIRST, SECOND]
    assert described.devices[1].device_class().startswith("stand-in-sm_90-")
    assert described.metered_gpus == (FIRST,)
    assert "nvidia 580.0" in described.versions.driver


def test_one_runner_serves_many_candidates_and_ptxas_is_recorded(host):
    trials, runners = [], set()
    for candidate in host.good[:3]:
        trials.append(host.measure(candidate))
        runners.update(host.runners())
    assert [trial.outcome for trial in trials] == [Outcome.OK] * 3
    assert len(runners) == 1
    assert trials[0].resources["registers"] > 0 == trials[0].resources["spill_store_bytes"]


def test_a_runner_is_replaced_with_the_folder_that_it_reads(host):
    host.measure(host.good[0])
    shutil.rmtree(host.folder / "state/agent/cache/derived")
    assert host.measure(host.good[0]).error == ""


@pytest.mark.parametrize(
    ("fault", "outcome", "said"),
    [
        (0, Outcome.RUNTIME_ERROR, "cudaErrorIllegalAddress"),
        (1, Outcome.TIMEOUT, "took over 3 s"),
        (2, Outcome.WRONG_RESULT, "outputs are wrong"),
    ],
)
def test_a_failure_costs_one_trial_and_the_runner(host, fault, outcome, said):
    host.measure(host.good[0])
    before = host.runners()
    failed = host.measure(host.faulty(fault), timeout_s=3 if fault == 1 else 30)
    assert (failed.outcome, said in failed.error) == (outcome, True), failed.error
    assert host.measure(host.good[0]).outcome is Outcome.OK
    assert len(host.runners()) == 1 and host.runners() != before


@pytest.mark.quiet  # A timed run on the cores would wait for the hang, and builds behind it.
def test_a_hanging_gpu_holds_up_neither_builds_nor_the_other_gpu(host):
    host.measure(host.good[0])
    hanging = host.start(host.attempt(host.faulty(1), timeout_s=200))
    (runner,) = host.runners()
    spent = psutil.Process(runner).cpu_times().user
    eventually(lambda: psutil.Process(runner).cpu_times().user > spent + 0.3)
    assert host.measure(host.good[-1], device=SECOND).outcome is Outcome.OK
    assert host.runners() == [runner]
    hanging.cancel()
    eventually(lambda: not host.runners())


def test_a_faulty_gpu_is_set_aside_and_blames_no_candidate(host):
    (broken := host.folder / "driver/broken").touch()
    try:
        call = host.start(host.attempt(host.good[0]))
        assert "a known kernel fails on the GPU" in reason_from(call)
    finally:
        broken.unlink()
    assert trial_from(call).outcome is Outcome.OK


def test_a_gpu_that_holds_other_processes_is_left_alone(host):
    host.set_first(strangers=1)
    try:
        idle = threading.Event()
        watching = host.stub.Measure(_open_until(idle))
        assert "other processes hold the GPU" in reason_from(watching)
        idle.set()
        call = host.start(host.attempt(host.good[0]))
        assert "share_gpus" in reason_from(call)
        assert host.measure(host.good[0], device=SECOND).outcome is Outcome.OK
    finally:
        host.set_first()
    assert trial_from(call).outcome is Outcome.OK


def _open_until(event):
    yield pb.MeasureRequest(device=FIRST)
    event.wait(60)


@pytest.mark.parametrize(("reasons", "flags"), [(0x1 | 0x4, ()), (0x20, ("throttled",))])
def test_a_throttled_timing_is_repeated_and_flagged(host, reasons, flags):
    host.measure(host.good[0])
    host.set_first(reasons=reasons)
    try:
        assert host.measure(host.good[0]).flags == flags
    finally:
        host.set_first()


def test_a_timing_that_is_throttled_only_at_first_ends_unflagged(host):
    host.measure(host.good[0])
    host.set_first(reasons=0x8)
    (runner,) = map(psutil.Process, host.runners())
    written = runner.io_counters().write_count
    call = host.start(host.attempt(host.good[0]))
    eventually(lambda: runner.io_counters().write_count > written)
    host.set_first()
    assert trial_from(call).flags == ()


def test_joules_come_from_the_gpu_that_ran_the_kernel(host):
    metered, unmetered = (host.measure(host.good[0], device=each).cost for each in (FIRST, SECOND))
    (energy,) = (each for each in metered.energy if each.component is Component.GPU)
    assert (energy.phase, energy.source, energy.method) == (Phase.RUN, "measured", "nvml counter")
    assert energy.joules <= 1.1 * WATTS * metered.wall_s
    assert not [each for each in unmetered.energy if each.component is Component.GPU]
    assert unmetered.source == "absent"


def test_a_device_without_a_gpu_builds_for_one(host):
    gpu = host.stub.Describe(pb.DescribeRequest()).description.devices[1].gpu
    request = message(pb.BuildRequest, device="cpu0", attempt=host.attempt(host.good[1]))
    request.gpu.CopyFrom(gpu)
    kernel = host.stub.Build(request).kernel
    run = message(pb.RunRequest, device=FIRST, attempt=host.attempt(host.good[1]), kernel=kernel)
    assert parse(host.stub.Run(run).trial, Trial).outcome is Outcome.OK

"""The cache's limit, and a real agent whose files are damaged, emptied and deleted."""

import asyncio
import contextlib
import io
import os
import shutil
import time

import grpc
import numpy as np
import onnx
import psutil
import pytest

from benchmarks.damage import WAYS, files_in, spoil
from support.agents import running_agent
from trimfleet.agent.cache import Cache, DamageError, Hold
from trimfleet.core.errors import UnsuitableHostError
from trimfleet.core.manifest import WEIGHTS
from trimfleet.core.model import Selection, Source
from trimfleet.core.system import seals
from trimfleet.core.system.blobs import Blobs
from trimfleet.core.system.files import PARTIAL, digest_of
from trimfleet.core.trial import Limits
from trimfleet.proto.convert import message
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.proto.v1 import blobs_pb2


def test_the_least_recently_used_entries_go_with_their_seals(tmp_path):
    cache = Cache(tmp_path, limit_bytes=2 * (100 + seals.BYTES) + 99)
    paths = [cache.path_of("o", number) for number in range(4)]
    for age, path in zip((40, 30, 20, 10), paths, strict=True):
        seals.write_sealed(path, bytes(100))
        os.utime(path, (0, time.time() - age))
    with contextlib.ExitStack() as pins:
        Hold(cache, pins).entry("o", 0)
    cache.trim()
    assert [seals.is_sound(path) for path in paths] == [True, False, False, True]
    assert len(files_in(cache.derived)) == 4


def test_the_limit_spares_only_what_is_in_use(tmp_path):
    cache = Cache(tmp_path, limit_bytes=10)
    for number in range(30):
        cache.path_of("o", number).write_bytes(b"x")
    cache.trim()
    assert len(files_in(cache.derived)) == 10
    awaited, _ = cache.blobs.add(bytes(50)), cache.blobs.add(bytes(60))
    cache.await_call(awaited)
    (growing := cache.derived / f"{PARTIAL}a").write_bytes(b"x")
    (abandoned := cache.derived / f"{PARTIAL}b").write_bytes(b"x")
    os.utime(abandoned, (0, 0))
    with contextlib.ExitStack() as pins:
        (used := Hold(cache, pins).entry("o", "used")).write_bytes(bytes(100))
        cache.trim()
        kept = {used, growing, cache.blobs.path(awaited)}
        assert set(files_in(cache.derived, cache.blobs.folder)) == kept
    cache.taken(awaited)
    cache.trim()
    assert files_in(cache.derived, cache.blobs.folder) == [growing]


@pytest.mark.parametrize("way", [*WAYS, "rebuild"])
def test_a_step_does_not_count_if_what_it_read_changed_under_it(tmp_path, way):
    cache = Cache(tmp_path, 2**20)
    seals.write_sealed(path := cache.path_of("o"), b"kernel")

    async def rebuild():
        seals.write_sealed(path, b"kernel")

    async def step():
        with cache.checking([path], None) as check, contextlib.ExitStack() as pins:
            await check("")
            spoil(path, way)
            if way == "rebuild":  # By another request, so that it is sound again at the end.
                await Hold(cache, pins).make(path, rebuild)
            with pytest.raises(DamageError):
                await check("")

    asyncio.run(step())
    assert path.exists() == (way == "rebuild")


def test_damage_without_end_is_the_hosts_fault(tmp_path):
    async def work(hold):
        raise DamageError

    with pytest.raises(UnsuitableHostError, match="Check its disk"):
        asyncio.run(Cache(tmp_path, 2**20).use(work))


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    linker = tmp_path_factory.mktemp("tools") / "bin/linker"
    linker.parent.mkdir()
    linker.write_text('#!/bin/sh\nexec cc "$@"\n')
    linker.chmod(0o700)
    with running_agent(tmp_path_factory.mktemp("agent"), CC=str(linker)) as running:
        running.linker = linker
        yield running


def evaluation(agent, **fields):
    source, selection = Source(digest_of(agent.model)), Selection((agent.good,))
    request = message(
        pb.EvaluateRequest, device="cpu0", source=source, selections=[selection], **fields
    )
    return agent.stub.Evaluate(request).evaluation


def delivered_weights(agent):
    found = evaluation(agent, deliver=True)
    assert not found.problem
    answers = agent.blobs.GetBlob(blobs_pb2.GetBlobRequest(digest=found.files[WEIGHTS]))
    arrays = np.load(io.BytesIO(b"".join(each.chunk for each in answers)))
    return [array.tobytes() for array in arrays.values()]


@pytest.fixture(scope="module")
def sound_weights(agent):
    return delivered_weights(agent)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("pattern", ["*.o", "*.npy", "*.sha256"])
def test_a_spoilt_entry_is_made_again_and_blames_no_candidate(agent, pattern, way):
    agent.measure([agent.good])
    assert (paths := list(agent.cache.glob(f"derived/{pattern}")))
    for path in paths:
        spoil(path, way)
    assert [trial.error for trial in agent.measure([agent.good] * 3)] == [""] * 3


@pytest.mark.parametrize(
    ("pattern", "way"),
    [
        pytest.param(pattern, way, marks=() if way == "damage" else pytest.mark.sweep)
        for pattern in ("*.lowered/*", "*.definitions")
        for way in WAYS
    ],
)
def test_a_spoilt_entry_never_reaches_a_model(agent, sound_weights, pattern, way):
    assert (paths := list(agent.cache.glob(f"derived/{pattern}")))
    for path in paths:
        if path.suffix != seals.SUFFIX:
            spoil(path, way)
    assert delivered_weights(agent) == sound_weights


@pytest.mark.parametrize("way", WAYS)
def test_a_spoilt_model_is_asked_for_again(agent, way):
    digest = digest_of(agent.model)
    spoil(agent.cache / "blobs" / digest, way)
    assert not agent.blobs.HasBlob(blobs_pb2.HasBlobRequest(digest=digest)).present
    with pytest.raises(grpc.RpcError) as raised:
        evaluation(agent)
    assert raised.value.code() is grpc.StatusCode.NOT_FOUND
    agent.upload()
    assert not evaluation(agent).problem


@pytest.mark.parametrize("part", ["", "derived", "scratch"])
def test_an_agent_survives_the_loss_of_its_folders_in_mid_batch(agent, part):
    call = agent.start([agent.good, agent.task.space.fallback] * 2, Limits())
    next(answer for answer in call if answer.HasField("trial"))
    shutil.rmtree(agent.cache / part, ignore_errors=True)
    assert [trial.error for trial in agent.trials(call)] == [""] * 3
    assert not agent.stub.Describe(pb.DescribeRequest()).description.problem
    agent.upload()


def test_a_host_that_loses_its_linker_is_unfit_until_it_is_back(agent):
    def problem():
        return agent.stub.Describe(pb.DescribeRequest()).description.problem

    assert not problem()
    agent.linker.chmod(0o600)
    with pytest.raises(grpc.RpcError, match="the linker does not work"):
        agent.measure([agent.good])
    assert "the linker does not work" in problem()
    agent.linker.chmod(0o700)
    assert not problem()


def test_a_cache_that_cannot_be_written_makes_the_agent_unfit(agent):
    shutil.rmtree(agent.cache / "derived")
    (agent.cache / "derived").touch()
    with pytest.raises(grpc.RpcError) as raised:
        agent.measure([agent.good])
    assert raised.value.code() is grpc.StatusCode.FAILED_PRECONDITION
    assert "cannot write to" in agent.stub.Describe(pb.DescribeRequest()).description.problem
    (agent.cache / "derived").unlink()
    assert agent.measure([agent.good])[0].outcome == "ok"


def test_a_model_cannot_take_weights_from_a_blob_that_it_does_not_list(agent, tmp_path):
    model = onnx.load(agent.model)
    (tensor, *_), blobs = model.graph.initializer, Blobs(tmp_path)
    digest = blobs.add(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, digest)
    tensor.ClearField("raw_data")
    thief = blobs.add(model.SerializeToString())
    for each in (digest, thief):
        agent.upload(blobs.path(each))
    with pytest.raises(grpc.RpcError):
        agent.stub.Analyze(message(pb.AnalyzeRequest, device="cpu0", source=Source(thief)))
    listed = Source(thief, weights=(digest,))
    assert agent.stub.Analyze(
        message(pb.AnalyzeRequest, device="cpu0", source=listed)
    ).analysis.tasks


def test_the_import_has_the_limits_that_its_errors_advise(agent):
    for path in files_in(*agent.cache.glob("derived/*.lowered")):
        spoil(path, "delete")
    source, limits = Source(digest_of(agent.model)), Limits(memory_bytes=9 * 2**30)
    request = message(pb.AnalyzeRequest, device="cpu0", source=source, limits=limits)
    call, seen = agent.stub.Analyze.future(request), set()
    while not call.done():  # A child's limit on files is its limit on memory.
        with contextlib.suppress(psutil.Error):
            seen |= {child.rlimit(psutil.RLIMIT_FSIZE)[0] // 2**30 for child in agent.workers()}
    assert call.result().analysis.tasks
    assert 9 in seen

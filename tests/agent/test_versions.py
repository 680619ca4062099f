"""How an agent times versions, and which it keeps."""

import os
import time

import numpy as np
import pytest
from msgspec.structs import replace

from support import models
from support.agents import running_agent
from support.processes import eventually, with_plugin
from support.versioned import with_knobs
from trimfleet.agent.workers.versions.choice import CONFIRM_ERRORS, noise_of, seconds_of, winners
from trimfleet.agent.workers.versions.pressure import Neighbour, buffer_for
from trimfleet.agent.workers.versions.turns import core_counts
from trimfleet.core.model import Analysis, Evaluation, Selection, Source
from trimfleet.core.system.files import digest_of
from trimfleet.core.versions import VersionOffer
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb

CACHE_BYTES = 2**23


def turns(*versions, noise=0.01, rounds=15):
    """Each version is its time in two cells, on a host whose speed drifts by a factor of three."""
    chance = np.random.default_rng(0).lognormal(0, noise, (rounds, len(versions), 2, 1))
    return np.linspace(1, 3, rounds).reshape(-1, 1, 1, 1) * np.array(versions)[..., None] * chance


def kept(timed, most=8):
    return winners(timed, most, CONFIRM_ERRORS)


def test_a_version_is_kept_for_one_cell_that_it_wins():
    timed = turns((1, 2), (1.3, 1.6), (1.1, 2.1), (0.99, 1.98))
    assert kept(timed) == [0, 1]
    np.testing.assert_allclose(seconds_of(timed, 1) / seconds_of(timed, 0), [[1.3], [0.8]], 0.02)


def test_a_version_must_also_beat_those_that_were_kept_before_it():
    timed = turns((1, 2), (1, 1.62), (0.9, 2), (1, 1.58))
    assert kept(timed) == [0, 3, 2]
    assert kept(timed, most=2) == [0, 3]


def test_a_gain_within_the_noise_is_none():
    quiet, noisy = (turns((1, 1), (0.93, 0.93), noise=each) for each in (0.01, 0.3))
    assert (kept(quiet), kept(noisy)) == ([0, 1], [0])
    assert noise_of(quiet, [0, 1]) < 0.07 < noise_of(noisy, [0, 1])


def test_counts_of_cores_double_up_to_the_threads():
    assert list(map(core_counts, (1, 2, 6, 8))) == [(1,), (1, 2), (1, 2, 4, 6), (1, 2, 4, 8)]


@pytest.mark.parametrize("pressure", [0.0, 0.5, 1.0])
def test_without_a_spare_core_a_share_of_the_cache_is_taken_before_each_run(pressure):
    neighbour = Neighbour(buffer := buffer_for(CACHE_BYTES), [])
    with neighbour.pressing(pressure):
        neighbour.before_run()
    assert buffer.itemsize * (buffer != 1).sum() == pressure * CACHE_BYTES


def test_on_a_spare_core_the_neighbour_streams_only_while_it_presses():
    cores = os.sched_getaffinity(0)
    neighbour = Neighbour(buffer_for(CACHE_BYTES), [max(cores)])
    calibrated = neighbour.streamed_bytes
    with neighbour.pressing(0.0):
        neighbour.before_run()
        time.sleep(0.02)
    assert neighbour.streamed_bytes == calibrated
    with neighbour.pressing(0.5):
        eventually(lambda: neighbour.streamed_bytes > calibrated + CACHE_BYTES)
    assert os.sched_getaffinity(0) == cores


@pytest.mark.sweep
def test_of_an_offer_only_what_is_right_and_wins_is_delivered(tmp_path):
    text = "one (float[96,256] x) => (float[96,128] y) { y = MatMul(x, w) }"
    path = models.save(tmp_path / "large.onnx", text, w=(256, 128))
    with running_agent(tmp_path, **with_plugin("faulty_versions")) as agent:
        agent.upload(path)
        model = {"device": "cpu0", "threads": 1, "source": Source(digest_of(path))}
        analysis = agent.stub.Analyze(message(pb.AnalyzeRequest, **model)).analysis
        (task,) = parse(analysis, Analysis).tasks
        # With one sum in flight, the model's own kernel takes several times as long as need be.
        good = with_knobs(task.space.first, vectors=1, rows=8)
        own, repacked = with_knobs(good, rows=1), with_knobs(good, vectors=2, rows=4)
        faulty = [replace(good, sketch=name) for name in ("crashing", "wrong")]
        offer = VersionOffer(3, (*faulty, repacked, with_knobs(good, rows=999), good))
        request = message(
            pb.EvaluateRequest,
            **model,
            selections=[Selection((own,))],
            deliver=True,
            versions=offer,
        )
        found = parse(agent.stub.Evaluate(request).evaluation, Evaluation)
    assert not found.problem
    assert (found.versions.timed, found.versions.wrong, found.versions.kept) == (3, 2, 1)
    assert "model.so" in found.files

"""Whole jobs for GPUs: an absent one, the stand-ins, and a real one."""

import json
import subprocess
import sys

import numpy as np
import pytest

from support import gpus, models
from support.processes import Command, trials_in, tune
from trimfleet.agent.gpus import find_cards
from trimfleet.core.errors import UnsuitableHostError
from trimfleet.core.manifest import read_manifest
from trimfleet.runtime import load

RUN = """
import sys, numpy, onnxruntime
from trimfleet.runtime import load
feed = {"x": numpy.random.default_rng(5).standard_normal((1, 3, 16, 16), "float32")}
want = onnxruntime.InferenceSession(sys.argv[2], providers=["CPUExecutionProvider"]).run(None, feed)
numpy.testing.assert_allclose(load(sys.argv[1]).run(feed)[0], want[0], atol=5e-3)
"""
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def environment(request, tmp_path):
    if request.param == "real":
        gpus.require_gpu()
        return {}
    (folder := tmp_path / "driver").mkdir()
    gpus.put_gpu(folder, 0, "GPU-hidden", sm=80)
    gpus.put_gpu(folder, 1, gpus.VISIBLE_UUID, joules=gpus.RUNNING, watts=150)
    return gpus.stand_in_host(folder) | {"CUDA_VISIBLE_DEVICES": "0"}


@pytest.mark.sweep
def test_a_model_is_tuned_measured_and_run_on_a_gpu(environment, tmp_path, monkeypatch):
    path = models.tiny_cnn(tmp_path / "m.onnx")
    flags = ("--target=cuda", "--precision=float16", "--trials=7", "--stop=budget")
    np.savez(huge := tmp_path / "huge.npz", x=np.full((1, 3, 16, 16), 1e6, np.float32))
    refused = tune(tmp_path, path, *flags, "--inputs", huge, env=environment).finish()
    assert refused.status == 2 and "float16 overflows: 'x'" in refused.stderr, refused.stderr
    command = tune(tmp_path, path, *flags, env=environment).finish()
    assert command.status == 0, command.stderr
    (line,), trials = command.lines, trials_in(tmp_path / "out")
    assert (line["checked"], line["trials"], line["fallbacks"]) == (True, 7, [])
    manifest = read_manifest(tmp_path / "out")
    assert manifest.precision == line["precision"]
    assert 0 < manifest.relative_error == line["relative_error"] < 0.005
    assert "relative error" in (tmp_path / "out/report.html").read_text()
    assert all(t["resources"]["registers"] for t in trials if t["outcome"] == "ok")
    flags = ("--state", tmp_path / "state", "--json")
    (measured,) = Command("measure", tmp_path / "out", *flags, env=environment).finish().lines
    assert measured["device_class"] == line["device_class"]
    if environment:
        assert line["device_class"].startswith("stand-in-sm_90")
        assert line["reference_ms"] is None, "never a CPU's figure"
        assert any("onnxruntime-gpu is not installed" in note for note in line["notes"])
        assert [(e["component"], e["source"]) for e in line["energy"] if e["component"] == "gpu"]
        assert measured["energy_mj"] == pytest.approx(150e3 / measured["per_second"], rel=0.02)
        (tmp_path / "agent.toml").write_text("allow_clocks = true")
        flags += (
            "--agent-config",
            tmp_path / "agent.toml",
            "--samples",
            "2",
            "--sample-time",
            "0.4s",
        )
        (job,) = (
            Command("throttle", tmp_path / "out", "--slo", "1h", *flags, env=environment)
            .finish()
            .lines
        )
        first, second, *_ = (point["setting"] for point in job["throttled"]["points"])
        assert first["gpu_clock_mhz"] == 1980 and second != first
        assert job["throttled"]["left_out"].keys() == {"cpu_clock_mhz", "threads", "batch"}
        assert gpus.clocks_of(tmp_path / "driver", 1) == {"core": 0, "memory": 0, "power": 300_000}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    subprocess.run([sys.executable, "-P", "-c", RUN, tmp_path / "out", path], check=True)


def test_a_model_is_built_for_an_absent_gpu_and_marked_unchecked(tmp_path):
    path, flags = models.tiny_cnn(tmp_path / "m.onnx"), ("--target", " CUDA:sm90", "--trials", "0")
    command = tune(tmp_path, path, *flags, "--reduced-precision", env=NO_GPU).finish()
    (line,) = command.lines
    assert (line["checked"], line["latency_ms"], line["reference_ms"]) == (False, None, None)
    assert "UNCHECKED" in command.stderr and "matches ONNX Runtime" not in command.stderr
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert (manifest["gpu"], manifest["checked"], manifest["cuda_graph"]) == ("sm_90", False, True)
    for described in (line, manifest):
        assert (described["precision"], described["relative_error"]) == ("float16", None)
    assert manifest["device_class"].startswith("absent-sm_90")
    if not find_cards().cards:
        with pytest.raises(UnsuitableHostError, match="driver 580"):
            load(tmp_path / "out")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--target", "cuda:sm_90"), "and --trials 0"),
        (("--target", "cuda:sm_77", "--trials", "0"), "knows no sm_77, only sm_75"),
        (("--target", "cuda:sm_61"), "too old"),
        (("--target", "gpu"), "such as cuda:sm_90"),
    ],
)
def test_a_target_that_cannot_be_served_is_named(flags, said, tmp_path):
    command = tune(tmp_path, models.one_matmul(tmp_path / "m.onnx"), *flags, env=NO_GPU).finish()
    assert (command.status, said in command.stderr) == (2, True), command.stderr


@pytest.mark.sweep
def test_a_host_whose_gpu_lacks_the_type_says_so(tmp_path):
    (folder := tmp_path / "driver").mkdir()
    gpus.put_gpu(folder, 0, gpus.VISIBLE_UUID, sm=75)
    path, flags = models.one_matmul(tmp_path / "m.onnx"), ("--target=cuda", "--precision=tf32")
    command = tune(tmp_path, path, *flags, env=gpus.stand_in_host(folder)).finish()
    assert (command.status, "needs sm_80 or later" in command.stderr) == (2, True), command.stderr


def test_a_job_searches_metaschedules_space(tmp_path):
    path = models.one_matmul(tmp_path / "m.onnx")
    (line,) = tune(tmp_path, path, "--space", "metaschedule", "--trials", "5").finish().lines
    trials = trials_in(tmp_path / "out")
    assert (line["fallbacks"], len(trials)) == ([], 5)
    assert all(trial["candidate"]["sketch"].startswith("metaschedule") for trial in trials)

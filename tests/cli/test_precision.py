"""The real command, on quantised files and with --precision."""

import json

import numpy as np
import onnxruntime
import pytest

from support import models, quantised
from support.partitioned import drop_in, operators_in
from support.processes import Command, tune, with_plugin
from trimfleet.core.system.host import EXTENSIONS
from trimfleet.runtime import load

pytestmark = pytest.mark.sweep


def tuned(folder, path, *flags, **options):
    command = tune(folder, path, *flags, **options).finish()
    assert command.status == 0, command.stderr
    return command.lines[0], command


def unseen_error(run, source):
    feeds = [{"x": x} for x in quantised.samples_for(source, 16, seed=9)]
    session = onnxruntime.InferenceSession(source)
    got, want = (
        [each(feed)[0] for feed in feeds] for each in (run, lambda f: session.run(None, f))
    )
    return np.linalg.norm(np.subtract(got, want)) / np.linalg.norm(want)


def calibration_for(source):
    np.savez(path := source.with_name("samples.npz"), x=quantised.samples_for(source, 32))
    return path


def without_extensions(folder):
    (config := folder / "agent.toml").write_text("extensions = []")
    return "--agent-config", config


def test_a_quantised_file_is_tuned_in_int8_and_profiled_against_that_peak(tmp_path):
    source = quantised.cnn(tmp_path / "m.onnx")
    job, _ = tuned(tmp_path, quantised.quantised(source, "QDQ"), "--trials=12", "--stop=budget")
    assert (job["precision"], job["trials"], job["relative_error"]) == ("int8", 12, None)
    assert {layer["precision"] for layer in job["layers"]} == {"int8"}
    trials = map(json.loads, (tmp_path / "out/trials.jsonl").read_text().splitlines())
    assert {trial["outcome"] for trial in trials} <= {"ok", "invalid"}
    session = drop_in(tmp_path / "out")
    assert unseen_error(lambda feed: session.run(None, feed), source) < 0.03
    profile = Command("profile", tmp_path / "out", "--state", tmp_path / "state", "--json").finish()
    assert profile.lines[0]["roofline"]["narrow_gflops"]["int8"] > 0


def test_the_manifest_has_just_the_extensions_that_its_kernels_use(tmp_path):
    path = quantised.quantised(quantised.encoder(tmp_path / "m.onnx"), "dynamic")
    for flags in ((), without_extensions(tmp_path)):
        tuned(tmp_path, path, "--trials", "0", *flags)
        manifest = load(tmp_path / "out").manifest
        used = {
            flag for flag in EXTENSIONS for each in manifest.kernels if flag in each["candidate"]
        }
        assert set(manifest.cpu_flags) & set(EXTENSIONS) == used
    assert not used


@pytest.mark.parametrize("bound", [0.1, 0.006])
def test_int8_keeps_the_bound_on_unseen_inputs(bound, tmp_path):
    source = quantised.encoder(tmp_path / "m.onnx")
    flags = ("--precision", "int8", "--calibration", calibration_for(source), "--max-error", bound)
    job, command = tuned(tmp_path, source, "--trials", "0", *flags)
    error = unseen_error(load(tmp_path / "out").run, source)
    assert 1e-4 < error <= bound
    assert job["relative_error"] == pytest.approx(error, rel=0.3)
    assert "int8" in {layer["precision"] for layer in job["layers"]}
    assert ("went back" in command.stderr) == (bound < 0.1)


def test_where_no_narrow_kernel_is_kept_the_float_model_is_delivered(tmp_path):
    text = """g (float[4,1,8] x) => (float[4,1,1,8] y) {
        a = MatMul(x, m)  y = LSTM <hidden_size = 8> (a, w, r)
    }"""
    source = models.save(tmp_path / "m.onnx", text, m=(8, 8), w=(1, 32, 8), r=(1, 32, 8))
    flags = ("--precision", "int8", "--calibration", calibration_for(source), "--max-error", 0.2)
    job, command = tuned(tmp_path, source, "--trials", "0", *flags)
    assert (job["precision"], job["layers"]) == ("float32", [])
    assert operators_in(tmp_path / "out") == ["MatMul", "LSTM"]
    assert "model.onnx is your float model" in command.stderr


def test_auto_delivers_within_the_bound(tmp_path):
    source = quantised.cnn(tmp_path / "m.onnx")
    flags = ("--precision", "auto", "--calibration", calibration_for(source))
    job, _ = tuned(tmp_path, source, "--trials", "0", *flags)
    assert unseen_error(load(tmp_path / "out").run, source) <= 0.02
    assert (job["top1_agreement"] is None) == (job["precision"] == "float32")


def test_bfloat16_rounds_where_its_kernels_are_chosen(tmp_path):
    source = quantised.encoder(tmp_path / "m.onnx")
    flags = ("--trials", "0", "--precision", "bfloat16", *without_extensions(tmp_path))
    refused = tune(tmp_path, source, *flags).finish()
    assert refused.status == 2 and "no bfloat16 arithmetic" in refused.stderr
    job, _ = tuned(tmp_path, source, *flags, env=with_plugin("bfloat16_twin"))
    assert job["precision"] == "bfloat16"
    assert 1e-4 < unseen_error(load(tmp_path / "out").run, source) < 0.01

"""The real commands, on models of which some nodes stay ONNX.

Which regions win is a matter of timing, so these assert what must hold whichever do.
"""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

from support import models, partitioned
from support.partitioned import convolved_around, drop_in, operators_in
from support.processes import Command, tune, with_plugin
from trimfleet.runtime import load
from trimfleet.runtime.partitioned import OWN_NODES

pytestmark = pytest.mark.sweep
SKETCHES = ("sliding", "tiled", "winograd")
X = {"x": np.random.default_rng(3).standard_normal((1, 64, 40, 40), np.float32)}


def tuned_right(folder, path, feed, *flags, **options):
    command = tune(folder, path, *flags, **options).finish()
    assert command.status == 0, command.stderr
    (job,), want = command.lines, onnxruntime.InferenceSession(path).run(None, feed)
    for got in (drop_in(folder / "out").run(None, feed), load(folder / "out").run(feed)):
        np.testing.assert_allclose(got, want, 1e-3, 1e-3)
    regions = [name for name in operators_in(folder / "out") if name.startswith("Region")]
    assert len(regions) == sum(part["tuned"] for part in job["parts"])
    assert sum(part["share"] for part in job["parts"]) == pytest.approx(1)
    return job, command


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooled")
    middle = "c, at = MaxPool <kernel_shape = [1,1]> (b)"
    path = convolved_around(middle, folder / "model.onnx")
    return folder, *tuned_right(folder, path, X, "--trials", "4", "--stop", "budget")


def test_the_summary_and_the_report_say_what_runs_where(pooled):
    folder, job, command = pooled
    assert [part["nodes"] for part in job["parts"]] == [2, 1, 1]
    assert (job["trials"], job["checked_by_region"]) == (4, False)
    for text in (command.stderr, (folder / "out/report.html").read_text()):
        assert "not supported: MaxPool" in text and "region 1 (Conv, Relu)" in text


def test_every_command_takes_it(pooled, tmp_path):
    out, state = pooled[0] / "out", ("--state", tmp_path / "state", "--json")
    assert Command("measure", out, *state).finish().lines[0]["latency_ms"] > 0
    kernels = Command("profile", out, *state).finish().lines[0]["kernels"]
    assert OWN_NODES in [kernel["name"] for kernel in kernels]
    (config := tmp_path / "agent.toml").write_text("watts_per_core = 10")
    quick = ("--slo", "10s", "--sample-time", "0.2s", "--percentile", "p50", *state)
    quick += ("--agent-config", config)
    assert Command("throttle", out, *quick).finish().lines[0]["throttled"]["meets_slo"]
    (other := tmp_path / "other").symlink_to(out)
    placed = Command("colocate", out, other, "--rate", "1/s", *quick).finish()
    assert placed.lines[0]["colocated"]["confirmed"]
    assert Command("export", out, "--triton", tmp_path / "models").finish().status == 0
    assert "dims: [1, 64, 40, 40]" in (tmp_path / "models/out/config.pbtxt").read_text()


def test_regions_that_lose_go_back_with_their_weights(tmp_path):
    """Without the sketches, convolutions are scalar code, and many times slower than the peer's."""
    path = convolved_around("c, at = MaxPool <kernel_shape = [1,1]> (b)", tmp_path / "m.onnx")
    flags = [f"--exclude-sketch={name}" for name in SKETCHES]
    job, command = tuned_right(tmp_path, path, X, *flags)
    assert (job["stop_reason"], job["trials"]) == ("nothing_to_tune", 0)
    assert operators_in(tmp_path / "out") == ["Conv", "Relu", "MaxPool", "Conv"]
    assert np.load(tmp_path / "out/weights.npz")["weights"].size == 0
    assert "nothing gains" in command.stderr


def test_a_whole_model_that_loses_keeps_its_native_entry(tmp_path):
    path = convolved_around("c = Neg(b)", tmp_path / "m.onnx")
    flags = [f"--exclude-sketch={name}" for name in SKETCHES]
    job, _ = tuned_right(tmp_path, path, X, "--trials", "0", *flags)
    assert operators_in(tmp_path / "out") == ["Conv", "Relu", "Neg", "Conv"]
    assert not load(tmp_path / "out").manifest.partitioned and job["speedup"] < 1


def test_slow_plain_code_goes_back(tmp_path):
    text = """g (int8[256,512] x, int8[512,512] k) => (float[256,512] y) {
        i = MatMulInteger(x, k)  f = Cast <to=1> (i)  y = Sigmoid(f) }"""
    path = models.save(tmp_path / "m.onnx", text)
    feed = {"x": np.random.default_rng(0).integers(-3, 3, (256, 512), np.int8)}
    feed["k"] = np.eye(512, dtype="i1")
    _, command = tuned_right(tmp_path, path, feed, "--trials", "0")
    assert "is slow" in command.stderr
    alone = load(tmp_path / "out", onnx_runtime=False).run(feed)
    np.testing.assert_allclose(alone, load(tmp_path / "out").run(feed), atol=1e-5)


def test_a_random_model_is_checked_region_by_region(tmp_path):
    path = convolved_around(
        "n = RandomNormalLike(b)  s = Sin(b)  c = Add(s, n)", tmp_path / "m.onnx"
    )
    command = tune(tmp_path, path, "--trials", "0", env=with_plugin("wrong_sine")).finish()
    assert command.status == 0, command.stderr
    assert command.lines[0]["checked_by_region"] and "region by region" in command.stderr
    assert "s (Sin) stays ONNX" in command.lines[0]["notes"][0]


def test_a_size_among_the_sample_inputs_is_measured_with(tmp_path):
    text = """g (float[64,64] x, int64[2] to) => (float[?,?] y) {
        a = MatMul(x, w)  y = Reshape(a, to) }"""
    path = models.save(tmp_path / "m.onnx", text, w=(64, 64))
    np.savez(tmp_path / "sample.npz", x=np.ones((64, 64), "f4"), to=[16, 256])
    assert tune(tmp_path, path, "--inputs", tmp_path / "sample.npz", "--trials=0").finish().lines
    assert load(tmp_path / "out").manifest.small_inputs == {"to": [16, 256]}
    measured = Command("measure", tmp_path / "out", "--state", tmp_path / "state").finish()
    assert measured.status == 0, measured.stderr


def test_a_delivered_file_is_not_replaced_once_it_is_a_source_or_edited(pooled, tmp_path):
    out = shutil.copytree(pooled[0] / "out", tmp_path / "out")
    refused = tune(tmp_path, out / "model.onnx").finish()
    assert refused.status == 2 and "which the result would replace" in refused.stderr
    edited = onnx.load(out / "model.onnx", load_external_data=False)
    edited.doc_string = "mine now"
    (out / "model.onnx").write_bytes(edited.SerializeToString())
    assert tune(tmp_path, pooled[0] / "model.onnx", "--trials=0").finish().status == 0
    assert (out / "model.onnx").read_bytes() == edited.SerializeToString()
    assert load(out).run(X)[0].shape == (1, 64, 40, 40)
    assert Command("export", out, "--triton", tmp_path / "models").finish().status == 0


def test_text_goes_in_and_a_map_comes_out(tmp_path):
    text = """g (string[1,3] words) => (seq(map(int64, float)) y) {
        f = Cast <to=1> (words)  p = Softmax(f)
        y = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 8, 9]> (p) }"""
    onnx.save(partitioned.model(text, "ai.onnx.ml"), path := tmp_path / "m.onnx")
    np.savez(tmp_path / "sample.npz", words=[["1", "2.5", "-3"]])
    command = tune(tmp_path, path, "--inputs", tmp_path / "sample.npz").finish()
    assert (command.status, command.lines[0]["stop_reason"]) == (0, "nothing_to_tune")
    ((found,),) = load(tmp_path / "out").run({"words": np.array([["0", "0", "-99"]])})
    assert found == pytest.approx({7: 0.5, 8: 0.5, 9: 0})

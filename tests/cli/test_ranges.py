"""The real commands and agents, on models with ranges."""

import contextlib
import functools
import itertools
import re
import signal

import numpy as np
import onnx
import onnxruntime
import pytest

import trimfleet
from support import quantised, ranged_models
from support.partitioned import drop_in
from support.processes import trials_in, tune, with_plugin
from support.ranged_models import assert_right, decoder_feed, normal
from trimfleet.runtime import load

DECODER = ("--dim", "new=1..8", "--dim", "past=0..32", "--dim", "total=past+new")
IMAGES = ("--shape", "x=1..4x3x8..32x8..32")
ODD_IMAGES = [{"x": normal(*shape)} for shape in ((1, 3, 8, 32), (3, 3, 13, 9), (4, 3, 31, 29))]


def saved(model, folder):
    onnx.save(model, path := folder / "m.onnx")
    return path


def tuned(folder, *flags, status=0, **options):
    command = tune(folder, *flags, **options).finish()
    assert command.status == status, command.stderr
    return command.lines[0], command


def both_ways(folder):
    return load(folder / "out").run, functools.partial(drop_in(folder / "out").run, None)


def relative_error(run, source, feeds):
    right = functools.partial(onnxruntime.InferenceSession(source).run, None)
    got, want = (np.concatenate([each(f)[0].ravel() for f in feeds]) for each in (run, right))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    usual = ("--usual", "new=1,past=20:3", "--usual", "new=8,past=0")
    path = saved(ranged_models.decoder(), folder)
    return folder, *tuned(folder, path, *DECODER, *usual, "--trials", "3")


def test_one_folder_serves_the_prompt_and_each_next_token(decoder):
    folder, job, _ = decoder
    assert job["outcomes"] == {"ok": 3}
    feeds = [decoder_feed(*at) for at in itertools.product((1, 3, 8), (0, 1, 17, 32))]
    for run in both_ways(folder):
        assert_right(run, folder / "m.onnx", feeds)


def test_each_size_is_reported_beside_onnx_runtime(decoder):
    folder, job, command = decoder
    weights = {(at["sizes"]["new"], at["sizes"]["past"]): at["weight"] for at in job["by_size"]}
    assert (weights.pop((1, 20)), weights.pop((8, 0))) == (0.75, 0.25)
    assert weights and not any(weights.values())
    assert all(at["ratio"] > 0 for at in job["by_size"])
    assert {"new=1,past=0", "new=8,past=0", "new=1,past=32"} <= set(job["checked_sizes"])
    for text in (command.stderr, (folder / "out/report.html").read_text()):
        assert "new=1,past=20" in text and "weighted mean" in text


def test_the_summary_has_the_inputs_and_lines_that_deploy_the_model(decoder):
    folder, _, command = decoder
    (inputs,) = re.findall(r"^inputs +(.*)", command.stderr, re.MULTILINE)
    assert inputs.startswith(
        "ids: int64[1,new], mask: float32[1,total], past_keys: float32[1,2,past,16]"
    )
    assert re.search(r"^precision +float32$", command.stderr, re.MULTILINE)
    (alone,) = re.findall(r"^to run it +(.*)", command.stderr, re.MULTILINE)
    (register, session), *_ = re.findall(r"^  or +(.*); (.*)", command.stderr, re.MULTILINE)
    feed, options = decoder_feed(3, 17), onnxruntime.SessionOptions()
    names = {"trimfleet": trimfleet, "onnxruntime": onnxruntime, "options": options}
    with contextlib.chdir(folder):
        eval(register, names)
        runs = (
            lambda inputs: eval(alone, names, {"inputs": inputs}),
            functools.partial(eval(session, names).run, None),
        )
        for run in runs:
            assert_right(run, folder / "m.onnx", [feed])


@pytest.mark.sweep
def test_a_job_file_takes_ranges_and_the_mean_is_judged(tmp_path):
    saved(ranged_models.conv_net(), tmp_path)
    (jobs := tmp_path / "jobs.toml").write_text("""
        [budget]
        trials = 50
        [[model]]
        path = "m.onnx"
        name = "net"
        shapes = { x = "1..4x3x8..32x8..32" }
        usual = ["n=1,height=16,width=16"]
        goal = "1s"
        require_speedup = 1000
        exclude_sketches = ["winograd"]
    """)
    job, _ = tuned(tmp_path, jobs, status=3)
    assert (job["stop_reason"], job["speedup_met"]) == ("goal", False)
    model = load(tmp_path / "out/net")
    assert not any("winograd" in kernel["candidate"] for kernel in model.manifest.kernels)
    assert_right(model.run, tmp_path / "m.onnx", ODD_IMAGES)


@pytest.mark.sweep
def test_an_interrupted_job_resumes_and_a_later_one_starts_from_its_trials(tmp_path):
    flags = (saved(ranged_models.mlp(), tmp_path), "--dim", "batch=1..4", "--dim", "length=1..64")
    flags += ("--usual", "batch=2,length=9", "--stop", "budget")
    command = tune(tmp_path, *flags, "--trials", "24")
    command.wait_for("epoch 1")
    command.process.send_signal(signal.SIGINT)
    assert command.finish().status == 130
    job, _ = tuned(tmp_path, *flags, "--trials", "24")
    assert (job["job"], job["trials"]) == (command.lines[0]["job"], 24)
    tried = {str(trial["candidate"]) for trial in trials_in(tmp_path / "out")}
    later, _ = tuned(tmp_path, *flags, "--trials", "2")
    assert later["job"] != job["job"] and not later["untuned"]
    assert tried.isdisjoint(str(trial["candidate"]) for trial in trials_in(tmp_path / "out"))


@pytest.mark.sweep
def test_the_summary_says_what_stays_for_a_varying_size_and_nothing_of_tvm(tmp_path):
    path = saved(ranged_models.filtered(), tmp_path)
    _, command = tuned(tmp_path, path, "--dim", "length=1..128", "--trials", "2")
    assert "sizes or branches depend on the data: NonZero" in command.stderr
    assert "Warning" not in command.stderr
    for run in both_ways(tmp_path):
        assert_right(run, path, [{"x": normal(n, 128)} for n in (1, 2, 77, 128)])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("precision", "model", "flags", "shapes"),
    [
        ("int8", ranged_models.conv_net, IMAGES, [(1, 3, 8 + n, 32 - n) for n in range(16)]),
        (
            "auto",
            ranged_models.mlp,
            ("--shape", "x=1..4x1..64x64"),
            [(1 + n % 3, 4 + 3 * n, 64) for n in range(16)],
        ),
    ],
    ids=["int8", "auto"],
)
def test_samples_of_different_sizes_calibrate_it(tmp_path, precision, model, flags, shapes):
    (samples := tmp_path / "samples").mkdir()
    for number, shape in enumerate(shapes):
        np.savez(samples / f"{number}.npz", x=normal(*shape))
    narrow = ("--precision", precision, "--calibration", samples, "--max-error", "0.05")
    job, _ = tuned(tmp_path, path := saved(model(), tmp_path), *flags, *narrow, "--trials", "3")
    assert precision == "auto" or (job["precision"], job["relative_error"] < 0.05) == ("int8", True)
    unseen = ODD_IMAGES if flags is IMAGES else [{"x": normal(4, n, 64)} for n in (1, 5, 64)]
    for run in both_ways(tmp_path):
        assert relative_error(run, path, unseen) < 0.05


@pytest.mark.sweep
def test_bfloat16_takes_ranges(tmp_path):
    path, twin = saved(ranged_models.conv_net(), tmp_path), with_plugin("bfloat16_twin")
    job, _ = tuned(tmp_path, path, *IMAGES, "--precision", "bfloat16", "--trials", "0", env=twin)
    assert job["precision"] == "bfloat16"
    assert 1e-4 < relative_error(load(tmp_path / "out").run, path, ODD_IMAGES) < 0.01


@pytest.mark.sweep
def test_a_quantised_file_takes_ranges(tmp_path):
    path = quantised.quantised(saved(ranged_models.mlp(), tmp_path), "dynamic")
    job, _ = tuned(tmp_path, path, "--shape", "x=1..4x1..64x64", "--trials", "3")
    assert [(each["precision"], each["calls"]) for each in job["layers"]] == [("int8", 1)] * 2
    feeds = [{"x": normal(*sizes, 64)} for sizes in ((1, 1), (3, 7), (4, 64))]
    assert relative_error(load(tmp_path / "out").run, tmp_path / "m.onnx", feeds) < 0.03

"""`trimfleet tune`, as a user runs it."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from support import models
from support.processes import Command, eventually, trials_in, tune, with_plugin
from trimfleet.client import Client, embedded_fleet
from trimfleet.core.space import Candidate
from trimfleet.core.system.files import digest_of
from trimfleet.runtime import load

X = {"x": np.random.default_rng(5).standard_normal((1, 3, 16, 16), np.float32)}


def assert_matches(out, source, feed):
    want = onnxruntime.InferenceSession(str(source)).run(None, feed)
    for ours, theirs in zip(load(out).run(feed), want, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def committed(folder):
    """The store's trials, as (workload, candidate) pairs."""
    with sqlite3.connect(folder / "state/scheduler/trimfleet.db") as database:
        bodies = database.execute("select body from trials order by number").fetchall()
    return [json.dumps(json.loads(body)["candidate"], sort_keys=True) for (body,) in bodies]


def test_it_delivers_a_model_that_matches(tuned):
    folder, command = tuned
    (line,) = command.lines
    assert (line["trials"], line["stop_reason"]) == (14, "trials")
    assert (line["energy_j"] is None) == (line["energy_source"] == "absent")
    assert min(line["latency_ms"], line["reference_ms"], line["wall_s"], line["cpu_s"]) > 0
    assert line["out"] == str(folder / "out")
    assert "tiny [bold]: epoch 1" in command.stderr
    assert "ONNX Runtime" in command.stderr
    assert_matches(folder / "out", line["model"], X)


def test_every_trial_is_listed(tuned):
    trials = trials_in(tuned[0] / "out")
    assert len({json.dumps(trial["candidate"]) for trial in trials}) == 14
    assert len({trial["task"] for trial in trials}) == 4
    assert all((trial["latency_us"] or 0) > 0 for trial in trials if trial["outcome"] == "ok")


def test_a_winner_is_explained_with_its_code(tuned, tmp_path):
    folder, command = tuned
    shutil.copytree(folder / "state", tmp_path / "state")
    flags = ("--state", tmp_path / "state", "--json")
    (found,) = Command("explain", command.lines[0]["job"], "conv1", *flags).finish().lines
    kernel = json.loads((folder / "out/manifest.json").read_text())["kernels"][0]
    assert Candidate(**found["winner"]).key == kernel["candidate"]
    assert (
        "prim_func" in found["code"]["tir"] and f"{kernel['symbol']}:" in found["code"]["machine"]
    )


def test_no_trials_builds_from_known_winners(tuned, tmp_path):
    folder, command = tuned
    shutil.copytree(folder / "state", tmp_path / "state")
    (line,) = tune(tmp_path, command.lines[0]["model"], "--trials", "0").finish().lines
    assert (line["trials"], line["untuned"]) == (0, [])
    assert trials_in(tmp_path / "out") == []


def test_several_models_a_symbolic_shape_and_external_weights(tmp_path):
    symbolic = models.tiny_cnn(tmp_path / "batched.onnx", batch="N")
    (tmp_path / "elsewhere").mkdir()
    external = tmp_path / "elsewhere/split.onnx"
    split = models.model("g (float[2,32] a) => (float[2,16] y) { y = MatMul(a, w) }", w=(32, 16))
    onnx.save(split, external, save_as_external_data=True, location="w.data", size_threshold=0)
    flags = ("--shape", "x=3x3x16x16", "--trials", "2", "--threads", "1")
    command = tune(tmp_path, symbolic, external, *flags, cwd="/").finish()
    assert command.status == 0, command.stderr
    first, second = command.lines
    assert (first["trials"], len(first["untuned"]), second["trials"], second["threads"]) == (
        1,
        3,
        1,
        1,
    )
    assert_matches(tmp_path / "out/batched", symbolic, {"x": np.tile(X["x"], (3, 1, 1, 1))})
    assert_matches(tmp_path / "out/split", external, {"a": np.ones((2, 32), np.float32)})


@pytest.mark.parametrize(
    ("flags", "reason"), [(("--goal", "1s"), "goal"), (("--time", "1s"), "time"), ((), "converged")]
)
def test_it_stops(flags, reason, tmp_path):
    (line,) = tune(tmp_path, models.one_matmul(tmp_path / "m.onnx"), *flags).finish().lines
    assert line["stop_reason"] == reason
    assert (line["trials"] > 0) == (reason == "converged")
    assert any("untuned model" in note for note in line["notes"]) == (reason == "time")


def test_tuning_into_the_sources_own_folder_keeps_the_source(tmp_path):
    source = models.one_matmul(tmp_path / "model.onnx").read_bytes()
    command = Command("tune", "model.onnx", "--out", ".", "--trials", "0", cwd=tmp_path).finish()
    assert "model.onnx stays, and the tuned model's is trimfleet_model.onnx" in command.stdout
    assert (tmp_path / "model.onnx").read_bytes() == source
    written = digest_of(tmp_path / "trimfleet_model.onnx")
    assert load(tmp_path).manifest.sha256["model.onnx"] == written


def test_nothing_to_tune_still_gives_a_model(tmp_path):
    text = "g (double[4] x) => (double[4] y) { y = Mul(x, x) }"
    path = models.save(tmp_path / "m.onnx", text, onnx.defs.onnx_opset_version())
    command = Command("tune", path, "--out", tmp_path / "out").finish()
    assert "nothing to tune" in command.stdout
    assert "matches onnx.reference" in command.stdout  # ONNX Runtime lacks so new an opset.
    assert (tmp_path / "xdg/trimfleet/scheduler/trimfleet.db").exists()
    assert load(tmp_path / "out").run({"x": np.double([-3, 0, 2, 9])})[0].tolist() == [9, 0, 4, 81]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_same_command_resumes(number, tmp_path):
    args = (models.tiny_cnn(tmp_path / "m.onnx"), "--trials", "24", "--stop", "budget")
    first = tune(tmp_path, *args)
    first.wait_for("epoch 1:")
    first.process.send_signal(number)
    first.finish()
    before = committed(tmp_path)
    if number == signal.SIGINT:
        assert (first.status, first.lines[0]["stop_reason"]) == (130, "interrupted")
        assert len(trials_in(tmp_path / "out")) == len(before)
        assert_matches(tmp_path / "out", args[0], X)
    second = tune(tmp_path, *args).finish()
    after = committed(tmp_path)
    assert second.status == 0
    assert f"resumed after {len(before)} trial" in second.stderr
    assert 4 <= len(before) < len(after) == len(set(after)) == second.lines[0]["trials"] <= 24
    assert after[: len(before)] == before


@pytest.mark.sweep
def test_a_second_command_waits_for_the_state_folder(tmp_path):
    path = models.one_matmul(tmp_path / "m.onnx")
    first = tune(tmp_path, path, "--trials", "3")
    first.wait_for("matches ONNX Runtime")
    first.process.send_signal(signal.SIGSTOP)
    second = tune(tmp_path, path, "--trials", "0")
    second.wait_for("waiting for another trimfleet")
    first.process.send_signal(signal.SIGCONT)
    assert (first.finish().status, second.finish().status) == (0, 0)


@pytest.mark.parametrize("victim", ["trimfleet.agent", "trimfleet.scheduler"])
def test_a_dead_daemon_ends_the_command(victim, tmp_path):
    command = tune(tmp_path, models.tiny_cnn(tmp_path / "m.onnx"))
    command.wait_for("matches ONNX Runtime")
    eventually(lambda: [p for p in command.family() if victim in p.cmdline()])[0].kill()
    assert command.finish().status == 1
    assert "error:" in command.stderr


def test_a_job_whose_trials_all_fail_fails_early(tmp_path):
    faults = with_plugin("raising_matmuls")
    command = tune(tmp_path, models.one_matmul(tmp_path / "m.onnx"), env=faults).finish()
    assert command.status == 1
    assert "every trial failed (8 compile_error)" in command.stderr
    assert "raised on purpose" in command.stderr
    assert not (tmp_path / "out").exists()


def test_a_task_whose_trials_all_fail_falls_back(tmp_path):
    path = models.tiny_cnn(tmp_path / "m.onnx")
    faults = with_plugin("wrong_matmuls")
    command = tune(tmp_path, path, "--trials", "8", env=faults)
    command.wait_for("epoch 1:")
    command.process.send_signal(signal.SIGSTOP)  # So that its daemons outlast the job.
    with embedded_fleet(tmp_path / "state", join=True) as fleet, Client(fleet.address) as client:
        failed = next(each for each in client.trials("m") if each.trial.outcome != "ok")
        assert client.reproduce("m", failed.number)[1].error == failed.trial.error != ""
    command.process.send_signal(signal.SIGCONT)
    (line,) = command.finish().lines
    assert line["fallbacks"] == ["matmul4_1x10"]
    assert line["outcomes"]["wrong_result"] >= 1
    assert_matches(tmp_path / "out", path, X)


def test_help_imports_nothing_heavy():
    code = "import sys, trimfleet.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert "argparse" in loaded
    assert not {"grpc", "numpy", "onnx", "rich", "sqlalchemy", "tvm"} & set(loaded)

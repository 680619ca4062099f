"""`measure`, `profile`, `throttle`, `colocate` and `export`, on a model with ranges."""

import shutil

import onnx
import pytest

from support import ranged_models
from support.processes import Command, tune
from trimfleet.agent.workers.profiling import work_of
from trimfleet.cli.exit_status import BAD_INPUT, DONE
from trimfleet.cli.main import main
from trimfleet.core.manifest import read_manifest

QUICK = ("--slo", "1s", "--sample-time", "0.2s", "--percentile", "p50", "--json")


@pytest.fixture(scope="module")
def ranged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranged")
    onnx.save(ranged_models.mlp(), model := folder / "mlp.onnx")
    ranges = ("--dim", "batch=1..8", "--dim", "length=1..64", "--usual", "batch=2,length=24")
    command = tune(folder, model, *ranges, "--trials", "1").finish()
    assert command.status == 0, command.stderr
    return folder / "out"


def run(folder, *args):
    (folder / "agent.toml").write_text('watts_per_core = 8.0\npowercap = "absent"')
    flags = ("--state", folder / "state", "--agent-config", folder / "agent.toml")
    command = Command(*args, *flags).finish()
    assert command.status == 0, command.stderr
    return command


def test_a_profile_counts_the_work_at_its_own_sizes(ranged, tmp_path):
    (found,) = run(tmp_path, "profile", ranged, "--sizes", "length=61", "--json").lines
    assert found["sizes"] == {"batch": 2, "length": 61} and len(found["kernels"]) == 2
    last = next(kernel for kernel in found["kernels"] if kernel["name"].endswith("x64"))
    least_us = 2 * 61 * 64 * 2 * 128 / found["roofline"]["gflops"] / 1e3
    assert last["bound"] == "compute"
    assert last["of_roofline"] == pytest.approx(least_us / last["total_us"])


def test_work_that_the_sizes_do_not_settle_is_left_out(ranged):
    kernel = read_manifest(ranged).kernels[0]
    assert work_of(kernel, {"batch": 1, "length": 1}) and not work_of(kernel, {"batch": 1})


def test_triton_gets_the_ranges_as_sizes_that_vary(ranged, tmp_path):
    assert main(["export", str(ranged), "--triton", str(tmp_path)]) == DONE
    assert (tmp_path / "out/config.pbtxt").read_text().count("dims: [-1, -1, 64]") == 2


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("measure a --sizes length=65", "a: --sizes length=65 is outside the range 1..64"),
        ("profile a --sizes width=1 --sizes batch=1", "'width', which has no range"),
        ("measure fixed --sizes batch=1", "fixed was tuned for fixed sizes"),
        ("throttle a --slo 1s --batch n", "--batch names 'n'"),
        ("colocate a fixed --slo 1s --rate 1 --sizes width=1", "no model has such a range"),
        ("colocate a fixed --slo 1s --rate 1 --sizes fixed=batch=1", "tuned for fixed sizes"),
        ("colocate a --slo 1s --rate 1 --sizes a=batch=1,length=65", "length=65 is outside"),
        ("colocate a --slo 1s --rate 1 --sizes b=batch=1", "the models are a"),
    ],
)
def test_bad_sizes_are_named(ranged, tuned, tmp_path, monkeypatch, capsys, args, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").symlink_to(ranged)
    (tmp_path / "fixed").symlink_to(tuned[0] / "out")
    assert main(args.split()) == BAD_INPUT
    assert cause in capsys.readouterr().err


@pytest.mark.sweep
def test_throttling_searches_the_batch_within_one_folder(ranged, tmp_path):
    flags = ("--sizes", "length=64", "--samples", "5", "--report", tmp_path / "r.html")
    command = run(tmp_path, "throttle", ranged, *flags, *QUICK)
    found = command.lines[0]["throttled"]
    assert found["controls"][-1] == {"name": "batch", "values": list(range(1, 9))}
    batch = found["best"]["setting"]["batch"]
    assert found["sizes"] == {"batch": batch, "length": 64}
    for text in (command.stderr, (tmp_path / "r.html").read_text()):
        assert f"batch={batch},length=64" in text
    largest = max(found["points"], key=lambda point: point["setting"]["batch"])
    assert largest["median_ms"] > 1.3 * found["default"]["median_ms"]


@pytest.mark.sweep
def test_colocated_models_have_their_own_sizes(ranged, tmp_path):
    folders = [shutil.copytree(ranged, tmp_path / name) for name in "ab"]
    flags = ("--sizes", "length=64", "--sizes", "b=batch=8", "--report", tmp_path / "r.html")
    command = run(tmp_path, "colocate", *folders, "--rate", "50", *flags, *QUICK)
    assert "a: batch=2,length=64" in command.stderr and "b: batch=8,length=64" in command.stderr
    assert "at batch=8,length=64" in (tmp_path / "r.html").read_text()
    a, b, *_ = (each["service_ms"] for each in command.lines[0]["colocated"]["arrangements"])
    assert b["b"] > 1.3 * a["a"]

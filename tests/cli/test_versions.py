"""The real command, with --versions. Which of them win is a matter of timing."""

import onnx
import pytest

from support import models, ranged_models
from support.processes import tune
from support.ranged_models import assert_right, normal
from trimfleet.cli.main import main
from trimfleet.runtime import load
from trimfleet.server import Engine


@pytest.mark.parametrize(
    ("flags", "said"),
    [(["--versions=9"], "--versions"), (["--versions=2", "--target=cuda:sm_90"], "is for CPUs")],
)
def test_what_cannot_be_done_is_refused_at_once(flags, said, tmp_path, capsys):
    model, state = models.one_matmul(tmp_path / "m.onnx"), tmp_path / "state"
    try:
        status = main(["tune", str(model), f"--out={tmp_path}/out", f"--state={state}", *flags])
    except SystemExit as refusal:
        status = refusal.code
    assert (status, state.exists()) == (2, False)
    assert said in capsys.readouterr().err


@pytest.mark.sweep
def test_a_model_with_ranges_is_delivered_with_what_it_reports(tmp_path):
    onnx.save(ranged_models.mlp(128), path := tmp_path / "m.onnx")
    flags = "--dim=batch=1", "--dim=length=1..96", "--usual=length=64", "--trials=0"
    command = tune(tmp_path, path, *flags, "--versions=2").finish()
    assert command.status == 0, command.stderr
    found, profiles = command.lines[0]["versions"], load(tmp_path / "out").manifest.versions
    assert found["timed"] > 0
    assert found["wrong"] == 0
    assert (
        found["kept"] == found["with_versions"] == sum(len(p.kept) - 1 for p in profiles.values())
    )
    assert "\nversions " in command.stderr
    with Engine() as engine:
        engine.add("m", tmp_path / "out")
        feeds = [{"x": normal(1, length, 128)} for length in (1, 64, 96)]
        assert_right(lambda feed: engine.submit("m", feed).result(30), path, feeds, 1e-3)

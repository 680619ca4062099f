"""Bad input gets status 2 and a message with the cause, before any tuning."""

import onnx
import pytest

from support import models
from support.processes import Command, tune


def refusal(command):
    command.finish()
    assert (command.status, command.stdout) == (2, ""), command.stderr
    assert "epoch" not in command.stderr
    return command.stderr


@pytest.fixture
def good(tmp_path):
    return models.tiny_cnn(tmp_path / "good.onnx")


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[: len(data) // 2], "cut off"),
        (lambda data: b"hello, world\n", "not an ONNX model"),
        (
            lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "git lfs pull",
        ),
        (lambda data: b"PK\x03\x04" + data, "torch.onnx.export"),
    ],
)
def test_a_file_that_is_no_model(spoil, said, good, tmp_path):
    good.write_bytes(spoil(good.read_bytes()))
    assert said in refusal(tune(tmp_path, good))
    assert not (tmp_path / "state").exists()


def test_a_missing_file_or_a_folder(tmp_path):
    assert "No such file" in refusal(tune(tmp_path, tmp_path / "absent.onnx"))
    assert "is not a file" in refusal(tune(tmp_path, tmp_path))


def test_missing_external_weights_are_named(good, tmp_path):
    onnx.save(onnx.load(good), good, save_as_external_data=True, location="gone.data")
    (tmp_path / "gone.data").unlink()
    assert "gone.data" in refusal(tune(tmp_path, good))


@pytest.mark.parametrize(
    "flag",
    [
        *("--time=soon", "--time=90", "--time=0s", "--goal=-1ms", "--trials=-1", "--trials=1.5"),
        *("--threads=0", "--seed=x", "--shape=x", "--shape=x=1x0", "--trial-memory=lots"),
        *("--energy=5", "--money=lots", "--inferences=0", "--priority=nan"),
        *("--dim=batch", "--require-speedup=0"),
    ],
)
def test_a_nonsense_flag_value(flag, good, tmp_path):
    assert f"argument {flag.split('=')[0]}:" in refusal(tune(tmp_path, good, flag))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--shape", "y=1x3"], "the inputs are ['x']"),
        (["--shape", "x=2x3x16x16"], "does not fit the model's 1x3x16x16"),
        (["--stop", "budget"], "needs --time"),
        (["--patience", "3"], "--strategy sequential"),
        (["--threads", "4096"], "the device has only"),
        (["--scheduler", "nonsense"], "HOST:PORT"),
    ],
)
def test_a_flag_that_does_not_fit(flags, said, good, tmp_path):
    assert said in refusal(tune(tmp_path, good, *flags))


def test_a_symbolic_shape_names_the_flag(tmp_path):
    path = models.tiny_cnn(tmp_path / "m.onnx", batch="batch")
    assert "--dim batch=1 or --shape x=1x3x16x16" in refusal(tune(tmp_path, path))
    assert not (tmp_path / "state").exists()


def test_the_operators_that_onnx_runtime_lacks_too_are_listed_at_once(tmp_path):
    text = "g (float[3,3] x) => (float y) { a = acme.Magic(x) b = Det(a) y = acme.Trick(b) }"
    said = refusal(tune(tmp_path, models.save(tmp_path / "m.onnx", text)))
    assert "unsupported operators: acme.Magic, acme.Trick. " in said


def test_no_linker(good, tmp_path):
    said = refusal(tune(tmp_path, good, env={"PATH": str(tmp_path), "CC": ""}))
    assert "Install a C compiler" in said


def test_a_missing_dependency_is_named(good, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('no onnxruntime here')")
    assert "no onnxruntime here" in refusal(tune(tmp_path, good, env={"PYTHONPATH": str(tmp_path)}))


def test_a_fan_out_is_not_hidden_under_an_older_model(good, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/manifest.json").write_text('{"format": "trimfleet.tuned-model"}')
    assert "would hide" in refusal(tune(tmp_path, good, "--every-class"))
    assert "cannot read" in refusal(tune(tmp_path, "~nobody-at-all/m.onnx"))


def test_an_unwritable_folder(good):
    assert "cannot write to" in refusal(Command("tune", good, "--out", "/proc/nope/out"))
    assert "is not a folder" in refusal(Command("tune", good, "--out", good / "out"))


def test_a_damaged_store_is_left_alone(good, tmp_path):
    database = tmp_path / "state/scheduler/trimfleet.db"
    database.parent.mkdir(parents=True)
    database.write_text("not a database, but somebody's")
    assert "--state" in refusal(tune(tmp_path, good))
    assert database.read_text() == "not a database, but somebody's"

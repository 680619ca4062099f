"""External weights behind links."""

import os
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

from trimfleet.cli.main import main
from trimfleet.client.onnx_files import model_file
from trimfleet.core.errors import BadInputError

WEIGHTS = np.arange(3, dtype=np.float32).tobytes()


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    """Writes a model that names `location`, the real weights, and links by name."""
    monkeypatch.chdir(tmp_path)

    def make(location, real_model, real_weights, links):
        model = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["": 17]> g (float[3] x) => (float[3] y) {y = Add(x, w)}'
        )
        w = model.graph.initializer.add(name="w", dims=[3], data_type=1, data_location=1)
        w.external_data.add(key="location", value=location)
        for name in (real_model, real_weights, *links):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(real_model).write_bytes(model.SerializeToString())
        Path(real_weights).write_bytes(WEIGHTS)
        for name, target in links.items():
            os.symlink(target, name)
        return Path("m/m.onnx")

    return make


@pytest.mark.parametrize(
    "layout",
    [
        ("w", "m/m.onnx", "secret", {"m/w": "../secret"}),
        ("d/secret", "m/m.onnx", "secret", {"m/d": ".."}),
        ("w", "m/m.onnx", "m2/secret", {"m/w": "next", "m/next": "../m2/secret"}),
        ("w", "m/m.onnx", "blobs/secret", {"m/w": "../blobs/secret"}),
        ("w", "real.onnx", "secret", {"m/m.onnx": "../real.onnx", "m/w": "../secret"}),
        ("w", "blobs/1", "secret", {"m/m.onnx": "../blobs/1", "m/w": "../secret"}),
    ],
)
def test_a_link_out_of_the_folder_is_named(lay_out, layout):
    with pytest.warns(UserWarning, match="outside its folder.*/secret"):
        file = model_file.read(lay_out(*layout))
    assert WEIGHTS in b"".join(file.uploads()[0].chunks())


@pytest.mark.parametrize(
    "layout",
    [
        ("w", "blobs/1", "blobs/2", {"m/m.onnx": "../blobs/1", "m/w": "../blobs/2"}),
        ("w", "far/m.onnx", "far/w", {"m": "far"}),
        ("w", "far/m.onnx", "far/w", {"m/m.onnx": "../far/m.onnx", "m/w": "../far/w"}),
        ("w", "m/m.onnx", "m/data/w", {"m/w": "data/w"}),
    ],
)
def test_caches_and_links_within_the_folder_need_no_word(lay_out, layout):
    with warnings.catch_warnings(action="error", category=UserWarning):
        file = model_file.read(lay_out(*layout))
    assert WEIGHTS in b"".join(file.uploads()[0].chunks())


def test_the_command_warns_in_one_line_before_it_connects(lay_out, capsys, monkeypatch):
    monkeypatch.delenv("TRIMFLEET_SCHEDULER", raising=False)
    main(["submit", str(lay_out("w", "m/m.onnx", "secret", {"m/w": "../secret"}))])
    warning, error = capsys.readouterr().err.splitlines()
    assert warning.startswith("warning: m/m.onnx takes weights") and "/secret" in warning
    assert error.startswith("error: name the scheduler")


@pytest.mark.parametrize(
    ("location", "said"),
    [("pipe", "not a regular file"), ("a\0b", "no file can hold"), ("../w", "outside its folder")],
)
def test_what_is_no_file_in_the_folder_is_refused(lay_out, location, said):
    path = lay_out(location, "m/m.onnx", "w", {})
    os.mkfifo("m/pipe")
    with pytest.raises(BadInputError, match=said):
        model_file.read(path)

"""`trimfleet export`. No Triton runs here: ONNX Runtime loads what the config names."""

import errno
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf.text_encoding import CUnescape

from support import manual, models
from support.native import X
from trimfleet.cli.exit_status import BAD_INPUT, DONE
from trimfleet.cli.main import main
from trimfleet.client.delivery.triton_config import ports_of
from trimfleet.core.errors import BadInputError

FORMAT_1 = manual.ROOT / "tests/compatibility/releases/0.1.0/tuned"
FILES = ["model.onnx", "model.so", "weights.npz"]
PAGE = "docs/onnx-runtime.md"


@pytest.fixture(autouse=True)
def here(wide, tmp_path, monkeypatch):
    shutil.copytree(wide, tmp_path / "tuned")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def export(capsys):
    def run(folder="tuned", *flags):
        assert main(["export", str(folder), "--triton", "repo", "--json", *flags]) == DONE
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def refusal(capsys):
    def run(folder="tuned", *flags):
        before = contents(".")
        assert main(["export", str(folder), "--triton", "repo", *flags]) == BAD_INPUT
        assert contents(".") == before
        return capsys.readouterr().err

    return run


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def served(model):
    """The answer to X, from the files that the backend would open."""
    config = Path(model, "config.pbtxt").read_text("utf-8")
    options = onnxruntime.SessionOptions()
    library = re.search(r'op_library_filename: "(.*)" }', config)[1]
    options.register_custom_ops_library(CUnescape(library).decode())
    graph = Path(model, re.search(r"versions: \[(\d+)\]", config)[1], "model.onnx")
    return onnxruntime.InferenceSession(graph, options).run(None, {"x": X})[0]


def lines_of(text, **weights):
    return list(ports_of(models.model(text, **weights)))


def test_the_page_s_command_writes_the_page_s_config(capsys):
    (command,) = manual.commands(PAGE)
    assert main(command) == DONE
    assert "/models/net/1/model.so" in capsys.readouterr().out
    names = sorted(str(path.relative_to("repository")) for path in contents("repository"))
    assert names == ["net", "net/1", *(f"net/1/{name}" for name in FILES), "net/config.pbtxt"]
    assert Path("repository/net/config.pbtxt").read_text() == manual.block(PAGE, "text", "backend")


def test_the_page_s_python_runs(answer):
    exec(manual.block(PAGE, "python", "InferenceSession"), names := {"array": X})
    np.testing.assert_allclose(names["outputs"][0], answer, atol=1e-4)


def test_the_export_runs_without_its_source_whatever_its_name(export, answer):
    name = 'a "b\\ é } #'
    Path("tuned/model.onnx").rename("tuned/trimfleet_model.onnx")
    Path("tuned/model.onnx").write_text("the user's own")
    done = export(Path("tuned").rename(name))
    assert done.keys() == set(manual.first_column(PAGE, "key"))
    shutil.rmtree(name)
    assert r'name: "a \"b\\ é } #"' in Path("repo", name, "config.pbtxt").read_text("utf-8")
    np.testing.assert_allclose(served(done["folder"]), answer, atol=1e-4)


def test_exporting_again_adds_a_version_only_for_other_files(export, doubled, answer):
    export()
    np.testing.assert_allclose(served("repo/tuned"), answer, atol=1e-4)
    config = Path("repo/tuned/config.pbtxt")
    config.write_text(config.read_text() + "response_cache { enable: true }\n")
    before = contents("repo")
    assert not export()["changed"] and contents("repo") == before

    config.write_text(edited := config.read_text().replace("count: 1", "count: 4"))
    done = export(doubled, "--name", "tuned")
    assert done["version"] == 2 and Path(done["old_config"]).read_text() == edited
    assert config.read_text().endswith("\nresponse_cache { enable: true }\n")
    np.testing.assert_allclose(served("repo/tuned"), 2 * answer, atol=2e-4)

    assert export()["version"] == 1 and Path(done["old_config"]).read_text() == edited
    np.testing.assert_allclose(served("repo/tuned"), answer, atol=1e-4)
    assert export("tuned", "--mounted-at", "/m")["library"] == "/m/tuned/1/model.so"
    Path("repo/tuned/1/weights.npz").unlink()
    assert export()["version"] == 3


def test_no_folder_appears_while_files_are_copied(export, doubled, monkeypatch):
    seen, copy = [], shutil.copyfile

    def watched(*paths):
        seen.append(sorted(str(path) for path in Path("repo").rglob("*") if path.is_dir()))
        return copy(*paths)

    monkeypatch.setattr(shutil, "copyfile", watched)
    export()
    export(doubled, "--name", "tuned")
    assert seen == [[]] * 3 + [["repo/tuned", "repo/tuned/1"]] * 3


def test_a_full_disk_leaves_the_last_export_as_it_was(export, refusal, doubled, monkeypatch):
    def full(_, target):
        target.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    export()
    monkeypatch.setattr(shutil, "copyfile", full)
    assert "No space left" in refusal(doubled, "--name", "tuned")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["absent"], "is not a tuned model"),
        ([FORMAT_1], "format 1"),
        (["."], "a model in each of its folders: tuned"),
        *((["tuned", "--name", n], "cannot name") for n in ("", "..", "a/b", "a\nb", "\udcff")),
        (["tuned", "--mounted-at", "models"], "absolute path"),
        (["tuned", "--triton", "s3://bucket/models"], "its own file system"),
        (["tuned", "--triton", "tuned/model.so"], "Not a directory"),
        (["tuned", "--triton", ".", "--name", "n" * 300], "too long"),
        (["tuned", "--triton", "."], "trimfleet did not export it"),
    ],
)
def test_bad_arguments_change_nothing(words, said, refusal):
    assert said in refusal(*words)


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_or_missing_file_is_refused(name, refusal):
    path = Path("tuned", name)
    path.write_bytes(path.read_bytes()[:-1])
    assert f"{name} is missing or damaged" in refusal()
    path.unlink()
    assert f"{name} is missing or damaged" in refusal()


def test_another_s_model_stays(refusal):
    Path("repo/tuned/1").mkdir(parents=True)
    Path("repo/tuned/config.pbtxt").write_text('backend: "pytorch"\n')
    assert "Give another --name" in refusal()


def test_ports_have_triton_s_types_and_sizes():
    text = """g (string[n] s, float16 h, double[2,3] d, int64[1] w)
        => (string[n] s, int64[2,?] found, double[rows,3] e, double[rows,3] e) {
        b = Cast <to = 9> (d)  found = NonZero(b)  e = Neg(d) }"""
    assert lines_of(text, w=np.int64([1])) == [
        'input { name: "s" data_type: TYPE_STRING dims: [-1] }',
        'input { name: "h" data_type: TYPE_FP16 dims: [1] }',
        'input { name: "d" data_type: TYPE_FP64 dims: [2, 3] }',
        'output { name: "s" data_type: TYPE_STRING dims: [-1] }',
        'output { name: "found" data_type: TYPE_INT64 dims: [2, -1] }',
        'output { name: "e" data_type: TYPE_FP64 dims: [2, 3] }',
    ]


def test_a_port_s_name_stays_text():
    port = onnx.helper.make_tensor_value_info('"\n\\é', onnx.TensorProto.BOOL, [2])
    (line,) = ports_of(onnx.helper.make_model(onnx.helper.make_graph([], "g", [port], [])))
    assert line == r'input { name: "\"\n\\é" data_type: TYPE_BOOL dims: [2] }'


@pytest.mark.parametrize(
    ("output", "said"),
    [
        ("seq(float[2]) y) { y = SequenceConstruct(x)", "is not a tensor (sequence)"),
        ("bfloat16[2] y) { y = Cast <to = 16> (x)", "is of the type bfloat16"),
        ("float[] y) { y = Reshape(x, shape)", "has an unknown number of axes"),
        ("int64[0] y) { y = Shape <end = 0> (x)", "is always empty"),
    ],
)
def test_a_port_that_triton_cannot_serve_is_refused(output, said):
    with pytest.raises(BadInputError, match=re.escape(f"the output 'y', which {said}")):
        lines_of(f"g (float[2] x, int64[n] shape) => ({output} }}")

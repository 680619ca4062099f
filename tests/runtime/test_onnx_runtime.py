"""model.onnx, in a program that has only ONNX Runtime."""

import os
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

from support import models, programs
from support.cases import CASES, assert_like_onnx_runtime
from support.kernels import link_model
from support.native import X
from trimfleet.runtime import load


def session_of(folder, model=None):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(folder / "model.so"))
    return onnxruntime.InferenceSession((model or folder) / "model.onnx", options)


def delivered(source, folder):
    onnx.save(source, folder / "m.onnx")
    linker, chosen = link_model(folder / "m.onnx", folder)
    linker.complete(chosen, folder / "out")
    return folder / "out"


def test_three_moved_models_run_from_eight_threads_on_its_own_pool(
    wide, doubled, tuned, answer, tmp_path
):
    code = """
import pathlib, sys
sys.modules["trimfleet"] = sys.modules["tvm"] = sys.modules["onnx"] = None
from concurrent.futures import ThreadPoolExecutor
import numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
for folder in sys.argv[1:]:
    options.register_custom_ops_library(f"{folder}/model.so")
sessions = [onnxruntime.InferenceSession(f"{f}/model.onnx", options) for f in sys.argv[1:]]
samples = [numpy.load(f"{folder}/sample.npz") for folder in sys.argv[1:]]
cases = [(session, each["x"], each["y"]) for session, each in zip(sessions, samples)]
def check(case):
    numpy.testing.assert_allclose(case[0].run(None, {"x": case[1]})[0], case[2], atol=2e-4)
with ThreadPoolExecutor(8) as pool:
    print(len(list(pool.map(check, cases * 100))))
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    assert "trimfleet\\n" not in names
"""
    small = X[:, :3, :16, :16]
    tiny = onnxruntime.InferenceSession(next(tuned[0].glob("*.onnx"))).run(None, {"x": small})[0]
    cases = [(wide, X, answer), (doubled, X, 2 * answer), (tuned[0] / "out", small, tiny)]
    moved = []
    for number, (folder, x, y) in enumerate(cases):
        moved.append(shutil.copytree(folder, tmp_path / f"moved é {number}"))
        np.savez(moved[-1] / "sample.npz", x=x, y=y)
    assert programs.run(sys.executable, "-P", "-c", code, *moved, cwd="/").stdout == "300\n"


def test_names_types_order_and_metadata_are_the_sources(tmp_path):
    source = models.model(
        """g (bool[3] z, int64[3] a, float16 h) => (int64[3] y, int64[3] a, float16 n, int64[3] y) {
            y = Where(z, a, one)  n = Neg(h) }""",
        one=np.int64(1),
    )
    source.graph.input[1].doc_string = "token ids"
    onnx.helper.set_model_props(source, {"labels": "cat, dog"})
    out = delivered(source, tmp_path)
    ours, theirs = session_of(out), onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for ports in ("get_inputs", "get_outputs"):
        assert list(map(str, getattr(ours, ports)())) == list(map(str, getattr(theirs, ports)()))
    assert ours.get_modelmeta().custom_metadata_map == {"labels": "cat, dog"}
    assert onnx.load(out / "model.onnx").graph.input[1].doc_string == "token ids"
    feed = {"z": np.array([True, False, True]), "a": np.int64([5, 6, 7]), "h": np.array(2, "f2")}
    for got, want in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_every_native_model_has_one_that_runs(name, tmp_path):
    text, opset, weights, *_ = CASES[name]
    out = delivered(models.model(text, opset, **weights), tmp_path)
    manifest = load(out).manifest
    assert (out / "model.onnx").exists() == (manifest.version == 2)
    if manifest.version == 2:
        model = SimpleNamespace(manifest=manifest, run=partial(session_of(out).run, None))
        assert_like_onnx_runtime(model, tmp_path / "m.onnx")


def test_a_model_without_weights_runs(tmp_path):
    out = delivered(models.model("g (float[2] x) => (float[2] y) { y = Relu(x) }"), tmp_path)
    assert session_of(out).run(None, {"x": np.float32([-1, 2])})[0].tolist() == [0, 2]


def test_the_weights_are_stored_once_and_give_what_load_gives(wide):
    assert (wide / "model.onnx").stat().st_size < 1000 < (wide / "weights.npz").stat().st_size
    np.testing.assert_array_equal(session_of(wide).run(None, {"x": X}), load(wide).run({"x": X}))


def test_files_that_do_not_belong_together_are_refused(wide, doubled, tmp_path):
    with pytest.raises(Exception, match="not a registered function/op"):
        session_of(doubled, model=wide)
    out = shutil.copytree(wide, tmp_path / "out")
    shutil.copy(doubled / "weights.npz", out)
    with pytest.raises(Exception, match="weights.npz is damaged"):
        session_of(out)
    os.truncate(out / "weights.npz", 9000)
    with pytest.raises(Exception, match="(?i)external|weights"):
        session_of(out)


def test_a_wrong_shape_is_refused_even_if_the_file_allows_it(wide, tmp_path):
    out = shutil.copytree(wide, tmp_path / "out")
    model = onnx.load(out / "model.onnx", load_external_data=False)
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_param = "width"
    (out / "model.onnx").write_bytes(model.SerializeToString())
    said = "'x' is not of the shape that was tuned for: axis 3 has size 5, not 24"
    with pytest.raises(Exception, match=said):
        session_of(out).run(None, {"x": X[..., :5]})

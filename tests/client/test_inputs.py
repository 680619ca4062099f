"""Sizes, samples and weights, as the client settles them before anything is sent."""

import hashlib
import io
import pickle
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest

from support import models
from trimfleet.client import Entry
from trimfleet.client.onnx_files import model_file, weights
from trimfleet.client.submission.prepared import prepare
from trimfleet.core.errors import BadInputError

TEXT = """g (int64[batch,seq] ids, bool[batch,seq] mask, float[batch,3] x, float[3] w)
    => (float[batch,3] y) { y = Add(x, w) }"""
SAMPLE = {"ids": np.full((2, 5), 7), "mask": np.ones((2, 5), bool), "x": np.full((2, 3), 0.1)}
SHAPES = {"ids": (2, 5), "mask": (2, 5), "x": (2, 3)}


@pytest.fixture
def prepared(tmp_path):
    def make(text=TEXT, **settings):
        path = models.save(tmp_path / "m.onnx", text, w=(3,))
        return prepare(Entry(path, **settings), model_file.read(path))

    return make


@pytest.mark.parametrize(
    "settings",
    [
        {"dims": {"batch": 2, "seq": np.int64(5)}},
        {"shapes": {"ids": [2, 5]}},
        {"shapes": {"x": [2, 3]}, "dims": {"seq": 5}},
        {"inputs": SAMPLE},
        {"inputs": SAMPLE, "dims": {"batch": 2}, "shapes": {"x": (2, 3)}},
    ],
)
def test_each_way_to_give_sizes_gives_the_same_shapes(prepared, settings):
    assert {shape.name: shape.sizes for shape in prepared(**settings).shapes} == SHAPES


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"dims": {"batch": 2}}, "'ids' has .* --dim seq=1 or --shape ids=2x1.*\n.*'mask'"),
        ({"dims": {"Batch": 2}}, r"names 'Batch', but the named sizes are \['batch', 'seq'\]"),
        ({"dims": {"batch": 0}}, "above zero"),
        ({"shapes": {"x": [2.5, 3]}}, "whole numbers"),
        ({"shapes": {"w": [3]}}, r"the inputs are \['ids', 'mask', 'x'\]"),
        ({"shapes": {"x": [2, 4]}}, r"x=2x4 does not fit the model's \[batch,3]"),
        ({"shapes": {"x": [2, 3]}, "dims": {"batch": 1}}, "batch=1 conflicts with --shape x=2x3"),
        ({"shapes": {"x": [1, 3], "ids": [2, 5]}}, "'mask' has .* --dim batch=1 or"),
        ({"inputs": SAMPLE, "dims": {"seq": 9}}, "seq=9 conflicts with the sample of 'ids'"),
        ({"inputs": SAMPLE, "shapes": {"x": [1, 3]}}, "x=1x3 conflicts with the sample"),
        ({"inputs": SAMPLE | {"x": np.ones(3)}}, "sample of 'x', which is 3, does not fit"),
        ({"inputs": {"ids": 0, "X": 0}}, r"lacks \['mask', 'x'\] and has \['X'\] too many"),
        ({"inputs": {"arr_0": 0}}, "1 unnamed array, but the inputs are"),
        ({"inputs": SAMPLE | {"ids": np.full((2, 5), 0.5)}}, "do not fit the int64"),
        ({"inputs": SAMPLE | {"ids": np.full((2, 5), 2**63, np.uint64)}}, "do not fit the int64"),
        ({"inputs": SAMPLE | {"mask": np.full((2, 5), 2)}}, "do not fit the bool"),
        ({"inputs": SAMPLE | {"x": np.full((2, 3), 1e300)}}, "do not fit the float32"),
        ({"inputs": SAMPLE | {"x": np.full((2, 3), "1")}}, "do not fit the float32"),
        ({"inputs": np.ones(3)}, "a path, or arrays by input name"),
    ],
)
def test_what_does_not_fit_is_named(prepared, settings, said):
    with pytest.raises(BadInputError, match=f"m.onnx: .*{said}"):
        prepared(**settings)


def test_equal_samples_make_equal_blobs_of_the_models_types(prepared, tmp_path):
    ids, mask, x = SAMPLE.values()
    np.savez_compressed(tmp_path / "a.npz", x=np.asfortranarray(x), mask=mask * 1, ids=ids * 1.0)
    np.savez(tmp_path / "b.npz", ids.astype(">i2"), mask, x)
    (blob,) = {prepared(inputs=i).sample for i in (SAMPLE, tmp_path / "a.npz", tmp_path / "b.npz")}
    assert {each.date_time[0] for each in zipfile.ZipFile(io.BytesIO(blob)).infolist()} == {1980}
    for name, array in np.load(io.BytesIO(blob)).items():
        want = SAMPLE[name].astype({"ids": "int64", "mask": "bool", "x": "float32"}[name])
        np.testing.assert_array_equal(array, want, strict=True)


def test_an_npy_file_is_the_sample_of_a_single_input(prepared, tmp_path):
    np.save(tmp_path / "x.npy", SAMPLE["x"])
    text = "g (float[?,3] file) => (float[?,3] y) { y = Add(file, w) }"
    assert prepared(text, inputs=tmp_path / "x.npy").shapes[0].sizes == (2, 3)
    with pytest.raises(BadInputError, match="as in --shape file=1x3.*--dim sets only"):
        prepared(text)


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_sample_that_is_no_plain_npz_is_refused_and_never_unpickled(prepared, tmp_path):
    path, mark = tmp_path / "s.npz", tmp_path / "unpickled"
    np.savez(path, x=np.array([Toucher(mark)]))
    for data in (path.read_bytes(), path.read_bytes()[:80], pickle.dumps(Toucher(mark)), b""):
        path.write_bytes(data)
        with pytest.raises(BadInputError, match="not an .npz or .npy file of plain arrays"):
            prepared(inputs=path)
    assert not mark.exists()


def sent(path):
    blobs = {}

    def send(upload):
        data = blobs[upload.digest] = b"".join(upload.chunks())
        assert (hashlib.sha256(data).hexdigest(), len(data)) == (upload.digest, upload.size)
        return upload.digest

    return prepare(Entry(path), model_file.read(path)).uploaded(send), blobs


def with_external_weights(path, one_file=True, **shapes):
    model = models.model("g (float[1] x) => (float[1] y) { y = Relu(x) }", **shapes)
    arrays = [onnx.numpy_helper.to_array(each) for each in model.graph.initializer]
    path.parent.mkdir()
    settings = {"all_tensors_to_one_file": one_file, "location": "w.data", "size_threshold": 0}
    onnx.save(model, path, save_as_external_data=True, **settings)
    return arrays


def test_a_large_models_weights_go_in_aligned_shards(tmp_path, monkeypatch):
    shapes = {"a": (20_001,), "small": (5,), "b": (20_003,), "c": (90_000,), "d": (20_000,)}
    arrays = with_external_weights(path := tmp_path / "one/m.onnx", **shapes)
    assert sent(path)[0].weights == ()
    monkeypatch.setattr(weights, "EMBED_UP_TO_BYTES", 2**18)
    monkeypatch.setattr(weights, "SHARD_BYTES", 2**18)
    source, blobs = sent(path)
    assert [len(blobs[digest]) for digest in source.weights] == [2**17 + 80_012, 360_000, 80_000]
    for digest, data in blobs.items():
        (tmp_path / digest).write_bytes(data)
    tensors = onnx.load(tmp_path / source.blob, format="protobuf").graph.initializer
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(tensor), array)
    tensors = onnx.load_model_from_string(blobs[source.blob]).graph.initializer
    assert [each.name for each in tensors if each.raw_data] == ["small"]
    with_external_weights(tmp_path / "many/m.onnx", one_file=False, **shapes)
    assert sent(tmp_path / "many/m.onnx")[0] == source


def test_shards_are_never_in_memory(tmp_path, monkeypatch):
    with_external_weights(path := tmp_path / "m/m.onnx", a=np.zeros(2**23, np.float32))
    monkeypatch.setattr(weights, "EMBED_UP_TO_BYTES", 2**20)
    tracemalloc.start()
    try:
        _, (shard,) = weights.packed(path)
        assert sum(map(len, shard.chunks())) == 2**25
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_cut_off_weights_are_named(tmp_path):
    with_external_weights(path := tmp_path / "m/m.onnx", a=(100,))
    (path.parent / "w.data").write_bytes(b"short")
    with pytest.raises(BadInputError, match="w.data is cut off"):
        model_file.read(path)

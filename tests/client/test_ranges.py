"""Ranges of sizes, as the client settles them before anything is sent."""

import io

import numpy as np
import pytest

from support import models
from trimfleet.client import Entry, Options, SpaceKind
from trimfleet.client.onnx_files import model_file
from trimfleet.client.sizes.settling import middle
from trimfleet.client.submission.prepared import prepare
from trimfleet.compiler.precision.accuracy import split
from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import Port
from trimfleet.core.ranges import Axis, Range, Usual
from trimfleet.core.tune_spec import TuneSpec

TEXT = "int64[batch,seq] ids, bool[batch,seq] mask, float[3] x"
DECODER = 'int64[1,seq] ids, int64[1,"{total}"] mask, float[1,past,4] x'
SUMMED, UNTIED = DECODER.format(total="past + seq"), DECODER.format(total="total")
SEQ = Range("seq", 1, 256, (Axis("ids", 1), Axis("mask", 1)))
BOTH = {"batch": (1, 8), "seq": (1, 256)}


def sample(batch, seq, value=0):
    return {"ids": np.full((batch, seq), value), "mask": np.ones((batch, seq)), "x": np.ones(3)}


@pytest.fixture
def prepared(tmp_path):
    def make(declared=TEXT, options=None, **settings):
        text = f"g ({declared}) => (float[] y) {{ y = Relu(x) }}"
        path = models.save(tmp_path / "m.onnx", text)
        model = prepare(Entry(path, **settings), model_file.read(path), options)
        source = model.uploaded(lambda upload: upload.digest)
        TuneSpec(source, options=Options(precision="auto")).validate()
        return model

    return make


def shapes_of(model):
    return {shape.name: shape.sizes for shape in model.shapes}


def ends_of(model):
    return {each.name: (each.low, each.high, *each.terms) for each in model.ranges}


@pytest.mark.parametrize(
    "settings",
    [
        {"dims": {"batch": 2, "seq": (1, np.int64(256))}},
        {"dims": {"batch": "2..2", "seq": "1..256"}},
        {"dims": {"batch": [2, 2], "seq": range(1, 257)}},
        {"shapes": {"ids": "2x1..256"}},
        {"shapes": {"mask": [2, (1, 256)]}, "dims": {"seq": "1 .. 256"}},
        {"dims": {"seq": (1, 256)}, "inputs": sample(2, 16)},
    ],
)
def test_each_way_to_give_a_range_gives_the_same(prepared, settings):
    model = prepared(**settings)
    assert (model.ranges, model.usual) == ((SEQ,), ())
    assert shapes_of(model) == {"ids": (2, 16), "mask": (2, 16), "x": (3,)}


@pytest.mark.parametrize(
    ("declared", "shapes", "names"),
    [
        ("float[1,?,?] x", {"x": "1x32..960x32..960"}, ["x.1", "x.2"]),
        ("float[] x", {"x": "1x32..960"}, ["x.1"]),
        ("float[n,n] x", {"x": "1..8x1..8"}, ["x.0", "x.1"]),
        ("float[n,n] x", {"x": "1..8x4"}, ["x.0"]),
        ("float[n] x, float[n] z", {"x": "1..8", "z": "1..9"}, ["x.0", "z.0"]),
        ("float[n] x, float[n] z", {"x": "1..8", "z": "1..8"}, ["n"]),
    ],
)
def test_an_axis_has_its_own_range_unless_a_name_ties_it(prepared, declared, shapes, names):
    assert list(ends_of(prepared(declared, shapes=shapes))) == names


def test_a_dim_holds_for_both_axes_of_a_square(prepared):
    (side,) = prepared("float[n,n] x", dims={"n": (1, 8)}).ranges
    assert side.axes == (Axis("x", 0), Axis("x", 1))


@pytest.mark.parametrize(
    ("declared", "dims", "tied", "size"),
    [
        (SUMMED, {"past": (0, 512), "seq": (1, 128)}, (1, 640, "past", "seq"), 36),
        (SUMMED, {"past": (0, 512), "seq": 1}, (1, 513, "past", "1"), 25),
        (DECODER.format(total="past+2"), {"past": (0, 512), "seq": 1}, (2, 514, "past", "2"), 26),
        (UNTIED, {"past": 7, "seq": "1..128", "total": "past+seq"}, (8, 135, "seq", "7"), 19),
    ],
)
def test_a_sum_follows_its_terms(prepared, declared, dims, tied, size):
    model = prepared(declared, dims=dims)
    assert prepared(declared, dims=dims, shapes={"mask": [1, tied[:2]]}).ranges == model.ranges
    assert list(ends_of(model).values())[-1] == tied
    assert (model.ranges[-1].axes, shapes_of(model)["mask"]) == ((Axis("mask", 1),), (1, size))


def test_a_sum_of_fixed_sizes_is_fixed(prepared):
    for declared, tie in ((SUMMED, {}), (UNTIED, {"total": "past+seq"})):
        model = prepared(declared, dims={"past": 7, "seq": 2} | tie)
        assert (model.ranges, shapes_of(model)["mask"]) == ((), (1, 9))


def test_the_point_is_the_samples_or_the_heaviest_usual_one(prepared):
    usual = ["seq=100,batch=4", ({"seq": 24}, 5), {"ids.1": 24}]
    model = prepared(dims=BOTH, usual=usual)
    assert shapes_of(model)["ids"] == (3, 24)
    assert model.usual == (Usual({"batch": 4, "seq": 100}), Usual({"batch": 3, "seq": 24}, 6))
    model = prepared(dims=BOTH, usual="seq=24", inputs=sample(2, 7))
    assert (shapes_of(model)["ids"], model.usual) == ((2, 7), (Usual({"batch": 2, "seq": 24}),))
    model = prepared(SUMMED, dims={"past": (0, 9), "seq": (1, 4)}, usual=["past=0,seq=4"])
    assert shapes_of(model) == {"ids": (1, 4), "mask": (1, 4), "x": (1, 0, 4)}
    model = prepared("float[?,?] x", shapes={"x": "32..960x32..960"}, usual=["x.0=224"])
    assert shapes_of(model) == {"x": (224, 224)}


def test_the_middle_is_round_and_inside():
    assert [middle(1, 256), middle(96, 448), middle(8000, 160000)] == [16, 192, 32768]
    assert all(lo <= middle(lo, hi) <= hi for hi in range(1, 70) for lo in range(hi))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"dims": {"batch": 1}}, "--dim seq=1 .* give a range such as 1..256"),
        (
            {"dims": {"seq": (1, 9)}},
            r"'ids' has the symbolic shape \[batch,1..9]. .* --dim batch=1",
        ),
        ({"dims": {"seq": (9, 1)}}, "'seq': the range 9..1 is reversed. Write 1..9"),
        ({"dims": {"seq": "-1..9"}}, "negative"),
        ({"dims": {"seq": (0, 0)}}, "only empty inputs"),
        ({"dims": {"seq": (1, 2**31)}}, "ends above"),
        ({"dims": {"seq": (1, 2**20), "batch": (1, 2**20)}}, "'ids' has more than .* elements"),
        ({"dims": {"seq": range(1, 9, 2)}}, "skips sizes"),
        ({"dims": {"seq": (1, 2.5)}}, "whole numbers"),
        ({"dims": {"seq": "batch+n", "batch": 1}}, "the term 'n', which is no size"),
        ({"dims": {"seq": "batch", "batch": "seq+1"}}, "a sum of itself"),
        ({"dims": BOTH, "shapes": {"ids": "1..8x5"}}, "seq=1..256 conflicts with --shape"),
        ({"dims": BOTH, "shapes": {"x": "1..3"}}, "x=1..3 does not fit the model's 3"),
        ({"dims": BOTH, "inputs": sample(9, 5)}, "sample has batch=9, which is outside .* 1..8"),
        ({"dims": BOTH, "inputs": sample(2, 5) | {"mask": [[1]]}}, "'mask' is 1x1 in .* 2x5"),
        ({"dims": BOTH | {"batch": 1}, "inputs": sample(2, 5)}, "'ids' is 2x5 in .* takes 1x5"),
        ({"dims": BOTH, "usual": ["seq=257"]}, "seq=257 is outside the range 1..256"),
        ({"dims": BOTH, "usual": ["n=2"]}, "'n', which has no range. .* 'batch', 'seq'"),
        ({"dims": BOTH | {"batch": 1}, "usual": ["batch=1"]}, "'batch', which has no range"),
        ({"dims": {"batch": 1, "seq": 2}, "usual": ["seq=2"]}, "no size has one"),
        ({"dims": BOTH, "usual": [f"seq={n + 1}" for n in range(9)]}, "at most 8"),
        ({"dims": BOTH, "usual": [24]}, "whole numbers by name"),
        *(({"dims": BOTH, "usual": [f"seq=2:{w}"]}, "finite") for w in (0, -1, "nan", "inf", "")),
        ({"dims": BOTH, "options": Options("cuda")}, "not supported with --target cuda"),
        ({"dims": BOTH, "options": Options(space=SpaceKind.METASCHEDULE)}, "--space metaschedule"),
        ({"declared": SUMMED, "dims": {"past": 1, "seq": "1..8", "past + seq": 5}}, "2..9, not 5"),
        ({"declared": SUMMED, "dims": {"seq": "1..8"}}, "'past \\+ seq' depends on 'seq'"),
        ({"declared": 'float[n] x, float["2*n"] z', "dims": {"n": "1..8"}}, "depends on 'n'"),
        (
            {"declared": SUMMED, "dims": {"past": 1, "seq": "1..8"}, "usual": "past + seq=3"},
            r"follows from seq \+ 1",
        ),
    ],
)
def test_what_makes_no_sense_is_named(prepared, settings, said):
    with pytest.raises(BadInputError, match=f"m.onnx: .*{said}"):
        prepared(**settings)


def read_back(model, path):
    path.write_bytes(model.calibration)
    types = {"ids": "int64", "mask": "bool", "x": "float32"}
    ports = [Port(name, shape, types[name]) for name, shape in shapes_of(model).items()]
    return [[feed["ids"].shape for feed in half] for half in split(path, ports, model.ranges)]


def test_calibration_samples_of_different_sizes_reach_the_agent(prepared, tmp_path):
    (folder := tmp_path / "samples").mkdir()
    for number, shape in enumerate([(1, 6), (2, 3), (1, 20), (1, 6), (1, 99)]):
        np.savez(folder / f"{number}.npz", **sample(*shape))
    model = prepared(dims=BOTH, calibration=folder, usual=["seq=24"])
    assert read_back(model, tmp_path / "c.npz") == [[(1, 6), (1, 20)], [(2, 3), (1, 99)]]
    assert shapes_of(model)["ids"] == np.load(io.BytesIO(model.sample))["ids"].shape == (1, 20)
    assert model.usual == (Usual({"batch": 1, "seq": 24}),)
    with pytest.raises(BadInputError, match="4.npz has seq=99, which is outside the range 1..64"):
        prepared(dims=BOTH | {"seq": (1, 64)}, calibration=folder)
    with pytest.raises(BadInputError, match="'ids' is 2x3 in .*1.npz, .* takes 1x3"):
        prepared(dims={"seq": (1, 256)}, calibration=folder)


def test_calibration_samples_of_one_size_keep_their_format(prepared, tmp_path):
    samples = [sample(1, 5, value) for value in range(4)]
    stacked = {name: np.stack([each[name] for each in samples]) for name in samples[0]}
    along_batch = stacked | {name: stacked[name][:, 0] for name in ("ids", "mask")}
    for data in (samples, stacked, along_batch):
        model = prepared(dims=BOTH, calibration=data, inputs=sample(2, 9))
        assert model.calibration == prepared(calibration=samples).calibration
    assert read_back(model, tmp_path / "c.npz") == [[(1, 5)] * 2] * 2

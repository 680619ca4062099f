"""Calibration data, in each form that people have it."""

import io

import numpy as np
import pytest

from support import models
from trimfleet.client import Entry, Options
from trimfleet.client.delivery.verifying import MismatchError, require_match
from trimfleet.client.onnx_files import model_file
from trimfleet.client.onnx_files.model_file import Answers
from trimfleet.client.submission.entry import options_for
from trimfleet.client.submission.prepared import prepare
from trimfleet.core.errors import BadInputError
from trimfleet.core.job import Job, Narrowed, Result, StopReason
from trimfleet.core.model import Evaluation, Source
from trimfleet.core.precision import Accuracy, Narrowing, Offer, Precision
from trimfleet.core.tune_spec import TuneSpec

TEXT = "g (int64[batch,seq] ids, float[batch,3] x) => (float[batch,3] y) { y = Relu(x) }"
IDS = np.arange(40).reshape(8, 1, 5)
X = np.linspace(0, 1, 24, dtype=np.float32).reshape(8, 1, 3)
DATA = {"ids": IDS, "x": X}


@pytest.fixture
def prepared(tmp_path):
    def make(calibration, text=TEXT, **settings):
        path = models.save(tmp_path / "m.onnx", text)
        return prepare(Entry(path, calibration=calibration, **settings), model_file.read(path))

    return make


def arrays(packed):
    return dict(np.load(io.BytesIO(packed)))


def test_every_form_gives_the_same_upload(prepared, tmp_path):
    stacked = {"x": X[:, 0].astype(np.float64), "ids": IDS[:, 0].astype(np.int32)}
    samples = [{"ids": ids, "x": x} for ids, x in zip(IDS, X, strict=True)]
    np.savez_compressed(tmp_path / "named.npz", **stacked)
    np.savez(tmp_path / "unnamed.npz", IDS, X)
    (folder := tmp_path / "folder").mkdir()
    for number in reversed(range(8)):
        np.savez(folder / f"{number}.npz", **samples[number])
    for stray in ("README.txt", "._0.npz"):
        (folder / stray).write_text("no sample")
    forms = [stacked, samples, iter(samples), tmp_path / "named.npz", tmp_path / "unnamed.npz"]
    usual = prepared(DATA)
    assert {prepared(form).calibration for form in (*forms, str(folder))} == {usual.calibration}
    np.testing.assert_equal(arrays(usual.calibration), DATA)
    np.testing.assert_equal(arrays(usual.sample), samples[0])
    assert {shape.name: shape.sizes for shape in usual.shapes} == {"ids": (1, 5), "x": (1, 3)}
    assert len(usual.uploaded(lambda upload: upload.digest).blobs) == 3


@pytest.mark.parametrize(
    "settings",
    [
        {"dims": {"batch": 2}},
        {"shapes": {"x": (2, 3)}},
        {"inputs": {"ids": IDS[:2, 0], "x": X[:2, 0]}},
    ],
)
def test_stacked_samples_fill_the_batches_that_are_tuned(prepared, settings):
    nine = {name: np.concatenate([array, array[:1]])[:, 0] for name, array in DATA.items()}
    found = arrays(prepared(nine, **settings).calibration)
    np.testing.assert_equal(found, {"ids": IDS.reshape(4, 2, 5), "x": X.reshape(4, 2, 3)})


def test_one_input_needs_no_name(prepared, tmp_path):
    np.save(tmp_path / "x.npy", X[:, 0])
    text = "g (float[1,3] x) => (float[1,3] y) { y = Relu(x) }"
    for form in (tmp_path / "x.npy", X, list(X), X[[0, 1, 0, 2, 3, 4, 5, 6, 7, 7]]):
        np.testing.assert_equal(arrays(prepared(form, text).calibration), {"x": X})


@pytest.mark.parametrize(
    ("data", "settings", "said"),
    [
        ({"x": X}, {}, r"in the calibration data: the sample lacks \['ids'\]"),
        ({"ids": IDS[:3], "x": X[:3]}, {}, "has 3 samples, and at least 4"),
        ({"ids": IDS[0], "x": X[0]}, {}, "has 1 sample, and at least 4"),
        ({"ids": IDS[:0], "x": X[:0]}, {}, "'ids' is empty"),
        ({"ids": IDS[:5], "x": X}, {}, "unequal numbers of samples: 5 of 'ids', 8 of 'x'"),
        ({"ids": IDS, "x": X[..., :2]}, {}, "'x' is 8x1x2, but it must be Nx1x3"),
        ({"ids": IDS, "x": X[:, 0, 0]}, {}, "'x' is 8, but it must be Nxbatchx3"),
        (DATA, {"dims": {"seq": 9}}, "'ids' is 8x1x5, but it must be Nx1x9"),
        ({"ids": IDS, "x": np.where(X < 1, X, np.nan)}, {}, "sample 7 .* NaN .* in 'x'"),
        ({"ids": IDS + 0.5, "x": X}, {}, "do not fit the int64"),
        ([{"ids": IDS[0, :, :n], "x": X[0]} for n in (5, 4)], {}, "1x4 in .* 1, but 1x5 .* Pad"),
        ({"ids": IDS[[0, 1] * 4], "x": X[[0, 1] * 4]}, {}, "of the 8 .* only 2 differ"),
        ([], {}, "is empty"),
        (7, {}, "not a int"),
        ("absent.npz", {}, "cannot read absent.npz"),
    ],
)
def test_unfit_data_is_refused_with_the_cause(prepared, data, settings, said):
    with pytest.raises(BadInputError, match=said):
        prepared(data, **settings)


def test_a_folder_of_pictures_is_refused(prepared, tmp_path):
    (tmp_path / "cat.jpg").touch()
    with pytest.raises(BadInputError, match="has no .npz or .npy file"):
        prepared(tmp_path)


def test_an_entry_takes_the_place_of_the_shared_options():
    shared = Options(precision=Precision.AUTO, max_error=0.1)
    assert options_for(Entry("m"), shared) == shared
    assert type(options_for(Entry("m", max_error=np.float32(0.25)), shared).max_error) is float
    with pytest.raises(BadInputError, match="below 1, as 0.02 is for 2%, not 5"):
        options_for(Entry("m", max_error=5), shared)
    assert options_for(Entry("m", precision="bfloat16"), shared).max_error == 0.1
    assert options_for(Entry("m", precision="float32"), shared) == Options(precision="float32")
    for bound in (0, -1, float("inf"), float("nan"), "2%"):
        with pytest.raises(BadInputError, match="max_error is a number above zero"):
            options_for(Entry("m", max_error=bound), shared)


def test_a_narrowed_model_is_held_to_its_error_bound_against_torch(monkeypatch, tmp_path):
    job = Job("id", "m", TuneSpec(Source(""), options=Options(precision=Precision.AUTO)))
    job.result, want = Result(Evaluation(), StopReason.TRIALS, 1), X + 1

    def check(factor):
        monkeypatch.setattr("trimfleet.client.delivery.verifying._run", lambda *_: [factor * want])
        require_match(tmp_path, Answers({}, [want]), job)

    job.narrowed = Narrowed()
    with pytest.raises(MismatchError, match="element 0"):
        check(1.03)
    job.narrowed = Narrowed(Offer(Precision.INT8, Narrowing(int8=("a",)), 0.01))
    check(1.03)
    with pytest.raises(MismatchError, match="relative error is 0.5, far above"):
        check(1.5)
    with pytest.raises(MismatchError, match="NaN"):
        check(np.nan)

    job.narrowed = None
    job.tune = TuneSpec(Source(""), options=Options("cuda", precision=Precision.BFLOAT16))
    job.result = Result(Evaluation(accuracy=Accuracy(0.01, 1)), StopReason.TRIALS, 1)
    check(1.05)
    with pytest.raises(MismatchError, match="relative error is 0.5, far above"):
        check(1.5)

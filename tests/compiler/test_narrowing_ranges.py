"""Narrowing a model whose sizes vary, on samples of different sizes."""

import functools

import numpy as np
import onnx
import onnxruntime
import pytest

from support import models
from trimfleet.compiler.precision.accuracy import split
from trimfleet.compiler.precision.narrowed import FloatModel, measured_accuracy
from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import Port
from trimfleet.core.model import numbered_key
from trimfleet.core.precision import Precision
from trimfleet.core.ranges import Axis, Range

TEXT = """g (float[n,3,side,8] x) => (float[n,5] y) {
    c = Conv <pads = [1,1,1,1]> (x, w)
    pooled = GlobalMaxPool(c)
    flat = Flatten(pooled)
    y = MatMul(flat, v)
}"""
INPUTS = [Port("x", (2, 3, 8, 8), "float32")]
RANGES = [Range("n", 1, 4, (Axis("x", 0),)), Range("side", 4, 16, (Axis("x", 2),))]


def saved(path, shapes):
    random = np.random.default_rng(0)
    arrays = [random.random(shape, np.float32) for shape in shapes]
    np.savez(path, **{numbered_key(n, "x"): array for n, array in enumerate(arrays)})
    return path


def test_a_model_is_calibrated_and_measured_at_its_samples_own_sizes(tmp_path):
    path = models.save(tmp_path / "m.onnx", TEXT, w=(8, 3, 3, 3), v=(8, 5))
    data = saved(tmp_path / "c.npz", [(1 + n % 3, 3, 4 + n, 8) for n in range(12)])
    wide = FloatModel(onnx.load(path), path, INPUTS, None, data, tmp_path, RANGES)
    (tight,) = wide.offers(Precision.INT8, 1e-6, has_bfloat16=False)
    (offer,) = wide.offers(Precision.INT8, 0.2, has_bfloat16=False)
    assert (len(tight.widened), len(offer.narrowing.int8)) == (2, 2)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    narrow = wide.narrowed(offer.narrowing, tmp_path).SerializeToString()
    run = functools.partial(onnxruntime.InferenceSession(narrow, options).run, None)
    found = measured_accuracy(tmp_path, INPUTS, [Port("y", (2, 5), "float32")], run)
    assert 0 < found.relative_error < 0.2
    assert found.samples == 6 and found.top1_agreement is not None


@pytest.mark.parametrize(
    ("shape", "said"),
    [
        ((5, 3, 8, 8), "n is 5"),
        ((1, 3, 8, 9), "takes float32 1x3x8x8"),
        ((3, 8), "are float32 3x8"),
    ],
)
def test_a_sample_that_the_model_does_not_take_is_refused(tmp_path, shape, said):
    with pytest.raises(BadInputError, match=said):
        split(saved(tmp_path / "c.npz", [(1, 3, 4, 8), shape]), INPUTS, RANGES)

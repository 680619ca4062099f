"""The check of a model for tensor cores, with numpy in the place of the GPU."""

import ml_dtypes
import numpy as np
import pytest

from support import models
from support.kernels import CPU
from trimfleet.compiler.check.checking import Check, record_samples
from trimfleet.compiler.check.reference import MismatchError
from trimfleet.compiler.check.runtimes import Reference
from trimfleet.compiler.check.samples import Origin
from trimfleet.compiler.check.tensor_cores import twin_of
from trimfleet.compiler.graph import source
from trimfleet.compiler.lowered import Lowered
from trimfleet.compiler.lowering import lower
from trimfleet.compiler.target import Target
from trimfleet.core.device import absent_gpu
from trimfleet.core.errors import BadInputError
from trimfleet.core.precision import TENSOR_CORE_TYPES, Precision

WEIGHTS = np.random.default_rng(0).normal(0, 0.1, (64, 32)).astype(np.float32)
# Centring cancels a large mean, and leaves only what the rounding of that mean has done.
CENTRED = WEIGHTS - WEIGHTS.mean(0)


def rounded(x, precision):
    if precision is Precision.TF32:
        return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    narrow = np.float16 if precision is Precision.FLOAT16 else ml_dtypes.bfloat16
    with np.errstate(over="ignore"):
        return x.astype(narrow).astype(np.float32)


def kernel(precision, weights=WEIGHTS, scale=1):
    def run(feed):
        with np.errstate(invalid="ignore"):
            return [rounded(feed["x"] * np.float32(scale), precision) @ rounded(weights, precision)]

    return run


def check_of(folder, precision, weights=WEIGHTS, scale=1):
    text = "g (float[20,64] x) => (float[20,32] y) { a = Mul(x, s)  y = MatMul(a, w) }"
    path = models.save(folder / "m.onnx", text, w=weights, s=np.array(scale, np.float32))
    model = source.open_model(path, 10)
    inputs = source.fix_shapes(model, (), ())
    check = Check(path, folder, inputs, record_samples(path, model, inputs, folder))
    check.record_rounding(model, precision)
    return check


@pytest.mark.parametrize("precision", TENSOR_CORE_TYPES)
def test_the_twin_rounds_as_the_type_does(precision, tmp_path):
    text = "g (float[20,64] x) => (float[20,32] y) { y = MatMul(x, w) }"
    model = source.open_model(models.save(tmp_path / "m.onnx", text, w=WEIGHTS), 10)
    feed = {"x": np.random.default_rng(1).standard_normal((20, 64), np.float32)}
    twin = twin_of(model, precision)
    (got,), overflow = twin.split(Reference(twin.model, tmp_path).run(feed, may_fall_back=False))
    (want,) = kernel(precision)(feed)
    assert np.linalg.norm(got - want) < 0.1 * np.linalg.norm(feed["x"] @ WEIGHTS - want)
    assert not overflow


@pytest.mark.parametrize("weights", [WEIGHTS, CENTRED], ids=["plain", "centred"])
@pytest.mark.parametrize("precision", TENSOR_CORE_TYPES)
def test_rounding_passes_and_a_lost_term_does_not(precision, weights, tmp_path):
    check = check_of(tmp_path, precision, weights)
    check.every_sample(kernel(precision, weights))
    (short := weights.copy())[-1] = 0
    with pytest.raises(MismatchError, match="differ from"):
        check.first_sample(kernel(precision, short))


def test_an_overflow_is_found_but_excused_on_an_extreme_variation(tmp_path):
    check_of(tmp_path, Precision.FLOAT16, scale=100).every_sample(
        kernel(Precision.FLOAT16, scale=100)
    )
    assert Origin.read(tmp_path).overflow == ""
    check = check_of(tmp_path, Precision.FLOAT16, scale=1e5)
    assert Origin.read(tmp_path).overflow == "a"
    assert not check.within_tolerance(kernel(Precision.FLOAT16, scale=1e5)(check.first.feed))
    check = check_of(tmp_path, Precision.BFLOAT16, scale=1e5)
    assert check.within_tolerance(kernel(Precision.BFLOAT16, scale=1e5)(check.first.feed))


def test_an_infinity_that_the_twin_did_not_foresee_hints_at_the_overflow(tmp_path):
    with pytest.raises(MismatchError, match="float16 may have overflowed.*bfloat16 or tf32"):
        check_of(tmp_path, Precision.FLOAT16).first_sample(kernel(Precision.FLOAT16, scale=1e5))


@pytest.mark.parametrize(
    ("asked", "taken"), [("own", "float16"), ("float32", "float32"), ("bfloat16", "bfloat16")]
)
def test_a_float16_model_takes_float16_unless_told_otherwise(asked, taken, tmp_path):
    text = "g (float16[20,64] x) => (float16[20,32] y) { y = MatMul(x, w) }"
    path = models.save(tmp_path / "m.onnx", text, w=WEIGHTS.astype(np.float16))
    lower(path, (), Target.of(CPU, 1, absent_gpu("sm_80")), tmp_path, precision=Precision(asked))
    lowered = Lowered.read(tmp_path)
    (product,) = (call for call in lowered.calls if call.kind == "matmul")
    first = lowered.check(path, tmp_path).first
    assert lowered.precision == product.precision == first.precision == taken
    assert bool(first.rounding) == (taken == "bfloat16")


def test_sm_75_has_no_tf32(tmp_path):
    path, target = models.one_matmul(tmp_path / "m.onnx"), Target.of(CPU, 1, absent_gpu("sm_75"))
    with pytest.raises(BadInputError, match="needs sm_80 or later, not sm_75"):
        lower(path, (), target, tmp_path, precision=Precision.TF32)

"""Quantised models as they come, and the check that they get."""

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

from support import models, partitioned
from support.judged import assert_right_on, saved
from support.kernels import CPU, build_model
from support.quantised import checked_by_layer, cnn, encoder, quantised, samples_for
from trimfleet.compiler import workload as w
from trimfleet.compiler.check import runtimes
from trimfleet.compiler.check.exact_integers import with_float_products
from trimfleet.compiler.check.reference import MismatchError, reference
from trimfleet.compiler.check.samples import distance
from trimfleet.compiler.graph.source import cpu_session
from trimfleet.compiler.patterns import quantised as patterns
from trimfleet.compiler.target import Target

sweep = pytest.mark.sweep
STATIC = [
    ("QDQ", "QUInt8", "QInt8", True),
    ("QOperator", "QInt8", "QInt8", False),
    pytest.param("QDQ", "QInt8", "QInt8", True, marks=sweep),
    pytest.param("QDQ", "QUInt8", "QUInt8", False, marks=sweep),
    pytest.param("QDQ", "QUInt8", "QUInt8", True, marks=sweep),
    pytest.param("QOperator", "QUInt8", "QInt8", True, marks=sweep),
    pytest.param("QOperator", "QUInt8", "QUInt8", False, marks=sweep),
]


def products_of(lowered):
    return [call for call in lowered.calls if isinstance(call.core, w.Conv | w.Matmul)]


@pytest.mark.parametrize(("form", "activations", "weights", "per_channel"), STATIC)
def test_a_cnn_stays_in_bytes_between_its_layers(form, activations, weights, per_channel, tmp_path):
    path = quantised(cnn(tmp_path / "m.onnx"), form, activations, weights, per_channel=per_channel)
    lowered, _, check = checked_by_layer(path, tmp_path)
    assert not lowered.plain_operators
    assert {call.args[0].dtype for call in products_of(lowered)} == {"uint8"}
    assert [call.out.dtype for call in lowered.calls].count("float32") == 1
    assert len(lowered.plan.checkpoints) >= 8 <= len(check.layers())
    if weights == "QInt8":  # The input's quantisation, six products and three pools.
        assert len(lowered.calls) == 10


@pytest.mark.sweep
@pytest.mark.parametrize(("form", "activations", "weights", "per_channel"), STATIC[:3])
def test_a_static_transformer_is_right(form, activations, weights, per_channel, tmp_path):
    source = encoder(tmp_path / "m.onnx")
    path = quantised(source, form, activations, weights, per_channel=per_channel)
    lowered, *_ = checked_by_layer(path, tmp_path)
    constant = [call for call in products_of(lowered) if call.args[1].constant]
    assert constant and all(call.multiplies_integers for call in constant)


@pytest.mark.parametrize(
    ("make", "weights", "per_channel"),
    [
        (encoder, "QInt8", True),
        pytest.param(encoder, "QUInt8", False, marks=sweep),
        pytest.param(cnn, "QUInt8", False, marks=sweep),
    ],
)
def test_dynamic_quantisation(make, weights, per_channel, tmp_path):
    path = quantised(make(tmp_path / "m.onnx"), "dynamic", weights=weights, per_channel=per_channel)
    lowered, *_ = checked_by_layer(path, tmp_path)
    kinds = [call.kind for call in lowered.calls]
    assert not lowered.plain_operators and "extremes" in kinds
    assert {call.args[0].dtype for call in products_of(lowered)} == {"uint8"}
    if weights == "QInt8":  # Q, K and V are one product.
        assert (kinds.count("matmul"), kinds.count("attention")) == (3, 1)


@pytest.mark.parametrize("isa", [CPU.isa, "x86-64"])
def test_integer_sums_are_exact_beyond_what_float32_holds(isa, tmp_path):
    random = np.random.default_rng(0)
    weights = random.integers(200, 256, (2000, 5), np.uint8)
    weights[0], weights[:, 1] = 0, weights[:, 1] // 2
    zero = np.uint8([3, 0, 128, 255, 7])
    lines = ["y = MatMulInteger(x, w, z, wz)", "c = ConvInteger <pads = [2,1]> (v, k, z)"]
    kernel = random.integers(0, 256, (6, 70, 3), np.uint8)
    inputs = "uint8[3,2000] x, uint8[1,70,9] v, uint8 z"
    path = saved(tmp_path, inputs, lines, w=weights, wz=zero, k=kernel)
    lowered, model = build_model(path, tmp_path, Target.of(replace(CPU, isa=isa), 2))
    feed = {"x": random.integers(200, 256, (3, 2000), np.uint8), "z": np.array(9, np.uint8)}
    feed["v"] = random.integers(0, 256, (1, 70, 9), np.uint8)
    sums, convolved = model.run(feed)
    assert not lowered.plain_operators and sums.max() > 2**25
    np.testing.assert_array_equal(sums, (feed["x"].astype(int) - 9) @ (weights.astype(int) - zero))
    np.testing.assert_array_equal(convolved, cpu_session(str(path), tmp_path).run(None, feed)[1])


def test_the_callers_values_are_quantised_exactly_as_onnx_says(tmp_path):
    lines = ["u = QuantizeLinear(x, s, odd)", "i = QuantizeLinear <axis = 0> (x, each, zeros)"]
    lines += ["d, scale, zero = DynamicQuantizeLinear(x)", "f = DequantizeLinear(u, s, odd)"]
    constants = {"s": np.float32(0.3), "odd": np.uint8(7), "each": np.float32([2, 0.5])}
    path = saved(tmp_path, "float[2,40] x", lines, zeros=np.int8([-3, 100]), **constants)
    halves = (np.arange(80, dtype=np.float32).reshape(2, 40) - 40) / 2
    feeds = [halves, halves * np.float32(0.3), halves * 1000, halves * 0, abs(halves) + 1]
    lowered, model = build_model(path, tmp_path)
    assert not lowered.plain_operators
    assert_right_on(path, model, [{"x": x} for x in feeds], rtol=1e-6, atol=0)


def test_a_layer_that_is_slightly_wrong_fails_although_the_output_hides_it(tmp_path, monkeypatch):
    right = patterns._per_output

    def wrong(core, array, rank):
        found = right(core, array, rank)
        is_that_scale = found.dtype == np.float32 and found.size == 16
        return found * np.float32(1.06) if is_that_scale else found

    monkeypatch.setattr(patterns, "_per_output", wrong)
    path = quantised(cnn(tmp_path / "m.onnx"), "QDQ", per_channel=True)
    with pytest.raises(MismatchError, match="given the reference's inputs.*more than one step"):
        checked_by_layer(path, tmp_path)


def test_the_whole_model_is_held_to_its_own_noise(tmp_path):
    source = cnn(tmp_path / "m.onnx")
    path = quantised(source, "QDQ", per_channel=True)
    _, model, check = checked_by_layer(path, tmp_path)
    optimised = cpu_session(str(path), tmp_path, optimised=True)
    check.every_sample(lambda feed: optimised.run(None, feed))
    (want,) = model.run(check.first.feed)
    assert 0 < check.first.noise[0] < 0.1 * want.std()
    for wrong in (want * 1.25, np.where(np.arange(10) == 3, np.nan, want).astype(np.float32)):
        with pytest.raises(MismatchError, match="own rounding explains only"):
            check.first_sample(lambda _, wrong=wrong: [wrong])


@pytest.mark.parametrize(("make", "form"), [(cnn, "QOperator"), (encoder, "dynamic")])
def test_where_onnx_runtime_saturates_the_reference_does_not(make, form, tmp_path, monkeypatch):
    source = make(tmp_path / "m.onnx")
    path, feed = quantised(source, form, per_channel=True), {"x": samples_for(source)[0]}
    operators = {node.op_type for node in with_float_products(onnx.load(path)).graph.node}
    assert operators.isdisjoint({"QLinearConv", "QGemm", "MatMulInteger"})
    monkeypatch.setattr(runtimes, "runtime_saturates", lambda: True)
    (got,) = runtimes.Reference(path, tmp_path).run(feed, may_fall_back=False)
    (want,) = cpu_session(str(source), tmp_path).run(None, feed)
    assert 0 < distance(got, want) < 0.05 * want.std()


@pytest.mark.parametrize(("ones", "huge"), [("one", -1e9), ("all_kept", -1e9), ("one", -3e38)])
def test_a_huge_mask_before_a_quantisation_leaves_the_kept_scores_alone(ones, huge, tmp_path):
    text = f"""g (float[4,32] x, float[32] keep, float[32] all_kept) => (uint8[4,32] y) {{
        a = Sub({ones}, keep)  b = Mul(a, huge)  c = Add(x, b)  y = QuantizeLinear(c, scale, zero)
    }}"""
    numbers = {"one": 1, "huge": huge, "scale": 0.03}
    numbers = {name: np.float32(value) for name, value in numbers.items()}
    path = models.save(tmp_path / "m.onnx", text, zero=np.uint8(100), **numbers)
    feed = {"x": samples_for(path)[0], "all_kept": np.ones(32, np.float32)}
    feed["keep"] = np.float32(np.arange(32) < 20)
    assert_right_on(path, build_model(path, tmp_path)[1], [feed], rtol=0, atol=1)


def test_the_ties_of_an_average_pool_are_no_fault(tmp_path):
    text = """g (float[1,8,32,32] x) => (uint8[1,8,16,16] y) {
        q = QuantizeLinear(x, coarse, odd)  f = DequantizeLinear(q, coarse, odd)
        m = AveragePool <kernel_shape = [2,2], strides = [2,2]> (f)
        p = QuantizeLinear(m, coarse, odd)  g = DequantizeLinear(p, coarse, odd)
        r = Relu(g)  y = QuantizeLinear(r, fine)
    }"""
    scales = {"coarse": np.float32(0.03), "fine": np.float32(0.007)}
    path = models.save(tmp_path / "m.onnx", text, 13, odd=np.uint8(127), **scales)
    lowered, *_ = checked_by_layer(path, tmp_path)
    assert [point.name for point in lowered.plan.checkpoints] == ["q", "p", "y"]


def test_only_the_outputs_that_a_rounding_reaches_are_noisy(tmp_path):
    text = """g (float[4,32] x) => (float[4,8] y, float[4,32] z) {
        y = com.microsoft.DynamicQuantizeMatMul(x, w, scale)  z = Relu(x)
    }"""
    weights = np.random.default_rng(0).integers(-127, 128, (32, 8), np.int8)
    source = partitioned.model(text, "com.microsoft", w=weights, scale=np.float32(0.01))
    onnx.save(source, tmp_path / "m.onnx")
    lowered, _, check = checked_by_layer(tmp_path / "m.onnx", tmp_path)
    assert [check.first.is_noisy(name) for name in "yz"] == [True, False]
    assert any(call.multiplies_integers for call in lowered.calls)


@pytest.mark.parametrize("activation", ["Relu", "Sigmoid", "HardSwish"])
def test_a_candidates_outputs_tell_its_sums_apart(activation, tmp_path):
    text = f"""g (float[1,8,12,12] x) => (y) {{
        c = Conv(x, w, b)  a = {activation}(c)  y = Conv(a, v)
    }}"""
    source = models.save(tmp_path / "m.onnx", text, 14, w=(16, 8, 3, 3), b=(16,), v=(4, 16, 1, 1))
    lowered, _ = build_model(quantised(source, "QDQ"), tmp_path)
    outputs = reference(products_of(lowered)[0]).expected
    assert np.bincount(outputs).max() < 0.5 * outputs.size


def test_quantised_weights_that_no_integer_kernel_takes_become_float_constants(tmp_path):
    text = """g (float[4,8] x) => (float[4,6] y, float[4,8] z) {
        w = DequantizeLinear <axis = 0> (q, scales)  t = Transpose(w)  y = MatMul(x, t)
        row = Gather(w, two)  z = Add(x, row)
    }"""
    weights = np.arange(48, dtype=np.int8).reshape(6, 8)
    path = models.save(tmp_path / "m.onnx", text, q=weights, scales=(6,), two=np.array([2]))
    lowered, *_ = checked_by_layer(path, tmp_path)
    assert all(call.basic for call in lowered.calls) and len(lowered.calls) == 2


@pytest.mark.parametrize("weight", [64, -64, 65, -65])
def test_only_weights_whose_pairs_cannot_saturate_count_as_seven_bits(weight, tmp_path):
    text = "m (uint8[5,64] x) => (int32[5,16] y) { y = MatMulInteger(x, k) }"
    path = models.save(tmp_path / "m.onnx", text, k=np.full((64, 16), weight, np.int8))
    lowered, model = build_model(path, tmp_path, Target.of(CPU, 2))
    assert [each.seven_bit for each in products_of(lowered)] == [abs(weight) == 64]
    assert (model.run({"x": np.full((5, 64), 255, np.uint8)})[0] == 64 * 255 * weight).all()

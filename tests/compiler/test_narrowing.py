"""Narrowing a float model's ONNX graph: the nodes that are written, and the choice of layers."""

import math
from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import onnx.reference
import pytest

from trimfleet.compiler.check.bfloat16 import write_bfloat16
from trimfleet.compiler.graph import source, weights
from trimfleet.compiler.graph.draft import Draft
from trimfleet.compiler.precision.accuracy import accuracy_of, error_of, split
from trimfleet.compiler.precision.choosing import offers_of
from trimfleet.compiler.precision.layers import layers_of, prepared
from trimfleet.compiler.precision.quantising import quantised, ranges_of
from trimfleet.core.errors import BadInputError, LimitError
from trimfleet.core.manifest import Port
from trimfleet.core.precision import Narrowing, Offer, Precision


def model_of(graph, opset=17, **shapes):
    """Each keyword is a weight: its values, or the shape of seeded ones."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}, "local": 1]> g {graph}'
    )
    random = np.random.default_rng(0)
    for name, given in shapes.items():
        values = random.standard_normal(given) if isinstance(given, tuple) else given
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    return model


def feeds_for(model, count=16, seed=1):
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    return [{"x": x} for x in np.random.default_rng(seed).standard_normal([count, *shape], "f")]


def with_bfloat16(model, layers):
    draft = Draft(model)
    write_bfloat16(draft, layers)
    return draft.model()


def outputs_of(model, feeds, folder, optimised=False):
    session = source.cpu_session(model.SerializeToString(), folder, optimised=optimised)
    return [session.run(None, feed) for feed in feeds]


def error_against(model, narrow, folder):
    feeds = feeds_for(model, seed=2)
    results = (outputs_of(each, feeds, folder) for each in (model, narrow))
    return accuracy_of(*results).relative_error


def in_int8(model, folder, layers=None):
    ranges = ranges_of(model, feeds_for(model), folder, folder)
    return quantised(model, layers_of(model) if layers is None else layers, ranges, folder)


def offers_for(model, precision, bound, folder, has_bfloat16=False, calibrating=16):
    feeds = feeds_for(model, calibrating), feeds_for(model, seed=3)
    places = {"blobs": folder, "scratch": folder}
    return offers_of(model, precision, bound, *feeds, has_bfloat16=has_bfloat16, **places)


def operators(model):
    return Counter(node.op_type for node in model.graph.node)


def residual():
    graph = """(float[1,8,6,6] x) => (float[1,8,6,6] y, float[1,8,6,6] r) {
        r = Relu(x)
        a = Conv <pads = [1,1,1,1]> (r, w, bias)
        b = Conv <pads = [1,1,1,1]> (r, w)
        sum = Add(a, r)
        y = Add(sum, b)
    }"""
    return model_of(graph, w=(8, 8, 3, 3), bias=(8,))


def with_outlier():
    """One channel of `b`'s input is 100 times the rest, and `b` ignores it."""
    first, second = np.random.default_rng(4).standard_normal((2, 32, 32))
    first[:, 0], second[0] = 100 * first[:, 0], 0
    graph = """(float[8,32] x) => (float[8,32] d) {
        a = MatMul(x, u)  b = MatMul(a, v)  c = MatMul(b, w)  d = MatMul(c, w)
    }"""
    return model_of(graph, u=first, v=second, w=np.linalg.qr(second + 1)[0])


def test_only_products_with_constant_weights_are_layers():
    graph = """(float[4,4] x) => (float[4,4] c) {
        a = MatMul(x, w)  b = MatMul(w, a)  c = Gemm(b, w)
    }"""
    assert layers_of(model_of(graph, w=(4, 4))) == ["a", "c"]


def test_a_tensor_that_only_int8_convolutions_read_is_rounded_for_all(tmp_path):
    model = residual()
    for layers, rounded in ((["a", "b"], True), (["a"], False)):
        narrow = in_int8(model, tmp_path, layers)
        onnx.checker.check_model(narrow, full_check=True)
        inputs = {node.output[0]: node.input for node in narrow.graph.node}
        assert inputs["sum"][1] == (inputs["a"][0] if rounded else "r")
        assert operators(narrow)["QuantizeLinear"] == 1
        assert ("w" in {tensor.name for tensor in narrow.graph.initializer}) != rounded
        assert sum(t.dims == [8, 8, 3, 3] for t in narrow.graph.initializer) == 2 - rounded
        assert 0 < error_against(model, narrow, tmp_path) < 0.02


@pytest.mark.parametrize(
    ("x", "node", "w", "y"),
    [
        ("4,16", "Gemm(x, w)", (16, 8), "4,8"),
        ("4,16", "Gemm <transB = 1> (x, w, c)", (8, 16), "4,8"),
        ("16,4", "Gemm <transA = 1, alpha = -0.5, beta = 3.0> (x, w, c)", (16, 8), "4,8"),
        ("4,16", "Gemm <beta = 0.0> (x, w, c)", (16, 8), "4,8"),
        ("2,4,16", "MatMul(x, w)", (16, 8), "2,4,8"),
        ("16", "MatMul(x, w)", (16, 8), "8"),
    ],
)
def test_products_are_quantised_dynamically(x, node, w, y, tmp_path):
    model = model_of(f"(float[{x}] x) => (float[{y}] y) {{ y = {node} }}", w=w, c=(8,))
    narrow = in_int8(model, tmp_path)
    onnx.checker.check_model(narrow, full_check=True)
    assert operators(narrow)["MatMulInteger"] == 1
    # The simulation is exact on any CPU, while ONNX Runtime's signed weights may saturate.
    reference = onnx.reference.ReferenceEvaluator(narrow)
    feeds = feeds_for(model, seed=3)
    found = [reference.run(None, feed) for feed in feeds]
    error = accuracy_of(outputs_of(model, feeds, tmp_path), found).relative_error
    assert 0 < error < 0.02
    (offer,) = offers_for(model, Precision.INT8, 0.05, tmp_path)
    assert offer.error_of_all == pytest.approx(error, rel=0.02)
    assert not offers_for(model, Precision.INT8, offer.bound_for_all, tmp_path)[0].widened
    assert offers_for(model, Precision.INT8, 0.99 * offer.bound_for_all, tmp_path)[0].widened


def test_products_share_their_quantised_operands(tmp_path):
    graph = """(float[4,8] x) => (float[4,8] y) {
        a = MatMul(x, w)  b = Gemm(x, w)  x_scale = Gemm <transB = 1> (x, w)  y = Sum(a, b, x_scale)
    }"""
    narrow = in_int8(model_of(graph, w=(8, 8)), tmp_path)
    onnx.checker.check_model(narrow, full_check=True)
    assert operators(narrow)["DynamicQuantizeLinear"] == 1
    assert sum(tensor.dims == [8, 8] for tensor in narrow.graph.initializer) == 2


@pytest.mark.parametrize("optimised", [False, True])
def test_onnx_runtime_rounds_both_operands_to_bfloat16(optimised, tmp_path):
    model = model_of("(float[4,16] x) => (float[4,8] y) { y = MatMul(x, w) }", w=(16, 8))
    (feed,) = feeds_for(model, 1)
    operands = feed["x"], weights.array_of(model.graph.initializer[0])
    x, w = (each.astype(ml_dtypes.bfloat16).astype(float) for each in operands)
    ((found,),) = outputs_of(with_bfloat16(model, ["y"]), [feed], tmp_path, optimised)
    np.testing.assert_allclose(found, x @ w, atol=1e-5)


def test_the_layer_with_an_outlier_goes_back_first_and_the_bound_holds(tmp_path):
    model = with_outlier()
    (offer,) = offers_for(model, Precision.INT8, 0.03, tmp_path, has_bfloat16=True)
    assert offer.widened == ("b",) and not offer.narrowing.bfloat16
    assert sorted(offer.narrowing.int8) == ["a", "c", "d"] and offer.error_of_all > 0.1


def test_the_bound_holds_on_new_inputs(tmp_path):
    graph = """(float[1,8,8,8] x) => (float[1,8,2,2] c) {
        a = Conv(x, u)  b = Conv(a, v)  c = Conv(b, w)
    }"""
    model, counts = model_of(graph, **dict.fromkeys("uvw", (8, 8, 3, 3))), []
    for bound in (0.005, 0.016, 0.021, 0.04):
        (offer,) = offers_for(model, Precision.INT8, bound, tmp_path)
        narrow = in_int8(model, tmp_path, offer.narrowing.int8)
        assert error_against(model, narrow, tmp_path) <= bound
        counts.append(len(offer.narrowing.int8))
    assert counts == [0, 1, 2, 3]


def test_auto_offers_each_type_that_is_to_be_had(tmp_path):
    model, every = with_outlier(), ("a", "b", "c", "d")
    mixed, wide = offers_for(model, Precision.AUTO, 0.03, tmp_path, has_bfloat16=True)
    assert mixed.precision is Precision.INT8 and mixed.narrowing.bfloat16 == ("b",)
    assert wide.narrowing == Narrowing(bfloat16=every) and 0 < wide.error_of_all < 0.01
    assert offers_for(model, Precision.AUTO, 0.03, tmp_path, True, calibrating=0) == (wide,)
    assert offers_for(model, Precision.AUTO, 0.03, tmp_path, calibrating=0) == ()
    (none,) = offers_for(model, Precision.BFLOAT16, 1e-5, tmp_path, calibrating=0)
    assert not none.narrowing and sorted(none.widened) == list(every)


def test_layers_that_int8_cannot_take_stay_float(tmp_path):
    batched = model_of("(float[2,4,8] x) => (float[2,4,8] y) { y = MatMul(x, w) }", w=(2, 8, 8))
    graph = "(float[1,2,4] x) => (float[1,2,4] y) { e = Mul(x, huge)  y = Conv(e, w) }"
    for model in (batched, model_of(graph, huge=np.inf, w=(2, 2, 1))):
        offers = offers_for(model, Precision.INT8, 0.5, tmp_path)
        assert offers == (Offer(Precision.INT8, Narrowing(), 0.0, ("y",)),)
        assert operators(in_int8(model, tmp_path)) == operators(model)


def test_what_cannot_be_measured_is_refused(tmp_path):
    graph = "(float[4,8] x) => (int64[1,8] y) { a = MatMul(x, w)  y = ArgMax(a) }"
    with pytest.raises(BadInputError, match="no float output"):
        offers_for(model_of(graph, w=(8, 8)), Precision.INT8, 0.02, tmp_path)
    with pytest.raises(BadInputError, match="--calibration"):
        offers_for(residual(), Precision.INT8, 0.02, tmp_path, calibrating=0)


def normalised(opset):
    graph = """(float[1,64,4,4] x) => (float[1,64,2,2] y) {
        a = Conv(x, w)  b = BatchNormalization(a, s, s, s, s)  y = local.rectify(b)
    }
    <domain: "local", opset_import: ["": OPSET]> rectify (a) => (b) { b = Relu(a) }"""
    graph = graph.replace("OPSET", str(opset))
    return model_of(graph, opset, w=(64, 64, 3, 3), s=np.linspace(1, 2, 64))


def with_blob(model, folder):
    onnx.save(model, folder / "model", save_as_external_data=True, location="0" * 64)
    return onnx.load(folder / "model", load_external_data=False)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("is_external", [False, True])
def test_a_prepared_model_is_folded_and_needs_no_scratch(opset, is_external, tmp_path_factory):
    blobs, first, second = (tmp_path_factory.mktemp("folder") for _ in range(3))
    model = with_blob(normalised(opset), blobs) if is_external else normalised(opset)
    ready, again = (prepared(model, blobs, each, feeds_for(model)[0]) for each in (first, second))
    assert operators(ready) == {"Conv": 1, "Relu": 1} and not ready.functions
    assert layers_of(ready) == layers_of(again) and not weights.external(ready)
    assert error_against(model, in_int8(ready, blobs), blobs) < 0.02


@pytest.mark.parametrize("opset", [11, 17])
def test_weights_in_blobs_stay_there(opset, tmp_path_factory):
    blobs, scratch = (tmp_path_factory.mktemp("folder") for _ in range(2))
    graph = "(float[4,256] x) => (float[4,256] y) { y = MatMul(x, w) }"
    model = with_blob(model_of(graph, opset, w=(256, 256)), blobs)
    ready = prepared(model, blobs, scratch, feeds_for(model)[0])
    assert [tensor.name for tensor in weights.external(ready)] == ["w"]
    assert 0 < error_against(model, with_bfloat16(ready, ["y"]), blobs) < 0.01
    assert offers_for(ready, Precision.INT8, 0.05, blobs)[0].narrowing.int8 == ("y",)


def test_too_many_folded_weights_are_refused(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("trimfleet.compiler.precision.layers._MAX_INLINE_BYTES", 2**16)
    blobs, scratch = (tmp_path_factory.mktemp("folder") for _ in range(2))
    model = with_blob(normalised(17), blobs)
    with pytest.raises(LimitError, match="quantise it first"):
        prepared(model, blobs, scratch, feeds_for(model)[0])


def test_samples_alternate_and_are_spread_over_the_file(tmp_path):
    np.savez(path := tmp_path / "samples.npz", x=np.arange(512))
    calibrating, held_out = split(path, [Port("x", (), "int64")])
    assert [feed["x"] for feed in calibrating] == list(range(0, 512, 8))
    assert [feed["x"] for feed in held_out] == list(range(1, 512, 16))


@pytest.mark.parametrize(
    ("arrays", "complaint"),
    [
        ({"x": np.zeros((4, 3))}, "an array for each input"),
        ({"x": np.zeros(3), "y": np.zeros(4)}, "N samples"),
        ({"x": np.zeros((4, 3), "f"), "y": np.zeros(4)}, "float32"),
        ({"x": np.zeros((4, 3)), "y": np.zeros(5)}, "differ"),
        ({"x": np.zeros((1, 3)), "y": np.zeros(1)}, "at least 2"),
    ],
)
def test_a_bad_calibration_file_is_refused(arrays, complaint, tmp_path):
    np.savez(path := tmp_path / "samples.npz", **arrays)
    with pytest.raises(BadInputError, match=complaint):
        split(path, [Port("x", (3,), "float64"), Port("y", (), "float64")])


def test_accuracy_is_the_worst_outputs_error_pooled_over_samples():
    ids, scores = np.array([1]), np.array([[3.0, 4.0]])
    expected = [[ids, np.ones(2), scores]] * 2
    found = [[ids + 1, np.ones(2), scores], [ids, np.ones(2), scores[:, ::-1]]]
    accuracy = accuracy_of(expected, found)
    assert accuracy.relative_error == pytest.approx(math.sqrt(2 / 50))
    assert (accuracy.samples, accuracy.top1_agreement) == (2, 0.5)


@pytest.mark.parametrize(
    ("want", "got", "error"),
    [
        ([1, 2], [1, np.nan], math.inf),
        ([1, 2], [1], math.inf),
        ([0, 0], [0, 1], math.inf),
        ([0, 0], [0, 0], 0),
        ([1, -np.inf], [1, -np.inf], 0),
    ],
)
def test_accuracy_of_special_values(want, got, error):
    accuracy = accuracy_of([[np.array(want, "f")]], [[np.array(got, "f")]])
    assert (accuracy.relative_error, accuracy.top1_agreement) == (error, None)


def test_the_margin_grows_with_the_spread_between_samples():
    even, uneven = (np.array([[[e, 100.0]] for e in each]) for each in ([1, 1, 1], [0, 0, 3]))
    assert error_of(even) == error_of(uneven) == error_of(even, 2) < error_of(uneven, 2)

"""What stays ONNX, and that the model around its regions is the source."""

import hashlib

import numpy as np
import onnx
import onnxruntime
import pytest

from support import models, partitioned
from support.partitioned import RECURRENT, RECURRENT_WEIGHTS, delivered, drop_in, ints, operators_in
from trimfleet.compiler.check.reference import MismatchError
from trimfleet.compiler.check.samples import sample_inputs
from trimfleet.compiler.partition import screening
from trimfleet.compiler.partition.source_graph import SourceGraph
from trimfleet.core.errors import BadInputError
from trimfleet.core.model import EVERY_NODE, LeftOut
from trimfleet.runtime import load

SQUARE = {"w1": (32, 32), "w2": (32, 32)}


def around(middle, inputs="", outputs=""):
    """`middle` makes `c` of `b`, which are both 32 by 32."""
    return f"""g (float[32,32] x{inputs}) => (float[32,32] y{outputs}) {{
        a = MatMul(x, w1)  b = Relu(a)  {middle}  d = MatMul(c, w2)  y = Add(d, b) }}"""


def case(text, operators, reason, *domains, sweep=True, **weights):
    made = partitioned.model(text, *domains, **weights)
    return pytest.param(made, operators, reason, marks=[pytest.mark.sweep] * sweep)


LOOP = """c = Loop(times, , b) <body = step (int64 i, bool go, float[?,?] s) => (bool on, float[?,?] t) {
    on = Identity(go)  u = Add(s, a)  t = Tanh(u) }>"""
LEAK = """<domain: "local", opset_import: ["": 18]>
Leak <slope: float = 0.5> (i) => (o) { o = LeakyRelu <alpha: float = @slope> (i) }"""
CASES = {
    "a recurrent layer": case(
        RECURRENT, ["Region1", "LSTM", "Region2"], screening.UNSUPPORTED, sweep=False, **RECURRENT_WEIGHTS
    ),
    "a loop that reads an outer value": case(
        around(LOOP), ["Region1", "Loop", "Region2"], screening.UNSUPPORTED, times=np.int64(3), **SQUARE
    ),
    "an operator of Microsoft's": case(
        around("e = Add(b, eye)  c = com.microsoft.Inverse(e)"),
        ["Region1", "Inverse", "Region2"],
        screening.UNSUPPORTED,
        "com.microsoft",
        eye=40 * np.eye(32, dtype="f4"),
        **SQUARE,
    ),
    "sizes that depend on the data, and are fixed again": case(
        around("n = NonZero(b)  f = Cast <to=1> (n)  m = ReduceMean(f)  c = Div(b, m)"),
        ["Region1", "NonZero", "Cast", "ReduceMean", "Region2"],
        screening.VARIES,
        **SQUARE,
    ),
    "strings": case(
        around("t = Cast <to=8> (b)  c = Cast <to=1> (t)"),
        ["Region1", "Cast", "Cast", "Region2"],
        screening.NOT_NUMBERS,
        **SQUARE,
    ),
    "strings in and out": case(
        around("f = Cast <to=1> (words)  c = Add(b, f)  same = Identity(words)", ", string[32] words", ", string[32] same"),
        ["Cast", "Identity", "Region1"],
        screening.NOT_NUMBERS,
        **SQUARE,
    ),
    "a sequence as an output": case(
        around("c = Neg(b)  both = SequenceConstruct(b, c)", outputs=", seq(float[32,32]) both"),
        ["Region1", "SequenceConstruct"],
        screening.NOT_NUMBERS,
        **SQUARE,
    ),
    "a shape that is measured in one region and used in the next": case(
        around("s = Shape(a)  l = Unsqueeze(b, one)  h = RNN <hidden_size = 32> (l, w, w)  c = Reshape(h, s)"),
        ["Region1", "RNN", "Region2"],
        screening.UNSUPPORTED,
        one=ints(1),
        w=(1, 32, 32),
        **SQUARE,
    ),
    "a sequence of one part": case(
        around("s = SplitToSequence(b, all)  c = SequenceAt(s, first)  i = Det(x)", outputs=", float i"),
        ["Det", "Region1", "SplitToSequence", "SequenceAt", "Region2"],
        screening.NOT_NUMBERS,
        all=np.int64(32),
        first=np.int64(0),
        **SQUARE,
    ),
    "a constant of strings": case(
        around("i = ArgMax(b)  w = Gather(words, i)  f = Cast <to=1> (w)  c = Add(b, f)"),
        ["Region1", "Gather", "Cast", "Region2"],
        screening.NOT_NUMBERS,
        words=np.array(["1.5"] * 32, object),
        **SQUARE,
    ),
    "a function whose attribute has a default": case(
        around("l = local.Leak(a)  e = Det(x)  s = Sign(e)  c = Mul(l, s)") + LEAK,
        ["Det", "Region1"],
        screening.UNSUPPORTED,
        "local",
        sweep=False,
        **SQUARE,
    ),
    "a path around the node that stays, from the input": case(
        around("e = Det(x)  s = Sign(e)  c = Mul(b, s)"), ["Det", "Region1"], screening.UNSUPPORTED, **SQUARE
    ),
}  # fmt: skip


def assert_same(got, want):
    if isinstance(want, list):
        assert len(got) == len(want)
        for each in zip(got, want, strict=True):
            assert_same(*each)
    elif want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, 1e-3, 1e-4, strict=True)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def assert_like_the_source(folder, lowered):
    theirs, ours = onnxruntime.InferenceSession(folder / "m.onnx"), drop_in(folder / "out")
    for ports in ("get_inputs", "get_outputs"):
        assert list(map(str, getattr(ours, ports)())) == list(map(str, getattr(theirs, ports)()))
    for positive in (False, True):
        feed = sample_inputs(lowered.inputs, positive=positive)
        assert_same(ours.run(None, feed), theirs.run(None, feed))
        assert_same(load(folder / "out").run(feed), theirs.run(None, feed))


@pytest.mark.parametrize(("source", "operators", "reason"), CASES.values(), ids=CASES)
def test_the_rest_is_cut_into_regions(source, operators, reason, tmp_path):
    lowered = delivered(source, tmp_path)
    assert operators_in(tmp_path / "out") == operators
    assert reason in lowered.partition.left
    assert_like_the_source(tmp_path, lowered)


def test_a_region_that_went_back_has_its_own_nodes_and_the_metadata_stays(tmp_path):
    source = partitioned.model(RECURRENT, **RECURRENT_WEIGHTS)
    onnx.helper.set_model_props(source, {"labels": "noun, verb"})
    lowered = delivered(source, tmp_path, kept=["Region2"])
    assert operators_in(tmp_path / "out") == ["MatMul", "Relu", "LSTM", "Region2"]
    stored = onnx.load(tmp_path / "out/model.onnx", load_external_data=False).graph.initializer
    assert {each.name for each in stored} == {"w1", "w", "r", "trimfleet.weights"}
    assert drop_in(tmp_path / "out").get_modelmeta().custom_metadata_map == {"labels": "noun, verb"}
    assert_like_the_source(tmp_path, lowered)


def test_each_region_of_a_random_model_has_a_check_that_can_fail(tmp_path):
    source = partitioned.model(around("n = RandomNormalLike(b)  c = Add(b, n)"), **SQUARE)
    lowered = delivered(source, tmp_path)
    assert not lowered.partition.steady and screening.RANDOM in lowered.partition.left
    graph = SourceGraph(tmp_path / "m.onnx", tmp_path / "lowered", lowered.inputs)
    assert len(lowered.regions) == 2
    for region in lowered.regions:
        own = onnxruntime.InferenceSession(
            graph.region(region, lowered.partition.sizes).SerializeToString()
        )
        check = graph.check(region, lowered.partition.sizes)
        assert check.every_sample(lambda feed, own=own: own.run(None, feed)) < 1e-5
        with pytest.raises(MismatchError):
            check.first_sample(lambda feed, own=own: [x + 0.1 for x in own.run(None, feed)])
    feed, model = sample_inputs(lowered.inputs, positive=False), load(tmp_path / "out")
    assert not np.array_equal(model.run(feed), model.run(feed))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("wrong", "operators"),
    [
        (["e (Sin)"], ["Region1", "Sin", "Region2"]),
        (["e (Sin)", "f (Sin)"], ["Region1", "Sin", "Sin", "Sin", "Region2"]),
        ([EVERY_NODE], ["MatMul", "Relu", "Sin", "Sin", "Sin", "MatMul", "Add"]),
    ],
)
def test_wrong_nodes_stay_and_leave_no_whole_entry(wrong, operators, tmp_path):
    source = partitioned.model(around("e = Sin(b)  f = Sin(e)  c = Sin(f)"), **SQUARE)
    lowered = delivered(source, tmp_path, LeftOut(wrong_nodes=tuple(wrong)))
    assert (operators_in(tmp_path / "out"), lowered.whole) == (operators, None)
    assert_like_the_source(tmp_path, lowered)


def test_a_slow_operator_goes_back_and_the_whole_entry_shares_the_regions_weights(tmp_path):
    source = partitioned.model(around("c = CumSum(b, axis)"), axis=np.int64(1), **SQUARE)
    lowered = delivered(source, tmp_path, LeftOut(slow_operators=("cumsum",)))
    assert operators_in(tmp_path / "out") == ["Region1", "CumSum", "Region2"]
    assert np.load(tmp_path / "out/weights.npz")["weights"].size == 2 * 4 * 32 * 32
    assert_like_the_source(tmp_path, lowered)
    feed = sample_inputs(lowered.inputs, positive=False)
    inside, alone = load(tmp_path / "out"), load(tmp_path / "out", onnx_runtime=False)
    assert_same(alone.run(feed), inside.run(feed))
    assert "cumsum" in dict(alone.timed_calls(feed)) and "cumsum" not in dict(
        inside.timed_calls(feed)
    )


@pytest.mark.sweep
def test_a_quantised_product_is_compiled_in_a_model_that_is_cut(tmp_path):
    middle = """q, s, z = DynamicQuantizeLinear(b)  i = MatMulInteger(q, k, z)
        f = Cast <to=1> (i)  m = Mul(f, s)  axis = Constant <value_int = 1> ()  c = CumSum(m, axis)"""
    source = partitioned.model(around(middle), k=np.eye(32, dtype="i1"), **SQUARE)
    lowered = delivered(source, tmp_path, LeftOut(slow_operators=("cumsum",)))
    assert lowered.partition.left == {screening.SLOW: {"CumSum": 1}}
    assert any(call.multiplies_integers for call in lowered.regions[0].calls)
    assert lowered.regions[0].plan.checkpoints


def test_external_weights_of_nodes_that_stay_move_into_the_weights_file(tmp_path):
    source = partitioned.model(RECURRENT, **RECURRENT_WEIGHTS)
    want = onnxruntime.InferenceSession(source.SerializeToString())
    for tensor in source.graph.initializer:
        blob = tmp_path / hashlib.sha256(tensor.raw_data).hexdigest()
        blob.write_bytes(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, blob.name)
        tensor.ClearField("raw_data")
    (tmp_path / "m.onnx").write_bytes(source.SerializeToString())
    feed = sample_inputs(delivered(None, tmp_path).inputs, positive=False)
    out = (tmp_path / "out").rename(tmp_path / "lowered" / "moved")
    assert (out / "model.onnx").stat().st_size < 2000
    assert_same(drop_in(out).run(None, feed), want.run(None, feed))


@pytest.mark.sweep
def test_weights_of_four_bits_stay(tmp_path):
    text = around("w = DequantizeLinear(q, scale)  c = MatMul(b, w)")
    source = models.model(text, 21, scale=np.float32(0.1), **SQUARE)
    values = np.arange(1024) % 15 - 7
    source.graph.initializer.append(
        onnx.helper.make_tensor("q", onnx.TensorProto.INT4, (32, 32), values)
    )
    lowered = delivered(source, tmp_path)
    assert lowered.partition.left == {
        screening.NOT_NUMBERS: {"DequantizeLinear": 1},
        screening.QUANTISED: {"MatMul": 1},
    }


@pytest.mark.sweep
def test_a_model_of_an_old_opset_is_partitioned_too(tmp_path):
    source = models.model(around("n = RandomNormalLike(b)  c = Sum(b, n)"), 6, **SQUARE)
    delivered(source, tmp_path)
    assert operators_in(tmp_path / "out") == ["Region1", "RandomNormalLike", "Region2"]


@pytest.mark.sweep
@pytest.mark.parametrize("middle", ["c = Neg(b)", "e = Det(x)  c = Mul(b, e)"])
def test_denotations_stay(middle, tmp_path):
    source = partitioned.model(around(middle), **SQUARE)
    for value in (*source.graph.input, *source.graph.output):
        value.type.denotation, value.type.tensor_type.shape.dim[0].denotation = "TEXT", "DATA_BATCH"
    delivered(source, tmp_path)
    ours = onnx.load(tmp_path / "out/model.onnx", load_external_data=False).graph
    assert (ours.input, ours.output) == (source.graph.input, source.graph.output)


@pytest.mark.sweep
def test_a_model_that_is_tuned_already_says_so(tmp_path):
    delivered(partitioned.model(RECURRENT, **RECURRENT_WEIGHTS), tmp_path)
    (again := tmp_path / "again").mkdir()
    with pytest.raises(BadInputError, match="tuned already"):
        delivered(onnx.load(tmp_path / "out/model.onnx"), again)


def test_an_operator_that_nobody_has_is_still_refused_by_name(tmp_path):
    source = partitioned.model(around("e = Det(b)  c = example.Mystery(e)"), "example", **SQUARE)
    with pytest.raises(BadInputError, match="unsupported operators: example.Mystery. "):
        delivered(source, tmp_path)

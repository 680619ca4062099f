"""A valid model matches its reference, or is refused before tuning with the reason."""

import hashlib

import numpy as np
import onnx
import onnxruntime
import pytest

from support import models
from support.cases import assert_like_onnx_runtime, ints
from support.judged import checked, floats, saved
from support.kernels import TARGET, build_model
from trimfleet.compiler.check.runtimes import session_to_time
from trimfleet.compiler.graph import source, weights
from trimfleet.compiler.lowered import Lowered
from trimfleet.compiler.lowering import lower
from trimfleet.core.errors import BadInputError
from trimfleet.core.model import InputShape

NEWEST = onnx.defs.onnx_opset_version()


IMAGE = "float[1,2,5,7] x"
MODELS = {
    "opset 7": (IMAGE, 7, [
        "a = Upsample <scales=[1.0,1.0,2.0,1.5]> (x)",
        "b = Slice <starts=[-3], ends=[100], axes=[3]> (x)",
    ], {}),
    "opset 9": ("float[2,3,4] x", 9, [
        "a = ReduceMean <axes=[1]> (x)",
        'b = Pad <pads=[0,1,-1,0,0,2], value=2.0> (x)',
        "c = Clip <min=-0.5> (x)",
    ], {}),
    "opset 10": (IMAGE, 10, [
        'a = Resize <mode="linear"> (x, up)', "b = Resize(x, up)", "c = Resize(x, down)",
    ], {"up": floats(1, 1, 2, 2), "down": floats(1, 1, 0.6, 0.6)}),
    "opset 11": ("float[2,3,4] x", 11, [
        "a = Softmax(x)", "b = ReduceSum <axes=[-1], keepdims=0> (x)",
    ], {}),
    "axes as an input": ("float[2,3,4] x", 18, [
        "a = ReduceMean(x, one)", "b = ReduceSum <noop_with_empty_axes=1> (x)",
    ], {"one": ints(1)}),
    "resize": (IMAGE, 19, [
        "a = Resize(x, , odd)",
        'b = Resize <mode="linear"> (x, , odd)',
        'c = Resize <mode="cubic", exclude_outside=1> (x, , odd)',
        'd = Resize <mode="linear", antialias=1, axes=[3,2]> (x, , , sizes)',
        'e = Resize <axes=[2,3], keep_aspect_ratio_policy="not_larger"> (x, , , sizes)',
        'f = Resize <coordinate_transformation_mode="asymmetric", nearest_mode="floor"> (x, , by)',
    ], {"odd": floats(1, 1, 1.5, 0.6), "by": floats(1, 1, 3, 7), "sizes": ints(3, 4)}),
    "pad": ("float[2,3,4] x, float v", 19, [
        "a = Pad(x, pads, , last)",
        'b = Pad <mode="wrap"> (x, pads, , last)',
        'c = Pad <mode="wrap"> (x, wide, , last)',
        "d = Pad(x, crop, v, last)",
    ], {"pads": ints(1, 2), "wide": ints(6, 9), "crop": ints(-1, 2), "last": ints(-1)}),
    "windows": (IMAGE, 19, [
        "a = AveragePool <kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1> (x)",
        "b = AveragePool <kernel_shape=[2,2], dilations=[2,2]> (x)",
        'c = MaxPool <kernel_shape=[2,2], strides=[2,2], auto_pad="SAME_LOWER"> (x)',
        "d = ConvTranspose <strides=[2,2], output_shape=[10,14]> (x, w)",
    ], {"w": (2, 1, 3, 3)}),
    "normalisations": ("float[2,4,3] x", 21, [
        "a, mean, inverse = LayerNormalization <axis=1> (x, row)",
        "b = InstanceNormalization(x, s, t)",
        "c = LpNormalization(x)",
    ], {"row": (3,), "s": (4,), "t": (4,)}),
    "integers and booleans": ("int64[6] i, bool[6] m, float[6] x", 20, [
        "a = OneHot(i, depth, values)", "b = Pow(x, i)", "c = ReduceMax(m)",
    ], {"depth": np.int64(30), "values": floats(-1, 2)}),
}  # fmt: skip


@pytest.mark.parametrize("name", MODELS)
def test_operators_match_onnx_runtime(name, tmp_path):
    inputs, opset, lines, constants = MODELS[name]
    path = saved(tmp_path, inputs, lines, opset, **constants)
    assert_like_onnx_runtime(build_model(path, tmp_path)[1], path)


def test_values_that_generated_inputs_never_have(tmp_path):
    lines = [
        "tail = Slice(x, start, end)",
        "row = Gather(x, start)",
        "high = IsInf <detect_negative=0> (x)",
        'shifted = BitShift <direction="LEFT"> (n, n)',
        "rest = Mod <fmod=1> (three, x)",
    ]
    inputs = "float[4] x, int64[1] start, uint32[3] n"
    _, model = build_model(saved(tmp_path, inputs, lines, end=ints(99), three=floats(3)), tmp_path)
    feed = {"x": floats(2, -np.inf, np.inf, -2), "start": ints(-3), "n": np.uint32([2, 32, 33])}
    assert [each.tolist() for each in model.run(feed)] == [
        [-np.inf, np.inf, -2],
        [-np.inf],
        [False, False, True, False],
        [8, 0, 0],
        [1, 3, 3, 1],
    ]


def test_log_softmax_keeps_the_logarithm_of_a_near_certain_class(tmp_path):
    lowered, model = build_model(saved(tmp_path, "float[3,3] x", ["y = LogSoftmax(x)"]), tmp_path)
    x = np.float64([[0, -17, -30], [2, 2, 1], [0, -np.inf, -15]])
    want = x - np.log(np.exp(x).sum(axis=1, keepdims=True))
    np.testing.assert_allclose(model.run({"x": np.float32(x)})[0], want, rtol=1e-5)
    assert lowered.plain_operators == ()


def test_definitions_become_kernels(tmp_path):
    text = """g (float[1,2,4,8] x) => (float[1,2,4,8] y) {
        n = RMSNormalization(x, scale)  a = Attention <is_causal=1> (n, x, x)  y = Celu(a) }"""
    path = models.save(tmp_path / "m.onnx", text, 23, scale=(8,))
    lowered, model = build_model(path, tmp_path)
    assert_like_onnx_runtime(model, path)
    kinds = [workload.kind for workload in lowered.calls]
    assert (kinds[:2], lowered.plain_operators) == (["normalize", "attention"], ())


@pytest.mark.parametrize("opset", [20, NEWEST])
def test_local_functions_shape_arithmetic_and_listed_initialisers(opset, tmp_path):
    header = f'opset_import: ["" : {opset}, "own" : 1]'
    model = onnx.parser.parse_model(f"""<ir_version: 9, {header}>
        g (float[n,2,3] x, int64[1] rest) => (float[n,6] y) <int64[1] rest = {{-1}}> {{
            batch = Shape <end=1> (x)  shape = Concat <axis=0> (batch, rest)
            flat = Reshape(x, shape)  y = own.Leak <slope=0.5> (flat) }}
        <domain: "own", {header}> Leak <slope> (a) => (b) {{
            b = LeakyRelu <alpha: float = @slope> (a) }}""")
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(BadInputError, match="--shape x=1x2x3"):
        lower(tmp_path / "m.onnx", (), TARGET, tmp_path)
    lowered, built, sample = checked(
        tmp_path / "m.onnx", tmp_path, shapes=[InputShape("x", (4, 2, 3))]
    )
    x = sample.feed["x"].reshape(4, 6)
    np.testing.assert_array_equal(built.run(sample.feed)[0], np.where(x < 0, x / 2, x))
    assert ([port.name for port in lowered.inputs], lowered.plain_operators) == (["x"], ())


def test_an_opset_before_7_is_upgraded_unless_it_broadcasts_by_an_axis(tmp_path):
    text = "g (float[3,3] x) => (float[3,3] y) { y = Add <broadcast=1> (x, b) }"
    path = models.save(tmp_path / "m.onnx", text, 6, b=floats(1, 2, 3))
    _, model, sample = checked(path, tmp_path)
    np.testing.assert_array_equal(model.run(sample.feed)[0], sample.feed["x"] + floats(1, 2, 3))
    assert session_to_time(path, 1) is None
    models.save(path, text.replace("=1", "=1, axis=0"), 6, b=floats(1, 2, 3))
    with pytest.raises(BadInputError, match="Add that broadcasts"):
        lower(path, (), TARGET, tmp_path)


def test_the_guard_after_a_softmax_fuses_with_it(tmp_path):
    text = """g (float[2,2] x) => (float[2,2] y) {
        p = Softmax(x)  bad = IsNaN(p)  y = Where(bad, zero, p) }"""
    path = models.save(tmp_path / "m.onnx", text, zero=np.float32(0))
    lowered, model = build_model(path, tmp_path)
    (got,) = model.run({"x": np.float32([[-np.inf, -np.inf], [3, 3]])})
    np.testing.assert_allclose(got, [[0, 0], [0.5, 0.5]], 1e-6)
    assert ([each.kind for each in lowered.calls], lowered.plain_operators) == (["softmax"], ())


def test_onnx_reference_checks_what_onnx_runtime_has_no_kernel_for(tmp_path):
    path = saved(tmp_path, "int16[5] a, int16[5] b", ["y = Max(a, b)"])
    assert checked(path, tmp_path)[2].reference == "onnx.reference"


def test_a_float16_model_runs_in_kernels(tmp_path):
    text = """g (float16[4,8] x) => (float16[4,8] y, float[4,8] z) {
        a = MatMul(x, w)  b = Add(a, x)  y = Softmax(b)  z = Cast <to=1> (b) }"""
    w = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float16)
    lowered, *_ = checked(models.save(tmp_path / "m.onnx", text, w=w), tmp_path)
    assert [workload.kind for workload in lowered.calls] == ["matmul", "softmax"]
    assert [port.dtype for port in lowered.outputs] == ["float16", "float32"]


def test_one_message_lists_all_that_is_unsupported(tmp_path):
    lines = [
        "a = LSTM <hidden_size=1> (x, w, w)",
        "b = RandomNormalLike(x)",
        "c = pkg.torch.Mystery(x)",
        "d, at = MaxPool <kernel_shape=[1]> (x)",
        """e = Loop(count, , x) <body = step (int64 i, bool go, float[1,1,1] v)
            => (bool on, float[1,1,1] u) { on = Identity(go)  u = Bernoulli(v) }>""",
    ]
    path = saved(tmp_path, "float[1,1,1] x", lines, w=(1, 4, 1), count=np.int64(2))
    listed = "Bernoulli, LSTM, Loop, MaxPool with its Indices output, RandomNormalLike, pkg.torch."
    with pytest.raises(BadInputError, match=f"unsupported operators: {listed}"):
        lower(path, (), TARGET, tmp_path)


@pytest.mark.parametrize(
    ("inputs", "line", "said"),
    [
        ("float[4] x", "y = Dropout(x, half, yes)", "Dropout in training mode"),
        ("float[4] x, int64[2] p", "y = Pad(x, p)", "Pad with run-time pads"),
        ("bfloat16[4] x", "y = Identity(x)", "'x' has the type bfloat16"),
    ],
)
def test_what_cannot_be_imported_is_named(inputs, line, said, tmp_path):
    path = saved(tmp_path, inputs, [line], half=np.float32(0.5), yes=np.True_)
    with pytest.raises(BadInputError, match=said):
        lower(path, (), TARGET, tmp_path)


@pytest.mark.parametrize("opset", [20, NEWEST])
def test_external_weights_stay_outside_the_model(opset, tmp_path):
    text = "g (float[2,256] x) => (float[2,128] y) { a = MatMul(x, w)  y = Relu(a) }"
    made = models.model(text, opset, w=(256, 128))
    (tensor,) = made.graph.initializer
    w, digest = onnx.numpy_helper.to_array(tensor), hashlib.sha256(tensor.raw_data).hexdigest()
    (tmp_path / digest).write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, digest)
    tensor.ClearField("raw_data")
    (tmp_path / "m.onnx").write_bytes(made.SerializeToString())
    (tmp_path / "scratch").mkdir()
    simpler, _ = source.simplified(made, tmp_path, tmp_path / "scratch") or (made, None)
    assert len(weights.external(simpler)) == 1
    _, model, sample = checked(tmp_path / "m.onnx", tmp_path)
    want = np.maximum(sample.feed["x"] @ w, 0)
    np.testing.assert_allclose(model.run(sample.feed)[0], want, atol=1e-4)


def test_the_users_sample_is_what_is_checked(tmp_path):
    path = saved(tmp_path, "int32[3] ids", ["y = Gather(table, ids)"], table=(50, 2))
    ids = np.int32([49, 7, -1])
    np.savez(tmp_path / "given.npz", ids=ids)
    *_, sample = checked(path, tmp_path, sample=tmp_path / "given.npz")
    np.testing.assert_array_equal(sample.feed["ids"], ids, strict=True)
    want = onnxruntime.InferenceSession(str(path)).run(None, {"ids": ids})
    np.testing.assert_array_equal(sample.expected[0][1], want[0])


def test_exposed_outputs_are_named_after_the_nodes_in_order(tmp_path):
    text = "g (float[4] x) => (float[4] y) { b = Exp(x)  a = Neg(b)  y = Add(a, x) }"
    checked(models.save(tmp_path / "m.onnx", text), tmp_path, exposed=True)
    names = [port.name for port in Lowered.read(tmp_path / "lowered").outputs]
    assert names == ["b (Exp)", "a (Neg)", "y (Add)"]


INF = np.inf
EDGES = {
    "extreme rows": (
        "float[2,4] x, uint8[2,4] u",
        [
            "a = ArgMax <axis=1> (x)",
            "b = ArgMax <axis=1, select_last_index=1> (u)",
            "c = ArgMin <axis=1, keepdims=0> (u)",
            "d = Hardmax(x)",
            "e = ReduceLogSumExp(x, one)",
            "f = ThresholdedRelu(x)",
        ],
        {"x": floats([-INF] * 4, [1, 200, 200, -INF]), "u": np.uint8([[0] * 4, [255] * 4])},
    ),
    "integers": (
        "int32[4] i",
        ["a = ReduceMean(i)", "b = ReduceL2(i)", "c = Div(i, i)"],
        {"i": np.int32([-7, 7, -8, 2])},
    ),
    "nothing selected": (
        "float[4] x",
        ["a = Greater(x, zero)", "b = Compress(x, a)", "c = ReduceSum(b)", "d = ReduceProd(b)"],
        {"x": floats(-1, -2, -3, -4)},
    ),
    "a branch that is not taken": (
        "float[1] x, int64[1] n, int64[1] i",
        [
            "c = Equal(n, one)",
            """y, z = If(c) <then_branch = t() => (int64[1] p, float[1] q) {
                p = Div(i, n)
                m = Sub(one, n)  at = Mul(m, far)  q = GatherElements(x, at)
            }, else_branch = e() => (int64[1] r, float[1] s) { r = Neg(i)  s = Neg(x) }>""",
        ],
        {"x": floats(3), "n": ints(0), "i": ints(9)},
    ),
    "scores that are not positive": (
        "float[1,4,4] boxes, float[1,2,4] scores",
        ["y = NonMaxSuppression(boxes, scores, every, half)"],
        {
            "boxes": floats([[0, 0, 1, 1], [0, 0, 1, 1.1], [5, 5, 6, 6], [8, 8, 9, 9]]),
            "scores": floats([[-1, -2, 0.7, -3], [0, 0, 0, 0]]),
        },
    ),
}


@pytest.mark.parametrize("name", EDGES)
def test_values_that_a_seeded_sample_never_has(name, tmp_path):
    inputs, lines, feed = EDGES[name]
    constants = {"one": ints(1), "far": ints(2**36), "every": ints(2**63 - 1)}
    path = saved(tmp_path, inputs, lines, zero=floats(0), half=floats(0.5), **constants)
    np.savez(tmp_path / "given.npz", **feed)
    checked(path, tmp_path, sample=tmp_path / "given.npz")

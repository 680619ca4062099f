"""ONNX Runtime's own operators, against its CPU provider."""
# ruff: noqa: E501

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from support import models
from support.kernels import TARGET, build_model
from trimfleet.compiler.check.float64 import Float64Model
from trimfleet.compiler.check.structured import table_sizes
from trimfleet.compiler.graph import source
from trimfleet.compiler.graph.importer import Importing
from trimfleet.compiler.graph.support import require_supported
from trimfleet.compiler.lowering import Lowered, lower
from trimfleet.core.errors import BadInputError

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


# Padded, with holes and other values than one, and with nothing left.
MASK = ints([1, 1, 1, 0, 0], [0, 2, -1, 0, 1], [0, 0, 0, 0, 0])
VALUES = {
    "x": floats(3, 5, 8), "skip": floats(3, 5, 8), "one_skip": floats(5, 8), "two": floats(3, 2, 8),
    "k": floats(3, 5, 8), "v": floats(3, 5, 12), "k4": floats(3, 2, 5, 4), "v4": floats(3, 2, 5, 4),
    "mask": MASK, "cube": RANDOM.integers(0, 2, (3, 5, 5), np.int32), "column": ints([0], [1], [0]),
    "lengths": ints(3, 9, 0), "spans": ints(4, 5, 1, 1, 0, 3),
    "totals": ints(3, 5, 1, 0, 5, 10, 15, 0, 3, 8, 9),
    "offsets": floats(3, 2, 5, 5), "by_head": floats(1, 2, 5, 5), "past": floats(2, 3, 2, 1, 4),
    "ids": RANDOM.integers(0, 30, (3, 5), np.int32), "kinds": RANDOM.integers(0, 2, (3, 5), np.int32),
    "places": ints([6, 0, 2, 2, 1]),
    "a": floats(4, 8), "vector": floats(8), "p": floats(2, 3, 4, 2), "q": floats(2, 3, 4, 2),
    "image": floats(1, 3, 6, 6), "z": floats(1, 4, 3, 3), "grid": floats(1, 2, 2, 2),
    "short": np.int16([[300, -2], [7, 1000]]), "half": floats(3, 5, 8).astype(np.float16),
}  # fmt: skip
WEIGHTS = {
    "w": (8, 24), "b": (24,), "uneven": (8, 28), "uneven_b": (28,), "square": (8, 8),
    "gamma": (8,), "beta": (8,), "shift": (8,), "words": (30, 8), "positions": (7, 8), "segments": (2, 8),
    "filters": (4, 3, 3, 3), "filters_b": (4,), "step": np.float32(0.01), "zero": np.int16(3),
    "fixed_mask": MASK, "fixed_ids": ints([6, 0, 2, 2, 1]) // 4,
    "pads": np.int64([0, 1, 2, 0]), "picks": np.int64([[1], [3]]), "gamma16": np.ones(8, np.float16),
}  # fmt: skip


def saved(folder, body):
    """A model with the feed for it. `ms.` is the domain, and a result named y... is an output."""
    made = models.model(f"g () => () {{ {body.replace('ms.', 'com.microsoft.')} }}", 17)
    used = {name for node in made.graph.node for name in node.input}
    weights = {name: weight for name, weight in WEIGHTS.items() if name in used}
    made.graph.initializer.extend(models.model("g () => () {}", **weights).graph.initializer)
    made.opset_import.add(domain="com.microsoft", version=1)
    feed = {name: x for name, x in VALUES.items() if name in used}
    for name, x in feed.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        made.graph.input.append(onnx.helper.make_tensor_value_info(name, element, x.shape))
    results = (name for node in made.graph.node for name in node.output)
    made.graph.output.extend(onnx.ValueInfoProto(name=n) for n in results if n.startswith("y"))
    onnx.save(made, folder / "model.onnx")
    return folder / "model.onnx", feed


def assert_right(folder, body, **options):
    assert_file_right(*saved(folder, body), **options)


def assert_file_right(path, feed, *, plain=False, tolerance=2e-4):
    folder = path.parent
    np.savez(folder / "sample.npz", **feed)
    lowered, built = build_model(path, folder, sample=folder / "sample.npz")
    wanted = source.cpu_session(str(path), folder).run(None, feed)
    for got, want in zip(built.run(feed), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)
    lowered.check(path, folder / "lowered").every_sample(built.run)
    assert plain or lowered.plain_operators == ()


def kinds_of(folder, body):
    folder.mkdir()
    lower(saved(folder, body)[0], (), TARGET, folder)
    return Counter(call.kind for call in Lowered.read(folder).calls)


def test_an_optimised_encoder_is_right(tmp_path):
    body = """e, y1 = ms.EmbedLayerNormalization(ids, kinds, words, positions, segments, gamma, beta, mask)
        t = ms.Attention <num_heads=2> (e, w, b, mask)  m = MatMul(t, square)
        n, "", "", y2 = ms.SkipLayerNormalization(e, m, gamma, beta, shift)  y = ms.BiasGelu(n, shift)"""
    assert_right(tmp_path, body)


def test_biases_sums_and_activations_fuse_into_products(tmp_path):
    body = """m = MatMul(x, square)  g = ms.BiasGelu(m, shift)  n = MatMul(g, square)
        f = ms.FastGelu(n, shift)  o = ms.FusedMatMul <alpha=0.5, transB=1> (f, square)
        y = ms.SkipLayerNormalization(x, o, gamma, beta, shift)"""
    assert kinds_of(tmp_path / "fused", body) == {"matmul": 3, "normalize": 1}


def test_layers_share_the_work_on_their_mask(tmp_path):
    layer = "{} = ms.Attention <num_heads=2> ({}, w, b, mask) "
    one = kinds_of(tmp_path / "one", layer.format("y", "x"))
    two = kinds_of(tmp_path / "two", layer.format("t", "x") + layer.format("y", "t"))
    assert two - one == {"matmul": 1, "attention": 1}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y, y1 = ms.Attention <num_heads=2> (x, w, b, , past)", "Attention with past state"),
        ("y, y1 = ms.Attention <num_heads=2> (x, w, b)", "more than its first output"),
        ("y = ms.Attention <num_heads=2, do_rotary=1> (x, w, b)", "rotary"),
        ("y = ms.Attention <num_heads=2> (x, w, b, places)", r"mask of shape \[\d"),
        ("y = ms.MultiHeadAttention <num_heads=2> (x, k, v, , , , k4, v4)", "past state"),
        ("y = ms.MultiHeadAttention <num_heads=2> (past)", "packed inputs"),
        ('y = ms.FusedGemm <activation="ScaledTanh"> (a, square)', "the activation ScaledTanh"),
        ("y, y1, y2 = ms.Unique(vector)", "com.microsoft.Unique"),
    ],
)  # fmt: skip
def test_other_forms_are_refused(tmp_path, body, reason):
    model = onnx.load(saved(tmp_path, body)[0])
    importing = Importing(model, source.fix_shapes(model, ()), ())
    with pytest.raises(BadInputError, match=reason):
        require_supported(model) or importing.whole(())


def test_the_check_knows_an_embeddings_ids(tmp_path):
    body = """c = Cast <to=6> (ids)
        y, y1 = ms.EmbedLayerNormalization(c, kinds, words, positions, segments, gamma, beta, mask, places)"""
    graph = onnx.load(saved(tmp_path, body)[0]).graph
    assert table_sizes(graph) == {"ids": 30, "kinds": 2, "places": 7}


def test_float64_normalises_a_sum_with_a_large_mean(tmp_path):
    body = 'y, "", "", y1 = ms.SkipLayerNormalization(x, skip, gamma, beta, shift)'
    path, feed = saved(tmp_path, body)
    wanted = source.cpu_session(str(path), tmp_path).run(None, feed)
    shifted = feed | {"x": feed["x"].astype(np.float64) + 1e8}
    normal, total = Float64Model(onnx.load(path), tmp_path).run(shifted)
    np.testing.assert_allclose(normal, wanted[0], atol=1e-5)
    np.testing.assert_allclose(total - 1e8, wanted[1], atol=1e-5)


def each(template, *parts):
    return " ".join(f"y{n} = {template.replace('@', part)}" for n, part in enumerate(parts))


MASKS = ("mask", "cube", "lengths", "totals")
CONV = "kernel_shape=[3,3], strides=[2,2]"
FORMS = {
    "attention's masks": each("ms.Attention <num_heads=2> (x, w, b, @)", *MASKS, "spans", "column"),
    "a mild filter": each("ms.Attention <num_heads=2, mask_filter_value=-1.0> (x, w, b, @)", *MASKS, "spans"),
    "the lowest filter": each("ms.Attention <num_heads=2, mask_filter_value=-3.4028234e38, unidirectional=@> (x, w, b, mask)", "0", "1"),
    "unidirectional": each("ms.Attention <num_heads=2, unidirectional=1> (x, w, b@)", "", ", mask", ", cube", ", spans", ", , , by_head"),
    "attention's options": """y = ms.Attention <num_heads=2, qkv_hidden_sizes=[8,8,12], scale=0.7> (x, uneven, uneven_b)
        y1 = ms.Attention <num_heads=4> (x, w)  y2 = ms.Attention <num_heads=2> (x, w, b, mask, , offsets)
        y3 = ms.Attention <num_heads=2> (x, w, b, , , by_head)""",
    "multi-head masks": each("ms.MultiHeadAttention <num_heads=2> (x, k, v, uneven_b, @)", *MASKS, "mask, by_head", ", offsets"),
    "cross attention": each("ms.MultiHeadAttention <num_heads=2, scale=0.3> (two, @)", "k, v", "k4, v4", "k4, v4, b, mask"),
    "multi-head, unidirectional": each("ms.MultiHeadAttention <num_heads=2, unidirectional=1> (@)", "x, k, v", "two, k, v", "x, two, two", "x, k4, v4, , mask"),
    "skips": """y, y1, y2, y3 = ms.SkipLayerNormalization <epsilon=0.1> (x, skip, gamma, beta, shift)
        y4 = ms.SkipLayerNormalization(x, one_skip, gamma)  y5 = ms.SkipLayerNormalization(a, a, gamma, , shift)""",
    "root mean squares": """y, y1, y2, y3 = ms.SkipSimplifiedLayerNormalization <epsilon=0.1> (x, skip, gamma, shift)
        y4 = ms.SkipSimplifiedLayerNormalization(x, one_skip, gamma)  y5 = SimplifiedLayerNormalization(x, gamma)
        y6, y7 = SimplifiedLayerNormalization <axis=1, epsilon=0.1> (x, one_skip)""",
    "embeddings": """y, y1, y2 = ms.EmbedLayerNormalization <epsilon=0.1> (ids, , words, positions, , gamma, beta, mask, places)
        y3, y4 = ms.EmbedLayerNormalization(ids, kinds, words, positions, segments, gamma, beta)
        y5, y6 = ms.EmbedLayerNormalization(ids, , words, positions, , gamma, beta, , kinds)
        y7 = ms.Attention <num_heads=2> (y, w, b, y1)""",
    "constant masks and ids": """y = ms.Attention <num_heads=2, unidirectional=1> (x, w, b, fixed_mask)
        y1, y2 = ms.EmbedLayerNormalization(places, fixed_ids, words, positions, segments, gamma, beta, fixed_ids, fixed_ids)""",
    "activations": each("ms.@", "Gelu(x)", "FastGelu(x)", "FastGelu(x, shift)", "BiasGelu(x, shift)", "QuickGelu(x)", "QuickGelu <alpha=1.0> (x)"),
    "products": each(
        "ms.FusedMatMul @", "<alpha=0.5, transB=1> (x, k)", "<transA=1> (x, k)", "<transA=1> (vector, square)", "<transB=1> (a, vector)",
        "<transBatchA=1, transBatchB=1> (p, q)", "<transBatchA=1, transBatchB=1, transA=1> (p, q)", "<transBatchA=1, transBatchB=1, transB=1> (p, q)",
    ),
    "gemms": each(
        "ms.FusedGemm <alpha=0.5, beta=2.0, transB=1, activation_alpha=0.3, activation_beta=0.4, activation_gamma=2.0, activation=@> (a, square, shift)",
        *(f'"{name}"' for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "Elu", "Selu", "LeakyRelu", "HardSigmoid", "ThresholdedRelu")),
    ),
    "convolutions": each(
        f"ms.FusedConv <{CONV}, @", 'activation="Relu", auto_pad="SAME_LOWER"> (image, filters, filters_b, z)', "pads=[1,1,0,0]> (image, filters, , z)",
        'activation="Clip", activation_params=[-0.5,0.25]> (image, filters)', 'activation="HardSwish", activation_params=[0.1666667,0.5]> (image, filters)',
        'activation="LeakyRelu", activation_params=[0.3]> (image, filters)', 'activation="HardSigmoid", activation_params=[0.3,0.4]> (image, filters)',
    ),
}  # fmt: skip
TWINS = {
    "quantising": "n = ms.QuantizeLinear(a, step, zero)  y = ms.DequantizeLinear(n, step, zero)",
    "moving": "y = ms.Trilu <upper=0> (a)  y1 = ms.Pad(a, pads)  y2 = ms.GatherND(a, picks)",
    "sampling": "y = ms.GridSample(image, grid)",
    "integers": """y = ms.MatMulInteger16(short, short)  s = Constant <value = int64 {1}> ()
        n = ArgMax <keepdims=0> (vector)  d = Neg(s)  y1 = ms.Range(d, n, s)""",
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_right_and_has_kernels(tmp_path, name):
    assert_right(tmp_path, FORMS[name])


@pytest.mark.sweep
@pytest.mark.parametrize("name", TWINS)
def test_twins_of_standard_operators_are_right(tmp_path, name):
    assert_right(tmp_path, TWINS[name], plain=True)


@pytest.mark.sweep
def test_what_the_extended_optimiser_writes(tmp_path):
    body = """c = Conv(image, filters, filters_b)  y = Relu(c)  g = Gemm(a, square, shift)  y1 = Tanh(g)
        t = Transpose <perm=[0,2,1]> (k)  m = MatMul(x, t)  s = Mul(m, step)  o = Sigmoid(s)  y2 = Mul(s, o)"""
    path, feed = saved(tmp_path, body)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(fused := tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(str(path), options)
    written = {node.op_type for node in onnx.load(fused).graph.node}
    assert written == {"FusedConv", "FusedGemm", "FusedMatMul", "QuickGelu"}
    assert_file_right(fused, feed)


@pytest.mark.sweep
def test_float16(tmp_path):
    body = "g = ms.FastGelu(half)  y = ms.SkipLayerNormalization(g, half, gamma16)"
    assert_right(tmp_path, body, plain=True, tolerance=1e-2)


@pytest.mark.sweep
def test_a_size_that_depends_on_the_data(tmp_path):
    body = """c = Greater(vector, step)  r = Compress <axis=0> (square, c)  g = ms.BiasGelu(r, shift)
        y = ms.SkipLayerNormalization(g, r, gamma, beta)  y1 = ms.SkipSimplifiedLayerNormalization(g, r, gamma)"""
    assert_right(tmp_path, body, plain=True)

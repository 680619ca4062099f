"""Seeded random ONNX graphs of a few nodes, with sizes that depend on the data among them."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trimfleet.compiler.graph.source import cpu_session

F32, F64, I32, I64, BOOL = map(np.dtype, ("float32", "float64", "int32", "int64", "bool"))
MOST_ELEMENTS = 20_000


@dataclass(frozen=True)
class Value:
    """`shape` is the one that it has for the first inputs."""

    name: str
    dtype: np.dtype
    shape: tuple
    varies: bool = False

    @property
    def rank(self):
        return len(self.shape)


class Graph:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.opset = self.one_of(13, 17, 18, 21, 21)
        self.nodes, self.constants, self.values, self.makers, self.feed = [], [], [], {}, {}

    def one_of(self, *choices):
        return choices[self.random.integers(len(choices))]

    def number(self, low, high):
        return int(self.random.integers(low, high, endpoint=True))

    def axis(self, x):
        return self.number(-x.rank, x.rank - 1)

    def data(self, dtype, shape, random=None):
        random = random or self.random
        if dtype.kind == "f":
            return np.asarray(random.standard_normal(shape), dtype)
        if dtype == BOOL:
            return np.asarray(random.random(shape) < 0.5)
        return np.asarray(random.integers(-9, 9, shape), dtype)

    def input(self, dtype, shape, make=None):
        name = f"in{len(self.makers)}"
        self.makers[name] = make or (lambda random: self.data(dtype, shape, random))
        self.feed[name] = self.makers[name](self.random)
        return Value(name, dtype, tuple(shape))

    def integers(self, low, high, shape=(1,)):
        return self.input(I64, shape, lambda r: np.asarray(r.integers(low, high + 1, shape)))

    def constant(self, value, dtype=None):
        array = np.asarray(value, dtype)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return Value(self.constants[-1].name, array.dtype, array.shape)

    def weights(self, *shape, dtype=F32):
        return self.constant(self.data(dtype, shape) * dtype.type(np.prod(shape[1:]) ** -0.5))

    def like(self, x):
        """Something that broadcasts with `x`: an earlier value, an input or a constant."""
        earlier = [v for v in self.values if (v.dtype, v.shape) == (x.dtype, x.shape)]
        if x.varies or self.random.random() < 0.4:
            return self.one_of(*earlier, x, self.constant(self.data(x.dtype, ())))
        shape = [self.one_of(n, n, 1) for n in x.shape[self.number(0, x.rank) :]]
        return self.one_of(self.input, lambda d, s: self.constant(self.data(d, s)))(x.dtype, shape)

    def node(self, operator, *inputs, outputs=1, varies=False, **attributes):
        """Adds it, and runs the graph to learn its results. Raises if the graph is not valid."""
        given = [self.constant(x, I64) if isinstance(x, list | int) else x for x in inputs]
        names = [f"v{len(self.nodes)}_{number}" for number in range(outputs)]
        self.nodes.append(
            helper.make_node(operator, [x.name if x else "" for x in given], names, **attributes)
        )
        found = cpu_session(self.model(names).SerializeToString(), Path()).run(None, self.feed)
        assert all(x.size < MOST_ELEMENTS and x.ndim < 6 and (x == x).all() for x in found)
        varies = varies or any(x.varies for x in given if x)
        made = [Value(n, x.dtype, x.shape, varies) for n, x in zip(names, found, strict=True)]
        self.values += made
        return made[0] if outputs == 1 else made

    def model(self, outputs):
        used = {name for node in self.nodes for name in node.input}
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feed.items()
        ]
        graph = helper.make_graph(
            self.nodes,
            "random",
            inputs,
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [constant for constant in self.constants if constant.name in used],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def other_inputs(self):
        return {name: make(self.random) for name, make in self.makers.items()}


def unary(g, x):
    smooth = "Relu Sigmoid Tanh Exp Erf Softplus Elu Selu Mish Gelu HardSwish HardSigmoid LeakyRelu"
    rough = "Abs Neg Sign Floor Ceil Round Reciprocal Softsign Celu ThresholdedRelu Shrink Not"
    rare = "Sin Cos Atan Asinh Sinh IsNaN IsInf BitwiseNot"
    g.node(g.one_of(*g.one_of(smooth, smooth, rough, rare).split()), x)


def tail(g, x):
    small = g.node(g.one_of("Softplus", "Exp", "Sigmoid", "Softmax", "Abs"), x)
    g.node(g.one_of("Log", "Sqrt", "Reciprocal"), small)


def binary(g, x):
    names = "Add Add Sub Mul Mul Div Max Min Sum Mean PRelu Equal Greater LessOrEqual And Xor"
    pair = g.one_of((x, g.like(x)), (g.like(x), x))
    g.node(g.one_of(*names.split()), *pair)


def arithmetic(g, x):
    match g.number(0, 3):
        case 0:
            g.node("Pow", x, g.constant(g.one_of(2, 3, 4, 5), x.dtype))
        case 1:
            g.node("Mod", x, g.constant(g.one_of(3, -4), x.dtype), fmod=g.number(0, 1))
        case 2:
            g.node("Clip", x, g.constant(-1, x.dtype), g.one_of(None, g.constant(2, x.dtype)))
        case 3:
            g.node("Where", g.node("Greater", x, g.like(x)), g.like(x), x)


def cast(g, x):
    g.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(g.one_of(F32, F32, F64, I32, I64, BOOL)))


def reduce(g, x):
    kinds = "Sum Mean Max Min L1 L2 SumSquare LogSumExp Prod"
    name = "Reduce" + g.one_of(*kinds.split())
    axes, kept = sorted({g.axis(x) % x.rank for _ in range(2)}), g.number(0, 1)
    if g.opset < 18 and name != "ReduceSum":
        g.node(name, x, axes=axes, keepdims=kept)
    else:
        g.node(name, x, axes, keepdims=kept)


def along_an_axis(g, x):
    axis = g.axis(x)
    match g.number(0, 5):
        case 0 | 1:
            g.node(g.one_of("Softmax", "LogSoftmax", "LpNormalization", "Hardmax"), x, axis=axis)
        case 2:
            flags = {"keepdims": g.number(0, 1), "select_last_index": g.number(0, 1)}
            g.node(g.one_of("ArgMax", "ArgMin"), x, axis=axis, **flags)
        case 3:
            g.node("CumSum", x, axis, reverse=g.number(0, 1), exclusive=g.number(0, 1))
        case 4:
            k = g.number(1, x.shape[axis])
            g.node("TopK", x, [k], outputs=2, axis=axis, largest=g.number(0, 1))
        case 5:
            g.node("Trilu", x, g.number(-2, 2), upper=g.number(0, 1))


def normalise(g, x):
    match g.number(0, 3):
        case 0:
            axis = -1 if x.varies else g.axis(x)
            scale, shift = (g.weights(*x.shape[axis:], dtype=x.dtype) for _ in range(2))
            g.node("LayerNormalization", x, scale, shift, axis=axis)
        case 1:
            g.node("InstanceNormalization", x, g.weights(x.shape[1]), g.weights(x.shape[1]))
        case 2:
            scale, shift = g.weights(x.shape[1]), g.weights(x.shape[1])
            g.node("GroupNormalization", x, scale, shift, num_groups=g.one_of(1, 2))
        case 3:
            statistics = [g.weights(x.shape[1]) for _ in range(3)]
            g.node("BatchNormalization", x, *statistics, g.constant(np.full(x.shape[1], 2), F32))


def product(g, x):
    match g.number(0, 2):
        case 0:
            g.node("MatMul", x, g.constant(g.data(x.dtype, (x.shape[-1], g.number(1, 20)))))
        case 1:
            order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
            g.node("MatMul", *g.random.permutation([x, g.node("Transpose", x, perm=order)]))
        case 2:
            g.node("Gemm", x, g.weights(7, x.shape[1]), g.weights(7), transB=1, alpha=0.5)


def window(g, x):
    rank, channels = x.rank - 2, x.shape[1]
    assert rank > 0
    kernel = g.one_of([3] * rank, [g.number(1, 3) for _ in range(rank)])
    shape = {
        "pads": [g.number(0, k - 1) for k in kernel * 2],
        "strides": [g.one_of(1, 1, 1, 2)] * rank,
    }
    match g.number(0, 6):
        case 0 | 1 | 2:
            group, outputs = g.one_of((1, 8), (1, 12), (1, 3), (channels, channels))
            bias = g.one_of(None, g.weights(outputs))
            weights = g.weights(outputs, channels // group, *kernel)
            g.node("Conv", x, weights, bias, group=group, **shape)
        case 3:
            g.node("ConvTranspose", x, g.weights(channels, 4, *kernel), **shape)
        case 4:
            g.node("MaxPool", x, kernel_shape=kernel, **shape)
        case 5:
            g.node("AveragePool", x, kernel_shape=kernel, count_include_pad=g.number(0, 1), **shape)
        case 6:
            g.node(g.one_of("GlobalAveragePool", "GlobalMaxPool"), x)


def move(g, x):
    axis = g.axis(x)
    match g.number(0, 11):
        case 0:
            g.node("Transpose", x, perm=g.random.permutation(x.rank).tolist())
        case 1:
            g.node("Reshape", x, g.one_of([-1], [0, -1], [-1, x.shape[-1]], [1, -1, 1]))
        case 2 | 3:
            start, end = (g.one_of(g.number(-8, 8), -(2**63), 2**63 - 1) for _ in range(2))
            g.node("Slice", x, [start], [end], [axis], [g.one_of(1, 1, 2, -1, -3)])
        case 4:
            g.node("Concat", x, g.one_of(x, g.like(x)), axis=axis)
        case 5:
            g.node("Split", x, outputs=2, axis=axis, **({"num_outputs": 2} if g.opset > 17 else {}))
        case 6:
            rows = x.shape[axis]
            fixed = g.one_of(g.number(-rows, rows - 1), [0, -1])
            g.node("Gather", x, g.one_of(fixed, g.integers(-rows, rows - 1, (2, 3))), axis=axis)
        case 7:
            pads = [g.number(-1, 2) for _ in range(2 * x.rank)]
            g.node("Pad", x, pads, mode=g.one_of("constant", "constant", "edge", "reflect"))
        case 8:
            g.node("Tile", x, [g.number(1, 2) for _ in x.shape])
        case 9:
            g.node("Squeeze", g.node("Unsqueeze", x, [axis]), [axis])
        case 10:
            g.node(*g.one_of(("Flatten", x), ("Expand", x, [2, *[1] * x.rank])))
        case 11:
            scales = g.constant([1, 1, *[g.one_of(2, 0.5, 1.5)] * (x.rank - 2)], F32)
            g.node("Resize", x, None, scales, mode=g.one_of("nearest", "linear"))


def select(g, x):
    """Makes a size that depends on the data."""
    axis, zero = g.axis(x), g.constant(0, x.dtype)
    match g.number(0, 6):
        case 0:
            places = g.node("Transpose", g.node("NonZero", g.node("Greater", x, zero), varies=True))
            found = g.node("GatherND", x, places)
            if g.number(0, 1):
                g.node("ScatterND", x, places, g.node("Neg", found))
        case 1:
            g.node("Compress", x, g.input(BOOL, (x.shape[axis] + 1,)), axis=axis, varies=True)
        case 2 | 3:
            bounds = g.integers(-9, 3), g.integers(-3, 9), [axis], [g.one_of(1, 1, 2, -1)]
            g.node("Slice", x, *bounds, varies=True)
        case 4:
            g.node("Unique", x, outputs=g.one_of(1, 4), sorted=g.number(0, 1), varies=True)
        case 5:
            g.node("Range", g.integers(-2, 2, ()), g.integers(-2, 9, ()), 2, varies=True)
        case 6:
            g.node(g.one_of("Tile", "Expand"), x, g.integers(1, 2, (x.rank,)), varies=True)


def detect(g, _):
    count, classes = g.number(2, 12), g.number(1, 2)
    boxes, scores = g.input(F32, (1, count, 4)), g.input(F32, (1, classes, count))
    limits = [g.number(1, 14)], g.constant([0.4], F32), g.one_of(None, g.constant([0.5], F32))
    centred = {"center_point_box": g.number(0, 1)}
    rows = g.node(
        "NonMaxSuppression", g.node("Abs", boxes), scores, *limits, varies=True, **centred
    )
    g.node("Gather", g.node("Squeeze", boxes, [0]), g.node("Gather", rows, 2, axis=1))


def by_shape(g, x):
    shape = g.node("Shape", x)
    match g.number(0, 4):
        case 0:
            ones = numpy_helper.from_array(np.ones(1, x.dtype))
            g.node("Add", x, g.node("ConstantOfShape", shape, value=ones))
        case 1:
            first = g.node("Slice", shape, [0], [1])
            g.node("Reshape", x, g.node("Concat", first, [1], [-1], axis=0))
        case 2:
            g.node("Range", 0, g.node("Gather", shape, g.axis(x)), 1)
        case 3:
            g.node("Slice", x, [0], g.node("Div", g.node("Gather", shape, [0]), [2]), [0])
        case 4:
            g.node("Expand", g.node("Size", x), shape)


RECIPES = [
    *(unary, unary, tail, binary, binary, arithmetic, cast, reduce, along_an_axis, normalise),
    *(product, window, window, move, move, move),
]


def random_graph(seed, *, ranged=False):
    """The model, whose outputs are the results that no node reads, and two sets of inputs.

    If it is `ranged`, most nodes would take other sizes of its first input, and no size depends on
    the data.
    """
    g = Graph(seed)
    dtype = g.one_of(F32, F32, F32, F32, F32, F64, I64, I32)
    image = (g.number(1, 2), g.one_of(3, 8, 16), g.number(3, 14), g.number(3, 14))
    other = [g.one_of(1, 2, 3, 6, 17, 40) for _ in range(g.number(1, 3))]
    g.values.append(g.input(dtype, g.one_of(image, other)))
    recipes = RECIPES + ([select, select, select, detect, by_shape, by_shape] if seed % 2 else [])
    if ranged:
        g.values[0], recipes = replace(g.values[0], varies=True), [*RECIPES, by_shape]
    wanted = g.number(3, 8)
    while len(g.nodes) < wanted:
        before = len(g.nodes), len(g.values), dict(g.makers), dict(g.feed)
        with contextlib.suppress(Exception):  # The recipe does not suit this value.
            g.one_of(*recipes)(g, g.one_of(g.values[-1], g.values[-1], g.one_of(*g.values)))
            continue
        del g.nodes[before[0] :], g.values[before[1] :]
        g.makers, g.feed = before[2:]
    read = {name for node in g.nodes for name in node.input}
    outputs = [value.name for value in g.values[1:] if value.name not in read]
    return g.model(outputs), [g.feed, g.other_inputs()]

"""Formulas compute as Python's integers do, and strided views as numpy's, at every size."""

import itertools
import math
import operator
import random

import msgspec
import numpy as np
import onnx
import onnxruntime
import pytest

from trimfleet.compiler.graph.converters.size_arithmetic import greater, lesser
from trimfleet.compiler.graph.strided import Strided, broadcast_shapes
from trimfleet.compiler.live import formulas as f
from trimfleet.compiler.live.size_tensors import Measures, SizeTensor
from trimfleet.compiler.live.sizing import Sizing, StepWriter
from trimfleet.compiler.live.text import text_of
from trimfleet.compiler.workload import dense_strides
from trimfleet.core.ranges import Axis

SYMBOLS = (f.Symbol(0, 0, 5), f.Symbol(1, 1, 4), f.Symbol(2, 7, 10))
A, B, C = map(f.formula, SYMBOLS)
POINTS = list(itertools.product(*(range(each.low, each.high + 1) for each in SYMBOLS)))
OPERATIONS = [
    *((each, each) for each in (operator.add, operator.sub, operator.mul)),
    *((each, each) for each in (operator.floordiv, operator.floordiv, operator.mod)),
    *((f.least, min), (f.greatest, max), (lesser, min), (greater, max)),
]


def random_formula(choose, depth=3):
    """With what Python's integers give at each of the points."""
    if not depth or choose.random() < 0.15:
        if choose.random() < 0.4:
            return (number := choose.randint(-9, 9)), [number] * len(POINTS)
        symbol = choose.choice(SYMBOLS)
        return f.formula(symbol), [point[symbol.number] for point in POINTS]
    (a, first), (b, second) = (random_formula(choose, depth - 1) for _ in range(2))
    ours, pythons = choose.choice(OPERATIONS)
    if ours in (operator.floordiv, operator.mod) and (not b or (f.is_live(b) and min(second) < 1)):
        b = choose.randint(2, 8)  # A live divisor must be positive.
        second = [b] * len(POINTS)
    return ours(a, b), list(map(pythons, first, second))


@pytest.fixture(scope="module")
def examples():
    return [random_formula(random.Random(seed)) for seed in range(300)]


def test_a_formula_has_the_value_that_integers_give(examples):
    for x, values in examples:
        assert [f.value_at(x, point) for point in POINTS] == values, x


def test_bounds_hold_and_extremes_are_exact(examples):
    for x, values in examples:
        assert f.low(x) <= min(values) and max(values) <= f.high(x), x
        assert f.extremes(x) == (min(values), max(values)), x
        assert not x or all(value % f.common_factor(x) == 0 for value in values), x


def test_a_comparison_is_settled_only_if_it_holds_at_every_size(examples):
    for (x, first), (y, second) in itertools.pairwise(examples):
        for compare in (operator.lt, operator.le, operator.gt, operator.ge):
            if isinstance(answer := compare(x, y), bool):
                assert set(map(compare, first, second)) == {answer}, (x, y)


def test_a_plans_steps_give_the_same_values(examples):
    steps = StepWriter(len(SYMBOLS))
    places = [steps(x) for x, _ in examples]
    row = steps.in_a_row([x for x, _ in examples])
    sizing = Sizing(tuple(steps.steps), (), 0, (), 0, ())
    for number, point in enumerate(POINTS):
        found, wanted = sizing.values(point), [values[number] for _, values in examples]
        assert [found[place] for place in places] == found[row : row + len(wanted)] == wanted


def test_onnx_nodes_give_the_same_values(examples):
    tensor = SizeTensor(tuple(x for x, _ in examples), (len(examples),))
    nodes = Measures({"y": tensor}, tuple(Axis("x", index) for index in range(3))).nodes()
    x = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [None] * 3)
    graph = onnx.helper.make_graph(nodes, "g", [x], [onnx.ValueInfoProto(name="y")])
    opsets = [onnx.helper.make_opsetid("", 11)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for number, point in enumerate(POINTS):
        (found,) = session.run(None, {"x": np.zeros(point, np.float32)})
        assert found.tolist() == [values[number] for _, values in examples]


def test_the_text_is_arithmetic_with_the_same_value(examples):
    for x, values in examples:
        names = {"floor": math.floor, **dict(zip("abc", POINTS[-1], strict=True))}
        assert eval(text_of(x, "abc"), names) == values[-1], text_of(x, "abc")


def test_a_formula_survives_json(examples):
    for x, _ in examples:
        assert msgspec.json.decode(msgspec.json.encode(x), type=f.Extent) == x


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ((A + B) * (A - B), A * A - B * B),
        (A + 3 - A, 3),
        (12 * B * C // (3 * C), 4 * B),
        ((A * B + B * C) // (A + C), B),
        ((4 * C + 3) // 2, 2 * C + 1),
        ((8 * C + 5) % 4, 1),
        (((A + 1) // 2 + 1) // 2, (A + 3) // 4),
        (B // 5, 0),
        (f.least(B, C), B),
        (f.least(A, B), f.least(B, A)),
    ],
)
def test_equal_sizes_are_written_alike(x, y):
    assert (x, type(x)) == (y, type(y))


def test_extremes_hold_though_a_dividend_has_more_than_64_bits():
    large = f.formula(f.Symbol(0, 2**20, 2**20 + 3))
    fourth = large * large * large * large
    assert f.extremes(fourth // 2**60) == (2**20, (2**20 + 3) ** 4 // 2**60)


def random_view(choose, shape):
    """A function of an array, given one that takes each size to the array's own terms."""
    rank = len(shape)
    axis, order = choose.randrange(rank), choose.sample(range(rank), rank)
    size, step = shape[axis], choose.randint(1, 3)
    cut = choose.randint(0, min(2, f.extremes(size)[0]))
    bounds = choose.choice(
        [(cut, None), (None, -cut or None), (size // 2, size), (size - cut, None)]
    )
    joined = (*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :])
    wide = (B, *(C if n == 1 else n for n in shape))
    parts = [size // 2, 2] if size % 2 == 0 else [1, size]
    apart, before = (*shape[:axis], *parts, *shape[axis + 1 :]), [slice(None)] * axis
    return choose.choice(
        [
            lambda x, at: x.transpose(order),
            lambda x, at: x.swapaxes(axis, order[0]),
            lambda x, at: x[(*before, slice(*(n and at([n])[0] for n in bounds), step))],
            lambda x, at: x[..., ::step],
            lambda x, at: np.flip(x, (axis,)),
            lambda x, at: np.broadcast_to(x, at(wide)),
            *[lambda x, at: x.reshape(at(joined), copy=False)] * 2,
            *[lambda x, at: x.reshape(at(apart), copy=False)] * 2,
            lambda x, at: (
                x.reshape(at([2, math.prod(shape) // 2]), copy=False)
                if math.prod(shape) % 2 == 0
                else x
            ),
        ]
    )


def elements(view, point):
    shape, strides = f.shape_at(view.shape, point), f.shape_at(view.strides, point)
    return f.value_at(view.offset, point) + np.tensordot(strides, np.indices(shape), 1)


@pytest.mark.parametrize("sizes", [(1, 2, 3, 4, 6), (1, 2, 6, A, B, C, 2 * B, A + B)])
def test_a_strided_view_picks_the_elements_that_numpy_does(sizes):
    for seed in range(250):
        choose = random.Random(seed)
        shape = tuple(choose.choices(sizes, k=choose.randint(1, 3)))
        view, points = Strided(shape, dense_strides(shape)), choose.sample(POINTS, 3)
        arrays = [elements(view, point) for point in points]
        for _ in range(4):
            apply = random_view(choose, view.shape)
            try:
                view = apply(view, tuple)
            except ValueError:  # With live sizes it may refuse what some of them allow.
                if not f.is_live(*shape) and not view.is_live and arrays[0].size:
                    with pytest.raises(ValueError, match="copy"):
                        apply(arrays[0], tuple)
                continue
            for number, point in enumerate(points):
                arrays[number] = apply(arrays[number], lambda s, p=point: f.shape_at(s, p))
                np.testing.assert_array_equal(elements(view, point), arrays[number], str(seed))


def test_shapes_broadcast_only_if_they_are_written_alike():
    assert broadcast_shapes((A, 1, 3), (B + 1, 1), ()) == (A, B + 1, 3)
    with pytest.raises(ValueError, match="do not broadcast"):
        broadcast_shapes((A,), (B,))

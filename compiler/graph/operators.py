"""Says what Relax operators are in terms of cores, elementwise steps and views."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trimfleet.compiler import pointwise
from trimfleet.compiler import workload as w
from trimfleet.compiler.graph.nodes import (
    Dequantize,
    Node,
    Pointwise,
    Quantize,
    Table,
    Value,
    View,
    shape_of,
    stand_in,
    type_of,
)
from trimfleet.compiler.graph.strided import broadcast_shapes
from trimfleet.compiler.kernel.builder import ceil_div
from trimfleet.compiler.live.formulas import is_live, low
from trimfleet.runtime.tensors import Array


class NotNativeError(Exception):
    """No sketch covers this call, so it stays with TVM."""


def _require(condition: object) -> None:
    if not condition:
        raise NotNativeError


def _ints(values: Any) -> w.Ints:
    return tuple(int(value) for value in values)


def view(x: Value, apply: Callable[[Any], Any]) -> Value:
    after = apply(stand_in(x))
    if isinstance(x, np.ndarray):
        if not after.is_live:
            return np.asarray(apply(x))
        x = Node(Table(x), [], x.shape, type_of(x))
    return Node(View(apply), [x], after.shape, type_of(x))


def respelt(x: Value, shape: w.Ints) -> Value:
    """With other formulas for the same sizes."""
    return x if shape_of(x) == shape else view(x, lambda a: dataclasses.replace(a, shape=shape))


def reshaped(x: Value, shape: w.Ints) -> Value:
    if isinstance(x, np.ndarray) and not is_live(*shape):
        return x.reshape(shape)
    return x if shape_of(x) == shape else view(x, lambda a: a.reshape(shape, copy=False))


def broadcast(x: Value, shape: w.Ints) -> Value:
    return x if shape_of(x) == shape else view(x, lambda a: np.broadcast_to(a, shape))


def _is_all_nan(x: Value) -> bool:
    return isinstance(x, np.ndarray) and bool(np.isnan(x).all())


def step(op: str, *operands: Value | float) -> Value:
    inputs = [np.array(x, np.float32) if isinstance(x, int | float) else x for x in operands]
    if (dtype := pointwise.result_type(op, list(map(type_of, inputs)))) is None:
        raise NotNativeError
    if all(isinstance(x, np.ndarray) for x in inputs):
        with np.errstate(all="ignore"):
            return np.asarray(pointwise.ALL_OPS[op](*inputs), dtype)
    # Kernels take a single-valued bound to be a number. A sum gives the same NaNs.
    if op in ("maximum", "minimum") and any(map(_is_all_nan, inputs)):
        op = "add"
    return Node(Pointwise(op), inputs, broadcast_shapes(*map(shape_of, inputs)), dtype)


def _along(x: Value, axis: int, rank: int) -> Value:
    return reshaped(
        x, tuple(math.prod(shape_of(x)) if a == axis % rank else 1 for a in range(rank))
    )


def _axes(axes: Any, x: Value) -> w.Ints:
    rank = len(shape_of(x))
    return tuple(range(rank)) if axes is None else tuple(sorted(int(a) % rank for a in axes))


def _window(attrs: Any, size: w.Ints) -> w.Window:
    padding, rank = _ints(attrs.padding), len(size)
    _require(len(padding) == 2 * rank)
    return w.Window(
        size, _ints(attrs.strides), _ints(attrs.dilation), padding[:rank], padding[rank:]
    )


def _conv(attrs: Any, shape: w.Ints, x: Value, weights: Value) -> Value:
    _require(attrs.data_layout.startswith("NC") and attrs.kernel_layout.startswith("OI"))
    _require(not is_live(*shape_of(weights), shape_of(x)[1]))
    size = shape_of(weights)[2:]
    core = w.Conv(_window(attrs, size), int(attrs.groups), (1,) * len(size))
    return Node(core, [x, weights], shape)


def _by_phases(window: w.Window, shape: w.Ints, x: Value, weights: Array) -> Value:
    """A transposed convolution of a signal, as one that multiplies no zeros.

    It gives each input position a stride's worth of outputs, as so many more channels. With the
    channels last, those lie where the signal's do.
    """
    (inputs, outputs, size), (stride,), (cropped,) = weights.shape, window.stride, window.before
    taps, batch, positions = size // stride, shape[0], ceil_div(cropped + shape[2], stride)
    phases = weights.reshape(inputs, outputs, taps, stride)[:, :, ::-1].transpose(3, 1, 0, 2)
    after = positions - shape_of(x)[2]
    core = w.Conv(w.Window((taps,), (1,), (1,), (taps - 1,), (after,)), 1, (1,))
    wide = Node(core, [x, phases.reshape(-1, inputs, taps)], (batch, stride * outputs, positions))
    apart = reshaped(wide, (batch, stride, outputs, positions))
    signal = reshaped(
        view(apart, lambda a: a.transpose((0, 2, 3, 1))), (*shape[:2], positions * stride)
    )
    return view(signal, lambda a: a[..., cropped : cropped + shape[2]])


def _conv_transpose(attrs: Any, shape: w.Ints, x: Value, weights: Value) -> Value:
    """A convolution of the spread-out input with the flipped weights."""
    _require(attrs.data_layout.startswith("NC") and attrs.kernel_layout.startswith("IO"))
    _require(not is_live(*shape_of(weights), shape_of(x)[1]))
    groups, (inputs, outputs, *size) = int(attrs.groups), shape_of(weights)
    given, ones = _window(attrs, tuple(size)), (1,) * len(size)
    is_signal = groups == 1 and given.dilation == (1,) and given.before[0] >= 0
    has_phases = given.stride[0] > 1 and size[0] % given.stride[0] == 0
    if is_signal and has_phases and isinstance(weights, np.ndarray):
        return _by_phases(given, shape, x, weights)
    grouped = reshaped(weights, (groups, inputs // groups, outputs, *size))
    flipped = view(grouped, lambda a: np.flip(a.swapaxes(1, 2), tuple(range(3, a.ndim))))
    before = tuple(r - 1 - p for r, p in zip(given.reach(ones), given.before, strict=True))
    window = w.Window(given.size, ones, given.dilation, before, before)
    weights = reshaped(flipped, (groups * outputs, inputs // groups, *size))
    return Node(w.Conv(window, groups, given.stride), [x, weights], shape)


def _matmul(attrs: Any, shape: w.Ints, left: Value, right: Value) -> Value:
    if len(shape_of(left)) == 1:
        left = reshaped(left, (1, *shape_of(left)))
    if len(shape_of(right)) == 1:
        right = reshaped(right, (*shape_of(right), 1))
    batch = broadcast_shapes(shape_of(left)[:-2], shape_of(right)[:-2])
    # Along a live axis an operand repeats only in its workload, so that weights stay constants.
    fixed = tuple(1 if is_live(n) else n for n in batch)
    inputs = [broadcast(x, broadcast_shapes(shape_of(x), (*fixed, 1, 1))) for x in (left, right)]
    return reshaped(
        Node(w.Matmul(), inputs, (*batch, shape_of(left)[-2], shape_of(right)[-1])), shape
    )


def _pool(op: Any) -> Callable[..., Value]:
    def convert(attrs: Any, shape: w.Ints, x: Value) -> Value:
        _require(attrs.layout.startswith("NC"))
        window = _window(attrs, _ints(attrs.pool_size))
        core = w.Pool(window, op, op == "mean" and bool(attrs.count_include_pad))
        return Node(core, [x], shape, type_of(x))

    return convert


def _reduced(x: Value, axes: w.Ints, op: Any, shape: w.Ints) -> Value:
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape_of(x)))
    return reshaped(Node(w.Reduce(axes, op), [x], kept), shape)


def _reduce(op: str) -> Callable[..., Value]:
    return lambda attrs, shape, x: _reduced(x, _axes(attrs.axis, x), op, shape)


def _global_pool(attrs: Any, shape: w.Ints, x: Value) -> Value:
    _require(attrs.layout.startswith("NC") and set(shape[2:]) == {1})
    return _reduced(x, tuple(range(2, len(shape))), "mean", shape)


def _layer_norm(attrs: Any, shape: w.Ints, x: Value, scale: Value, shift: Value) -> Value:
    axes = _axes(attrs.axes, x)
    normal = Node(w.Normalize(axes, float(attrs.epsilon)), [x], shape)
    if not attrs.center and not attrs.scale:
        return normal
    _require(axes == tuple(range(axes[0], len(shape))) and attrs.center and attrs.scale)
    return step("add", step("multiply", normal, scale), shift)


def _power(attrs: Any, shape: w.Ints, x: Value, exponent: Value) -> Value:
    _require(isinstance(exponent, np.ndarray) and exponent.size == 1 and shape_of(x) == shape)
    power = np.asarray(exponent).item()
    _require(power in (0.5, 2, 3))
    if power == 0.5:
        return step("sqrt", x)
    square = step("multiply", x, x)
    return square if power == 2 else step("multiply", square, x)


def _prelu(attrs: Any, shape: w.Ints, x: Value, slope: Value) -> Value:
    return step("prelu", x, _along(slope, int(attrs.axis), len(shape)))


def _slice(attrs: Any, shape: w.Ints, x: Value, *spec: Sequence[int]) -> Value:
    axes, begins, ends, *rest = spec
    index = [slice(None)] * len(shape)
    for axis, *bounds in zip(axes, begins, ends, *rest, strict=True):
        index[axis] = slice(*bounds)
    return view(x, lambda a: a[tuple(index)])


def _take(attrs: Any, shape: w.Ints, x: Value, index: Value) -> Value:
    _require(isinstance(index, np.ndarray) and index.size == 1 and attrs.axis is not None)
    axis, at = int(attrs.axis) % len(shape_of(x)), int(np.asarray(index).item())
    _require(0 <= at < low(shape_of(x)[axis]))
    return reshaped(view(x, lambda a: a[(*[slice(None)] * axis, slice(at, at + 1))]), shape)


def _lookup(attrs: Any, shape: w.Ints, x: Value, index: Value) -> Value:
    with contextlib.suppress(NotNativeError):
        return _take(attrs, shape, x, index)
    _require(attrs.axis is not None and attrs.mode in ("fast", "clip"))
    _require(getattr(index, "shape", None) is not None and type_of(index) in pointwise.INTEGERS)
    return Node(w.Lookup(int(attrs.axis) % len(shape_of(x))), [x, index], shape, type_of(x))


def _cast(attrs: Any, shape: w.Ints, x: Value) -> Value:
    return x if type_of(x) == str(attrs.dtype) else step(f"to_{attrs.dtype}", x)


def _concat(attrs: Any, shape: w.Ints, parts: tuple[Value, ...]) -> Value:
    _require(attrs.axis is not None)
    core = w.Concat(int(attrs.axis) % len(shape), len(parts))
    return Node(core, list(parts), shape, type_of(parts[0]))


def _permute(attrs: Any, shape: w.Ints, x: Value) -> Value:
    order = None if attrs.axes is None else _ints(attrs.axes)
    return view(x, lambda a: a.transpose(order))


def split(attrs: Any, shapes: Sequence[w.Ints], x: Value) -> Value:
    axis, parts, at = int(attrs.axis) % len(shape_of(x)), [], 0
    for shape in shapes:
        parts.append(_slice(attrs, shape, x, [axis], [at], [at + shape[axis]]))
        at += shape[axis]
    return tuple(parts)


def may_round(x: Any) -> Any:
    """The view that marks the input of a product which may round to bfloat16."""
    return x


def signed(x: Value) -> Value:
    """Quantised values are held as uint8. An int8 is that less 128."""
    return step("to_int8", step("add", x, np.array(128, np.uint8)))


def unsigned(x: Value) -> Value:
    """Undoes `signed`, at no cost where that made the value."""
    _require(type_of(x) in ("uint8", "int8"))
    if type_of(x) == "uint8":
        return x
    if isinstance(x, Node) and isinstance(x.op, View):
        return view(unsigned(x.inputs[0]), x.op.apply)
    if isinstance(x, Node) and x.op == Pointwise("to_int8"):
        (moved,) = x.inputs
        if isinstance(moved, Node) and (moved.op, moved.dtype) == (Pointwise("add"), "uint8"):
            held, term = moved.inputs
            if isinstance(term, np.ndarray) and term.shape == () and term == 128:
                return held
    return step("add", step("to_uint8", x), np.array(128, np.uint8))


def _scale_and_zero(attrs: Any, shape: w.Ints, scale: Value, zero: Value) -> list[Value]:
    """Each has no axes if it is one value, and otherwise broadcasts to `shape`."""
    _require(type_of(scale) == "float32")
    return [
        reshaped(x, ()) if math.prod(shape_of(x)) == 1 else _along(x, int(attrs.axis), len(shape))
        for x in (scale, unsigned(zero))
    ]


def _quantize(attrs: Any, shape: w.Ints, x: Value, scale: Value, zero: Value) -> Value:
    _require(type_of(x) == "float32" and type_of(zero) == str(attrs.out_dtype))
    held = Node(Quantize(), [x, *_scale_and_zero(attrs, shape, scale, zero)], shape, "uint8")
    return held if type_of(zero) == "uint8" else signed(held)


def _dequantize(attrs: Any, shape: w.Ints, x: Value, scale: Value, zero: Value) -> Value:
    _require(type_of(x) == type_of(zero))
    return Node(Dequantize(), [unsigned(x), *_scale_and_zero(attrs, shape, scale, zero)], shape)


def _max_pool(attrs: Any, shape: w.Ints, x: Value) -> Value:
    if type_of(x) == "float32":
        return _pool("max")(attrs, shape, x)
    pooled = _pool("max")(attrs, shape, unsigned(x))
    return pooled if type_of(x) == "uint8" else signed(pooled)


def _same_step(op: str) -> Callable[..., Value]:
    return lambda attrs, shape, *inputs: step(op, *inputs)


_RANKS = ("1d", "2d", "3d")
_RESHAPES = ("reshape", "squeeze", "expand_dims", "flatten", "nn.batch_flatten")

CONVERTERS: dict[str, Callable[..., Value]] = {
    **{op: _same_step(op) for op in pointwise.OPS},
    **{f"nn.{op}": _same_step(op) for op in ("relu", "gelu", "gelu_tanh")},
    **{f"nn.conv{rank}": _conv for rank in _RANKS},
    **{f"nn.conv{rank}_transpose": _conv_transpose for rank in _RANKS},
    **{f"nn.max_pool{rank}": _pool("max") for rank in _RANKS},
    **{f"nn.avg_pool{rank}": _pool("mean") for rank in _RANKS},
    **{f"nn.adaptive_avg_pool{rank}": _global_pool for rank in _RANKS},
    **{op: _reduce(op) for op in ("sum", "mean", "max", "min")},
    **dict.fromkeys(_RESHAPES, lambda attrs, shape, x, *_: reshaped(x, shape)),
    "astype": _cast,
    "broadcast_to": lambda attrs, shape, x, _: broadcast(x, shape),
    "clip": lambda attrs, shape, x, low, high: step("minimum", step("maximum", x, low), high),
    "concat": _concat,
    "matmul": _matmul,
    "nn.layer_norm": _layer_norm,
    "nn.leakyrelu": lambda attrs, shape, x: step("prelu", x, float(attrs.alpha)),
    "nn.log_softmax": lambda a, shape, x: Node(w.Softmax(_axes([a.axis], x), True), [x], shape),
    "nn.prelu": _prelu,
    "nn.silu": lambda attrs, shape, x: step("multiply", x, step("sigmoid", x)),
    "nn.softmax": lambda attrs, shape, x: Node(w.Softmax(_axes([attrs.axis], x)), [x], shape),
    "permute_dims": _permute,
    "power": _power,
    "rsqrt": lambda attrs, shape, x: step("divide", 1.0, step("sqrt", x)),
    "square": lambda attrs, shape, x: step("multiply", x, x),
    "strided_slice": _slice,
    "take": _take,
}
"""Each takes the call's attributes, the result's shape and the arguments, which are float32."""

_MOVING = (*_RESHAPES, "astype", "broadcast_to", "concat", "permute_dims", "strided_slice")
TYPED_CONVERTERS: dict[str, Callable[..., Value]] = {
    **{op: CONVERTERS[op] for op in (*_MOVING, *pointwise.INTEGER_OPS)},
    **{op: _same_step(op) for op in pointwise.TYPED_OPS},
    **{op.replace("logical", "bitwise"): _same_step(op) for op in pointwise.LOGICAL_OPS},
    **{f"nn.max_pool{rank}": _max_pool for rank in _RANKS},
    "builtin.stop_lift_params": lambda attrs, shape, x: view(x, may_round),
    "dequantize": _dequantize,
    "quantize": _quantize,
    "take": _lookup,
}
"""For targets whose kernels take every type in `pointwise.DTYPES`."""

FOLDED: dict[str, Callable[..., Any]] = {
    "shape_to_tensor": lambda attrs, shape: shape,
    "add": lambda attrs, a, b: a + b,
    "less": lambda attrs, a, b: a < b,
    "where": lambda attrs, *args: np.where(*args),
    "take": lambda attrs, x, index: np.take(x, index, attrs.axis, mode="wrap"),
}
"""What TVM's importer wraps around a constant index. Folding it lets a Gather become a view."""

FIRST_IS_DATA = {"reshape", "broadcast_to", "clip", "strided_slice", "take"}
"""The other arguments of these are shapes, bounds or indices."""

"""Converters for tensors whose size depends on the data, such as NonZero's result.

Such a size has no formula: the program computes it as it runs. For sizes that follow from the
inputs' ranges, see `live`.

Each is tried before the operator's usual converter, and declines if every size is fixed. Both
branches of an If are computed, so these also meet sizes that make no sense. They then give zeros,
and never read other memory.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx.numpy_helper import to_array
from tvm import relax, te, tirx

from trimfleet.compiler.graph.converters.base import (
    Call,
    Converter,
    UnsupportedError,
    constant,
    is_constant,
)
from trimfleet.compiler.graph.converters.sizes import (
    Size,
    is_fixed,
    is_length,
    pick,
    product,
    same,
    simplified,
    size,
    span,
    varies,
)
from trimfleet.compiler.graph.reader import dtype_of

op = relax.op
_Places = Callable[[Sequence[Size], Sequence[Size], Sequence[Size]], Sequence[Size]]


def is_usual(call: Call) -> bool:
    """Whether the first input has a fixed size, and the others are constants."""
    return not varies(call[0]) and all(x is None or is_constant(x) for x in call.inputs[1:])


def _rearranged(
    call: Call, x: Any, shape: Sequence[Size], places: _Places, given: Sequence[Size] = ()
) -> Any:
    """A tensor of `shape`, whose element `at` is x[places(at, x's shape, given)]."""

    def compute(source: Any, sizes: Sequence[Size], numbers: Sequence[Size]) -> Any:
        def element(*at: Size) -> Any:
            found, old = places(at, list(source.shape), list(numbers)), source.shape
            inside = [tirx.all(i >= 0, i < n) for i, n in zip(found, old, strict=True)]
            if not inside:
                return source()
            return tirx.if_then_else(tirx.all(*inside), source(*found), tirx.const(0, dtype_of(x)))

        return te.compute(list(sizes), element, "rearrange")

    shape = call.sizes.named(shape)
    return call.builder.emit_te(compute, x, shape, list(given), primfunc_name_hint="rearrange")


def _broadcast_to(call: Call, x: Any, shape: Sequence[Size]) -> Any:
    def places(at: Sequence[Size], old: Sequence[Size], _: Sequence[Size]) -> list[Size]:
        return [te.min(i, n - 1) for i, n in zip(at[len(at) - len(old) :], old, strict=True)]

    return _rearranged(call, x, shape, places)


def _common_size(sizes: Sequence[Size]) -> Size:
    """What these broadcast to."""
    others = [each for each in sizes if not same(each, size(1))] or [size(1)]
    fixed = [each for each in others if is_fixed(each)]
    if fixed or all(same(each, others[0]) for each in others):
        return (fixed or others)[0]
    return functools.reduce(lambda a, b: pick(tirx.EQ(a, size(1)), b, a), others)


def _common_shape(call: Call, shapes: Sequence[Sequence[Size]]) -> list[Size]:
    axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=size(1))
    return call.sizes.named(list(map(_common_size, axes))[::-1])


def _conform(call: Call, index: int, shape: Sequence[Size]) -> None:
    """Gives an input these sizes, which TVM cannot see to be its own or a broadcast of them."""
    if not all(map(same, call.dims(index), shape)):
        call.inputs[index] = _broadcast_to(call, call[index], shape)


def _elementwise(call: Call) -> None:
    """Two symbols may turn out equal, or one of them 1. TVM can tell neither."""
    if not any(map(varies, call.inputs)):
        return
    shapes = [call.dims(index) for index in range(len(call.inputs))]
    common = _common_shape(call, shapes)
    for index, own in enumerate(shapes):
        pairs = zip(own, common[len(common) - len(own) :], strict=True)
        _conform(call, index, [n if same(n, size(1)) else wanted for n, wanted in pairs])


def _matmul(call: Call) -> None:
    if not any(map(varies, call.inputs)):
        return
    left, right = call.dims(0), call.dims(1)
    batch = _common_shape(call, [left[:-2], right[:-2]])
    inner = max(0, len(right) - 2)
    depth = left[-1] if is_fixed(left[-1]) else right[inner]
    _conform(call, 0, [*batch[len(batch) - len(left[:-2]) :], *left[-2:-1], depth])
    _conform(call, 1, [*batch[len(batch) - inner :], depth, *right[inner + 1 :]])


def _concat(call: Call) -> None:
    if not any(map(varies, call.inputs)):
        return
    shapes = [call.dims(index) for index in range(len(call.inputs))]
    common = [next(filter(is_fixed, sizes), sizes[0]) for sizes in zip(*shapes, strict=True)]
    for index, own in enumerate(shapes):
        common[call.attrs["axis"]] = own[call.attrs["axis"]]
        _conform(call, index, common)


def _scatter_elements(call: Call) -> None:
    if varies(call[1]) or varies(call[2]):
        _conform(call, 2, call.dims(1))


def _scatter_nd(call: Call) -> None:
    if any(map(varies, call.inputs)):
        *rows, depth = call.dims(1)
        if is_fixed(depth):
            _conform(call, 2, [*rows, *call.dims(0)[int(depth) :]])


def _non_max_suppression(call: Call) -> None:
    if varies(call[0]) or varies(call[1]):
        batch, _, boxes = call.dims(1)
        _conform(call, 0, [batch, boxes, size(4)])


def _sliced(call: Call, starts: Sequence[Size], steps: Sequence[Size], shape: list[Size]) -> Any:
    def places(at: Sequence[Size], _: Sequence[Size], given: Sequence[Size]) -> list[Size]:
        return [given[axis] + i * given[len(at) + axis] for axis, i in enumerate(at)]

    return _rearranged(call, call[0], shape, places, [*starts, *steps])


def give_bounds_as_inputs(call: Call) -> None:
    """An old Slice has them as attributes."""
    if call.opset < 10:
        given = (call.attrs.get(name) for name in ("starts", "ends", "axes"))
        call.inputs.extend(None if each is None else constant(each, "int64") for each in given)


def _slice(call: Call) -> Any:
    give_bounds_as_inputs(call)
    if is_usual(call):
        return None
    shape, starts, ends = call.dims(), call.elements(1), call.elements(2)
    axes = map(size, range(len(starts))) if call[3] is None else call.elements(3)
    steps = [size(1)] * len(starts) if call[4] is None else call.elements(4)
    firsts, strides, counts = [size(0)] * len(shape), [size(1)] * len(shape), list(shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        for each in [int(axis) % len(shape)] if is_fixed(axis) else range(len(shape)):
            meant = tirx.EQ(axis % len(shape), size(each))
            first, count = span(shape[each], start, end, step)
            firsts[each] = pick(meant, first, firsts[each])
            strides[each] = pick(meant, step, strides[each])
            counts[each] = pick(meant, count, counts[each])
    return _sliced(call, firsts, strides, counts)


def _split(call: Call) -> Any:
    if is_usual(call):
        return None
    shape, count = call.dims(), call.attrs["tvm_custom"]["num_outputs"]
    axis = call.attrs.get("axis", 0) % len(shape)
    if call[1] is not None:
        lengths = [te.max(each, size(0)) for each in call.elements(1)]
    elif "split" in call.attrs:
        lengths = list(map(size, call.attrs["split"]))
    else:
        each = (shape[axis] + count - 1) // count
        lengths = [te.max(te.min(each, shape[axis] - n * each), size(0)) for n in range(count)]
    starts, parts = [size(0)] * len(shape), []
    for length in lengths:
        shape[axis] = length
        parts.append(_sliced(call, starts, [size(1)] * len(shape), shape))
        starts[axis] = starts[axis] + length
    return parts


def _reshaped(call: Call, shape: Sequence[Size]) -> Any:
    def places(at: Sequence[Size], old: Sequence[Size], new: Sequence[Size]) -> list[Size]:
        flat, found = size(0), []
        for i, n in zip(at, new, strict=True):
            flat = flat * n + i
        for n in reversed(old):
            found.append(flat % te.max(n, size(1)))
            flat = flat // te.max(n, size(1))
        return found[::-1]

    shape = call.sizes.named(shape)
    return _rearranged(call, call[0], shape, places, shape)


def _quotient(above: Sequence[Size], below: Sequence[Size]) -> Size:
    """Of two products. Symbols that they share cancel, so that (n, 6) as (n, -1) keeps its 6."""
    left, divisors = list(above), []
    for each in below:
        shared = next((index for index, n in enumerate(left) if same(n, each)), None)
        if shared is None:
            divisors.append(each)
        else:
            del left[shared]
    return product(left) // te.max(product(divisors), size(1))


def _reshape(call: Call) -> Any:
    if is_usual(call):
        return None
    old, wanted = call.dims(), call.elements(1)
    if not call.attrs.get("allowzero"):
        for axis, (each, own) in enumerate(zip(wanted, old, strict=False)):
            wanted[axis] = own if same(each, own) else pick(tirx.EQ(each, size(0)), own, each)
    simple = list(map(simplified, wanted))
    rest = _quotient(old, [n if is_length(n) else pick(n < 0, 1, n) for n in simple])
    return _reshaped(call, [n if is_length(n) else pick(n < 0, rest, n) for n in simple])


def _flatten(call: Call) -> Any:
    if not varies(call[0]):
        return None
    shape, axis = call.dims(), call.attrs.get("axis", 1)
    return _reshaped(call, [product(shape[:axis]), product(shape[axis:])])


def _squeeze(call: Call) -> Any:
    if not varies(call[0]) or not (call[1] is None or is_constant(call[1])):
        return None
    if (axes := call.attrs.get("axes", call.fixed(1, "axes"))) is None:
        raise UnsupportedError("without axes, on a size that depends on the data")
    shape = call.dims()
    gone = {axis % len(shape) for axis in axes}
    return _reshaped(call, [n for axis, n in enumerate(shape) if axis not in gone])


def _lengths(call: Call, index: int) -> list[Size]:
    return [n if is_length(n) else te.max(n, size(0)) for n in call.elements(index)]


def _expand(call: Call) -> Any:
    if is_usual(call):
        return None
    return _broadcast_to(call, call[0], _common_shape(call, [call.dims(), _lengths(call, 1)]))


def _tile(call: Call) -> Any:
    def places(at: Sequence[Size], old: Sequence[Size], _: Sequence[Size]) -> list[Size]:
        return [i % te.max(n, size(1)) for i, n in zip(at, old, strict=True)]

    if is_usual(call):
        return None
    shape = [n * times for n, times in zip(call.dims(), _lengths(call, 1), strict=True)]
    return _rearranged(call, call[0], shape, places)


def _padded_place(i: Size, count: Size, mode: str) -> Size:
    """Which of `count` elements a padding takes for the place `i`, which may lie outside them."""
    if mode == "edge":
        return te.max(te.min(i, count - 1), size(0))
    if mode == "wrap":
        return i % te.max(count, size(1))
    if mode == "reflect":
        period = te.max(2 * count - 2, size(1))
        return te.min(i % period, period - i % period)
    return i


def _pad(call: Call) -> Any:
    if not varies(call[0]):
        return None
    pads = call.attrs["pads"] if call.opset < 11 else call.fixed(1, "pads")
    if pads is None:
        return call[0]
    shape, axes, mode = call.dims(), call.fixed(3, "axes"), call.text("mode", "constant")
    widths = np.zeros((len(shape), 2), np.int64)
    widths[slice(None) if axes is None else axes] = np.reshape(pads, (2, -1)).T
    cut, added = (-widths).clip(0).tolist(), widths.clip(0).tolist()
    shape = [te.max(n - sum(pair), size(0)) for n, pair in zip(shape, cut, strict=True)]
    x = _sliced(call, [size(first) for first, _ in cut], [size(1)] * len(shape), shape)

    def places(at: Sequence[Size], old: Sequence[Size], _: Sequence[Size]) -> list[Size]:
        along = zip(at, old, added, strict=True)
        return [_padded_place(i - before, n, mode) for i, n, (before, _) in along]

    kept = list(x.ty.shape.values)
    shape = call.sizes.named([n + sum(pair) for n, pair in zip(kept, added, strict=True)])
    padded = _rearranged(call, x, shape, places)
    if mode != "constant":
        return padded
    inside = _rearranged(call, _broadcast_to(call, constant(True), kept), shape, places)
    value = call.like(call.attrs.get("value", 0)) if call[2] is None else op.reshape(call[2], ())
    return op.where(inside, padded, value)


def _constant_of_shape(call: Call) -> Any:
    given = call.attrs.get("value")
    value = constant(0, "float32") if given is None else constant(to_array(given).reshape(()))
    return _broadcast_to(call, value, _lengths(call, 0))


def _shape(call: Call) -> Any:
    shape = call.dims()[call.attrs.get("start", 0) : call.attrs.get("end")]
    if all(map(is_fixed, shape)):
        return constant(list(map(int, shape)), "int64")
    return call.sizes.tensor(shape)


def _size(call: Call) -> Any:
    return call.scalar(product(call.dims()))


def _compress(call: Call) -> Any:
    """A condition may be longer than its axis, and then its tail selects nothing."""
    if "axis" not in call.attrs:
        call.inputs[0] = _reshaped(call, [product(call.dims())])
    axis = call.attrs.setdefault("axis", 0)
    _conform(call, 1, call.sizes.named([te.min(call.dims(1)[0], call.dims()[axis])]))


BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "PRelu", "Max", "Min", "Mean", "Sum", "Where"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or", "Xor"),
    *("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
)
CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(BROADCASTING, _elementwise),
    "Compress": _compress,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "MatMul": _matmul,
    "NonMaxSuppression": _non_max_suppression,
    "Pad": _pad,
    "Reshape": _reshape,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
}

"""Converters for a model with ranges, where each live size is a formula in the model's symbols.

The formulas are known at import, so an operator becomes a view wherever it would with fixed sizes.
These take the place of `data_dependent`'s converters, whose sizes have no formula.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx.numpy_helper import to_array
from tvm import relax, te

from trimfleet.compiler.graph.converters import data_dependent
from trimfleet.compiler.graph.converters.base import (
    Call,
    Converter,
    UnsupportedError,
    cast,
    constant,
    is_constant,
)
from trimfleet.compiler.graph.converters.live_sizes import LiveSizes
from trimfleet.compiler.graph.converters.size_arithmetic import greater, lesser
from trimfleet.compiler.graph.converters.sizes import TO_THE_END, varies
from trimfleet.compiler.graph.dimensions import dimension, dimensions
from trimfleet.compiler.graph.reader import dtype_of
from trimfleet.compiler.live.formulas import Extent, Shape, is_live, low
from trimfleet.runtime.tensors import Array

op = relax.op
_MOST_SKIPPED = 2
"""With more between two windows, ONNX Runtime's `auto_pad` crops at some sizes. ONNX's does not."""


def sizes_of(call: Call) -> LiveSizes:
    assert isinstance(call.sizes, LiveSizes)
    return call.sizes


def _shape(call: Call, index: int = 0) -> Shape:
    return sizes_of(call).shape_of(call[index])


def _extents(call: Call, index: int) -> list[Extent]:
    return sizes_of(call).extents(call[index])


def _emitted(call: Call, expr: Any) -> Any:
    return call.sizes.with_named_shape(call.builder.emit(expr))


def _common_shape(call: Call, shapes: Sequence[Shape]) -> Shape:
    axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(map(sizes_of(call).broadcast, axes))[::-1]


def _conform(call: Call, index: int, shape: Shape) -> None:
    """Spells each of an input's sizes as 1, or as the one that `shape` ends with."""
    sizes, own = sizes_of(call), _shape(call, index)
    pairs = zip(own, shape[len(shape) - len(own) :], strict=True)
    wanted = tuple(size if n != 1 and sizes.agree(n, size) else 1 for n, size in pairs)
    call.inputs[index] = sizes.conformed(call[index], wanted)


def _elementwise(call: Call) -> None:
    common = _common_shape(call, [_shape(call, index) for index in range(len(call.inputs))])
    for index in range(len(call.inputs)):
        _conform(call, index, common)


def _matmul(call: Call) -> None:
    left, right = _shape(call, 0), _shape(call, 1)
    batch = _common_shape(call, [left[:-2], right[:-2]])
    depth = sizes_of(call).broadcast([left[-1], right[-2:][0]])
    _conform(call, 0, (*batch, *left[-2:-1], depth))
    _conform(call, 1, (*batch, depth, *right[-2:][1:]))


def _concat(call: Call) -> Any:
    if not any(map(varies, call.inputs)):
        return None
    sizes, shapes = sizes_of(call), [_shape(call, index) for index in range(len(call.inputs))]
    axis = call.attrs["axis"] % len(shapes[0])
    common = list(map(sizes.broadcast, zip(*shapes, strict=True)))
    parts = [
        sizes.conformed(x, (*common[:axis], shape[axis], *common[axis + 1 :]))
        for x, shape in zip(call.inputs, shapes, strict=True)
        if shape[axis]
    ]
    return op.concat(parts, axis) if parts else call[0]


def part_of(call: Call, x: Any, axis: int, first: Extent, count: Extent, step: int = 1) -> Any:
    """Of elements that exist."""
    if (first, count, step) == (0, sizes_of(call).shape_of(x)[axis], 1):
        return x
    bounds = ([dimension(n)] for n in (first, first + count * step, step))
    return _emitted(call, op.strided_slice(x, [axis], *bounds, assume_inbound=True))


def _place(bound: Extent, extent: Extent) -> Extent:
    """Where a forward slice's bound falls."""
    if not is_live(bound) and abs(bound) >= TO_THE_END:
        return extent if bound > 0 else 0
    is_negative = lesser(greater(-bound, 0), 1)
    return lesser(greater(bound + is_negative * extent, 0), extent)


def _slice(call: Call) -> Any:
    data_dependent.give_bounds_as_inputs(call)
    if data_dependent.is_usual(call):
        return None
    x, shape, starts, ends = call[0], _shape(call), _extents(call, 1), _extents(call, 2)
    axes, steps = call.fixed(3, "axes"), call.fixed(4, "steps")
    for number, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis = int(number if axes is None else axes[number]) % len(shape)
        if (step := 1 if steps is None else int(steps[number])) > 0:
            first, stop = _place(start, shape[axis]), _place(end, shape[axis])
            count = (greater(stop - first, 0) + min(step, TO_THE_END) - 1) // min(step, TO_THE_END)
            x = part_of(call, x, axis, first, count, min(step, TO_THE_END))
        elif is_live(start, end, shape[axis]) or start < -shape[axis] or end >= TO_THE_END:
            raise UnsupportedError("that goes backward over a size that varies")
        else:
            x = _emitted(
                call, op.strided_slice(x, [axis], [start], [max(end, -TO_THE_END)], [step])
            )
    return x


def _split(call: Call) -> Any:
    if data_dependent.is_usual(call):
        return None
    shape, count = _shape(call), call.attrs["tvm_custom"]["num_outputs"]
    axis = call.attrs.get("axis", 0) % len(shape)
    each = (shape[axis] + count - 1) // count
    lengths = call.attrs.get("split", [each] * (count - 1) + [shape[axis] - (count - 1) * each])
    lengths = lengths if call[1] is None else _extents(call, 1)
    # The plan then requires that the parts make the whole.
    x = sizes_of(call).conformed(call[0], (*shape[:axis], sum(lengths), *shape[axis + 1 :]))
    firsts = itertools.accumulate(lengths, initial=0)
    return [part_of(call, x, axis, *span) for span in zip(firsts, lengths, strict=False)]


def _in_shape(x: Any, shape: Sequence[Extent]) -> Any:
    """Relax's reshape would take a zero for the old size."""
    sizes = dimensions(tuple(shape))
    return op.broadcast_to(constant(0, dtype_of(x)), sizes) if 0 in shape else op.reshape(x, sizes)


def _reshaped(call: Call, shape: Sequence[Extent]) -> Any:
    if not sizes_of(call).agree(math.prod(shape), math.prod(_shape(call))):
        raise UnsupportedError("to a shape whose element count may differ from its input's")
    return _in_shape(call[0], shape)


def _unless_zero(call: Call, wanted: Extent, own: Extent) -> Extent:
    """A zero in a new shape stands for the old size, also where a live size happens to be zero."""
    if not is_live(wanted) or wanted == own:
        return wanted or own
    exact = wanted + (1 - lesser(wanted, 1)) * own
    if not sizes_of(call).agree(exact, wanted):
        return exact
    sizes_of(call).require(exact, wanted)  # With the simple formula, the result can be a view.
    return wanted


def _reshape(call: Call) -> Any:
    if data_dependent.is_usual(call):
        return None
    old, wanted = _shape(call), _extents(call, 1)
    if not call.attrs.get("allowzero"):
        wanted[: len(old)] = (_unless_zero(call, *pair) for pair in zip(wanted, old, strict=False))
    rest = math.prod(old) // (math.prod(n for n in wanted if n != -1) or 1)
    return _reshaped(call, [rest if n == -1 else n for n in wanted])


def _flatten(call: Call) -> Any:
    shape, axis = _shape(call), call.attrs.get("axis", 1)
    return _reshaped(call, [math.prod(shape[:axis]), math.prod(shape[axis:])])


def _squeeze(call: Call) -> Any:
    if not varies(call[0]):
        return None
    shape, axes = _shape(call), call.attrs.get("axes", call.fixed(1, "axes"))
    if axes is None and any(is_live(n) and low(n) <= 1 for n in shape):
        raise UnsupportedError("without axes, on a size that may be 1")
    gone = [a for a, n in enumerate(shape) if n == 1] if axes is None else np.mod(axes, len(shape))
    return _reshaped(call, [n for axis, n in enumerate(shape) if axis not in gone])


def _expand(call: Call) -> Any:
    if data_dependent.is_usual(call):
        return None
    common = _common_shape(call, [_shape(call), tuple(_extents(call, 1))])
    _conform(call, 0, common)
    return op.broadcast_to(call[0], dimensions(common))


def _tile(call: Call) -> Any:
    if data_dependent.is_usual(call):
        return None
    axes = list(zip(_extents(call, 1), _shape(call), strict=True))
    apart = _in_shape(call[0], [n for _, own in axes for n in (1, own)])
    repeated = _emitted(call, op.broadcast_to(apart, dimensions(tuple(itertools.chain(*axes)))))
    return _in_shape(repeated, list(map(math.prod, axes)))


def _constant_of_shape(call: Call) -> Any:
    given = call.attrs.get("value")
    value = constant(0, "float32") if given is None else constant(to_array(given).reshape(()))
    return op.broadcast_to(value, dimensions(tuple(_extents(call, 0))))


def padded(call: Call, x: Any, axis: int, widths: Sequence[Extent], value: Any) -> Any:
    """Along one axis, with a value. A negative width crops."""
    shape, (before, after) = sizes_of(call).shape_of(x), (greater(-n, 0) for n in widths)
    x = part_of(call, x, axis, before, shape[axis] - before - after)
    first, last = (
        [op.broadcast_to(value, dimensions((*shape[:axis], n, *shape[axis + 1 :])))] if n else []
        for n in (greater(width, 0) for width in widths)
    )
    return _emitted(call, op.concat([*first, x, *last], axis)) if first or last else x


def _pad(call: Call) -> Any:
    if data_dependent.is_usual(call) or call.text("mode", "constant") != "constant":
        return data_dependent.CONVERTERS["Pad"](call)
    x, pads = call[0], call.attrs["pads"] if call.opset < 11 else _extents(call, 1)
    value = call.like(call.attrs.get("value", 0)) if call[2] is None else op.reshape(call[2], ())
    axes, half = call.fixed(3, "axes"), len(pads) // 2
    for number, axis in enumerate(range(half) if axes is None else axes % len(_shape(call))):
        x = padded(call, x, int(axis), pads[number::half], value)
    return x


def _holding(call: Call, value: Extent, dtype: str) -> Any:
    values: Array = np.array(value, object)
    return sizes_of(call).holding(values, dtype)


def _range(call: Call) -> Any:
    (start,), (limit,), (delta,) = (_extents(call, index) for index in range(3))
    if is_live(delta):
        raise UnsupportedError("with a step that varies")
    count = greater(-((start - limit) // delta), 0)
    if not is_live(count):
        places = constant(np.arange(count), "int64")
    else:
        places = call.builder.emit_te(
            lambda shape: te.compute(shape, lambda i: i.astype("int64"), "places"),
            [dimension(count)],
            primfunc_name_hint="range",
        )
    scaled = places if delta == 1 else op.multiply(places, constant(delta, "int64"))
    moved = op.add(scaled, _holding(call, start, "int64")) if start else scaled
    return cast(call.builder.normalize(moved), dtype_of(call[0]))


def _gather(call: Call) -> Any:
    if not varies(call[0]):
        return None
    shape, indices = _shape(call), call[1]
    axis = call.attrs.get("axis", 0) % len(shape)
    is_single = is_constant(indices) and (at := indices.value.numpy()).size == 1
    if is_single and -low(shape[axis]) <= at.item() < low(shape[axis]):
        part = part_of(call, call[0], axis, _place(at.item(), shape[axis]), 1)
        return _in_shape(part, (*shape[:axis], *at.shape, *shape[axis + 1 :]))
    extent, zero = _holding(call, shape[axis], dtype_of(indices)), call.like(0, 1)
    places = op.where(op.less(indices, zero), op.add(indices, extent), indices)
    return op.take(call[0], places, axis, "clip")


def _softmax(call: Call) -> Any:
    """Before opset 13 it is defined on a matrix, which makes no difference along the last axis."""
    rank = len(_shape(call))
    is_last = call.attrs.get("axis", -1 if call.opset >= 13 else 1) % rank == rank - 1
    return op.nn.softmax(call[0], -1) if is_last else None


def _reaches(call: Call, taps: Sequence[int]) -> list[int]:
    dilations = call.attrs.get("dilations", [1] * len(taps))
    return [(size - 1) * dilation + 1 for size, dilation in zip(taps, dilations, strict=True)]


def _pad_the_same(call: Call, taps: Sequence[int], value: float) -> None:
    """With a stride, `auto_pad` varies with the size, which a window's padding cannot."""
    extents, strides = _shape(call)[2:], call.attrs.get("strides", [1])
    if not (
        call.text("auto_pad", "").startswith("SAME") and is_live(*extents) and max(strides) > 1
    ):
        return
    order = 1 if call.attrs.pop("auto_pad") == b"SAME_UPPER" else -1
    for axis, (n, reach, stride) in enumerate(
        zip(extents, _reaches(call, taps), strides, strict=True), 2
    ):
        if stride - reach > _MOST_SKIPPED:
            raise UnsupportedError("with auto_pad and a stride far beyond its window")
        total = greater((n - 1) // stride * stride + reach - n, 0)
        widths = total // 2, total - total // 2
        call.inputs[0] = padded(call, call[0], axis, widths[::order], call.like(value))


def _require_room(call: Call, taps: Sequence[int]) -> None:
    """Where a strided window is larger than its padded input, ONNX gives no output, and ONNX
    Runtime may give one.
    """
    if call.attrs.get("ceil_mode") or call.text("auto_pad", "").startswith("SAME"):
        return
    sizes, rank = sizes_of(call), len(taps)
    pads, strides = call.attrs.get("pads", [0] * 2 * rank), call.attrs.get("strides", [1] * rank)
    for axis, (n, reach) in enumerate(zip(_shape(call)[2:], _reaches(call, taps), strict=True)):
        if is_live(n) and strides[axis] > 1:
            lacking = greater(reach - n - pads[axis] - pads[rank + axis], 0)
            if not sizes.agree(lacking, 0):
                raise UnsupportedError("whose window may be larger than its input")
            sizes.require(lacking, 0)


def _conv(call: Call) -> None:
    """Its weights say how many channels it takes."""
    shape, weights = _shape(call), call.shape(1)
    channels = weights[1] * call.attrs.get("group", 1)
    call.inputs[0] = sizes_of(call).conformed(call[0], (shape[0], channels, *shape[2:]))
    _require_room(call, weights[2:])
    _pad_the_same(call, weights[2:], 0)


def _pool(call: Call) -> None:
    """`ceil_mode` adds no window that would begin in the padding, for which TVM's sizes need a
    branch. More padding does the same, unless a mean counts it.
    """
    attrs, extents = call.attrs, _shape(call)[2:]
    _require_room(call, attrs["kernel_shape"])
    is_explicit = call.text("auto_pad", "NOTSET") == "NOTSET"
    if not (attrs.get("ceil_mode") and is_explicit and is_live(*extents)):
        return
    rank = len(extents)
    pads, strides = attrs.get("pads", [0] * 2 * rank), attrs.get("strides", [1] * rank)
    if attrs.get("count_include_pad") and any(pads):
        return
    axes = zip(pads[rank:], strides, _reaches(call, attrs["kernel_shape"]), strict=True)
    after = (min(padding + stride, reach) - 1 for padding, stride, reach in axes)
    attrs.update(pads=[*pads[:rank], *after], ceil_mode=0, count_include_pad=0)


def _max_pool(call: Call) -> None:
    _pool(call)
    if "float" in dtype_of(call[0]) and not call.attrs.get("ceil_mode"):
        _pad_the_same(call, call.attrs["kernel_shape"], -math.inf)


CONVERTERS: dict[str, Converter] = {
    **data_dependent.CONVERTERS,
    **dict.fromkeys(data_dependent.BROADCASTING, _elementwise),
    "AveragePool": _pool,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Conv": _conv,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "LpPool": lambda call: _require_room(call, call.attrs["kernel_shape"]),
    "MatMul": _matmul,
    "MaxPool": _max_pool,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Size": lambda call: _holding(call, math.prod(_shape(call)), "int64"),
    "Slice": _slice,
    "Softmax": _softmax,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
}

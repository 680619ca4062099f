"""Operators that move elements without computing on them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax, tirx

from trimfleet.compiler.graph.converters.base import (
    Call,
    Converter,
    UnsupportedError,
    cast,
    constant,
    is_constant,
)
from trimfleet.compiler.graph.converters.sizes import Size, is_fixed, same, simplified, size, span
from trimfleet.compiler.graph.reader import dtype_of

op = relax.op


def _cast(call: Call) -> Any:
    to = onnx.helper.tensor_dtype_to_np_dtype(call.attrs["to"])
    return call[0] if isinstance(call[0].ty, relax.TensorType) and to == dtype_of(call[0]) else None


def _slice(call: Call) -> Any:
    """TVM's fails on a backward slice that selects nothing, and clamps its start otherwise."""
    shape = list(call.shape())
    starts, ends, axes, steps = (call.fixed(index, "bounds") for index in (1, 2, 3, 4))
    if starts is None or ends is None:
        return call[0]
    chosen = [int(axis) % len(shape) for axis in (range(len(starts)) if axes is None else axes)]
    strides = [1] * len(starts) if steps is None else steps.tolist()
    bounds = []
    for axis, *given in zip(chosen, starts, ends, strides, strict=True):
        start, end, step = map(size, given)
        first, count = (int(simplified(n)) for n in span(size(shape[axis]), start, end, step))
        stride = int(step) if count > 1 else 1
        stop = first + (count - 1) * stride + (1 if stride > 0 else -1)
        bounds.append((first, stop if stop >= 0 else -shape[axis] - 1, stride))
        shape[axis] = count
    if 0 in shape:
        return call.like(np.zeros(shape))
    return op.strided_slice(call[0], chosen, *map(list, zip(*bounds, strict=True)))


def _concat(call: Call) -> Any:
    axis = call.attrs["axis"]
    filled = [x for n, x in enumerate(call.inputs) if not same(call.dims(n)[axis], size(0))]
    call.inputs[:] = filled or call.inputs[:1]


def _split(call: Call) -> Any:
    """TVM's gives a single part no tuple."""
    return call[0] if call.attrs["tvm_custom"]["num_outputs"] == 1 else None


def _pad(call: Call) -> Any:
    """TVM's cannot crop, mirror or wrap more than once, or take the value at run time."""
    pads = call.attrs["pads"] if call.opset < 11 else call.fixed(1, "pads")
    if pads is None:
        return call[0]
    by_constant = call.text("mode", "constant") == "constant"
    shape = call.shape()
    axes = call.fixed(3, "axes")
    widths = np.zeros((len(shape), 2), np.int64)
    widths[slice(None) if axes is None else axes] = np.reshape(pads, (2, -1)).T
    mode: Any = call.text("mode", "constant")
    fits = by_constant or (widths.max(axis=1) < shape).all()
    if fits and widths.min() >= 0 and (call[2] is None or is_constant(call[2])):
        return None
    x, inside = call[0], np.ones((1,) * len(shape), bool)
    for axis, (extent, pair) in enumerate(zip(shape, widths, strict=True)):
        if not pair.any():
            continue
        places = np.arange(-pair[0], extent + pair[1])
        along = (places >= 0) & (places < extent)
        inside = inside & along.reshape(-1, *(1 for _ in shape[axis + 1 :]))
        if mode != "constant":
            places = np.pad(places[along], pair.clip(0), mode)
        x = op.take(x, constant(places), axis, mode="clip")
    if mode != "constant":
        return x
    value = call.like(call.attrs.get("value", 0)) if call[2] is None else op.reshape(call[2], ())
    return op.where(constant(inside), x, value)


def _one_hot(call: Call) -> Any:
    """TVM's loses the values' type, and takes only integer indices."""
    depth, rank = int(np.asarray(call.fixed(1, "depth")).item()), len(call.dims()) + 1
    axis = call.attrs.get("axis", -1) % rank
    indices = op.expand_dims(cast(call[0], "int64"), axis)
    places = np.arange(depth).reshape(-1, *[1] * (rank - 1 - axis))
    hot = op.logical_or(*(op.equal(indices, constant(each)) for each in (places, places - depth)))
    off, on = (op.strided_slice(call[2], [0], [at], [at + 1]) for at in (0, 1))
    return op.where(hot, on, off)


def _eye_like(call: Call) -> Any:
    to = call.attrs.get("dtype")
    dtype = str(onnx.helper.tensor_dtype_to_np_dtype(to)) if to else dtype_of(call[0])
    rows, columns = call.shape()
    return constant(np.eye(rows, columns, call.attrs.get("k", 0)), dtype)


def _expand(call: Call) -> Any:
    """TVM's cannot expand to nothing."""
    if is_constant(call[1]) and 0 in (sizes := call[1].value.numpy().tolist()):
        return call.like(np.zeros(np.broadcast_shapes(call.shape(), sizes)))
    return None


def _bound(call: Call, sizes: Sequence[Size]) -> None:
    """As for Gather, an index out of range takes the nearest place, not other memory.

    `sizes` has one limit for all indices, or one for each place on their last axis.
    """
    if all(map(is_fixed, sizes)):
        limits = np.maximum(1, list(map(int, sizes)))
        highest, lowest = constant(limits - 1, "int64"), constant(-limits, "int64")
    else:
        one = constant(1, "int64")
        highest = op.maximum(call.sizes.tensor(sizes), one) - one
        lowest = -highest - one
    inside = op.minimum(cast(call[1], "int64"), highest)
    call.inputs[1] = call.builder.emit(op.maximum(inside, lowest))


def _refuse_mean(call: Call) -> None:
    if call.text("reduction", "") == "mean":
        raise UnsupportedError("with the reduction mean")


def _along_axis(call: Call) -> Any:
    _refuse_mean(call)
    _bound(call, [call.dims()[call.attrs.get("axis", 0)]])


def _by_coordinates(call: Call) -> Any:
    _refuse_mean(call)
    if not is_fixed(depth := call.dims(1)[-1]):
        raise UnsupportedError("with coordinates whose number depends on the data")
    _bound(call, call.dims()[call.attrs.get("batch_dims", 0) :][: int(depth)])


def _top_k(call: Call) -> Any:
    if (dtype := dtype_of(call[0])) not in ("float32", "float64", "int32", "int64"):
        raise UnsupportedError(f"of {dtype}")
    if is_constant(call[1]) and not call[1].value.numpy().any():  # TVM takes none for all.
        shape = list(call.shape())
        shape[call.attrs.get("axis", -1)] = 0
        return [call.like(np.zeros(shape)), constant(np.zeros(shape), "int64")]
    call.attrs["sorted"] = 1  # One of the orders that an unsorted result may have.
    return None


def _unique(call: Call) -> Any:
    if "axis" not in call.attrs:
        call.inputs[0] = call.builder.emit(op.flatten(call[0]))


def _ranks(call: Call, least: float | None) -> Any:
    """Positive scores in the same order, and zero for those not over `least`."""
    order = op.argsort(call[1], -1, descending=True)
    ranks = constant(2**24, "float32") - op.astype(op.argsort(order, -1), "float32")
    if least is not None:
        ranks = op.where(op.greater(call[1], call.like(least, 1)), ranks, call.like(0, 1))
    return call.builder.emit(ranks)


def _corners(call: Call) -> Any:
    """The boxes as their lower corners, then their upper ones."""
    first, second = (op.strided_slice(call[0], [2], [at], [at + 2]) for at in (0, 2))
    if call.attrs.get("center_point_box"):
        half = second / call.like(2)
        first, second = first - half, first + half
    return op.concat([op.minimum(first, second), op.maximum(first, second)], 2)


def _non_max_suppression(call: Call) -> Any:
    """TVM's has other defaults, takes those for run-time limits, and drops a box at the limit.

    It also declares as many rows as there can be, although it gives only those that it found.
    """
    most, overlap, score = (call.fixed(index, "limits") for index in (2, 3, 4))
    boxes = call.dims()[1]
    if most is None or most.item() <= 0 or same(boxes, size(0)):
        return constant(np.zeros((0, 3)), "int64")
    floats = np.finfo(np.float32)
    above = np.nextafter(np.float32(0 if overlap is None else overlap.item()), floats.max)
    scores = call[1]
    if score is None or score.item() < 0:  # It also takes a score of zero or less for no box.
        scores, score = _ranks(call, None if score is None else score.item()), np.zeros(())
    found = op.vision.all_class_non_max_suppression(
        _corners(call),
        scores,
        constant(min(most.item(), int(boxes) if is_fixed(boxes) else 2**24), "int64"),
        constant(max(above, floats.tiny), "float32"),
        constant(score.item(), "float32"),
        output_format="onnx",
    )
    rows = call.builder.emit(relax.TupleGetItem(call.builder.emit(found), 0))
    return call.builder.match_cast(rows, relax.TensorType([tirx.Var("rows", "int64"), 3], "int64"))


CONVERTERS: dict[str, Converter] = {
    "Cast": _cast,
    "Concat": _concat,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "GatherElements": _along_axis,
    "GatherND": _by_coordinates,
    "NonMaxSuppression": _non_max_suppression,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Scatter": _along_axis,
    "ScatterElements": _along_axis,
    "ScatterND": _by_coordinates,
    "Slice": _slice,
    "Split": _split,
    "TopK": _top_k,
    "Unique": _unique,
}

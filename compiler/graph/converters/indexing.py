"""Operators that move elements without computing on them."""

import math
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
    dtype_of,
    is_constant,
)
from trimfleet.compiler.graph.reader import static_shape

op = relax.op


def _shape(call: Call) -> Any:
    if (shape := static_shape(call[0].ty)) is None:
        return None
    return constant(shape[call.attrs.get("start", 0) : call.attrs.get("end")], "int64")


def _size(call: Call) -> Any:
    shape = static_shape(call[0].ty)
    return None if shape is None else constant(math.prod(shape), "int64")


def _cast(call: Call) -> Any:
    to = onnx.helper.tensor_dtype_to_np_dtype(call.attrs["to"])
    return call[0] if isinstance(call[0].ty, relax.TensorType) and to == dtype_of(call[0]) else None


def _slice(call: Call) -> Any:
    if call.opset < 10:
        given = (call.attrs.get(name) for name in ("starts", "ends", "axes"))
        call.inputs.extend(None if each is None else constant(each, "int64") for each in given)


def _concat(call: Call) -> Any:
    call.inputs[:] = [x for x in call.inputs if 0 not in (static_shape(x.ty) or ())]


def _split(call: Call) -> Any:
    """TVM's gives a single part no tuple."""
    return call[0] if call.attrs["tvm_custom"]["num_outputs"] == 1 else None


def _pad(call: Call) -> Any:
    """TVM's cannot crop, mirror or wrap more than once, or take the value at run time."""
    if (shape := static_shape(call[0].ty)) is None:
        return None
    pads = call.attrs["pads"] if call.opset < 11 else call.fixed(1, "pads")
    if pads is None:
        return call[0]
    axes = call.fixed(3, "axes")
    widths = np.zeros((len(shape), 2), np.int64)
    widths[slice(None) if axes is None else axes] = np.reshape(pads, (2, -1)).T
    mode: Any = call.text("mode", "constant")
    fits = mode == "constant" or (widths.max(axis=1) < shape).all()
    if fits and widths.min() >= 0 and (call[2] is None or is_constant(call[2])):
        return None
    x, inside = call[0], np.ones((1,) * len(shape), bool)
    for axis, (size, pair) in enumerate(zip(shape, widths, strict=True)):
        if not pair.any():
            continue
        places = np.arange(-pair[0], size + pair[1])
        along = (places >= 0) & (places < size)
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
    depth, rank = int(np.asarray(call.fixed(1, "depth")).item()), len(call.shape()) + 1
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


def _bound(call: Call, sizes: Any) -> None:
    """As for Gather, an index out of range takes the nearest place, not other memory."""
    sizes = np.maximum(1, sizes)
    inside = op.minimum(cast(call[1], "int64"), constant(sizes - 1, "int64"))
    call.inputs[1] = call.builder.emit(op.maximum(inside, constant(-sizes, "int64")))


def _refuse_mean(call: Call) -> None:
    if call.text("reduction", "") == "mean":
        raise UnsupportedError("with the reduction mean")


def _along_axis(call: Call) -> Any:
    _refuse_mean(call)
    if (shape := static_shape(call[0].ty)) is not None:
        _bound(call, shape[call.attrs.get("axis", 0)])


def _by_coordinates(call: Call) -> Any:
    _refuse_mean(call)
    call.inputs[1] = call.builder.normalize(cast(call[1], "int64"))
    shape, indices = static_shape(call[0].ty), call[1].ty.shape
    depth = indices.values[-1] if isinstance(indices, relax.ShapeExpr) else None
    if shape is not None and isinstance(depth, tirx.IntImm):
        _bound(call, shape[call.attrs.get("batch_dims", 0) :][: int(depth)])


def _top_k(call: Call) -> Any:
    if (dtype := dtype_of(call[0])) not in ("float32", "float64", "int32", "int64"):
        raise UnsupportedError(f"of {dtype}")
    call.attrs["sorted"] = 1  # One of the orders that an unsorted result may have.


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


def _non_max_suppression(call: Call) -> Any:
    """TVM's has other defaults, takes those for run-time limits, and drops a box at the limit."""
    most, overlap, score = (call.fixed(index, "limits") for index in (2, 3, 4))
    floats = np.finfo(np.float32)
    above = np.nextafter(np.float32(0 if overlap is None else overlap.item()), floats.max)
    boxes = (static_shape(call[0].ty) or (0, 2**24))[1]
    limits = 0 if most is None else min(most.item(), boxes), max(above, floats.tiny)
    if score is None or score.item() < 0:  # It also takes a score of zero or less for no box.
        call.inputs[1], score = (
            _ranks(call, None if score is None else score.item()),
            np.zeros((), np.float32),
        )
    call.inputs[2:] = map(constant, (*limits, score))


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
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "Split": _split,
    "TopK": _top_k,
    "Unique": _unique,
}

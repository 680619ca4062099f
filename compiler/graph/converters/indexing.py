"""Operators that move elements without computing on them."""

import math
from typing import Any

import numpy as np
import onnx
from tvm import relax

from trimfleet.compiler.graph.converters.base import (
    Call,
    Converter,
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
        if pair.any():
            kept = np.arange(max(0, -pair[0]), size + min(0, pair[1]))
            x = op.take(x, constant(np.pad(kept, pair.clip(0), mode)), axis, mode="clip")
            along = np.pad(np.ones(len(kept), bool), pair.clip(0))
            inside = inside & along.reshape(-1, *(1 for _ in shape[axis + 1 :]))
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


def _top_k(call: Call) -> Any:
    call.attrs["sorted"] = 1  # One of the orders that an unsorted result may have.


CONVERTERS: dict[str, Converter] = {
    "Cast": _cast,
    "Concat": _concat,
    "EyeLike": _eye_like,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "Split": _split,
    "TopK": _top_k,
}

"""Quantisation and its inverse. `qoperators` writes the quantised operators in terms of these."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax

from trimfleet.compiler.graph.converters.base import (
    Call,
    Converter,
    UnsupportedError,
    constant,
    is_constant,
)
from trimfleet.compiler.graph.dimensions import shape_in
from trimfleet.compiler.graph.reader import dtype_of, static_shape

op = relax.op
_BYTES, _LEVELS = ("uint8", "int8"), 255
CAST_OF_SUMS = "trimfleet: exact sums"
"""The name of the node that ends the float form of MatMulInteger or ConvInteger."""


def holds_bytes(expr: Any) -> bool:
    """Whether this is a variable of a known shape, in uint8 or int8."""
    if not isinstance(expr, relax.Var) or shape_in(expr.ty) is None:
        return False
    return expr.ty.dtype is not None and dtype_of(expr) in _BYTES


def dequantises_weights(node: onnx.NodeProto, inputs: Sequence[Any]) -> bool:
    """Folding such a node would make float32 of what an integer kernel can take."""
    if node.op_type != "DequantizeLinear":
        return False
    in_blocks = any(each.name == "block_size" and each.i for each in node.attribute)
    return dtype_of(inputs[0]) in _BYTES and inputs[0].ty.ndim > 1 and not in_blocks


def has_integer_kernel(x: Any, weights: Any, x_zero: Any = None, weight_zero: Any = None) -> bool:
    """For the inputs of MatMulInteger or ConvInteger."""
    return (
        holds_bytes(x)
        and is_constant(weights)
        and min(x.ty.ndim, weights.ty.ndim) > 1
        and (x_zero is None or static_shape(x_zero.ty) in ((), (1,)))
        and (weight_zero is None or (is_constant(weight_zero) and weight_zero.ty.ndim < 2))
    )


def _alike(call: Call) -> None:
    """Relax wants a scale and a zero point of one shape, with no axes if they are one value."""
    if call.attrs.get("block_size"):
        raise UnsupportedError("in blocks")
    given = [index for index in (1, 2) if call[index] is not None]
    for index in (each for each in given if static_shape(call[each].ty) == (1,)):
        single = call[index]
        call.inputs[index] = (
            constant(single.value.numpy()[0])
            if is_constant(single)
            else call.builder.emit(op.reshape(single, ()))
        )
    shape = max(static_shape(call[index].ty) or () for index in given)
    for index in (each for each in given if is_constant(call[each])):
        call.inputs[index] = constant(np.broadcast_to(call[index].value.numpy(), shape).copy())


def _dequantize(call: Call) -> None:
    if call[2] is None:
        call.inputs[2:] = [constant(0, dtype_of(call[0]))]
    _alike(call)


def _dynamic(call: Call) -> list[Any]:
    """As ONNX Runtime has it: the range includes zero, and the scale of all zeros is one."""
    emit, x, zero = call.builder.emit, call[0], call.like(0)
    low, high = emit(op.minimum(op.min(x), zero)), op.maximum(op.max(x), zero)
    span = emit(high - low)
    scale = emit(op.where(op.equal(span, zero), call.like(1), span / call.like(_LEVELS)))
    place = op.minimum(op.round(op.negative(low) / scale), call.like(_LEVELS))
    zero_point = emit(op.astype(place, "uint8"))
    return [op.quantize(x, scale, zero_point, axis=0, out_dtype="uint8"), scale, zero_point]


def _cast(call: Call) -> Any:
    """TVM's adds steps that wrap values around, which would hide the sums from their pattern."""
    return op.astype(call[0], "int32") if call.attrs["tvm_custom"]["name"] == CAST_OF_SUMS else None


def _conv_integer(call: Call) -> None:
    raise UnsupportedError(
        "without constant weights and one zero point, or on a GPU, or with --space metaschedule"
    )


CONVERTERS: dict[str, Converter] = {
    "Cast": _cast,
    "ConvInteger": _conv_integer,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic,
    "QuantizeLinear": _alike,
}

"""Reductions, where TVM's go wrong at the edges: infinities, integers and booleans."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax

from trimfleet.compiler.graph.converters.base import Call, Converter, constant, dtype_of
from trimfleet.compiler.graph.reader import static_shape

op = relax.op


def _over(call: Call) -> tuple[list[int] | None, bool]:
    """The axes, None for all of them, and whether they are kept."""
    axes = call.attrs.get("axes", call.fixed(1, "axes"))
    none: list[int] | None = [] if call.attrs.get("noop_with_empty_axes") else None
    return none if axes is None else list(map(int, axes)), bool(call.attrs.get("keepdims", 1))


def _extreme(reduce: Any) -> Converter:
    def convert(call: Call) -> Any:
        """TVM has no order for booleans."""
        if dtype_of(call[0]) != "bool":
            return None
        axes, kept = _over(call)
        return (
            call[0]
            if axes == []
            else op.astype(reduce(op.astype(call[0], "uint8"), axes, kept), "bool")
        )

    return convert


def _of_integers(reduce: Callable[[Any, list[int] | None, bool], Any]) -> Converter:
    def convert(call: Call) -> Any:
        """TVM's loses their type."""
        if "int" not in (dtype := dtype_of(call[0])) or _over(call)[0] == []:
            return None
        return op.astype(reduce(op.astype(call[0], "float64"), *_over(call)), dtype)

    return convert


def _log_sum_exp(call: Call) -> Any:
    """TVM's subtracts an infinite maximum from itself."""
    if "float" not in dtype_of(call[0]) or _over(call)[0] == []:
        return None
    (axes, kept), most = _over(call), np.finfo(dtype_of(call[0])).max
    shift = op.minimum(op.maximum(op.max(call[0], axes, True), call.like(-most)), call.like(most))
    shift = call.builder.emit(shift)
    result = op.log(op.sum(op.exp(call[0] - shift), axes, True)) + shift
    return result if kept else op.squeeze(result, axes)


def _first(find: Any, x: Any, axis: int, kept: bool) -> Any:
    """TVM answers -1 for a row in which every value is the type's extreme."""
    return op.maximum(find(x, axis, kept), constant(0, "int64"))


def _position(find: Any) -> Converter:
    def convert(call: Call) -> Any:
        axis, kept = call.attrs.get("axis", 0), bool(call.attrs.get("keepdims", 1))
        if not call.attrs.get("select_last_index"):
            return _first(find, call[0], axis, kept)
        last = constant(call.shape()[axis] - 1, "int64")
        return last - _first(find, op.flip(call[0], axis), axis, kept)

    return convert


def _hardmax(call: Call) -> Any:
    if (shape := static_shape(call[0].ty)) is None:
        return None
    axis = call.attrs.get("axis", -1 if call.opset >= 13 else 1) % len(shape)
    rows = shape if call.opset >= 13 else (*shape[:axis], math.prod(shape[axis:]))
    places = np.arange(rows[axis]).reshape(-1, *(1 for _ in rows[axis + 1 :]))
    hot = op.equal(_first(op.argmax, op.reshape(call[0], rows), axis, True), constant(places))
    return op.reshape(op.astype(hot, dtype_of(call[0])), shape)


CONVERTERS: dict[str, Converter] = {
    "ArgMax": _position(op.argmax),
    "ArgMin": _position(op.argmin),
    "Hardmax": _hardmax,
    "ReduceL2": _of_integers(lambda x, axes, kept: op.sqrt(op.sum(x * x, axes, kept))),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _extreme(op.max),
    "ReduceMean": _of_integers(op.mean),
    "ReduceMin": _extreme(op.min),
}

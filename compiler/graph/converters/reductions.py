"""Reductions, where TVM's go wrong at the edges: infinities, integers and booleans."""

import math
from typing import Any

import numpy as np
from tvm import relax, te

from trimfleet.compiler.graph.converters.base import Call, Converter, constant
from trimfleet.compiler.graph.converters.sizes import product, size
from trimfleet.compiler.graph.reader import dtype_of, static_shape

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


def _l2(call: Call) -> Any:
    """Of integers. TVM's loses their type."""
    if "int" not in (dtype := dtype_of(call[0])) or _over(call)[0] == []:
        return None
    wide = op.astype(call[0], "float64")
    return op.astype(op.sqrt(op.sum(wide * wide, *_over(call))), dtype)


def _mean(call: Call) -> Any:
    """Of integers, exactly. TVM's loses their type."""
    if "int" not in (dtype := dtype_of(call[0])) or _over(call)[0] == []:
        return None
    (axes, kept), dims = _over(call), call.dims()
    count = product(dims if axes is None else [dims[axis] for axis in axes])
    divisor = call.scalar(te.max(count, size(1)))
    wide = "uint64" if dtype == "uint64" else "int64"
    total = op.sum(op.astype(call[0], wide), axes, kept)
    return op.astype(op.divide(total, op.astype(divisor, wide)), dtype)


def _cumulative_sum(call: Call) -> Any:
    """In float64, since a running sum of float32 drifts."""
    axis = int(np.asarray(call.fixed(1, "axis")).item())
    if (dtype := dtype_of(call[0])) != "float32":
        return None

    def flip(x: Any) -> Any:
        return op.flip(x, axis) if call.attrs.get("reverse") else x

    wide = flip(op.astype(call[0], "float64"))
    sums = op.cumsum(wide, axis % len(call.dims()), exclusive=bool(call.attrs.get("exclusive")))
    return op.astype(flip(sums), dtype)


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
        last = call.scalar(call.dims()[axis]) - constant(1, "int64")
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
    "CumSum": _cumulative_sum,
    "Hardmax": _hardmax,
    "ReduceL2": _l2,
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _extreme(op.max),
    "ReduceMean": _mean,
    "ReduceMin": _extreme(op.min),
}

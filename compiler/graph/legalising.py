"""Legalises Relax operators without a sketch, where TVM's loop nests are unsafe or inexact."""

import math
from collections.abc import Callable
from typing import Any

from tvm import te, tirx, topi

from trimfleet.compiler.graph.reader import dtype_of

_Legalize = Callable[[Any, Any], Any]


def _take(builder: Any, call: Any) -> Any:
    """TVM's would read outside the table, for an index out of range or an empty table."""
    mode = "clip" if call.attrs.mode == "fast" else call.attrs.mode

    def take(table: Any, indices: Any) -> Any:
        axis = call.attrs.axis
        if axis is None or isinstance(table.shape[axis], tirx.IntImm) or mode != "clip":
            return topi.take(table, indices, axis, mode=mode)
        axis, rank = int(axis) % len(table.shape), len(indices.shape)
        rows, zero = table.shape[axis], tirx.const(0, dtype_of(call.args[0]))

        def element(*at: Any) -> Any:
            row = te.max(te.min(indices(*at[axis : axis + rank]).astype("int64"), rows - 1), 0)
            return tirx.if_then_else(rows > 0, table(*at[:axis], row, *at[axis + rank :]), zero)

        shape = [*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]]
        return te.compute(shape, element, "take")

    return builder.call_te(take, *call.args)


def _greater(a: Any, b: Any) -> Any:
    """NaN if either is."""
    return tirx.Select(tirx.any(a > b, tirx.isnan(a)), a, b)


def _lesser(a: Any, b: Any) -> Any:
    return tirx.Select(tirx.any(a < b, tirx.isnan(a)), a, b)


def _for_floats(compute: Callable[..., Any], name: str) -> _Legalize:
    """`compute` takes the call and its tensors."""

    def legalize(builder: Any, call: Any) -> Any:
        if "float" not in dtype_of(call.args[0]):
            return call.op.get_attr("FLegalize")(builder, call)
        return builder.call_te(lambda *xs: compute(call, *xs), *call.args, primfunc_name_hint=name)

    return legalize


def _elementwise(apply: Callable[..., Any]) -> Callable[..., Any]:
    def compute(call: Any, *tensors: Any) -> Any:
        def element(*at: Any) -> Any:
            def read(x: Any) -> Any:
                places = zip(at[len(at) - len(x.shape) :], x.shape, strict=True)
                return x(*(0 if _is_one(n) else i for i, n in places))

            return apply(*map(read, tensors))

        ranked = [[1] * (call.ty.ndim - len(x.shape)) + list(x.shape) for x in tensors]
        shape = [
            next((n for n in sizes if not _is_one(n)), 1) for sizes in zip(*ranked, strict=True)
        ]
        return te.compute(shape, element, "elementwise")

    return compute


def _is_one(size: Any) -> bool:
    return isinstance(size, int | tirx.IntImm) and int(size) == 1


def _axes(call: Any, x: Any) -> list[int]:
    rank = len(x.shape)
    return (
        list(range(rank)) if call.attrs.axis is None else [int(a) % rank for a in call.attrs.axis]
    )


def _reduced(
    call: Any, x: Any, reducer: Callable[..., Any], read: Callable[[Any], Any] = lambda v: v
) -> Any:
    axes = {axis: te.reduce_axis((0, x.shape[axis]), f"k{axis}") for axis in _axes(call, x)}
    kept = [axis for axis in range(len(x.shape)) if call.attrs.keepdims or axis not in axes]

    def element(*at: Any) -> Any:
        places = dict(zip(kept, at, strict=True)) | axes
        value = read(x(*(places[axis] for axis in range(len(x.shape)))))
        return reducer(value, axis=list(axes.values())) if axes else value

    return te.compute([1 if axis in axes else x.shape[axis] for axis in kept], element, "reduce")


def _extreme(combine: Callable[[Any, Any], Any], start: float) -> Callable[..., Any]:
    """TVM's drops NaN, and starts from the largest finite value."""
    reducer = te.comm_reducer(combine, lambda dtype: tirx.const(start, dtype))
    return lambda call, x: _reduced(call, x, reducer)


def _sum(call: Any, x: Any, *, mean: bool = False) -> Any:
    """In float64, since one running sum of float32 drifts. The mean of nothing is zero."""
    total = _reduced(call, x, te.sum, lambda value: value.astype("float64"))
    count = math.prod(
        (x.shape[axis] for axis in _axes(call, x) if mean), start=tirx.IntImm("int64", 1)
    )
    divisor, dtype = te.max(count, 1).astype("float64"), dtype_of(call.args[0])
    return te.compute(total.shape, lambda *at: (total(*at) / divisor).astype(dtype), "narrow")


def in_c(name: str, *operands: Any) -> Any:
    """A call of C's maths library."""
    dtype = str(operands[0].ty)
    return tirx.call_pure_extern(dtype, f"{name}f" if dtype == "float32" else name, *operands)


def _from_c(name: str) -> _Legalize:
    return _for_floats(_elementwise(lambda x: in_c(name, x)), name)


def _relu(x: Any) -> Any:
    return _greater(x, tirx.const(0, str(x.ty)))


LOOP_NESTS: dict[str, _Legalize] = {
    "relax.take": _take,
    "relax.maximum": _for_floats(_elementwise(_greater), "maximum"),
    "relax.minimum": _for_floats(_elementwise(_lesser), "minimum"),
    "relax.nn.relu": _for_floats(_elementwise(_relu), "relu"),
    "relax.max": _for_floats(_extreme(_greater, -math.inf), "max"),
    "relax.min": _for_floats(_extreme(_lesser, math.inf), "min"),
    "relax.sum": _for_floats(_sum, "sum"),
    "relax.mean": _for_floats(lambda call, x: _sum(call, x, mean=True), "mean"),
    # TVM's formulas for these lose small values, or overflow.
    **{f"relax.{name}": _from_c(name) for name in ("tanh", "erf")},
}
"""By the name of the Relax operator."""

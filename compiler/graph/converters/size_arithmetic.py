"""Computes an operator on tensors of sizes while the model is imported, as formulas."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from trimfleet.compiler.graph.converters.base import Call, is_constant
from trimfleet.compiler.graph.converters.live_sizes import LiveSizes
from trimfleet.compiler.graph.reader import dtype_of
from trimfleet.compiler.live.formulas import Extent, extremes, greatest, least
from trimfleet.compiler.live.size_tensors import MOST_SIZES
from trimfleet.runtime.tensors import Array

Fold = Callable[[list[Any]], list[Array] | None]
"""Runs the operator on arrays."""
_MOVING = {"Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze"}
_MOVING |= {"Tile", "Transpose", "Unsqueeze"}
# These hold every size exactly, or as nearly as the source's own arithmetic does.
_WIDE_TYPES = ("int32", "int64", "float32", "float64")


class _UndecidedError(Exception):
    """The result is no one formula, so it is computed at run time."""


def lesser(a: Extent, b: Extent) -> Extent:
    """As `least`, with more effort to find that it is always the same one."""
    lowest, highest = extremes(a - b)
    return a if highest <= 0 else b if lowest >= 0 else least(a, b)


def greater(a: Extent, b: Extent) -> Extent:
    return -lesser(-a, -b)


def _is_less(a: Extent, b: Extent) -> bool:
    lowest, highest = extremes(a - b)
    if lowest < 0 <= highest:
        raise _UndecidedError
    return highest < 0


def _is_equal(a: Extent, b: Extent) -> bool:
    return not (_is_less(a, b) or _is_less(b, a))


def _divided(a: Extent, b: Extent) -> Extent:
    """Towards zero."""
    if extremes(b)[0] < 1:
        raise _UndecidedError
    return greater(a, 0) // b - greater(-a, 0) // b


def _remainder(a: Extent, b: Extent) -> Extent:
    """With the sign of `a`."""
    return a - _divided(a, b) * b


def _modulo(a: Extent, b: Extent) -> Extent:
    if extremes(b)[0] < 1:
        raise _UndecidedError
    return a % b


_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": _is_equal,
    "Less": _is_less,
    "Greater": lambda a, b: _is_less(b, a),
    "LessOrEqual": lambda a, b: not _is_less(b, a),
    "GreaterOrEqual": lambda a, b: not _is_less(a, b),
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    **dict.fromkeys(("Cast", "Ceil", "Floor", "Round"), lambda a: a),
    "Abs": lambda a: greatest(a, -a),
    "Add": operator.add,
    "Div": _divided,
    "Max": lambda *sizes: functools.reduce(greater, sizes),
    "Min": lambda *sizes: functools.reduce(lesser, sizes),
    "Mod": _modulo,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": lambda condition, a, b: a if condition else b,
}


def _moved(name: str, call: Call, sizes: LiveSizes, fold: Fold) -> list[Any] | None:
    """The operator is run on the elements' numbers."""
    count = len(call.inputs) if name == "Concat" else 1
    if not all(x is None or is_constant(x) for x in call.inputs[count:]):
        return None
    elements: list[Extent] = []
    numbers = []
    for values in map(sizes.values_of, call.inputs[:count]):
        assert values is not None
        numbers.append(len(elements) + np.arange(values.size).reshape(values.shape))
        elements += values.flat
    results = fold([*numbers, *(x if x is None else x.value.numpy() for x in call.inputs[count:])])
    if not results or any(each.size > MOST_SIZES for each in results):
        return None
    return [sizes.holding(np.array(elements, object)[each], dtype_of(call[0])) for each in results]


def _type_of_result(name: str, call: Call) -> str:
    if name == "Cast":
        return str(onnx.helper.tensor_dtype_to_np_dtype(call.attrs["to"]))
    return "bool" if name in _COMPARISONS else dtype_of(call.inputs[-1])


def on_sizes(name: str, call: Call, sizes: LiveSizes, fold: Fold) -> list[Any] | None:
    """None unless the operator's results are formulas in the sizes that it is given."""
    given = [sizes.values_of(x) for x in call.inputs if x is not None]
    if not any(map(sizes.is_known, call.inputs)) or any(each is None for each in given):
        return None
    if name in _MOVING:
        return _moved(name, call, sizes, fold)
    if name == "ReduceProd" and len(sizes.shape_of(call[0])) == 1:
        shape = (1,) if call.attrs.get("keepdims", 1) else ()
        product = np.full(shape, math.prod(sizes.extents(call[0])))
        return [sizes.holding(product, dtype_of(call[0]))]
    dtype = _type_of_result(name, call)
    is_exact = name in _COMPARISONS or dtype in _WIDE_TYPES
    if name not in _ELEMENTWISE or not is_exact or (name == "Div" and "float" in dtype):
        return None
    apply = _remainder if call.attrs.get("fmod") else _ELEMENTWISE[name]
    on_arrays: Callable[..., Any] = np.frompyfunc(apply, len(given), 1)
    try:
        return [sizes.holding(on_arrays(*given), dtype)]
    except _UndecidedError:
        return None

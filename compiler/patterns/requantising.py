"""Turns quantisation into elementwise steps, as few as will do.

The scales, biases and zero points on the way to a quantisation fold into one factor for each
variable term and one constant, so a product's epilogue is a multiply-add and a saturation.
"""

import dataclasses
import functools
import math

import numpy as np

from trimfleet.compiler import workload as w
from trimfleet.compiler.graph.nodes import (
    Node,
    Parameter,
    Pointwise,
    Quantize,
    Value,
    View,
    shape_of,
)
from trimfleet.compiler.graph.operators import broadcast, step, view
from trimfleet.compiler.patterns.quantised import dequantisation, is_single
from trimfleet.compiler.patterns.rewriting import Graph, either_way, number, operands
from trimfleet.compiler.pointwise import SATURATE
from trimfleet.runtime.tensors import Array

# In steps. A constant of this size is still held to a 2,000th of one.
_LARGE = 2**12
_MOST_DEPTH = 6

_Sum = tuple[list[tuple[Value, Array]], Array]
"""Values with their factors, and a constant. The numbers are float64."""


def _constant(value: Value) -> Array | None:
    return np.asarray(value, float) if isinstance(value, np.ndarray) else None


def _as_sum(x: Value, factor: Array, graph: Graph, depth: int, *, is_inner: bool = False) -> _Sum:
    """x * factor. `is_inner` says that x stands under a factor of the model's own.

    Multiplying out must not make large terms that cancel, as a mask's (1 - keep) * -1e9 would.
    """
    whole: _Sum = [(x, factor)], np.zeros(())
    if parts := dequantisation(x):
        scale, zero = map(_constant, parts[1:])
        if scale is not None and zero is not None and abs(factor * scale * zero).max() < _LARGE:
            return [(step("to_float32", parts[0]), factor * scale)], -factor * scale * zero
    if isinstance(x, np.ndarray):
        return [], factor * x
    if not (depth and graph.has_one_user(x)):
        return whole
    for a, b in either_way(operands(x, "multiply")):
        if isinstance(b, np.ndarray) and abs(factor * b).max() < _LARGE:
            return _as_sum(a, factor * b, graph, depth - 1, is_inner=True)
    if (pair := operands(x, "divide")) and abs(factor).max() < _LARGE * abs(number(pair[1]) or 0):
        return _as_sum(pair[0], factor / np.asarray(pair[1]), graph, depth - 1, is_inner=True)
    pair = operands(x, "add", "subtract")
    if not pair or (is_inner and all(isinstance(each, Node) for each in pair)):
        return whole
    factors = factor, factor if operands(x, "add") else -factor
    first, second = (
        _as_sum(*each, graph, depth - 1, is_inner=is_inner)
        for each in zip(pair, factors, strict=True)
    )
    constant = first[1] + second[1]
    return (first[0] + second[0], constant) if abs(constant).max() < _LARGE else whole


def _scaled(x: Value, factor: Array, zero: Array, graph: Graph) -> Value:
    """x * factor + zero, for positive factors. A bound that saturation implies is left out."""
    bounds = [("maximum", x, np.zeros(())) for x in operands(x, "relu")]
    for op in ("maximum", "minimum"):
        pairs = either_way(operands(x, op))
        bounds += [(op, a, np.asarray(b, float)) for a, b in pairs if isinstance(b, np.ndarray)]
    if bounds and graph.has_one_user(x):
        op, inner, bound = bounds[0]
        value, limit = _scaled(inner, factor, zero, graph), bound * factor + zero
        is_implied = (limit < 0.5).all() if op == "maximum" else (limit > 254.5).all()
        return value if is_implied else step(op, value, limit.astype(np.float32))
    terms, constant = _as_sum(x, factor, graph, _MOST_DEPTH)
    products = [step("multiply", value, np.asarray(each, np.float32)) for value, each in terms]
    start: Value = np.asarray(constant + zero, np.float32)
    if products and number(start) == 0:
        start = products.pop(0)
    return functools.reduce(lambda total, term: step("add", term, total), products, start)


def _is_given(x: Value) -> bool:
    if isinstance(x, Node) and isinstance(x.op, View):
        return _is_given(x.inputs[0])
    return isinstance(x, Node) and isinstance(x.op, Parameter)


def _only_moves(x: Node) -> bool:
    """Whether quantising its inputs gives the same as quantising it, with no more work."""
    if isinstance(x.op, View):
        return math.prod(shape_of(x)) == math.prod(shape_of(x.inputs[0]))
    return isinstance(x.op, w.Concat) or (isinstance(x.op, w.Pool) and x.op.op == "max")


def _quantised(x: Value, scale: Value, zero: Value, graph: Graph) -> Value:
    size, zero_value = number(scale), number(zero)
    if size and size > 0 and zero_value is not None and is_single(scale, zero):
        parts = dequantisation(x)
        if parts and (number(parts[1]), number(parts[2])) == (size, zero_value):
            return parts[0]
        if isinstance(x, Node) and graph.has_one_user(x) and _only_moves(x):
            inputs = [_quantised(each, scale, zero, graph) for each in x.inputs]
            return dataclasses.replace(x, inputs=inputs, dtype="uint8")
    scales, zeros = _constant(scale), _constant(zero)
    if _is_given(x) or (scales is not None and not (scales > np.finfo(np.float32).tiny).all()):
        # The caller's values may be exact ties, so they are rounded just as ONNX says.
        steps = step("add", step("round", step("divide", x, scale)), step("to_float32", zero))
    elif scales is None or zeros is None:
        steps = step("multiply", x, step("divide", 1.0, scale))
        steps = step("add", steps, step("to_float32", zero))
    else:
        with np.errstate(over="ignore"):  # Of a mask's huge values, which then saturate.
            steps = _scaled(x, 1 / scales, zeros, graph)
    return broadcast(step(SATURATE, steps), shape_of(x))  # A constant may have dropped out.


def requantised(node: Node, graph: Graph) -> Value | None:
    if not isinstance(node.op, Quantize):
        return None
    x, scale, zero = node.inputs
    return _quantised(x, scale, zero, graph)


def _floats(value: Value) -> Value:
    if (parts := dequantisation(value)) is None:
        return value
    x, scale, zero = parts
    floats = step("to_float32", x)
    if number(zero) != 0:
        floats = step("subtract", floats, step("to_float32", zero))
    return step("multiply", floats, scale)


def dequantised_for_each_step(node: Node, _: Graph) -> Value | None:
    """Each elementwise user reads the bytes itself."""
    if isinstance(node.op, Pointwise) and any(map(dequantisation, node.inputs)):
        return step(node.op.op, *map(_floats, node.inputs))
    return None


def dequantised(node: Node, _: Graph) -> Value | None:
    """For the other users. Weights that no integer kernel took become float32 constants."""
    if dequantisation(node):
        return _floats(node)
    if isinstance(node.op, View) and isinstance(x := node.inputs[0], np.ndarray):
        return view(np.ascontiguousarray(x), node.op.apply)
    return None

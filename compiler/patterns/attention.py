"""Recognises attention: a product, a few steps, a softmax and another product."""

import dataclasses
import math

import numpy as np

from trimfleet.compiler import workload as w
from trimfleet.compiler.graph.nodes import Node, Pointwise, Value, View, shape_of, stand_in
from trimfleet.compiler.graph.operators import broadcast
from trimfleet.compiler.kernel.builder import merged
from trimfleet.compiler.live.formulas import is_live, low
from trimfleet.compiler.patterns.rewriting import Graph, either_way, number, operands

_SCORE_OPS = ("add", "subtract", "multiply", "divide", "maximum", "tanh", "where")
_MOST_STEPS = 8


def _is_product(value: Value) -> bool:
    """Of two variable float operands."""
    if not (isinstance(value, Node) and isinstance(value.op, w.Matmul)):
        return False
    return value.dtype == "float32" and all(isinstance(each, Node) for each in value.inputs)


def _path_from_product(value: Value, graph: Graph, most: int) -> list[Node] | None:
    """A product and the steps from it to this value, which nothing else reads."""
    if not (isinstance(value, Node) and graph.has_one_user(value)):
        return None
    if _is_product(value):
        return [value]
    given = operands(value, *_SCORE_OPS) if most else ()
    if operands(value, "divide"):
        given = given[:1] if given and number(given[1]) else ()
    for each in given:
        if shape_of(each) == value.shape and (path := _path_from_product(each, graph, most - 1)):
            return [*path, value]
    return None


def _unscaled(value: Value, graph: Graph) -> tuple[Value, float]:
    """An operand without its constant factor, which is cheaper to apply to the scores."""
    if not (isinstance(value, Node) and graph.has_one_user(value)):
        return value, 1.0
    if isinstance(value.op, View):
        source, factor = _unscaled(value.inputs[0], graph)
        return (value if factor == 1 else dataclasses.replace(value, inputs=[source])), factor
    for x, constant in either_way(operands(value, "multiply")):
        if (factor := number(constant) or 0) and shape_of(x) == value.shape:
            return x, factor
    return value, 1.0


def _reshaped_from(value: Value) -> Value | None:
    """What this is a reshape of, if that keeps the last axis."""
    if not (isinstance(value, Node) and isinstance(value.op, View)):
        return None
    before = stand_in(value.inputs[0])
    after = value.op.apply(before)
    walks = (merged(list(zip(x.shape, x.strides, strict=True))) for x in (before, after))
    keeps_order = next(walks) == next(walks)
    return value.inputs[0] if keeps_order and after.shape[-1:] == before.shape[-1:] else None


def unflattened_softmax(node: Node, _: Graph) -> Value | None:
    """Before opset 13, a softmax is defined on its input as a matrix."""
    softmax = _reshaped_from(node)
    if not (isinstance(softmax, Node) and softmax.op == w.Softmax((len(shape_of(softmax)) - 1,))):
        return None
    x = _reshaped_from(softmax.inputs[0])
    if x is None or shape_of(x) != node.shape:
        return None
    return Node(w.Softmax((len(node.shape) - 1,)), [x], node.shape)


def fused_attention(node: Node, graph: Graph, widest_head: float = math.inf) -> Value | None:
    if not _is_product(node):
        return None
    shares, values = node.inputs
    cleared = operands(shares, "without_nan") if graph.has_one_user(shares) else ()
    softmax, last = cleared[0] if cleared else shares, len(shape_of(node)) - 1
    if not (isinstance(softmax, Node) and softmax.op == w.Softmax((last,))):
        return None
    path = _path_from_product(softmax.inputs[0], graph, _MOST_STEPS)
    if path is None or not graph.has_one_user(softmax):
        return None
    (queries, first), (keys, second) = (_unscaled(x, graph) for x in path[0].inputs)
    (*_, count, depth), length = shape_of(queries), shape_of(keys)[-1]
    if is_live(depth, shape_of(values)[-1]) or (low(length) < 1 and length != count):
        return None
    if max(depth, shape_of(values)[-1]) > widest_head:
        return None
    inputs, steps = [queries, keys, values], [w.Step("core")]

    def argument(value: Value) -> int:
        steps.append(w.Step("arg", (len(inputs),)))
        inputs.append(broadcast(value, shape_of(softmax)))
        return len(steps) - 1

    if first * second != 1:
        steps.append(w.Step("multiply", (0, argument(np.array(first * second, np.float32)))))
    for before, each in zip(path, path[1:], strict=False):
        assert isinstance(each.op, Pointwise)
        op, given, so_far = each.op.op, each.inputs, len(steps) - 1
        if op == "divide":
            op, given = "multiply", [before, np.asarray(1 / np.asarray(given[1]))]
        steps.append(w.Step(op, tuple(so_far if x is before else argument(x) for x in given)))
    return Node(w.Attention(tuple(steps), len(inputs), bool(cleared)), inputs, node.shape)

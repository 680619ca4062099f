"""Keeps quantised values in 8 bits: what follows a dequantisation moves ahead of it."""

import dataclasses
import math

import msgspec
import numpy as np

from trimfleet.compiler import workload as w
from trimfleet.compiler.graph.nodes import (
    Dequantize,
    Node,
    Quantize,
    Value,
    View,
    compact,
    shape_of,
    stand_in,
    type_of,
)
from trimfleet.compiler.graph.operators import may_round, reshaped, step, view
from trimfleet.compiler.live.formulas import is_live
from trimfleet.compiler.patterns.rewriting import Graph, Rule, number, operands
from trimfleet.runtime.tensors import Array

# So many products of a byte and a 9-bit weight have a sum that float32 holds exactly.
_MOST_EXACT_TAPS = 2**24 // 255**2
# Between a mark and its product, the import may transpose, reshape and broadcast.
_MOST_VIEWS = 4


def dequantisation(value: Value) -> tuple[Value, Value, Value] | None:
    """Its bytes, scale and zero point."""
    if isinstance(value, Node) and isinstance(value.op, Dequantize):
        return value.inputs[0], value.inputs[1], value.inputs[2]
    return None


def is_single(*values: Value) -> bool:
    return all(shape_of(value) == () for value in values)


def _viewed_constant(array: Array, shape: w.Ints, op: View) -> Array:
    whole = np.broadcast_to(array, shape)
    try:
        return np.asarray(op.apply(whole))
    except ValueError:  # A reshape that these strides cannot express.
        return np.asarray(op.apply(whole.copy()))


def _through_view(node: Node, op: View) -> Value | None:
    if (parts := dequantisation(node.inputs[0])) is None:
        return None
    shape, moved = shape_of(parts[0]), []
    for place, part in enumerate(parts):
        if place and is_single(part):
            moved.append(part)
        elif isinstance(part, np.ndarray):
            if op.apply(stand_in(parts[0])).is_live:
                return None
            array = _viewed_constant(part, shape, op)
            moved.append(compact(array) if place else array)
        elif place:
            return None
        else:
            moved.append(view(part, op.apply))
    return Node(Dequantize(), moved, node.shape)


def _per_output(core: w.Conv | w.Matmul, array: Array, rank: int) -> Array | None:
    """A property of the weights, shaped for the product's result. None if it varies in depth."""
    array = array.reshape((1,) * (rank - array.ndim) + array.shape)
    first = array[..., :1, :] if isinstance(core, w.Matmul) else array[:, *[slice(1)] * (rank - 1)]
    if not (array == first).all():
        return None
    return first if isinstance(core, w.Matmul) else first.swapaxes(0, 1)


def _slides(core: w.Conv | w.Matmul, x: Value, weights: w.Ints) -> bool:
    """Whether this is a depthwise convolution that float32 computes exactly."""
    if not isinstance(core, w.Conv) or set(core.spread) != {1}:
        return False
    is_depthwise = 1 < core.groups == weights[0] == shape_of(x)[1]
    return is_depthwise and math.prod(weights[2:]) <= _MOST_EXACT_TAPS


def _sums(node: Node, core: w.Conv | w.Matmul, x: Value, zero: Value, weights: Array) -> Value:
    """The exact sums of (x - zero) * weights. An output's weights span no more than a byte does."""
    shape, zeros = shape_of(node.inputs[1]), [] if number(zero) == 0 else [zero]
    core, is_conv = msgspec.structs.replace(core, zero_point=bool(zeros)), isinstance(core, w.Conv)
    if _slides(core, x, shape):
        return Node(core, [x, np.broadcast_to(np.float32(weights), shape), *zeros], node.shape)
    depth = tuple(range(1, weights.ndim)) if is_conv else (weights.ndim - 2,)
    low, high = weights.min(depth, keepdims=True), weights.max(depth, keepdims=True)
    excess = np.maximum(high - 127, 0) + np.minimum(low + 128, 0)
    fitted = np.broadcast_to((weights - excess).astype(np.int8), shape)
    sums = Node(core, [x, fitted, *zeros], node.shape, "int32")
    if not excess.any():
        return sums
    # Asymmetric weights. What does not fit int8 is multiplied by the sum of the inputs.
    result, ones = list(shape_of(node)), list(shape)
    if getattr(core, "groups", 1) == 1:
        result[1 if is_conv else -1] = ones[0 if is_conv else -1] = 1
    totals = Node(core, [x, np.broadcast_to(np.int8(1), ones), *zeros], tuple(result), "int32")
    factors = np.asarray(excess.swapaxes(0, 1) if is_conv else excess, np.int32)
    return step("add", sums, step("multiply", totals, factors))


def _integer_product(node: Node, core: w.Conv | w.Matmul) -> Value | None:
    left, right = map(dequantisation, node.inputs)
    if not (left and right and isinstance(left[0], Node) and is_single(*left[1:])):
        return None
    if not all(isinstance(part, np.ndarray) for part in right):
        return None
    (x, scale, zero), rank = left, len(shape_of(node))
    weights, weight_scale, weight_zero = map(np.asarray, right)
    factors = _per_output(core, weight_scale, rank)
    if factors is None or _per_output(core, weight_zero, rank) is None:
        return None
    sums = _sums(node, core, x, zero, compact(weights).astype(np.int16) - weight_zero)
    result = step("to_float32", sums) if type_of(sums) == "int32" else sums
    for factor in (step("multiply", factors, scale),) if number(scale) else (factors, scale):
        result = result if number(factor) == 1 else step("multiply", result, factor)
    return result


def _is_sums(value: Value) -> bool:
    if pair := operands(value, "add"):
        value = pair[0]
    return isinstance(value, Node) and isinstance(value.op, w.Conv | w.Matmul)


def _through_window(node: Node, core: w.Pool | w.Reduce) -> Value | None:
    if (parts := dequantisation(node.inputs[0])) is None or not isinstance(parts[0], Node):
        return None
    x, scale, zero = parts
    if not is_single(scale, zero):
        return None
    if isinstance(core, w.Pool) and core.op == "max" and (number(scale) or 0) > 0:
        return Node(Dequantize(), [Node(core, [x], node.shape, "uint8"), scale, zero], node.shape)
    is_padded = isinstance(core, w.Pool) and any((*core.window.before, *core.window.after))
    counts_padding = is_padded and isinstance(core, w.Pool) and core.count_padding
    if core.op != "mean" or (counts_padding and number(zero) != 0):
        return None
    centred = step("subtract", Node(core, [x], node.shape), step("to_float32", zero))
    return step("multiply", centred, scale)


def _through_concatenation(node: Node, core: w.Concat) -> Value | None:
    """The parts' scales and zero points become ones for each place along the axis."""
    found = [parts for parts in map(dequantisation, node.inputs) if parts]
    if is_live(shape_of(node)[core.axis]):
        return None
    if len(found) < core.parts or any(number(x) is None for parts in found for x in parts[1:]):
        return None
    held, *settings = zip(*found, strict=True)
    sizes = [shape_of(part)[core.axis] for part in held]
    along = (-1, *[1] * (len(shape_of(node)) - core.axis - 1))
    scale, zero = (np.array([np.asarray(x).flat[0] for x in each]) for each in settings)
    spread = (
        np.array(each[0]) if number(each) is not None else each.repeat(sizes).reshape(along)
        for each in (scale, zero)
    )
    return Node(Dequantize(), [Node(core, list(held), node.shape, "uint8"), *spread], node.shape)


def kept_in_integers(node: Node, graph: Graph) -> Value | None:
    if isinstance(node.op, w.Concat):
        # A quantisation after it moves to the parts instead, whose kernels can then apply it.
        is_quantised = all(user and isinstance(user.op, Quantize) for user in graph.users[node])
        return None if is_quantised else _through_concatenation(node, node.op)
    if isinstance(node.op, View):
        return _through_view(node, node.op)
    if isinstance(node.op, w.Conv | w.Matmul):
        return _integer_product(node, node.op)
    if isinstance(node.op, w.Pool | w.Reduce):
        return _through_window(node, node.op)
    # MatMulInteger and ConvInteger end in this cast. Their sums must not pass through float32.
    for floats in operands(node, "to_int32"):
        return next(filter(_is_sums, operands(floats, "to_float32")), None)
    return None


def extremes() -> Rule:
    """One pass gives both the least and the greatest value of a tensor, where both are wanted."""
    made: dict[Node, Node] = {}

    def whole(node: Node | None) -> str:
        if node and isinstance(node.op, w.Reduce) and math.prod(shape_of(node)) == 1:
            return node.op.op
        return ""

    def rule(node: Node, graph: Graph) -> Value | None:
        if whole(node) not in ("min", "max") or not isinstance(x := node.inputs[0], Node):
            return None
        if not {"min", "max"}.issubset(map(whole, graph.users[x])):
            return None
        both, at = made.setdefault(x, Node(w.Extremes(), [x], (2,))), whole(node) == "max"
        return reshaped(view(both, lambda pair: pair[at : at + 1]), shape_of(node))

    return rule


def _unmarked(value: Value, most: int = _MOST_VIEWS) -> Value | None:
    """The same views without the importer's mark. None if they have none."""
    if not (most and isinstance(value, Node) and isinstance(value.op, View)):
        return None
    if value.op.apply is may_round:
        return value.inputs[0]
    source = _unmarked(value.inputs[0], most - 1)
    return None if source is None else dataclasses.replace(value, inputs=[source])


def marked_bfloat16(node: Node, _: Graph) -> Value | None:
    if isinstance(node.op, w.Conv | w.Matmul) and (x := _unmarked(node.inputs[0])) is not None:
        return dataclasses.replace(node, inputs=[x, *node.inputs[1:]], bfloat16=True)
    return None

"""Makes one product of those that share their input, as attention's Q, K and V do."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from trimfleet.compiler import workload as w
from trimfleet.compiler.graph.nodes import Node, Pointwise, Value, View, shape_of, type_of
from trimfleet.compiler.graph.operators import step, view
from trimfleet.compiler.patterns.rewriting import Graph, Rule, number

# With the operand by which a branch that lacks the step can take it.
_NEUTRAL = {"add": 0, "multiply": 1}


class _DifferentError(Exception):
    """The branches' steps cannot be made one."""


def _side_by_side(values: Sequence[Value], widths: Sequence[int]) -> Value:
    """One operand for the merged columns, from each branch's."""
    first = values[0]
    if isinstance(first, Node) and all(each is first for each in values):
        if shape_of(first)[-1:] in ((), (1,)):
            return first
    elif all(isinstance(each, np.ndarray) for each in values):
        outer = np.broadcast_shapes(*(shape_of(each)[:-1] for each in values))
        pairs = zip(map(np.asarray, values), widths, strict=True)
        return np.concatenate([np.broadcast_to(x, (*outer, n)) for x, n in pairs], -1)
    elif isinstance(first, Node) and isinstance(first.op, Pointwise):
        alike = [each.inputs for each in values if isinstance(each, Node) and each.op == first.op]
        if len(alike) == len(values):  # Such as dynamic quantisation's product of two scales.
            columns = zip(*alike, strict=True)
            return step(first.op.op, *(_side_by_side(each, widths) for each in columns))
    raise _DifferentError


def _next_step(tail: Node, graph: Graph) -> Node | None:
    """None at the end of a branch, where it is only viewed."""
    users = graph.users[tail]
    if all(user and isinstance(user.op, View) for user in users):
        return None
    user, *others = users
    if others or user is None or not isinstance(user.op, Pointwise) or user.shape != tail.shape:
        raise _DifferentError
    return user


def _other_operand(tail: Node, user: Node | None, op: str) -> Value:
    if user is None:
        return np.array(_NEUTRAL[op], type_of(tail))
    others = [each for each in user.inputs if each is not tail]
    if len(others) != 1:
        raise _DifferentError
    return others[0]


def _merged(products: Sequence[Node], graph: Graph) -> dict[Node, Value]:
    """What takes the place of each branch's last step."""
    first, tails = products[0], list(products)
    shape, widths = shape_of(first), [shape_of(each)[-1] for each in products]
    matrices = [np.asarray(each.inputs[1])[(0,) * (len(shape) - 2)] for each in products]
    weights, batch = np.concatenate(matrices, -1), shape_of(first.inputs[1])[:-2]
    inputs = [first.inputs[0], np.broadcast_to(weights, (*batch, *weights.shape))]
    whole: Value = dataclasses.replace(
        first, inputs=[*inputs, *first.inputs[2:]], shape=(*shape[:-1], sum(widths))
    )
    while any(users := [_next_step(tail, graph) for tail in tails]):
        lead = next(filter(None, users))
        assert isinstance(lead.op, Pointwise)
        op, users = lead.op.op, [user if user and user.op == lead.op else None for user in users]
        if op in _NEUTRAL:
            others = [_other_operand(*pair, op) for pair in zip(tails, users, strict=True)]
            whole = step(op, whole, _side_by_side(others, widths))
        elif len(lead.inputs) == 1 and all(users):
            whole = step(op, whole)
        else:
            raise _DifferentError
        tails = [user or tail for user, tail in zip(users, tails, strict=True)]
    bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return {
        tail: view(whole, lambda x, part=slice(*bound): x[..., part])  # type: ignore[misc]
        for tail, bound in zip(tails, bounds, strict=True)
    }


def merged_products(graph: Graph) -> Rule:
    """Only where every branch ends in views, so that no step loses the kernel it was fused into."""
    families: dict[object, list[Node]] = defaultdict(list)
    for node in (each for each in graph.nodes if isinstance(each.op, w.Matmul)):
        x, weights, *zeros = node.inputs
        if isinstance(x, Node) and isinstance(weights, np.ndarray):
            is_one_matrix = all(
                n == 1 or s == 0 for n, s in zip(weights.shape, weights.strides[:-2], strict=False)
            )
            zero = [z if isinstance(z, Node) else number(z) for z in zeros]
            if is_one_matrix:
                families[x, weights.dtype, node.bfloat16, *zero].append(node)
    replaced: dict[Node, Value] = {}
    for products in (each for each in families.values() if len(each) > 1):
        try:
            replaced |= _merged(products, graph)
        except _DifferentError:
            continue
    return lambda node, _: replaced.get(node)

"""Chooses the values that a GPU stores as float16 or bfloat16."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from trimfleet.compiler.graph.nodes import Foreign, Node, Value, View, nodes_in, shape_of
from trimfleet.compiler.workload import Concat, Generic, Pool, operands_of


def _source(node: Node) -> Node:
    """The node whose memory this one's value lies in."""
    while isinstance(node.op, View):
        (node,) = nodes_in(tuple(node.inputs))
    return node


def _sources(values: Iterable[Value]) -> set[Node]:
    return set(map(_source, nodes_in(tuple(values))))


def _size(node: Node) -> int:
    return math.prod(shape_of(node))


def narrow_values(groups: Sequence[Sequence[Node]], outputs: Sequence[Value]) -> set[Node]:
    """Those that products multiply in full, also by way of pools and concatenations.

    A product would round them anyway. Any other value, such as a mask or the sum before a norm, may
    need float32's range or precision. So do the outputs, and what TVM's own code reads and writes.
    """
    narrow, wide = set[Node](), _sources(outputs)
    multiplied: dict[Node, set[Node]] = defaultdict(set)  # By source, the views of it that are.
    for group in reversed(groups):  # So all that read a value come before it.
        first, result = group[0], group[-1]
        if isinstance(first.op, Foreign | Generic):
            wide |= _sources(first.inputs)
            continue
        is_wanted = result in multiplied and result not in wide
        if is_wanted and sum(map(_size, multiplied[result])) >= _size(result):
            narrow.add(result)
        passes_on = isinstance(first.op, Pool | Concat) and result in narrow
        operands = first.inputs if passes_on else first.inputs[: operands_of(first.op)]
        for view in nodes_in(tuple(operands)):
            multiplied[_source(view)].add(view)
    return narrow

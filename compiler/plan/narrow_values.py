"""Chooses the values that a GPU stores as float16 or bfloat16."""

from collections.abc import Iterable, Sequence

from trimfleet.compiler.graph.nodes import Foreign, Node, Value, View, nodes_in
from trimfleet.compiler.workload import Concat, Generic, Pool, operands_of


def _sources(values: Iterable[Value]) -> set[Node]:
    """The nodes whose memory these values lie in."""
    found = set()
    for node in nodes_in(tuple(values)):
        found |= _sources(node.inputs) if isinstance(node.op, View) else {node}
    return found


def narrow_values(groups: Sequence[Sequence[Node]], outputs: Sequence[Value]) -> set[Node]:
    """Those that a product multiplies, also by way of pools and concatenations.

    A product would round them anyway. Any other value, such as a mask or the sum before a norm, may
    need float32's range or precision. So do the outputs, and whatever TVM's own code reads.
    """
    narrow, wide = set[Node](), _sources(outputs)
    for first, *rest in reversed(groups):
        result = rest[-1] if rest else first
        if isinstance(first.op, Foreign | Generic):
            wide |= _sources(first.inputs)
        elif isinstance(first.op, Pool | Concat) and result in narrow and result not in wide:
            narrow |= _sources(first.inputs)
        else:
            narrow |= _sources(first.inputs[: operands_of(first.op)])
    return narrow - wide

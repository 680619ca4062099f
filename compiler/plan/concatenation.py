"""Chooses the values that their kernels write straight into a concatenation's result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trimfleet.compiler import workload as w
from trimfleet.compiler.graph import nodes as n
from trimfleet.compiler.graph.fusion import users_of
from trimfleet.compiler.live.formulas import high


@dataclass(frozen=True)
class ConcatPart:
    """A value's place in the concatenation `whole`: it begins at `start` along `axis`."""

    whole: n.Node
    axis: int
    start: int


def _takes_strides(node: n.Node | None) -> bool:
    """Whether this is computed by a kernel that reads and writes tensors with gaps."""
    if node is None or isinstance(node.op, w.Generic):
        return False
    return isinstance(node.op, w.Core | n.Pointwise)


def _parts_of(
    whole: n.Node,
    axis: int,
    users: Mapping[n.Node, set[n.Node | None]],
    taken: Mapping[n.Node, ConcatPart],
) -> dict[n.Node, ConcatPart]:
    parts, start = {}, 0
    for value in whole.inputs:
        is_free = isinstance(value, n.Node) and value not in taken and value not in parts
        if (
            isinstance(value, n.Node)
            and is_free
            and all(map(_takes_strides, (value, *users[value])))
        ):
            parts[value] = ConcatPart(whole, axis, start)
        start += n.shape_of(value)[axis]
    return parts


def parts_in_place(
    groups: Sequence[Sequence[n.Node]], outputs: Sequence[n.Value]
) -> dict[n.Node, ConcatPart]:
    """Only where that is most of the result, since each other part takes a call to copy it.

    A concatenation with steps fused after it has to make a pass over its parts anyway.
    """
    users = users_of((node for group in groups for node in group), outputs)
    chosen: dict[n.Node, ConcatPart] = {}
    for whole, *fused in groups:
        if isinstance(whole.op, w.Concat) and not fused:
            parts = _parts_of(whole, whole.op.axis, users, chosen)
            size = sum(math.prod(n.shape_of(part)) for part in parts)
            if 2 * high(size) >= high(math.prod(n.shape_of(whole))):
                chosen |= parts
    return chosen

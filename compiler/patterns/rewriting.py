"""Applies a rule to each node of a graph, and the little that rules share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from trimfleet.compiler.graph.fusion import users_of
from trimfleet.compiler.graph.nodes import Node, Pointwise, Value, in_order, nodes_in

Rule = Callable[[Node, "Graph"], Value | None]
"""Gives what should take the node's place, or None. The node's inputs are rewritten already."""


@dataclass
class Graph:
    """The typed nodes that patterns rewrite.

    `nodes` come each after its inputs. `named` follows some of the source's values.
    """

    nodes: list[Node]
    outputs: list[Value]
    named: dict[str, Value] = field(default_factory=dict)
    users: dict[Node, set[Node | None]] = field(init=False)

    def __post_init__(self) -> None:
        self.users = users_of(self.nodes, self.outputs)

    def has_one_user(self, value: Value) -> bool:
        """As of this rule's beginning. A wrong answer costs speed only: no node is changed."""
        return isinstance(value, Node) and len(self.users[value]) <= 1

    def rewrite(self, rule: Rule) -> None:
        replaced: dict[Node, Value] = {}

        def current(value: Value) -> Value:
            if isinstance(value, tuple):
                return tuple(map(current, value))
            return replaced.get(value, value) if isinstance(value, Node) else value

        # These define symbolic sizes, which others use without naming them.
        roots = tuple(node for node in self.nodes if not self.users[node])
        for node in self.nodes:
            node.inputs = list(map(current, node.inputs))
            if (new := rule(node, self)) is not None:
                replaced[node] = new
                for each in nodes_in(new):
                    self.users[each] |= self.users[node]
        if replaced:
            self.outputs = list(map(current, self.outputs))
            self.named = {name: current(value) for name, value in self.named.items()}
            self.nodes = in_order(map(current, self.nodes), (current(roots), *self.outputs))
            self.users = users_of(self.nodes, self.outputs)


def operands(value: Value, *ops: str) -> Sequence[Value]:
    """Those of an elementwise node with one of these operators. Of any other value, none."""
    is_step = isinstance(value, Node) and isinstance(value.op, Pointwise) and value.op.op in ops
    return value.inputs if isinstance(value, Node) and is_step else ()


def either_way(pair: Sequence[Value]) -> Iterable[tuple[Value, Value]]:
    return ((pair[0], pair[1]), (pair[1], pair[0])) if pair else ()


def number(value: Value) -> float | None:
    """The one value of a constant that has no other."""
    if isinstance(value, np.ndarray) and value.size and (value == value.flat[0]).all():
        return float(value.flat[0])
    return None

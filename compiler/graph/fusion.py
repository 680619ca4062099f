"""Groups nodes into kernels: a core or an elementwise node, and the steps that follow it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from trimfleet.compiler.graph.nodes import Node, Pointwise, Value, nodes_in, type_of
from trimfleet.compiler.pointwise import SATURATE
from trimfleet.compiler.workload import Core, Generic, Lookup, Pool, Reduce

_MAX_GROUP = 32
_AFFINE = tuple(map(Pointwise, ("add", "subtract", "multiply")))


def _grown(
    seed: Node, users: Mapping[Node, set[Node | None]], rank: Mapping[Node, int], taken: set[Node]
) -> list[Node]:
    """The longest group from `seed` in which only the last node's value is needed outside.

    Taking users in graph order lets paths part and meet again, as in x * sigmoid(x).
    """
    members, closed = [seed], 1
    # A mean of bytes is often an exact tie, so its bytes are stored, where the check can see them.
    last = Pointwise(SATURATE) if isinstance(seed.op, Pool | Reduce | Lookup) else None
    while len(members) < _MAX_GROUP and members[-1].op != last:
        waiting = {user for member in members for user in users[member]} - set(members)
        nodes = [user for user in waiting if user is not None]
        if not nodes:
            break
        user = min(nodes, key=rank.__getitem__)
        if not isinstance(user.op, Pointwise) or user.shape != seed.shape or user in taken:
            break
        members.append(user)
        if all(users[member].issubset(members) for member in members[:-1]):
            closed = len(members)
    return members[:closed]


def _joined(
    groups: list[list[Node]], users: Mapping[Node, set[Node | None]], rank: Mapping[Node, int]
) -> list[list[Node]]:
    """Joins an elementwise group to another that is its only user, as in where(a < 0, a + n, a)."""
    home = {node: group for group in groups for node in group}
    for group in groups:
        last = group[-1]
        if not isinstance(group[0].op, Pointwise) or None in users[last]:
            continue
        later = home[min(filter(None, users[last]), key=rank.__getitem__)]
        fits = later[-1].shape == last.shape and len(group) + len(later) <= _MAX_GROUP
        if fits and isinstance(later[0].op, Pointwise) and users[last].issubset(later):
            later[:] = sorted([*group, *later], key=rank.__getitem__)
            group.clear()
    return [group for group in groups if group]


def users_of(nodes: Iterable[Node], outputs: Sequence[Value]) -> dict[Node, set[Node | None]]:
    """None stands for the model's caller."""
    users: dict[Node, set[Node | None]] = defaultdict(set)
    for node in nodes:
        for source in nodes_in(tuple(node.inputs)):
            users[source].add(node)
    for node in nodes_in(tuple(outputs)):
        users[node].add(None)
    return users


def _dequantising(
    nodes: Sequence[Node], users: Mapping[Node, set[Node | None]]
) -> dict[Node, Node]:
    """The steps that turn bytes into floats for one elementwise node, each with that node.

    They go wherever it goes, so that the floats never reach memory.
    """
    chains: dict[Node, list[Node]] = {}
    homes: dict[Node, Node] = {}
    for node in (each for each in nodes if isinstance(each.op, Pointwise)):
        if node.op == Pointwise("to_float32") and type_of(node.inputs[0]) == "uint8":
            chains[node] = [node]
            continue
        sources = [x for x in nodes_in(tuple(node.inputs)) if math.prod(x.shape or ()) != 1]
        own = [x for x in sources if x in chains and x.shape == node.shape and len(users[x]) == 1]
        if own and len(sources) == 1 and node.op in _AFFINE:
            chains[node] = [*chains[own[0]], node]
        else:
            homes |= {member: node for x in own for member in chains[x]}
    return homes


def fuse(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[list[Node]]:
    """Every node in exactly one group, and the groups in an order in which they can run."""
    users = users_of(nodes, outputs)
    rank = {node: index for index, node in enumerate(nodes)}
    homes, guests = _dequantising(nodes, users), defaultdict(list)
    for node, home in homes.items():
        guests[home].append(node)
    for node, readers in users.items():
        users[node] = {homes.get(user, user) if user else None for user in readers}
    groups: list[list[Node]] = []
    taken: set[Node] = set(homes)
    for node in nodes:
        if node not in taken:
            fuses = isinstance(node.op, Core | Pointwise) and not isinstance(node.op, Generic)
            groups.append(_grown(node, users, rank, taken) if fuses else [node])
            taken.update(groups[-1])
    groups = _joined(sorted(groups, key=lambda group: rank[group[-1]]), users, rank)
    return [[each for node in group for each in (*guests[node], node)] for group in groups]

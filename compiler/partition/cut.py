"""A graph's regions and their borders, as plain data, and the models that follow from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx

from trimfleet.compiler.graph.support import name_of
from trimfleet.compiler.live.size_tensors import Measures
from trimfleet.compiler.partition.graph import OnnxGraph, uses_of
from trimfleet.compiler.partition.regions import regions_of
from trimfleet.compiler.partition.verdicts import TOO_SMALL, Verdicts


@dataclass(frozen=True)
class Region:
    """Nodes that we compile together: the values on their border, and a count of each operator."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    operators: dict[str, int]


@dataclass(frozen=True)
class Cut:
    """A graph, divided into regions and the rest.

    `left` counts the nodes of no region, by the reason and then by the operator.
    """

    regions: tuple[Region, ...]
    sizes: Measures
    left: dict[str, dict[str, int]]


def operators_of(nodes: Iterable[onnx.NodeProto]) -> dict[str, int]:
    counts = Counter(name_of(node) for node in nodes if node.op_type != "Constant")
    return dict(counts.most_common())


def cut_of(graph: OnnxGraph, verdicts: Verdicts, least_work: int) -> Cut:
    live = {id(node) for node in graph.needed(graph.outputs, (), verdicts.measures.nodes())}
    nodes = {
        number: node
        for number, node in enumerate(graph.nodes)
        if id(node) in live and (number in verdicts.work or number in verdicts.reasons)
    }
    uses = {number: verdicts.with_roots(uses_of(node)) for number, node in nodes.items()}
    producers = {name: number for number, node in nodes.items() for name in node.output}
    variables = {value.name for value in graph.model.graph.input}.union(producers)
    needs = {n: [producers[name] for name in uses[n] if name in producers] for n in nodes}

    def region(members: Sequence[int]) -> Region:
        made = [name for number in members for name in nodes[number].output if name]
        read = (name for number in members for name in uses[number] if name in variables)
        outside = {name for number in nodes.keys() - members for name in uses[number]}
        outside.update(graph.outputs)
        own = set(made)
        given = own & outside
        return Region(
            inputs=tuple(dict.fromkeys(name for name in read if name not in own)),
            outputs=tuple(dict.fromkeys(n for n in (*graph.outputs, *made) if n in given)),
            operators=operators_of(nodes[number] for number in members),
        )

    groups, left = regions_of(needs, verdicts.work, least_work), defaultdict(list)
    for number in sorted(nodes.keys() - {number for group in groups for number in group}):
        left[verdicts.reasons.get(number, TOO_SMALL)].append(nodes[number])
    reasons = {reason: operators_of(each) for reason, each in left.items()}
    return Cut(tuple(map(region, groups)), verdicts.measures, reasons)

"""The source's graph with fixed inputs, from which smaller or rewired models are cut."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import onnx

from trimfleet.compiler.graph.support import inlined
from trimfleet.core.manifest import STRING, Port


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    found = ((a.g, *a.graphs) if a.HasField("g") else a.graphs for a in node.attribute)
    return [graph for graphs in found for graph in graphs]


def uses_of(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and the outer values that its branches and loop bodies read."""
    uses = list(node.input)
    for graph in subgraphs_of(node):
        own = {value.name for value in graph.input} | {each.name for each in graph.initializer}
        own |= {name for inner in graph.node for name in inner.output}
        read = [name for inner in graph.node for name in uses_of(inner)]
        uses += [name for name in (*read, *(o.name for o in graph.output)) if name not in own]
    return list(dict.fromkeys(filter(None, uses)))


def _in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Each after those that it needs, and otherwise as they were given."""
    producers = {name: number for number, node in enumerate(nodes) for name in node.output}
    needs = [{producers[name] for name in uses_of(node) if name in producers} for node in nodes]
    users = defaultdict(list)
    for number, needed in enumerate(needs):
        for producer in needed:
            users[producer].append(number)
    ready, ordered = [number for number, needed in enumerate(needs) if not needed], []
    while ready:
        number = heapq.heappop(ready)
        ordered.append(nodes[number])
        for user in users[number]:
            needs[user].remove(number)
            if not needs[user]:
                heapq.heappush(ready, user)
    assert len(ordered) == len(nodes), "the nodes form a cycle"
    return ordered


def type_of(shape: Sequence[int | str], dtype: object) -> onnx.TypeProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(object if dtype == STRING else dtype))  # type: ignore[call-overload]
    return onnx.helper.make_tensor_type_proto(element, shape)


def value_of(port: Port) -> onnx.ValueInfoProto:
    return onnx.helper.make_value_info(port.name, type_of(port.shape, port.dtype))


class OnnxGraph:
    """An ONNX model's graph, from which smaller or rewired models are cut.

    `nodes` are in an order in which they can run, with local functions inlined.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = inlined(model)
        self.nodes = _in_order(self.model.graph.node)
        self.initializers = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self.outputs = [output.name for output in self.model.graph.output]

    def needed(
        self, outputs: Iterable[str], given: Collection[str], instead: Sequence[onnx.NodeProto]
    ) -> list[onnx.NodeProto]:
        """The nodes that compute `outputs` from the `given` values.

        A value that one of the nodes in `instead` gives comes from that node.
        """
        nodes = [*self.nodes, *instead]
        producers = {name: number for number, node in enumerate(nodes) for name in node.output}
        waiting, found = list(outputs), set()
        while waiting:
            name = waiting.pop()
            if name not in given and name in producers and producers[name] not in found:
                found.add(producers[name])
                waiting += uses_of(nodes[producers[name]])
        return _in_order([nodes[number] for number in sorted(found)])

    def extract(
        self,
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[onnx.ValueInfoProto],
        instead: Sequence[onnx.NodeProto] = (),
    ) -> onnx.ModelProto:
        """A model with only the nodes and weights that these outputs need."""
        source, names = self.model.graph, [output.name for output in outputs]
        nodes = self.needed(names, {value.name for value in inputs}, instead)
        used = {name for node in nodes for name in uses_of(node)}.union(names)
        model = onnx.ModelProto(
            ir_version=self.model.ir_version,
            opset_import=self.model.opset_import,
            functions=self.model.functions,
            graph=onnx.GraphProto(name=source.name or "model", input=inputs, output=outputs),
        )
        model.graph.node.extend(nodes)
        model.graph.initializer.extend(each for each in source.initializer if each.name in used)
        sparse = (each for each in source.sparse_initializer if each.values.name in used)
        model.graph.sparse_initializer.extend(sparse)
        return model

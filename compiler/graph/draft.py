"""A model's graph while it is rewritten. No weights are copied until a model is asked for."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeVar

import onnx

from trimfleet.compiler.graph.support import nodes_of
from trimfleet.runtime.tensors import Array

_Message = TypeVar("_Message", onnx.ModelProto, onnx.GraphProto, onnx.NodeProto)


def _copied(message: _Message, **changes: Any) -> _Message:
    return type(message)(**{field.name: value for field, value in message.ListFields()} | changes)


def _names_in(graph: onnx.GraphProto) -> Iterator[str]:
    """All that it and its inner graphs read, write or return."""
    yield from (value.name for value in (*graph.input, *graph.output))
    for node in nodes_of(graph):
        yield from (*node.input, *node.output)
        for attribute in node.attribute:
            for inner in (attribute.g, *attribute.graphs):
                yield from (value.name for value in (*inner.input, *inner.output))


class Draft:
    """The top-level nodes of a source model, and the constants that rewrites have added."""

    def __init__(self, source: onnx.ModelProto) -> None:
        self.source = source
        self.nodes = list(source.graph.node)
        self.constants: dict[str, Array] = {}
        self._taken = {*_names_in(source.graph), *(t.name for t in source.graph.initializer)}

    def take_nodes(self) -> list[onnx.NodeProto]:
        """Starts a rewrite, which must `keep` or replace each of these in turn."""
        nodes, self.nodes = self.nodes, []
        return nodes

    def keep(self, node: onnx.NodeProto, inputs: Sequence[str]) -> None:
        self.nodes.append(node if list(node.input) == inputs else _copied(node, input=inputs))

    def name(self, stem: str) -> str:
        """A name that nothing else has."""
        while stem in self._taken:
            stem += "_"
        self._taken.add(stem)
        return stem

    def constant(self, stem: str, value: Array) -> str:
        name = self.name(stem)
        self.constants[name] = value
        return name

    def add(self, operator: str, inputs: Sequence[str], stem: str, **attributes: Any) -> str:
        """Appends a node, and returns the name of its result."""
        name = self.name(stem)
        self.nodes.append(onnx.helper.make_node(operator, inputs, [name], **attributes))
        return name

    def model(self, without: Collection[str] = ()) -> onnx.ModelProto:
        """It has only the constants that are read. The caller must supply those in `without`."""
        old = self.source.graph
        graph = _copied(old, node=self.nodes, initializer=[], value_info=[])
        model = _copied(self.source, graph=graph)
        used = set(_names_in(graph)).difference(without)
        model.graph.value_info.extend(value for value in old.value_info if value.name in used)
        for tensor in old.initializer:
            if tensor.name in used:
                model.graph.initializer.add().CopyFrom(tensor)
        for name, value in self.constants.items():
            if name in used:
                model.graph.initializer.add().CopyFrom(onnx.numpy_helper.from_array(value, name))
        return model

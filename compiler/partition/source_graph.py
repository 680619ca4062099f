"""The user's graph, and the models that are cut from it for a region or around some."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from trimfleet.compiler.check import checking
from trimfleet.compiler.graph import source
from trimfleet.compiler.graph.importer import REGION_DOMAIN
from trimfleet.compiler.live.size_tensors import Measures
from trimfleet.compiler.lowered import Entry
from trimfleet.compiler.partition.graph import OnnxGraph, value_of
from trimfleet.core.manifest import Port
from trimfleet.core.model import InputShape
from trimfleet.core.ranges import Range


@dataclass(frozen=True)
class SourceGraph:
    """The model that a folder was lowered from. `path` is the user's file."""

    path: Path
    folder: Path
    inputs: Sequence[Port]
    ranges: Sequence[Range] = ()

    def as_written(self) -> onnx.ModelProto:
        """Upgraded, if its opset was too old."""
        file = checking.reference_file(self.path, self.folder)
        return onnx.load_model_from_string(file.read_bytes())

    @functools.cached_property
    def graph(self) -> OnnxGraph:
        model = self.as_written()
        shapes = [InputShape(port.name, port.shape) for port in self.inputs]
        source.fix_shapes(model, shapes, self.ranges)
        return OnnxGraph(model)

    def region(self, entry: Entry, sizes: Measures) -> onnx.ModelProto:
        """The region's own nodes."""
        inputs, outputs = (list(map(value_of, ports)) for ports in entry.declared)
        return self.graph.extract(inputs, outputs, sizes.nodes())

    def around(self, regions: Sequence[Entry], sizes: Measures) -> onnx.ModelProto:
        """The model with one node in the place of each of these regions."""
        calls = [
            onnx.helper.make_node(
                region.name,
                [port.name for port in region.inputs],
                [port.name for port in region.outputs],
                domain=REGION_DOMAIN,
            )
            for region in regions
        ]
        whole = self.graph.model.graph
        return self.graph.extract(whole.input, whole.output, [*sizes.nodes(), *calls])

    def check(self, entry: Entry, sizes: Measures) -> checking.Check:
        nodes = functools.partial(self.region, entry, sizes)
        return checking.Check(
            self.path, self.folder, entry.inputs, entry.outputs, entry=entry.name, nodes=nodes
        )

"""The symbols of a model with ranges: its own, and one for each size that only a run can tell."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx

from trimfleet.compiler.check.runtimes import Reference
from trimfleet.compiler.graph.dimensions import dimension, extent_named
from trimfleet.compiler.live.formulas import UNBOUNDED, Extent, Shape, Symbol, formula, is_live
from trimfleet.compiler.live.inputs import Live
from trimfleet.compiler.partition.graph import OnnxGraph
from trimfleet.core.ranges import Axis
from trimfleet.runtime.tensors import Array

# The rank of their results may depend on the data.
_ANY_RANK = ("If", "Loop", "Squeeze")


def spelt(shape: Shape) -> list[int | str]:
    """For ONNX's inference, which carries a named size along."""
    return [str(dimension(n).name) if is_live(n) else n for n in shape]


def _extent(dim: onnx.TensorShapeProto.Dimension) -> Extent | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return extent_named(dim.dim_param)


def known_shape(kind: onnx.TypeProto) -> Shape | None:
    """If each size is fixed, or is one that was `spelt`."""
    dims = kind.tensor_type.shape.dim
    shape = tuple(extent for extent in map(_extent, dims) if extent is not None)
    return shape if kind.tensor_type.HasField("shape") and len(shape) == len(dims) else None


def _observed(
    graph: OnnxGraph, feeds: Iterable[dict[str, Array]], blobs: Path
) -> dict[str, list[Array]]:
    """The shape of each tensor in each run."""
    inferred = onnx.shape_inference.infer_shapes(graph.model).graph
    others = {
        value.name
        for value in (*inferred.value_info, *inferred.output)
        if value.type.WhichOneof("value") not in (None, "tensor_type")
    }
    nodes = graph.needed(graph.outputs, (), ())
    names = [name for node in nodes for name in node.output if name and name not in others]
    shapes = [onnx.helper.make_node("Shape", [name], [f"{name} shape"]) for name in names]
    outputs = [onnx.ValueInfoProto(name=node.output[0]) for node in shapes]
    reference = Reference(graph.extract(graph.model.graph.input, outputs, shapes), blobs)
    runs = [reference.run(feed, may_fall_back=True) for feed in feeds]
    return {name: [run[number] for run in runs] for number, name in enumerate(names)}


class Symbols:
    """The symbols of a partitioned model with ranges.

    `feeds` are the model's samples, one for each size. `seen` has each one's symbols.
    """

    def __init__(
        self, graph: OnnxGraph, live: Live, feeds: Sequence[dict[str, Array]], blobs: Path
    ) -> None:
        axes = [Axis(name, index) for name, x in feeds[0].items() for index in range(x.ndim)]
        self.names, self.roots = list(live.names), [axes[place] for place in live.places]
        self.inputs = dict(zip(feeds[0], live.inputs, strict=True))
        self.seen = [list(live.values_of(feed.values())) for feed in feeds]
        self._shapes = _observed(graph, feeds, blobs)

    def _new(self, name: str, index: int) -> Extent:
        self.names.append(f"{name}.{index}")
        self.roots.append(Axis(name, index))
        for values, shape in zip(self.seen, self._shapes[name], strict=True):
            values.append(int(shape[index]))
        return formula(Symbol(len(self.names) - 1, 0, UNBOUNDED))

    def shape_of(self, node: onnx.NodeProto, name: str, kind: onnx.TypeProto) -> Shape | None:
        """Of a result that stays ONNX, with a new symbol for each size that `kind` leaves open."""
        ranks, tensor = set(map(len, self._shapes.get(name, ()))), kind.tensor_type
        has_rank = tensor.HasField("shape")
        if len(ranks) != 1 or (
            ranks != {len(tensor.shape.dim)} if has_rank else node.op_type in _ANY_RANK
        ):
            return None
        extents = list(map(_extent, tensor.shape.dim)) if has_rank else [None] * min(ranks)
        return tuple(self._new(name, index) if n is None else n for index, n in enumerate(extents))

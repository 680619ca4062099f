"""Makes ONNX Runtime round as bfloat16 kernels do, though it has no bfloat16 arithmetic."""

import functools
from collections.abc import Collection

import onnx

from trimfleet.compiler.graph.draft import Draft


def write_bfloat16(draft: Draft, layers: Collection[str]) -> None:
    @functools.cache
    def rounded(name: str) -> str:
        narrow = draft.add("Cast", [name], f"{name}_bfloat16", to=onnx.TensorProto.BFLOAT16)
        return draft.add("Cast", [narrow], f"{name}_rounded", to=onnx.TensorProto.FLOAT)

    chosen = set(layers)
    for node in draft.take_nodes():
        inputs = list(node.input)
        if chosen.intersection(node.output):
            inputs[:2] = map(rounded, inputs[:2])
        draft.keep(node, inputs)


def with_bfloat16(model: onnx.ModelProto, layers: Collection[str]) -> onnx.ModelProto:
    """A `prepared` or `quantised` model in which these float layers round both their operands."""
    draft = Draft(model)
    write_bfloat16(draft, layers)
    return draft.model()

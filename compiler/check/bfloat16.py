"""Makes ONNX Runtime round as bfloat16 kernels do, though it has no bfloat16 arithmetic."""

import functools
from collections.abc import Collection

import onnx

from trimfleet.compiler.graph.draft import Draft


def write_bfloat16(draft: Draft, layers: Collection[str]) -> None:
    """Makes these float layers round both their operands."""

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

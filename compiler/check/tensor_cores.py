"""A twin of a model that rounds as tensor cores do, to tell rounding errors from wrong results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from trimfleet.compiler.graph.draft import Draft
from trimfleet.compiler.graph.source import is_float16
from trimfleet.compiler.narrow_floats import TF32_DROPPED_BITS
from trimfleet.core.precision import Precision
from trimfleet.runtime.tensors import Array

_FLOAT32, _FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
_NARROW = {Precision.FLOAT16: _FLOAT16, Precision.BFLOAT16: onnx.TensorProto.BFLOAT16}
# How many of each operator's first inputs it multiplies.
_OPERANDS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"), 2),
    **dict.fromkeys(("FusedConv", "FusedGemm", "FusedMatMul"), 2),
    **dict.fromkeys(("Attention", "MultiHeadAttention"), 3),
}
_FLOAT16_OVERFLOW = 65520
"""The least number that rounds to infinity."""


@dataclass(frozen=True)
class Twin:
    """A model in which each value that a product reads is rounded, for all that read it.

    After the source's outputs, it gives the largest magnitude of each `watched` value.
    """

    model: onnx.ModelProto
    watched: tuple[str, ...]

    def split(self, results: Sequence[Array]) -> tuple[Sequence[Array], str]:
        """One run's outputs, and the first value that overflowed float16, if any did."""
        count = len(results) - len(self.watched)
        peaks = zip(self.watched, results[count:], strict=True)
        too_large = (name for name, peak in peaks if _FLOAT16_OVERFLOW <= peak < math.inf)
        return results[:count], next(too_large, "")


def _operand_types(model: onnx.ModelProto) -> dict[str, int]:
    """One whose type cannot be inferred is taken to have that of most of the model's floats."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    known = {value.name: value.type.tensor_type.elem_type for value in values}
    known |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    usual = _FLOAT16 if is_float16(model) else _FLOAT32
    operands = (
        name for node in graph.node for name in node.input[: _OPERANDS.get(node.op_type, 0)]
    )
    return {name: known.get(name) or usual for name in operands if name}


def _rounded_to_tf32(draft: Draft, name: str) -> str:
    """By Veltkamp's splitting, since ONNX has no such type."""
    factor = draft.constant("tf32_split", np.array(2**TF32_DROPPED_BITS + 1, np.float32))
    scaled = draft.add("Mul", [name, factor], f"{name}_scaled")
    excess = draft.add("Sub", [scaled, name], f"{name}_excess")
    return draft.add("Sub", [scaled, excess], f"{name}_rounded")


def _rounded(draft: Draft, name: str, own_type: int, precision: Precision) -> str:
    if precision is Precision.TF32:
        return _rounded_to_tf32(draft, name)
    narrow = draft.add("Cast", [name], f"{name}_narrow", to=_NARROW[precision])
    return draft.add("Cast", [narrow], f"{name}_rounded", to=own_type)


def twin_of(model: onnx.ModelProto, precision: Precision) -> Twin | None:
    """None if the precision rounds nothing. Nodes inside branches and loops are left alone."""
    wider = (_FLOAT32, _FLOAT16) if precision is Precision.BFLOAT16 else (_FLOAT32,)
    types = {name: kind for name, kind in _operand_types(model).items() if kind in wider}
    if not types:
        return None
    draft, rounded, peaks = Draft(model), dict[str, str](), dict[str, str]()
    for node in draft.take_nodes():
        for name in node.input:
            if name in types and name not in rounded:
                rounded[name] = _rounded(draft, name, types[name], precision)
                if precision is Precision.FLOAT16:
                    sizes = draft.add("Abs", [name], f"{name}_abs")
                    peaks[name] = draft.add("ReduceMax", [sizes], f"{name}_peak", keepdims=0)
        draft.keep(node, [rounded.get(name, name) for name in node.input])
    twin = draft.model()
    twin.graph.output.extend(onnx.ValueInfoProto(name=name) for name in peaks.values())
    return Twin(twin, tuple(peaks))

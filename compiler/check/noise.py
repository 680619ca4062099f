"""How far two correct runs of a quantised or bfloat16 model may differ.

One value that rounds the other way changes all that follows it, until the two runs' roundings have
nothing in common. So such a model is held to its own noise, which a twin of it shows: the twin
moves quantised values by a step at random, and rounds where kernels may round to bfloat16.
"""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx

from trimfleet.compiler.check.bfloat16 import write_bfloat16
from trimfleet.compiler.check.samples import distance
from trimfleet.compiler.graph.draft import Draft
from trimfleet.compiler.graph.support import nodes_of
from trimfleet.runtime.tensors import Array

# Rounding has the variance 1/12, and the twin adds 1/2. Two correct runs differ by up to 2/12, so
# by 0.58 of what the twin does. A kernel that rounds to bfloat16 differs as much as the twin.
_QUANTISED_MARGIN, _BFLOAT16_MARGIN = 1.2, 2.0
# Few values give a rough estimate. Their margin grows by this, over the root of their number.
_ROUGHNESS = 4
_ROUNDING = ("QuantizeLinear", "DynamicQuantizeLinear", "QGemm", "QLinear")
_ROUNDING_INSIDE = ("DynamicQuantizeLSTM", "QAttention")


def rounding_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Those that may quantise a variable value."""
    variable, found = {value.name for value in model.graph.input}, []
    variable -= {tensor.name for tensor in model.graph.initializer}
    for node in model.graph.node:
        if not variable.isdisjoint(node.input) or any(a.HasField("g") for a in node.attribute):
            variable.update(filter(None, node.output))
            if node.op_type.startswith(_ROUNDING):
                found.append(node)
    return found


def has_unseen_rounding(model: onnx.ModelProto) -> bool:
    """Whether it quantises where no twin can move values: in a branch, a loop or an operator."""
    attributes = (each for node in model.graph.node for each in node.attribute)
    inner = (node for each in attributes for g in (each.g, *each.graphs) for node in nodes_of(g))
    is_fused = (node.op_type in _ROUNDING_INSIDE for node in model.graph.node)
    return any(is_fused) or any(n.op_type.startswith((*_ROUNDING, "DynamicQ")) for n in inner)


def _move(draft: Draft, source: str, name: str, dtype: np.dtype[np.integer], seed: int) -> None:
    """Half of the values move by one step. Those at a limit stay, as a ReLU's zeros would."""

    def add(op: str, *inputs: str, **attributes: float) -> str:
        return draft.add(op, list(inputs), f"{name}_{op}", **attributes)

    limits = np.iinfo(dtype)
    low, high, one = (
        draft.constant("limit", np.array(n, np.float32)) for n in (limits.min, limits.max, 1)
    )
    x = add("Cast", source, to=onnx.TensorProto.FLOAT)
    is_free = add("Min", add("Min", add("Sub", x, low), add("Sub", high, x)), one)
    step = add("Floor", add("RandomUniformLike", x, low=-0.5, high=1.5, seed=float(seed)))
    moved = add("Add", x, add("Mul", is_free, step))
    kind = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    draft.nodes.append(onnx.helper.make_node("Cast", [moved], [name], to=kind))


def noisy_twin(
    model: onnx.ModelProto, quantised: Mapping[str, Array], bfloat16: Collection[str]
) -> onnx.ModelProto:
    """`quantised` has a sample of each value that is to be moved."""
    draft = Draft(model)
    for seed, node in enumerate(draft.take_nodes()):
        name = node.output[0]
        if name not in quantised:
            draft.nodes.append(node)
            continue
        (renamed := onnx.NodeProto()).CopyFrom(node)
        renamed.output[0] = draft.name(name)
        draft.nodes.append(renamed)
        _move(draft, renamed.output[0], name, quantised[name].dtype, seed)
    write_bfloat16(draft, bfloat16)
    return draft.model()


def allowed(runs: Sequence[Array], want: Array, *, has_bfloat16: bool) -> float:
    """The `distance` that an output may have from `want`, given the twin's runs."""
    noise = math.sqrt(np.mean([distance(run, want) ** 2 for run in runs]))
    margin = _BFLOAT16_MARGIN if has_bfloat16 else _QUANTISED_MARGIN
    return noise * (margin + _ROUGHNESS / math.sqrt(max(1, want.size)))

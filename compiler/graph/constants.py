"""Computes a node whose inputs are all constant, with `onnx.reference`."""

from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from trimfleet.compiler.graph.converters.base import constant, is_constant
from trimfleet.compiler.graph.converters.sizes import TO_THE_END
from trimfleet.compiler.graph.source import is_numeric
from trimfleet.runtime.tensors import Array


def _backward_bounds(
    x: Array, starts: Array, ends: Array, axes: Array | None, steps: Array
) -> list[Array]:
    """A Slice's starts and ends, such that numpy selects what ONNX Runtime does."""
    sizes = np.array(x.shape)[np.arange(len(starts)) if axes is None else axes]
    return [
        np.where(steps < 0, np.maximum(starts, -sizes), starts),
        np.where((steps < 0) & (ends >= TO_THE_END), -sizes - 1, ends),
    ]


def computed(node: onnx.NodeProto, opsets: dict[str, int], arrays: list[Any]) -> list[Any] | None:
    """The node's results for these inputs, with None for each that is absent."""
    if node.op_type == "Slice" and len(arrays) == 5 and arrays[4] is not None:
        arrays = [arrays[0], *_backward_bounds(*arrays), *arrays[3:]]
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):  # It has no older form of these.
        opsets = opsets | {"": max(opsets.get("", 1), 19)}
    # By position, since one value may be given as two inputs.
    feed = {f"input {number}": x for number, x in enumerate(arrays) if x is not None}
    graph = onnx.GraphProto(node=[node], output=[{"name": name} for name in node.output if name])
    graph.node[0].input[:] = ["" if x is None else f"input {n}" for n, x in enumerate(arrays)]
    try:
        results = iter(ReferenceEvaluator(graph, opsets).run(None, feed))
    except MemoryError:
        raise
    except Exception:  # It lacks the operator or the case, which a converter may have.
        return None
    found = [next(results) if name else None for name in node.output]
    if node.op_type == "ReduceMean" and not arrays[0].size:  # The mean of nothing is 0, not NaN.
        return [np.zeros_like(found[0])]
    is_sequence = any(isinstance(each, list) for each in found)
    return None if is_sequence else [None if x is None else np.asarray(x) for x in found]


def folded(node: onnx.NodeProto, inputs: list[Any], opsets: dict[str, int]) -> list[Any] | None:
    if not all(x is None or is_constant(x) for x in inputs):
        return None
    arrays = computed(node, opsets, [None if x is None else x.value.numpy() for x in inputs])
    if arrays is None or not all(x is None or is_numeric(x.dtype) for x in arrays):
        return None
    return [None if array is None else constant(array) for array in arrays]

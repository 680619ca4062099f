"""Keeps the reference exact on x86 CPUs without VNNI, where ONNX Runtime's int8 sums saturate.

Its setting against that is part of its optimiser, which the reference runs without.
"""

import functools
from collections.abc import Container

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from trimfleet.compiler.graph import qoperators
from trimfleet.compiler.graph.source import at_opset
from trimfleet.compiler.graph.support import inlined, name_of, nodes_of

_PRODUCTS = {
    *("ConvInteger", "DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat", "QGemm"),
    *("QLinearConv", "QLinearMatMul"),
}
_PROBE = """<ir_version: 8, opset_import: ["" : 13]>
probe (uint8[4,64] x, int8[64,16] w) => (int32[4,16] y) { y = MatMulInteger(x, w) }"""
_PER_CHANNEL_OPSET = 13


@functools.cache
def runtime_saturates() -> bool:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    probe = onnx.parser.parse_model(_PROBE).SerializeToString()
    feed = {"x": np.full((4, 64), 255, np.uint8), "w": np.full((64, 16), 127, np.int8)}
    (sums,) = onnxruntime.InferenceSession(probe, options, ["CPUExecutionProvider"]).run(None, feed)
    return bool((sums != 64 * 255 * 127).any())


def with_float_products(
    model: onnx.ModelProto, operators: Container[str] = _PRODUCTS
) -> onnx.ModelProto:
    """These operators are in the QDQ form instead, which is exact to float32's rounding."""
    if not any(node.op_type in operators for node in nodes_of(model.graph)):
        return model
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    if next(each.version for each in model.opset_import if not each.domain) < _PER_CHANNEL_OPSET:
        changed = at_opset(changed, _PER_CHANNEL_OPSET)
    changed.opset_import.add(domain="float", version=1)
    changed.ir_version = max(changed.ir_version, 8)
    for number, node in enumerate(nodes_of(changed.graph)):
        if node.op_type in operators and (function := qoperators.expansion(name_of(node), node)):
            function.domain = node.domain = "float"
            function.name = node.op_type = f"product{number}"
            del node.attribute[:], function.opset_import[:]
            function.opset_import.extend(changed.opset_import)
            changed.functions.append(function)
    return inlined(changed)

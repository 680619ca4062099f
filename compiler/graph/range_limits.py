"""Refuses ranges that are too wide for our kernels, before any large sample is run."""

import math

import onnx

from trimfleet.compiler.graph.reader import MAX_ELEMENTS
from trimfleet.compiler.graph.source import set_sizes
from trimfleet.compiler.live.formulas import shape_at
from trimfleet.compiler.live.inputs import Live, Values
from trimfleet.compiler.live.size_tensors import MOST_SIZES
from trimfleet.core.errors import BadInputError
from trimfleet.core.ranges import format_sizes


def _elements(model: onnx.ModelProto, live: Live, values: Values) -> dict[str, int]:
    """Of each tensor, as far as ONNX can infer them at these sizes."""
    source = model.graph
    graph = onnx.GraphProto(node=source.node, input=source.input)
    for value, shape in zip(graph.input, live.inputs, strict=True):
        set_sizes(value.type.tensor_type, shape_at(shape, values))
    for each in source.initializer:
        if math.prod(each.dims) <= MOST_SIZES and not each.external_data:
            graph.initializer.append(each)
        else:
            graph.input.append(
                onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims)
            )
    light = onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=graph,
    )
    try:
        graph = onnx.shape_inference.infer_shapes(light, data_prop=True).graph
    except onnx.shape_inference.InferenceError:
        del graph.value_info[:]
    return {
        value.name: math.prod(max(dim.dim_value, 0) for dim in value.type.tensor_type.shape.dim)
        for value in (*graph.input[: len(live.inputs)], *graph.value_info)
    }


def require_indexable(model: onnx.ModelProto, live: Live) -> None:
    """Kernels index with 32 bits. A tensor that this misses is caught before the run it is in."""
    highest = tuple(symbol.high for symbol in live.symbols)
    sizes = _elements(model, live, highest)
    name = max(sizes, key=sizes.__getitem__)
    if sizes[name] >= MAX_ELEMENTS:
        raise BadInputError(
            f"at {format_sizes(live.sizes(highest))}, the tensor {name!r} has {sizes[name]:,} "
            f"elements, and our kernels take fewer than {MAX_ELEMENTS:,}. Narrow the ranges, and "
            "split a larger request into several runs."
        )

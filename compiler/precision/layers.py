"""Finds the layers that can be narrowed, in a model that is prepared for that."""

from pathlib import Path

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo

from trimfleet.compiler.graph import source, weights
from trimfleet.compiler.graph.support import domain_of, inlined, opsets_of
from trimfleet.compiler.precision.accuracy import Feed, accuracy_of, is_float
from trimfleet.core.errors import LimitError

# The first with a scale for each channel, and with casts to bfloat16.
_OPSET = 13
_SAME_ERROR = 1e-3
# Protobuf's limit, less room for the nodes.
_MAX_INLINE_BYTES = 2**31 - 2**25


def layer_nodes(model: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    """The top-level convolutions and matmuls with constant float32 weights, by their results."""
    floats = {t.name for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT}
    return {
        node.output[0]: node
        for node in model.graph.node
        if node.op_type in ("Conv", "MatMul", "Gemm")
        and not domain_of(node)
        and floats.intersection(node.input[1:2])
    }


def layers_of(model: onnx.ModelProto) -> list[str]:
    return list(layer_nodes(model))


def _simplified(model: onnx.ModelProto, blobs: Path, scratch: Path, feed: Feed) -> onnx.ModelProto:
    """The model as it is, if the simplifier fails or changes its outputs."""
    simpler, run = source.simplified(model, blobs, scratch) or (model, None)
    if run is None:
        return model
    try:
        found = run(feed)
        del run  # Its session holds a copy of the weights.
        expected = source.cpu_session(model.SerializeToString(), blobs).run(None, feed)
    except MemoryError:
        raise
    except Exception:  # ONNX Runtime's errors share no base.
        return model
    others = [(a, b) for a, b in zip(expected, found, strict=True) if not is_float(a)]
    is_near = accuracy_of([expected], [found]).relative_error <= _SAME_ERROR
    return simpler if is_near and all(np.array_equal(*pair) for pair in others) else model


def _restore_blobs(
    simpler: onnx.ModelProto, model: onnx.ModelProto, blobs: Path, scratch: Path
) -> None:
    """The simplifier copies every weight to `scratch`. Those that it did not change go back."""
    originals = {tensor.name: tensor for tensor in weights.external(model)}
    for tensor in weights.external(simpler):
        old = originals.get(tensor.name)
        if old is None or (blobs / ExternalDataInfo(tensor).location).exists():
            continue
        is_alike = (old.data_type, old.dims) == (tensor.data_type, tensor.dims)
        if is_alike and np.array_equal(
            weights.bytes_of(old, blobs), weights.bytes_of(tensor, scratch)
        ):
            tensor.CopyFrom(old)


def _embed(model: onnx.ModelProto, blobs: Path, scratch: Path) -> None:
    """Moves the weights that the simplifier left in `scratch` into the model."""
    places = ((tensor, ExternalDataInfo(tensor).location) for tensor in weights.external(model))
    loose = [(t, weights.bytes_of(t, scratch)) for t, file in places if not (blobs / file).exists()]
    if loose and model.ByteSize() + sum(data.size for _, data in loose) > _MAX_INLINE_BYTES:
        raise LimitError(
            "the model's weights exceed 2 GiB once its constants are folded, which is too much "
            "for --precision. Tune it without that flag, or quantise it first with "
            "onnxruntime.quantization and tune the result."
        )
    for tensor, data in loose:
        weights.embed(tensor, data)


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    if opsets_of(model).get("", _OPSET) >= _OPSET or not layer_nodes(model):
        return model
    return source.upgraded_to(model, _OPSET, f"--precision needs opset {_OPSET}, and ")


def prepared(
    model: onnx.ModelProto, blobs: Path, scratch: Path, sample_feed: Feed
) -> onnx.ModelProto:
    """The model with its batch norms folded, no local functions, and opset 13 or later.

    Only its weights in `blobs` stay external. Every call gives the layers the same names.
    """
    simpler = _simplified(inlined(model), blobs, scratch, sample_feed)
    _restore_blobs(simpler, model, blobs, scratch)
    _embed(simpler, blobs, scratch)
    return _upgraded(simpler)

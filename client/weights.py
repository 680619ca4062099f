"""A model's external weights: embedded in it, or, if it is large, regrouped into shards."""

from pathlib import Path

import onnx
from google.protobuf.message import EncodeError
from onnx import external_data_helper as helper

from trimfleet.client.upload import Span, Upload
from trimfleet.core.errors import BadInputError

EMBED_UP_TO_BYTES = 2**30
SHARD_BYTES = 2**30
# Smaller constants, such as shapes and axes, stay in the model, where shape inference reads them.
LARGE_TENSOR_BYTES = 2**16
# A multiple of every page size in use, so that agents can map each tensor.
ALIGNMENT = 2**16


def _span(tensor: onnx.TensorProto, model: Path) -> Span:
    try:
        info = helper.ExternalDataInfo(tensor)
    except ValueError as error:
        raise BadInputError(f"{model} describes its external weights wrongly: {error}") from None
    location = Path(info.location)
    if location.is_absolute() or ".." in location.parts:
        raise BadInputError(f"{model} names weights outside its folder: {info.location}")
    # Read here rather than by onnx, which refuses the links that download caches are made of.
    weights, offset = model.parent / location, info.offset or 0
    try:
        with weights.open("rb") as file:
            left = file.seek(0, 2) - offset
    except OSError as error:
        raise BadInputError(
            f"{model} keeps its weights in {weights}, which cannot be read: {error.strerror}. "
            "Put that file beside the model."
        ) from None
    if left < (info.length or 0):
        raise BadInputError(f"{weights} is cut off, or a Git LFS pointer. Fetch it again.")
    return Span(weights, offset, left if info.length is None else info.length)


def external(model: onnx.ModelProto, path: Path) -> list[tuple[onnx.TensorProto, Span]]:
    """Each tensor that lies in another file, and where. Reads no weights."""
    tensors = filter(helper.uses_external_data, helper._get_all_tensors(model))
    return [(tensor, _span(tensor, path)) for tensor in tensors]


def _sharded(spans: list[Span], path: Path) -> dict[Span, tuple[Upload, int]]:
    """Each span's shard and its offset there. A tensor is never split."""
    groups: list[dict[Span, int]] = []
    end = 0
    for span in dict.fromkeys(spans):
        offset = end + -end % ALIGNMENT
        if not groups or offset + span.length > SHARD_BYTES:
            groups.append({})
            offset = 0
        groups[-1][span], end = offset, offset + span.length
    places = {}
    for group in groups:
        parts = [part for span in group for part in (span, bytes(-span.length % ALIGNMENT))]
        shard = Upload(f"a shard of the weights of {path}", tuple(parts[:-1]))
        places.update({span: (shard, offset) for span, offset in group.items()})
    return places


def packed(path: Path) -> tuple[Upload, list[Upload]]:
    """The model, and the shards whose digests it gives as the locations of its weights."""
    model = onnx.load_model_from_string(path.read_bytes())
    tensors = external(model, path)
    large = path.stat().st_size + sum(span.length for _, span in tensors) > EMBED_UP_TO_BYTES
    kept = [span for _, span in tensors if large and span.length >= LARGE_TENSOR_BYTES]
    places = _sharded(kept, path)
    for tensor, span in tensors:
        del tensor.external_data[:]
        if span in places:
            shard, offset = places[span]
            where = {"location": shard.digest, "offset": offset, "length": span.length}
            for key, value in where.items():
                tensor.external_data.add(key=key, value=str(value))
        else:
            tensor.raw_data = b"".join(span.chunks())
            tensor.data_location = onnx.TensorProto.DEFAULT
    try:
        whole = Upload(str(path), (model.SerializeToString(deterministic=True),))
    except (EncodeError, ValueError):
        raise BadInputError(
            f"{path} is over 2 GiB without its large external weights. Save it again with all "
            "of its large tensors external."
        ) from None
    return whole, list({shard.digest: shard for shard, _ in places.values()}.values())

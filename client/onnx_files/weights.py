"""A model's external weights: embedded in it, or, if it is large, regrouped into shards."""

import os
import warnings
from collections.abc import Iterable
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
    if "\0" in info.location:
        raise BadInputError(f"{model} names weights that no file can hold: {info.location!r}")
    if location.is_absolute() or ".." in location.parts:
        raise BadInputError(f"{model} names weights outside its folder: {info.location}")
    # Read here rather than by onnx, which refuses the links that download caches are made of.
    weights, offset = model.parent / location, info.offset or 0
    if os.path.exists(weights) and not os.path.isfile(weights):  # A pipe would hang the read.
        raise BadInputError(
            f"{model} keeps its weights in {os.path.realpath(weights)}, which is not a regular "
            "file. Put the weights' file beside the model."
        )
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


def spans_of(path: Path) -> list[Span]:
    """Where the external tensors of the model in this file lie."""
    return [span for _, span in external(onnx.load_model_from_string(path.read_bytes()), path)]


def _is_at_home(weights: Path, model: Path) -> bool:
    """Whether the weights lie in the model's folder, once all links are followed."""
    real, real_model = weights.resolve(), model.resolve()
    if real.is_relative_to(model.parent.resolve()):
        return True
    # The model is a link too, and both lead to the same names in another folder.
    if real == real_model.parent / weights.relative_to(model.parent):
        return True
    # In a download cache such as Hugging Face's, each file of a snapshot links to blobs/HASH.
    return real.parent == real_model.parent and real.parent.name == "blobs"


def warn_of_links(spans: Iterable[Span], model: Path) -> None:
    """A stranger's archive can link to any of the user's files, which would then be uploaded."""
    for weights in dict.fromkeys(span.path for span in spans):
        if not _is_at_home(weights, model):
            warnings.warn(
                f"{model} takes weights from outside its folder: {weights} leads to "
                f"{weights.resolve()}. That file's bytes become part of the model, and go to the "
                "scheduler. If you did not make that link, do not use or share the result.",
                stacklevel=2,
            )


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

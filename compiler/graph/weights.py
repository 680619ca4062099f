"""Weights that are too large for the model's own file, and lie in blobs beside it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from trimfleet.core.errors import BadInputError
from trimfleet.runtime.tensors import Array


def tensors_in(message: Any) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in value if field.is_repeated else [value]:
                yield from tensors_in(inner)


def external(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return list(filter(uses_external_data, tensors_in(model)))


def require_only_blobs(model: onnx.ModelProto) -> None:
    """A worker never follows a path that a model names. A digest is no path."""
    for tensor in external(model):
        places = [entry.value for entry in tensor.external_data if entry.key == "location"]
        if len(places) != 1 or not re.fullmatch("[0-9a-f]{64}", places[0]):
            raise BadInputError(
                "the model refers to external weights by a path. Embed them, or upload each file "
                "as a blob and give its digest as the location."
            )


def bytes_of(tensor: onnx.TensorProto, folder: Path) -> Array:
    """Those of an external tensor of any type, mapped."""
    info = ExternalDataInfo(tensor)
    return np.asarray(np.memmap(folder / info.location, mode="r"))[info.offset :][: info.length]


def embed(tensor: onnx.TensorProto, data: Array) -> None:
    """Makes an external tensor hold its own bytes."""
    tensor.raw_data = data.tobytes()
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def array_of(tensor: onnx.TensorProto, *folders: Path) -> Array:
    """External data is mapped, from the first folder that has its file."""
    if not uses_external_data(tensor):
        return onnx.numpy_helper.to_array(tensor)
    info, dtype = ExternalDataInfo(tensor), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    path = next(folder / info.location for folder in folders if (folder / info.location).exists())
    return np.asarray(np.memmap(path, dtype, "c", info.offset or 0, tuple(tensor.dims)))

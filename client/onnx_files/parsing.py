"""Parses an ONNX file without importing `onnx`, which takes most of a second through ml_dtypes."""

import ast
import functools
import importlib.util
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

_GENERATED = "onnx_ml_pb2.py"


def _schema() -> bytes | None:
    """The installed package's onnx.proto, which is the longest literal of its generated module."""
    spec = importlib.util.find_spec("onnx")
    if not (spec and spec.origin and (path := Path(spec.origin).with_name(_GENERATED)).is_file()):
        return None
    nodes = ast.walk(ast.parse(path.read_bytes()))
    literals = (node.value for node in nodes if isinstance(node, ast.Constant))
    return max((each for each in literals if isinstance(each, bytes)), key=len, default=None)


@functools.cache
def _model_class() -> Any:
    if (schema := _schema()) is None:
        import onnx

        return onnx.ModelProto
    pool = descriptor_pool.DescriptorPool()  # Its own, since the program may yet import `onnx`.
    pool.AddSerializedFile(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("onnx.ModelProto"))


def parsed(data: bytes) -> Any:
    """A message with the fields of `onnx.ModelProto`. It is empty if the data is none."""
    try:
        return _model_class().FromString(data)
    except DecodeError:
        return _model_class()()


def has_external_tensors(message: Any) -> bool:
    """Whether any tensor in the message, at any depth, lies in another file."""
    if message.DESCRIPTOR.name == "TensorProto":
        return bool(message.data_location == message.EXTERNAL)
    values = (value for field, value in message.ListFields() if field.message_type)
    parts = (part for each in values for part in ([each] if isinstance(each, Message) else each))
    return any(map(has_external_tensors, parts))

"""The protocol's types, and tensors as its bytes. Every shape here has been checked already."""

import math
import struct
from collections.abc import Iterable, Sequence

import numpy as np

from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import STRING, Port
from trimfleet.runtime.tensors import Array

DATATYPES = {
    **{"bool": "BOOL", "float16": "FP16", "float32": "FP32", "float64": "FP64", STRING: "BYTES"},
    **{f"int{bits}": f"INT{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"UINT{bits}" for bits in (8, 16, 32, 64)},
}
"""The protocol's name for each type of port. It has none for a sequence or a map."""
Buffer = bytes | memoryview
_LENGTH = struct.Struct("<I")


def require_count(port: Port, shape: Sequence[int], count: int) -> None:
    if count != math.prod(shape):
        raise BadInputError(
            f"input {port.name!r} has {count} values, but its shape {list(shape)} needs "
            f"{math.prod(shape)}"
        )


def from_numbers(port: Port, numbers: Sequence[float]) -> Array:
    """A flat array of the port's type. Refuses a number that the type cannot hold."""
    try:
        with np.errstate(over="raise"):
            return np.array(list(numbers), port.dtype)
    except (OverflowError, FloatingPointError):
        raise BadInputError(
            f"input {port.name!r} has a value beyond the range of {DATATYPES[port.dtype]}"
        ) from None


def from_strings(port: Port, shape: Sequence[int], strings: Iterable[Buffer]) -> Array:
    try:
        texts = [str(each, "utf-8") for each in strings]
    except UnicodeError:
        raise BadInputError(f"input {port.name!r} has a string that is not UTF-8") from None
    require_count(port, shape, len(texts))
    return np.array(texts, object).reshape(shape)


def _strings_in(port: Port, count: int, raw: Buffer) -> list[Buffer]:
    """Each string follows its length, which takes four bytes."""
    strings: list[Buffer] = []
    end = 0
    while len(strings) < count and (start := end + _LENGTH.size) <= len(raw):
        end = start + _LENGTH.unpack_from(raw, end)[0]
        strings.append(raw[start:end])
    if end != len(raw):
        raise BadInputError(
            f"the bytes of input {port.name!r} are not {count} strings. Send each BYTES element "
            "as its length (4 bytes, little-endian), followed by its UTF-8 text."
        )
    return strings


def from_bytes(port: Port, shape: Sequence[int], raw: Buffer) -> Array:
    """A view of `raw`, if that is aligned."""
    count = math.prod(shape)
    if port.dtype == STRING:
        return from_strings(port, shape, _strings_in(port, count, raw))
    dtype = np.dtype(port.dtype)
    if len(raw) != count * dtype.itemsize:
        raise BadInputError(
            f"input {port.name!r} has {len(raw)} bytes, but {DATATYPES[port.dtype]} of shape "
            f"{list(shape)} needs {count * dtype.itemsize}"
        )
    array = np.frombuffer(raw, dtype)
    if dtype.kind == "b":  # Kernels take a bool to be 0 or 1.
        array = array.view(np.uint8) != 0
    return (array if array.flags.aligned else array.copy()).reshape(shape)


def to_bytes(array: Array) -> bytes:
    if array.dtype.kind not in "OU":
        return array.tobytes()
    strings = (text.encode() for text in array.ravel().tolist())
    return b"".join(_LENGTH.pack(len(each)) + each for each in strings)

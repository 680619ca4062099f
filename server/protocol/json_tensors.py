"""Tensors as JSON, a piece at a time, so that other requests get their turn in between.

A thread would not help: the decoder holds the GIL.
"""

import asyncio
import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import STRING, Port
from trimfleet.runtime.tensors import Array
from trimfleet.server.protocol.tensors import DATATYPES, from_numbers, require_count

_PIECE_BYTES, _PIECE_VALUES = 16 * 2**10, 2048
_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    "f": msgspec.json.Decoder(list[float]),
    "b": msgspec.json.Decoder(list[bool]),
    **dict.fromkeys("iu", msgspec.json.Decoder(list[int])),
}


def _strings(port: Port, shape: Sequence[int], text: memoryview) -> Array:
    nested: Any = str
    for _ in shape:
        nested = list[nested]
    try:
        strings = np.array(msgspec.json.decode(text, type=list[str]), object)
    except msgspec.ValidationError:
        strings = np.array(msgspec.json.decode(text, type=nested), object)
        if strings.shape != tuple(shape):
            raise BadInputError(
                f"the nested `data` of input {port.name!r} is not of its shape, {list(shape)}"
            ) from None
    return strings


async def _numbers(port: Port, count: int, text: memoryview) -> Array:
    """Without its brackets, a nested list of numbers is a flat one, and any comma can cut it."""
    decode, pieces, found = _DECODERS[np.dtype(port.dtype).kind].decode, [], 0
    while True:
        piece, is_last = bytes(text[:_PIECE_BYTES]), len(text) <= _PIECE_BYTES
        if not is_last:
            piece = piece.rpartition(b",")[0]
            if not piece:
                raise BadInputError(
                    f"the `data` of input {port.name!r} has an overlong value: there is no comma "
                    f"in {_PIECE_BYTES} bytes"
                )
        flat = piece.translate(None, b"[]" if count else b"[],")
        pieces.append(from_numbers(port, decode(b"[%b]" % flat)))
        if is_last:
            return np.concatenate(pieces) if found else pieces[-1]
        if (found := found + len(pieces[-1])) > count:
            raise BadInputError(
                f"input {port.name!r} has more values than the {count} that its shape needs"
            )
        text = text[len(piece) + 1 :]
        await asyncio.sleep(0)


async def from_json(port: Port, shape: Sequence[int], data: msgspec.Raw) -> Array:
    """`data` is valid JSON. Its values may be flat or nested."""
    try:
        if port.dtype == STRING:
            array = _strings(port, shape, memoryview(data))
        else:
            array = await _numbers(port, math.prod(shape), memoryview(data))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadInputError(
            f"the `data` of input {port.name!r} is not a list of {DATATYPES[port.dtype]}: "
            f"{str(error).partition(' - at ')[0]}"
        ) from None
    require_count(port, shape, array.size)
    return array.reshape(shape)


async def to_json(port: Port, array: Array) -> msgspec.Raw:
    """A flat list."""
    flat, pieces = array.ravel(), []
    if flat.dtype.kind == "f" and not np.isfinite(flat).all():
        raise BadInputError(
            f"output {port.name!r} has a NaN or an infinity, which JSON cannot hold. Ask for it "
            'with "parameters": {"binary_data": true}, or use gRPC.'
        )
    for start in range(0, flat.size, _PIECE_VALUES):
        if start:
            await asyncio.sleep(0)
        pieces.append(msgspec.json.encode(flat[start : start + _PIECE_VALUES].tolist())[1:-1])
    return msgspec.Raw(b"[%b]" % b",".join(pieces))

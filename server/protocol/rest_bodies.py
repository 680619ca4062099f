"""The bodies of a REST request for inference and of its answer: JSON, then any binary tensors."""

from typing import Any

import msgspec

from trimfleet.core.errors import BadInputError
from trimfleet.runtime.tensors import Array
from trimfleet.server.protocol import json_tensors, tensors
from trimfleet.server.protocol.metadata import MODEL_VERSION
from trimfleet.server.protocol.service import Call
from trimfleet.server.protocol.signature import Signature, refuse_extensions

JSON_LENGTH = "Inference-Header-Content-Length"
"""The header that says where a body's JSON ends and its binary tensors begin."""
Parameters = dict[str, bool | int | float | str] | None


class _Input(msgspec.Struct):
    """A tensor of a request. Its `data` is left as text until its type and shape are checked."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    parameters: Parameters = None
    data: msgspec.Raw = msgspec.Raw()


class _Output(msgspec.Struct):
    """An output that a request asks for."""

    name: str
    parameters: Parameters = None


class _Request(msgspec.Struct):
    """The JSON of a request."""

    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: Parameters = None


_decode = msgspec.json.Decoder(_Request).decode


def _parsed(text: memoryview) -> _Request:
    try:
        return _decode(text)
    except RecursionError:
        raise BadInputError("the request's JSON is nested too deeply") from None
    except msgspec.ValidationError as error:
        raise BadInputError(f"the JSON is not a valid inference request: {error}") from None
    except ValueError as error:
        raise BadInputError(
            f"cannot read the request: {error}. JSON has no NaN or Infinity, and binary tensors "
            f"need the header {JSON_LENGTH}."
        ) from None


async def _feed_of(request: _Request, binary: memoryview, signature: Signature) -> dict[str, Array]:
    feed: dict[str, Array] = {}
    for tensor in request.inputs:
        port = signature.input(tensor.name, tensor.datatype, tensor.shape, feed)
        size = (tensor.parameters or {}).get("binary_data_size")
        if (size is None) != bool(tensor.data):
            raise BadInputError(
                f"input {port.name!r} needs either `data` or the parameter `binary_data_size`, "
                "and not both"
            )
        if size is None:
            feed[port.name] = await json_tensors.from_json(port, tensor.shape, tensor.data)
        elif type(size) is int and 0 <= size <= len(binary):
            feed[port.name] = tensors.from_bytes(port, tensor.shape, binary[:size])
            binary = binary[size:]
        else:
            raise BadInputError(
                f"the `binary_data_size` of input {port.name!r} is not a number from 0 to the "
                f"{len(binary)} bytes that are left in the body"
            )
    if binary:
        raise BadInputError(
            f"the body ends with {len(binary)} bytes that belong to no input. Check each input's "
            f"`binary_data_size`, and the header {JSON_LENGTH}."
        )
    return feed


async def answer_to(
    call: Call, name: str, signature: Signature, text: memoryview, binary: memoryview
) -> list[bytes]:
    """Runs the request. Gives the answer's JSON, and then each binary tensor."""
    request = _parsed(text)
    asked = request.outputs or []
    signature.require_few(request.inputs, asked)
    refuse_extensions(request, *request.inputs, *asked)
    feed = await _feed_of(request, binary, signature)
    outputs = await call.run(feed, [each.name for each in asked])
    all_binary = (request.parameters or {}).get("binary_data_output")
    parameters = {each.name: each.parameters for each in asked}
    described, blocks = [], []
    for port, array in outputs:
        datatype = tensors.DATATYPES[port.dtype]
        tensor: dict[str, Any] = {"name": port.name, "datatype": datatype, "shape": array.shape}
        if (parameters.get(port.name) or {}).get("binary_data", all_binary):
            blocks.append(tensors.to_bytes(array))
            tensor["parameters"] = {"binary_data_size": len(blocks[-1])}
        else:
            tensor["data"] = await json_tensors.to_json(port, array)
        described.append(tensor)
    answer = {"model_name": name, "model_version": MODEL_VERSION, "outputs": described}
    if request.id is not None:
        answer["id"] = request.id
    return [msgspec.json.encode(answer), *blocks]

"""The protocol's gRPC service."""

from collections.abc import Callable
from typing import Any, TypeVar

import grpc
import numpy as np
from google.protobuf.message import DecodeError, Message

from trimfleet.core.errors import BadInputError, NotFoundError
from trimfleet.core.manifest import STRING, Port
from trimfleet.proto.status import abort
from trimfleet.runtime.tensors import Array
from trimfleet.server.protocol import metadata, tensors
from trimfleet.server.protocol.limits import ALWAYS_ALLOWED
from trimfleet.server.protocol.service import Call, Service
from trimfleet.server.protocol.signature import Signature, refuse_extensions
from trimfleet.server.protocol.wire import inference_pb2 as wire
from trimfleet.transport.credentials import Guard

SERVICE_NAME = "inference.GRPCInferenceService"
_FIELDS = {
    **{"bool": "bool", "float32": "fp32", "float64": "fp64", STRING: "bytes"},
    **{"int8": "int", "int16": "int", "int32": "int", "int64": "int64"},
    **{"uint8": "uint", "uint16": "uint", "uint32": "uint", "uint64": "uint64"},
}
_BYTES_A_VALUE = 11  # A negative integer, with a tag of its own.
M = TypeVar("M", bound=Message)


def _parsed(kind: type[M], message: bytes) -> M:
    try:
        return kind.FromString(message)
    except DecodeError:
        raise BadInputError("the request is not a valid protobuf message for this RPC") from None


def _from_contents(port: Port, shape: tuple[int, ...], contents: wire.InferTensorContents) -> Array:
    if port.dtype not in _FIELDS:
        raise BadInputError(f"input {port.name!r} is FP16, which needs `raw_input_contents`")
    field = f"{_FIELDS[port.dtype]}_contents"
    if any(given.name != field for given, _ in contents.ListFields()):
        raise BadInputError(f"the values of input {port.name!r} belong in `{field}`")
    values = getattr(contents, field)
    if port.dtype == STRING:
        return tensors.from_strings(port, shape, values)
    tensors.require_count(port, shape, len(values))
    if port.dtype in ("int8", "int16", "uint8", "uint16"):  # Their fields are wider.
        return tensors.from_numbers(port, values).reshape(shape)
    return np.array(values, port.dtype).reshape(shape)


def _feed_of(request: wire.ModelInferRequest, signature: Signature) -> dict[str, Array]:
    raws, feed = request.raw_input_contents, dict[str, Array]()
    for place, tensor in enumerate(request.inputs):
        shape = tuple(tensor.shape)
        port = signature.input(tensor.name, tensor.datatype, shape, feed)
        if not raws:
            feed[port.name] = _from_contents(port, shape, tensor.contents)
        elif len(raws) == len(request.inputs) and not tensor.contents.ByteSize():
            feed[port.name] = tensors.from_bytes(port, shape, raws[place])
        else:
            raise BadInputError(
                "`raw_input_contents` needs one entry for each input, and no `contents` beside it"
            )
    return feed


class _Handlers:
    """The service's calls.

    Each is declared to take a stream, which is the same on the wire. gRPC would otherwise wait for
    the whole request, however long that takes, before the caller could be refused or cut off.
    """

    def __init__(self, service: Service, guard: Guard) -> None:
        self._service, self._limits, self._guard = service, service.limits, guard

    async def _read(self, context: Any) -> bytes:
        async with self._limits.transfer():
            message = await context.read()
        if not isinstance(message, bytes):
            raise BadInputError("the RPC ended without a request message that could be read")
        return message

    def _choose(self, call: Call, message: bytes) -> tuple[wire.ModelInferRequest, Signature]:
        if len(message) > ALWAYS_ALLOWED:
            # Parsing can swell a message fiftyfold. This one has only the first two fields.
            head = _parsed(wire.ModelReadyRequest, message)
            values = call.choose(head.name, head.version).most_values
            self._limits.require_size(len(message), _BYTES_A_VALUE * values)
        request = _parsed(wire.ModelInferRequest, message)
        signature = call.choose(request.model_name, request.model_version)
        call.hold(len(message))
        return request, signature

    async def _infer(self, call: Call, context: Any) -> bytes:
        request, signature = self._choose(call, await self._read(context))
        signature.require_few(request.inputs, request.outputs)
        refuse_extensions(request, *request.inputs, *request.outputs)
        feed, names = _feed_of(request, signature), [each.name for each in request.outputs]
        answer = wire.ModelInferResponse(
            model_name=request.model_name, model_version=metadata.MODEL_VERSION, id=request.id
        )
        del request  # Or a request that waits would be in memory twice.
        for port, array in await call.run(feed, names):
            datatype = tensors.DATATYPES[port.dtype]
            answer.outputs.add(name=port.name, datatype=datatype, shape=array.shape)
            answer.raw_output_contents.append(tensors.to_bytes(array))
        return answer.SerializeToString()

    async def infer(self, _: object, context: Any) -> bytes | None:
        try:
            self._guard.admit("ModelInfer", context)
            with Call(self._service) as call:
                return await self._infer(call, context)
        except Exception as error:
            await abort(context, error)
            return None

    def question(self, method: str, fields_for: Callable[[Any], dict[str, Any]]) -> Any:
        """The handler of a call that runs no model. `fields_for` gives its answer's fields."""
        asked, answer = (getattr(wire, method + side) for side in ("Request", "Response"))

        async def handle(_: object, context: Any) -> Any:
            try:
                self._guard.admit(method, context)
                request = _parsed(asked, await self._read(context))
                return answer(**fields_for(request)).SerializeToString()
            except Exception as error:
                await abort(context, error)

        return handle


def add_service(server: grpc.aio.Server, service: Service, guard: Guard) -> None:
    def model(asked: Any) -> Any:
        return service.model(asked.name, asked.version)

    def is_ready(asked: Any) -> bool:
        """Triton's client expects no error for a model that is not there."""
        try:
            model(asked)
        except NotFoundError:
            return False
        return service.ready

    questions: dict[str, Callable[[Any], dict[str, Any]]] = {
        "ServerLive": lambda _: {"live": True},
        "ServerReady": lambda _: {"ready": service.ready},
        "ModelReady": lambda asked: {"ready": is_ready(asked)},
        "ServerMetadata": lambda _: metadata.SERVER,
        "ModelMetadata": lambda asked: metadata.model_metadata(model(asked)),
        "ModelConfig": lambda asked: {"config": metadata.model_config(model(asked))},
    }
    handlers = _Handlers(service, guard)
    calls = {method: handlers.question(method, fields) for method, fields in questions.items()}
    calls["ModelInfer"] = handlers.infer
    methods: dict[str, Any] = {
        name: grpc.stream_unary_rpc_method_handler(call) for name, call in calls.items()
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, methods)])

"""The one place where errors become status codes, and back."""

import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import grpc
import structlog

from trimfleet.core import errors

_REASON = "trimfleet-reason"
# Metadata is capped at 8 KB, and percent-encoding can triple a message.
_MAX_MESSAGE_BYTES = 2000
_CODES = {
    errors.BadInputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.UnsuitableHostError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.WrongStateError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.DeniedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.DiskFullError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.StandbyError: grpc.StatusCode.UNAVAILABLE,
}
_TRANSIENT = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    # Our own errors carry a reason. Without one, these mean a connection that broke in mid-call.
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNKNOWN,
}

Wrapper = Callable[[str, Any, bool], Any]
"""Gets a method's name, its handler and whether that streams. Returns the handler to call."""

log = structlog.get_logger()


def explained(raised: Exception) -> errors.TrimfleetError:
    """What to tell the caller. A fault of ours is logged with its traceback."""
    if expected := errors.as_expected(raised):
        return expected
    log.error("internal error", exc_info=raised)
    return errors.TrimfleetError(f"internal error: {raised!r}")


async def abort(context: Any, raised: Exception) -> None:
    """Ends a call with the error's status code, message and reason."""
    error = explained(raised)
    text = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
    await context.abort(next(codes, grpc.StatusCode.INTERNAL), text, ((_REASON, error.reason),))


class Gate(grpc.aio.ServerInterceptor):
    """Intercepts every call to our services: `admit` may refuse it, and errors get their code."""

    def __init__(self, admit: Callable[[str, Any], None], wrap: Wrapper | None = None) -> None:
        self._admit, self._wrap = admit, wrap

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or not handler_call_details.method.startswith("/trimfleet."):
            return handler
        sides = (handler.request_streaming, handler.response_streaming)
        kind = "_".join("stream" if streaming else "unary" for streaming in sides)
        inner, method = getattr(handler, kind), handler_call_details.method.rpartition("/")[2]
        if self._wrap:
            inner = self._wrap(method, inner, handler.response_streaming)

        async def answer(request: Any, context: Any) -> Any:
            try:
                self._admit(method, context)
                return await inner(request, context)
            except Exception as error:
                await abort(context, error)

        async def stream(request: Any, context: Any) -> AsyncIterator[Any]:
            try:
                self._admit(method, context)
                async with contextlib.aclosing(inner(request, context)) as responses:
                    async for response in responses:
                        self._admit(method, context)  # A stream can outlive its caller's rights.
                        yield response
            except Exception as error:
                await abort(context, error)

        return handler._replace(**{kind: stream if handler.response_streaming else answer})


@contextlib.contextmanager
def translated(peer: str) -> Iterator[None]:
    """Raises a failed call to `peer` as the error that its handler raised."""
    try:
        yield
    except grpc.aio.UsageError as error:
        # Its channel was closed between the choice of a peer and the call.
        raise errors.UnavailableError(f"cannot reach {peer}: {error}") from None
    except grpc.RpcError as error:
        details = error.details() or error.code().name
        metadata: Any = error.trailing_metadata() or ()
        reason = next((value for key, value in tuple(metadata) if key == _REASON), None)
        if reason:
            raise errors.error_for(reason, details) from None
        if error.code() in _TRANSIENT:
            cause = re.sub(r".*last error: \w+: |\{.*", "", details)
            raise errors.UnavailableError(f"cannot reach {peer}: {cause}") from None
        raise errors.TrimfleetError(f"{peer} refused the call: {details}") from None

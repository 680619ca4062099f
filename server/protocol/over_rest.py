"""The protocol's REST server, which also has /metrics."""

import asyncio
import contextlib
import functools
import logging
import socket
import zlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CollectorRegistry, generate_latest

from trimfleet.core import errors
from trimfleet.core.errors import BadInputError, DeniedError, NotFoundError
from trimfleet.daemons.metrics import CONTENT_TYPE
from trimfleet.daemons.web import FOREIGN_HOST, answers_to
from trimfleet.proto.status import explained
from trimfleet.server.engine.served import OverloadedError
from trimfleet.server.protocol import metadata
from trimfleet.server.protocol.limits import TooLargeError, TooSlowError
from trimfleet.server.protocol.rest_bodies import JSON_LENGTH, answer_to
from trimfleet.server.protocol.service import Call, Service
from trimfleet.server.protocol.signature import quoted
from trimfleet.transport.credentials import Credentials, Guard

_BYTES_A_VALUE = 96  # A float's digits, on a line of their own that is deeply indented.
_INFLATED_PIECE = 2**18
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS
_JSON = {"Content-Type": "application/json", "X-Content-Type-Options": "nosniff"}
_BINARY = _JSON | {"Content-Type": "application/octet-stream"}


class _WrongMethodError(BadInputError):
    """The path is there, but not for this method."""


_STATUSES = {
    _WrongMethodError: 405,
    BadInputError: 400,
    DeniedError: 403,
    NotFoundError: 404,
    TooSlowError: 408,
    TooLargeError: 413,
    OverloadedError: 429,
    errors.UnavailableError: 503,
}


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, headers=_JSON)


def _refusal(request: web.BaseRequest, raised: Exception) -> web.Response:
    error = explained(raised)
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500)
    response = _json({"error": str(error)}, status)
    if status in (429, 503):
        response.headers["Retry-After"] = "1"
    elif status == 405:
        response.headers["Allow"] = "POST" if request.path.endswith("/infer") else "GET, HEAD"
    elif status == 408:
        response.force_close()
    return response


def _readiness(fields: Mapping[str, Any]) -> web.Response:
    """The protocol says no by a status of the 400s."""
    if fields["ready"]:
        return _json(fields)
    return _json({**fields, "error": "the server is stopping"}, 400)


def _json_length(request: web.BaseRequest, body: bytes) -> int:
    if (text := request.headers.get(JSON_LENGTH)) is None:
        return len(body)
    with contextlib.suppress(ValueError):
        if 0 < int(text) <= len(body):
            return int(text)
    raise BadInputError(
        f"the header {JSON_LENGTH} is {quoted(text)}, but must be the length of the body's JSON "
        f"part: from 1 to {len(body)} bytes"
    )


class _Routes:
    """The handler of every HTTP request."""

    def __init__(
        self, listener: socket.socket, service: Service, guard: Guard, registry: CollectorRegistry
    ) -> None:
        self._service, self._limits = service, service.limits
        self._guard, self._registry = guard, registry
        self._answers_to = functools.lru_cache(64)(functools.partial(answers_to, listener))

    def _admit(self, request: web.BaseRequest) -> None:
        # Not `request.secure`, which follows a scheme that the client may write in its request.
        if self._guard.has_tls:
            if (connection := request.get_extra_info("ssl_object")) is None:
                raise ConnectionResetError
            self._guard.admit_https(connection)
        elif not self._answers_to(request.headers.get("Host", "")):
            raise DeniedError(FOREIGN_HOST.strip())

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            self._admit(request)
            match request.rel_url.parts[1:]:
                case ("v2", "models", name, "versions", version, *rest):
                    return await self._of_model(request, name, version, rest)
                case ("v2", "models", name, *rest):
                    return await self._of_model(request, name, "", rest)
            return self._got(request, self._of_server(request.path))
        except ConnectionError:
            raise
        except Exception as error:
            return _refusal(request, error)

    def _got(self, request: web.BaseRequest, response: web.Response | None) -> web.Response:
        if response is None:
            raise NotFoundError(
                f"there is no endpoint {quoted(request.path)}. For inference, POST to "
                "/v2/models/NAME/infer."
            )
        if request.method not in ("GET", "HEAD"):
            raise _WrongMethodError(f"{quoted(request.path)} takes only GET")
        return response

    def _of_server(self, path: str) -> web.Response | None:
        match path:
            case "/v2" | "/v2/":
                return _json(metadata.SERVER)
            case "/v2/health/live":
                return _json({"live": True})
            case "/v2/health/ready":
                return _readiness({"ready": self._service.ready})
            case "/metrics":
                body = generate_latest(self._registry)
                return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})
        return None

    async def _of_model(
        self, request: web.BaseRequest, name: str, version: str, rest: list[str]
    ) -> web.Response:
        if rest == ["infer"]:
            if request.method != "POST":
                raise _WrongMethodError("inference takes only POST")
            with Call(self._service) as call:
                return await self._infer(request, call, name, version)
        served, response = self._service.model(name, version), None
        match rest:
            case []:
                response = _json(metadata.model_metadata(served))
            case ["config"]:
                response = _json(metadata.model_config(served))
            case ["ready"]:
                response = _readiness({"name": name, "ready": self._service.ready})
        return self._got(request, response)

    async def _infer(
        self, request: web.BaseRequest, call: Call, name: str, version: str
    ) -> web.Response:
        signature = call.choose(name, version)
        for_values = _BYTES_A_VALUE * signature.most_values
        body = await self._read(request, call, for_values)
        if (encoding := request.headers.get("Content-Encoding", "identity").lower()) != "identity":
            body = await self._inflated(body, encoding, call, for_values)
        end, view = _json_length(request, body), memoryview(body)
        text, *blocks = await answer_to(call, name, signature, view[:end], view[end:])
        headers = _BINARY | {JSON_LENGTH: str(len(text))} if blocks else _JSON
        response = web.Response(body=(body := b"".join((text, *blocks))), headers=headers)
        del text, blocks
        call.hold(len(body), or_refuse=False)
        await self._send(request, response)
        return response

    async def _read(self, request: web.BaseRequest, call: Call, for_values: float) -> bytes:
        """Counts only the bytes that have come, so a length that is only claimed holds no room."""
        self._limits.require_size(request.content_length or 0, for_values)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        pieces, size = [], 0
        try:
            async with self._limits.transfer():
                while piece := await request.content.readany():
                    self._limits.require_size(size := size + len(piece), for_values)
                    call.hold(len(piece))
                    pieces.append(piece)
        except (HttpProcessingError, web.RequestPayloadError):
            raise BadInputError(
                "the body is not valid HTTP: its chunked encoding or its Content-Length is wrong"
            ) from None
        return b"".join(pieces)

    async def _inflated(self, body: bytes, encoding: str, call: Call, for_values: float) -> bytes:
        """Not left to aiohttp, which goes on inflating a body that has been refused."""
        if encoding not in ("gzip", "deflate"):
            raise BadInputError(
                f"cannot read the Content-Encoding {quoted(encoding)}. Use gzip or deflate."
            )
        inflater, pieces, size = zlib.decompressobj(_GZIP_OR_DEFLATE), [], 0
        with contextlib.suppress(zlib.error):
            for start in range(0, len(body), _INFLATED_PIECE):
                rest = body[start : start + _INFLATED_PIECE]
                while piece := inflater.decompress(rest, _INFLATED_PIECE):
                    self._limits.require_size(size := size + len(piece), for_values)
                    call.hold(len(piece))
                    pieces.append(piece)
                    rest = inflater.unconsumed_tail
                    await asyncio.sleep(0)
                if inflater.unused_data:
                    break
        if not inflater.eof or inflater.unused_data:
            raise BadInputError(f"the body is not valid {encoding}")
        return b"".join(pieces)

    async def _send(self, request: web.BaseRequest, response: web.Response) -> None:
        """Within the call, so that an answer counts as in flight until the client has taken it."""
        try:
            async with self._limits.transfer():
                await response.prepare(request)
                await response.write_eof()
        except TooSlowError:
            if request.transport:
                request.transport.abort()
            raise ConnectionResetError from None


@contextlib.asynccontextmanager
async def serving(
    listener: socket.socket,
    service: Service,
    credentials: Credentials | None,
    guard: Guard,
    registry: CollectorRegistry,
) -> AsyncIterator[None]:
    server = web.Server(
        _Routes(listener, service, guard, registry).handle,
        handler_cancellation=True,
        auto_decompress=False,
        access_log=None,
        # aiohttp would log a traceback for each malformed request.
        logger=logging.Logger("http", logging.CRITICAL),
    )
    runner = web.ServerRunner(server, shutdown_timeout=0.5)
    await runner.setup()
    try:
        tls = credentials.for_https() if credentials else None
        await web.SockSite(runner, listener, ssl_context=tls, backlog=socket.SOMAXCONN).start()
        yield
    finally:
        await runner.cleanup()

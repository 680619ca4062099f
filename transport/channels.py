"""Addresses, and channels and servers set up to notice a dead peer."""

import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import grpc

from trimfleet.core.errors import BadInputError
from trimfleet.proto.status import Gate
from trimfleet.transport.credentials import Credentials

_PING_MS = 5_000
_MAX_MESSAGE = 32 * 2**20
_SHARED_OPTIONS = [
    ("grpc.keepalive_time_ms", _PING_MS),
    ("grpc.keepalive_timeout_ms", 2 * _PING_MS),
    ("grpc.http2.ping_timeout_ms", 2 * _PING_MS),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", _MAX_MESSAGE),
]
_CLIENT_OPTIONS = [
    *_SHARED_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),
]
_SERVER_OPTIONS = [
    *_SHARED_OPTIONS,
    ("grpc.so_reuseport", 0),  # Or two daemons would silently share a port.
    ("grpc.http2.min_ping_interval_without_data_ms", _PING_MS // 5),
    ("grpc.http2.max_ping_strikes", 0),
]


def socket_path(address: str) -> Path | None:
    """The path of a `unix:` address; None for HOST:PORT. Refuses anything else."""
    if address.startswith("unix:") and address[5:]:
        return Path(address[5:])
    host, _, port = address.rpartition(":")
    if not host or not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 2**16):
        raise BadInputError(f"{address!r} is not an address. Give HOST:PORT or unix:PATH.")
    return None


def addresses_in(given: str | Sequence[str]) -> tuple[str, ...]:
    """The distinct addresses given, each checked.

    Several may stand in one text, with commas between them. A socket's path may have commas.
    """
    found: list[str] = []
    for text in [given] if isinstance(given, str) else given:
        parts = text.split(",")
        if text.startswith("unix:") and not all(":" in part for part in parts):
            parts = [text]
        found += filter(None, (part.strip() for part in parts)) if len(parts) > 1 else parts
    if given and not found:
        socket_path("")  # Nothing but commas is refused, as an empty address is.
    for address in found:
        socket_path(address)
    return tuple(dict.fromkeys(found))


def host_of(address: str) -> str:
    """The address's host. A Unix socket counts as localhost, the name that TLS checks there."""
    return "localhost" if socket_path(address) else address.rpartition(":")[0].strip("[]")


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def is_local(address: str) -> bool:
    return is_loopback(host_of(address))


def reachable(listen: str) -> str:
    """The address at which others find a daemon that listens there."""
    if path := socket_path(listen):
        return f"unix:{path.absolute()}"
    if host_of(listen) in ("0.0.0.0", "::"):
        return f"{socket.gethostname()}:{listen.rpartition(':')[2]}"
    return listen


def _target(address: str) -> str:
    """The address escaped for gRPC, which reads it as a URI with `%`, `?` and `#` special."""
    if socket_path(address) is None:
        return address
    return address.replace("%", "%25").replace("?", "%3F").replace("#", "%23")


def channel(
    address: str, credentials: Credentials | None = None, *, connect_s: float = 20
) -> grpc.Channel:
    """A blocking channel, which waits `connect_s` for a daemon to answer.

    A frozen daemon still accepts connections, so only that limit ends the wait.
    """
    options = [*_options(address), ("grpc.min_reconnect_backoff_ms", int(1000 * connect_s))]
    if credentials is None:
        return grpc.insecure_channel(_target(address), options)
    return grpc.secure_channel(_target(address), credentials.for_channel(), options)


def async_channel(
    address: str, credentials: Credentials | None = None, name: str = ""
) -> grpc.aio.Channel:
    """An asyncio channel. `name` is the host in the peer's certificate, if not the address's."""
    if credentials is None:
        return grpc.aio.insecure_channel(_target(address), _CLIENT_OPTIONS)
    return grpc.aio.secure_channel(
        _target(address), credentials.for_channel(), _options(address, name)
    )


def _options(address: str, name: str = "") -> list[tuple[str, Any]]:
    options: list[tuple[str, Any]] = list(_CLIENT_OPTIONS)
    if name or socket_path(address):
        options.append(("grpc.ssl_target_name_override", name or "localhost"))
    return options


def connect(address: str, timeout_s: float) -> socket.socket:
    """A bare socket connection, for what gRPC does not offer."""
    path = socket_path(address)
    if path is None:
        return socket.create_connection(
            (host_of(address), int(address.rpartition(":")[2])), timeout_s
        )
    made = socket.socket(socket.AF_UNIX)
    try:
        made.settimeout(timeout_s)
        made.connect(str(path))
    except OSError:
        made.close()
        raise
    return made


@contextlib.contextmanager
def owner_only() -> Iterator[None]:
    """A Unix socket that is bound meanwhile is its owner's alone."""
    mask = os.umask(0o177)
    try:
        yield
    finally:
        os.umask(mask)


def _require_free(address: str) -> None:
    """Refuses a Unix socket that a living daemon serves, since gRPC would take it over."""
    if socket_path(address):
        with contextlib.suppress(OSError), connect(address, 1):
            raise BadInputError(f"cannot listen on {address}: another program is serving there")


def require_local(address: str, risk: str) -> None:
    """Refuses to listen beyond this host without TLS. `risk` is what a stranger could then do."""
    if not is_local(address):
        raise BadInputError(
            f"will not listen on {address} without TLS: anyone who reaches it could {risk}. "
            "Set up TLS (see `trimfleet certs`), listen on loopback or a Unix socket, or accept "
            "the risk with --insecure."
        )


def server(
    address: str,
    gate: Gate | None,
    credentials: Credentials | None = None,
    *,
    insecure: bool = False,
    max_message: int = _MAX_MESSAGE,
) -> grpc.aio.Server:
    """A server that is bound, but not started. Without a `gate`, its handlers admit the callers."""
    if not (credentials or insecure):
        require_local(address, "run code here")
    _require_free(address)
    options = dict(_SERVER_OPTIONS) | {"grpc.max_receive_message_length": max_message}
    made = grpc.aio.server(interceptors=[gate] if gate else None, options=list(options.items()))
    try:
        with owner_only():
            if credentials:
                made.add_secure_port(address, credentials.for_server())
            else:
                made.add_insecure_port(address)
    except RuntimeError:
        raise BadInputError(
            f"cannot listen on {address}: it is in use, or no such address or folder is here"
        ) from None
    return made

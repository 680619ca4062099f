"""What the daemons' HTTP servers share: where they may listen, and whom they answer."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

from trimfleet.core.errors import BadInputError
from trimfleet.transport import channels

OFF = "off"
FOREIGN_HOST = "This server answers only to localhost or a loopback address.\n"


def require_private(address: str, key: str, *, exposed: bool) -> None:
    """Refuses an address beyond this host unless `exposed`. `key` is the setting that holds it."""
    if address != OFF and not channels.is_local(address) and not exposed:
        raise BadInputError(
            f"will not serve `{key}` on {address}: it has no login and no TLS, so anyone who "
            f"reaches it could read it. Use loopback or a Unix socket, or accept that with "
            f"`expose_{key} = true` in the config."
        )


def _bound(address: str) -> socket.socket:
    if (path := channels.socket_path(address)) is None:
        host, port = channels.host_of(address), int(address.rpartition(":")[2])
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    if path.is_socket():
        with contextlib.suppress(ConnectionRefusedError), channels.connect(address, 1):
            raise OSError("another program is serving there")
        path.unlink()
    with channels.owner_only():
        return socket.create_server(str(path), family=socket.AF_UNIX)


@contextlib.contextmanager
def listening(address: str, key: str, *, or_any_port: bool = False) -> Iterator[socket.socket]:
    try:
        try:
            made = _bound(address)
        except OSError:
            if not or_any_port:
                raise
            made = socket.create_server((channels.host_of(address), 0))
    except (OSError, UnicodeError, TypeError) as error:
        why = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise BadInputError(
            f"cannot serve `{key}` on {address}: {why}. Give another --{key}, or --{key} {OFF}."
        ) from None
    name = made.getsockname()
    with made:
        made.setblocking(False)
        try:
            yield made
        finally:
            if isinstance(name, str):
                Path(name).unlink(missing_ok=True)


def url_of(listener: socket.socket, *, tls: bool = False) -> str:
    if isinstance(name := listener.getsockname(), str):
        return f"unix:{name}"
    host = f"[{name[0]}]" if ":" in name[0] else name[0]
    return f"{'https' if tls else 'http'}://{host}:{name[1]}/"


def answers_to(listener: socket.socket, host: str) -> bool:
    """Whether to answer a request whose Host header is `host`.

    Any site can point its own name at loopback, and would then read this server through a visitor's
    browser. Any port is accepted, for the sake of tunnels.
    """
    if isinstance(name := listener.getsockname(), str) or not channels.is_loopback(name[0]):
        return True
    bare = host[1:].partition("]")[0] if host[:1] == "[" else host.partition(":")[0]
    return channels.is_loopback(bare)

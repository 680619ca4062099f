"""A gRPC client that costs next to nothing, so that a round trip shows the server's own time.

It makes one small call at a time, as HTTP/2 frames on a socket, and relies on the server to keep
its window open.
"""

import itertools
import socket
import struct

_DATA, _HEADERS, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 4, 6, 8
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
_PREFIX = 5  # Of a gRPC message: a flag and a length.


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


class BareCall:
    """One method of a server, called with a request's bytes."""

    def __init__(self, connection: socket.socket, path: str) -> None:
        self._connection, self._answers = connection, connection.makefile("rb")
        self._streams, self._owed = itertools.count(1, 2), b""
        headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
        headers |= {"content-type": "application/grpc", "te": "trailers"}
        # HPACK's plainest form: literals that are not indexed.
        self._headers = b"".join(
            bytes([0, len(key), *key.encode(), len(value), *value.encode()])
            for key, value in headers.items()
        )
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _frame(_SETTINGS, 0, 0))

    def __call__(self, request: bytes) -> bytes:
        stream, answer = next(self._streams), b""
        message = struct.pack(">BI", 0, len(request)) + request
        head = _frame(_HEADERS, _END_HEADERS, stream, self._headers)
        self._connection.sendall(self._owed + head + _frame(_DATA, _END_STREAM, stream, message))
        while True:
            start = self._answers.read(9)
            kind, flags, payload = start[3], start[4], self._answers.read(int.from_bytes(start[:3]))
            if kind == _DATA:
                answer += payload
            elif kind in (_SETTINGS, _PING) and not flags & _ACK:
                self._connection.sendall(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
            elif kind == _HEADERS and flags & _END_STREAM:
                break
        if not answer:
            raise RuntimeError("the call failed")
        self._owed = _frame(_WINDOW_UPDATE, 0, 0, len(answer).to_bytes(4))
        return answer[_PREFIX:]

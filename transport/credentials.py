"""One party's TLS files, read again when they change, and the checks made with them."""

import socket
import ssl
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import grpc
import structlog

from trimfleet.core.errors import BadInputError, DeniedError
from trimfleet.core.text.config import Tls
from trimfleet.core.text.user_text import read_text
from trimfleet.transport.identity import LOCAL, Identity, Role, identity_in

_LOOK_EVERY_S = 1.0
_WARN_DAYS = 21

log = structlog.get_logger()


def _denied_in(path: Path | None) -> frozenset[str]:
    lines = read_text(path).splitlines() if path else []
    entries = (line.partition("#")[0].strip().removeprefix("trimfleet://") for line in lines)
    return frozenset(entry.lower() for entry in entries if entry)


def _peer_of(connection: ssl.SSLSocket | ssl.SSLObject) -> Identity:
    der = connection.getpeercert(binary_form=True) or b""
    return identity_in(ssl.DER_cert_to_PEM_cert(der).encode())


class Credentials:
    """One party's certificate, key and trusted CAs, read again when their files change.

    Files that are broken, or half replaced, leave the last good ones in use. `also_trusted` is the
    certificate of one more CA.
    """

    def __init__(self, tls: Tls, also_trusted: Path | None = None) -> None:
        self.tls, self._authorities = tls, [tls.ca, *filter(None, [also_trusted])]
        self._pems: tuple[bytes, ...] = ()
        self._looked_at, self._complaint = time.monotonic(), ""
        try:
            self._read_denied()
            self._read_pems()
        except (OSError, ValueError, DeniedError) as error:
            raise BadInputError(f"cannot use the TLS files ({tls.cert.parent}): {error}") from None

    def _read_denied(self) -> None:
        self._denied = _denied_in(self.tls.deny)

    def _read_pems(self) -> None:
        tls = self.tls
        trusted = b"\n".join(path.read_bytes() for path in self._authorities)
        pems = (trusted, tls.key.read_bytes(), tls.cert.read_bytes())
        if pems != self._pems:
            context = self._new_context(ssl.PROTOCOL_TLS_CLIENT)
            context.set_alpn_protocols(["h2"])
            https = self._new_context(ssl.PROTOCOL_TLS_SERVER)
            self.identity, self._context, self._pems = identity_in(pems[2]), context, pems
            self._https = https

    def _new_context(self, protocol: int) -> ssl.SSLContext:
        context, tls = ssl.SSLContext(protocol), self.tls
        context.verify_mode = ssl.CERT_REQUIRED
        for path in self._authorities:
            context.load_verify_locations(path)
        context.load_cert_chain(tls.cert, tls.key, password="")  # Refuses a mismatched pair.
        return context

    def refresh(self) -> None:
        if time.monotonic() - self._looked_at < _LOOK_EVERY_S:
            return
        self._looked_at, complaint = time.monotonic(), ""
        for read in (self._read_denied, self._read_pems):
            try:
                read()
            except (OSError, ValueError, DeniedError) as error:
                complaint = str(error)
        if complaint and complaint != self._complaint:
            log.warning("keeping the previous TLS files", error=complaint)
        self._complaint = complaint

    def expiry_warning(self) -> str:
        from cryptography import x509

        self.refresh()
        authorities = x509.load_pem_x509_certificates(self._pems[0])
        last = max(each.not_valid_after_utc.timestamp() for each in authorities)
        for path, at in ((self.tls.cert, self.identity.expires_at), (self.tls.ca, last)):
            if (days := (at - time.time()) / 86_400) < _WARN_DAYS:
                when = "has expired" if days < 0 else f"expires in {days:.1f} days"
                return f"the certificate {path} {when}. Renew it; no restart is needed."
        return ""

    @property
    def generation(self) -> object:
        """A value that changes on a renewal. A channel keeps the files that it was made with."""
        self.refresh()
        return self._pems

    def for_channel(self) -> grpc.ChannelCredentials:
        self.refresh()
        return grpc.ssl_channel_credentials(*self._pems)

    def for_server(self) -> grpc.ServerCredentials:
        served = self._pems

        def configuration() -> Any:
            ca, key, cert = served
            return grpc.ssl_server_certificate_configuration([(key, cert)], ca)

        def renewed() -> Any:
            nonlocal served
            self.refresh()
            if served == self._pems:
                return None
            served = self._pems
            return configuration()

        return grpc.dynamic_ssl_server_credentials(configuration(), renewed, True)

    def for_https(self) -> ssl.SSLContext:
        """An HTTP server's context. It turns to the newest files in each handshake."""

        def renew(connection: Any, *_: object) -> None:
            self.refresh()
            connection.context = self._https

        first = self._https
        first.sni_callback = renew
        # A session that was resumed would outlast the removal of its CA.
        first.options, first.num_tickets = first.options | ssl.OP_NO_TICKET, 0
        return first

    def require(self, who: Identity, roles: Collection[Role]) -> None:
        self.refresh()
        if not self._denied.isdisjoint({str(who).lower(), who.name.lower()}):
            raise DeniedError(f"{who} is on the deny list. Ask an admin.")
        if who.team and f"team/{who.team.lower()}" in self._denied:
            raise DeniedError(f"the team {who.team} is on the deny list. Ask an admin.")
        if who.days_left < 0:
            raise DeniedError(f"the certificate of {who} has expired. Renew it.")
        if not roles:
            raise DeniedError("this has no access rule, so nobody may call it")
        if who.role not in roles:
            raise DeniedError(f"this needs the role {' or '.join(roles)}, and {who} lacks it")

    def peer_on(self, connection: socket.socket, host: str) -> Identity:
        """Who answers there, by a handshake of our own: gRPC does not tell its clients."""
        self.refresh()
        with connection, self._context.wrap_socket(connection, server_hostname=host) as secured:
            return _peer_of(secured)


class Guard:
    """Admits calls by the caller's role: `usual`, unless `special` names the method."""

    def __init__(
        self,
        credentials: Credentials | None,
        usual: Collection[Role],
        special: Mapping[str, Collection[Role]] | None = None,
    ) -> None:
        self._credentials, self._usual, self._special = credentials, usual, special or {}

    @property
    def has_tls(self) -> bool:
        return self._credentials is not None

    def caller(self, context: Any) -> Identity:
        if self._credentials is None:
            return LOCAL
        return identity_in(context.auth_context()["x509_pem_cert"][0])

    def admit(self, method: str, context: Any) -> None:
        if self._credentials:
            self._credentials.require(self.caller(context), self._special.get(method, self._usual))

    def admit_https(self, connection: ssl.SSLObject) -> Identity:
        if self._credentials is None:
            return LOCAL
        self._credentials.require(caller := _peer_of(connection), self._usual)
        return caller

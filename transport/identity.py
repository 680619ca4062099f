"""Who a certificate says its holder is: the URI trimfleet://ROLE/NAME among its other names.

A second URI, trimfleet://team/TEAM, names the holder's team.
"""

import functools
import re
import time
from dataclasses import dataclass
from enum import StrEnum, auto

from trimfleet.core.errors import DeniedError

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}"
_TEAM_URI = "trimfleet://team/"


class Role(StrEnum):
    """What the holder of a certificate is, which decides the calls that it may make."""

    AGENT = auto()
    SCHEDULER = auto()
    USER = auto()
    ADMIN = auto()
    SERVER = auto()


@dataclass(frozen=True)
class Identity:
    """A caller's or a peer's role and name, as its certificate gives them."""

    role: Role
    name: str
    expires_at: float = float("inf")
    team: str = ""

    def __str__(self) -> str:
        return f"{self.role}/{self.name}"

    @property
    def uri(self) -> str:
        return f"trimfleet://{self}"

    @property
    def uris(self) -> list[str]:
        return [self.uri, _TEAM_URI + self.team] if self.team else [self.uri]

    @property
    def days_left(self) -> float:
        return (self.expires_at - time.time()) / 86_400


LOCAL = Identity(Role.ADMIN, "local")
"""Whoever reaches a daemon that has no TLS."""


@functools.lru_cache(1024)
def identity_in(pem: bytes) -> Identity:
    from cryptography import x509  # Not loaded by a daemon that has no TLS.

    certificate = x509.load_pem_x509_certificate(pem)
    uris = [
        uri
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for uri in extension.value.get_values_for_type(x509.UniformResourceIdentifier)
    ]
    pattern = f"trimfleet://({'|'.join(Role)})/({NAME_PATTERN})"
    found = [match for uri in uris if (match := re.fullmatch(pattern, uri))]
    if len(found) != 1:
        raise DeniedError(
            f"the certificate of {certificate.subject.rfc4514_string()} has no role. It needs "
            "exactly one URI name of the form trimfleet://ROLE/NAME."
        )
    teams = [uri.removeprefix(_TEAM_URI) for uri in uris if uri.startswith(_TEAM_URI)]
    if len(teams) > 1 or not all(re.fullmatch(NAME_PATTERN, team) for team in teams):
        raise DeniedError(
            f"the certificate of {certificate.subject.rfc4514_string()} has no clear team. It may "
            f"have one URI name of the form {_TEAM_URI}TEAM, in letters, digits and . _ @ -"
        )
    expires_at = certificate.not_valid_after_utc.timestamp()
    return Identity(Role(found[0][1]), found[0][2], expires_at, teams[0] if teams else "")

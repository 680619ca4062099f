"""A small certificate authority, for sites that have none."""

import datetime
import ipaddress
import os
import re
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from trimfleet.core.errors import BadInputError
from trimfleet.core.system.files import atomic_write
from trimfleet.core.text.config import Tls
from trimfleet.transport.identity import NAME_PATTERN, Identity, Role, identity_in

_CA_CERT, _CA_KEY = "ca.pem", "ca-key.pem"
_CLOCK_SKEW = datetime.timedelta(hours=1)
Key = ec.EllipticCurvePrivateKey


def _write(path: Path, data: bytes, mode: int = 0o644) -> None:
    with atomic_write(path, durable=True) as file:
        os.fchmod(file.fileno(), mode)
        file.write(data)


def _pem_of(key: Key) -> bytes:
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8)
    return key.private_bytes(*form, serialization.NoEncryption())


def _new_key(path: Path) -> Key:
    key = ec.generate_private_key(ec.SECP256R1())
    _write(path, _pem_of(key), 0o600)
    return key


def _read_key(path: Path) -> Key:
    key = serialization.load_pem_private_key(path.read_bytes(), None)
    if not isinstance(key, Key):
        raise BadInputError(f"{path} was not made by `trimfleet certs`")
    return key


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _draft(subject: str, key: Key, days: float, *, ca: bool) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    usage = x509.KeyUsage(not ca, False, False, False, False, ca, ca, False, False)
    return (
        x509.CertificateBuilder()
        .subject_name(_named(subject))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + datetime.timedelta(days))
        .add_extension(x509.BasicConstraints(ca, 0 if ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def create(folder: Path, days: float) -> None:
    if (folder / _CA_KEY).exists() or (folder / _CA_CERT).exists():
        raise BadInputError(f"{folder} already holds a CA, which is never replaced. Give another.")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    key, name = _new_key(folder / _CA_KEY), f"trimfleet CA {os.urandom(4).hex()}"
    certificate = (
        _draft(name, key, days, ca=True).issuer_name(_named(name)).sign(key, hashes.SHA256())
    )
    _write(folder / _CA_CERT, certificate.public_bytes(serialization.Encoding.PEM))


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not re.fullmatch(r"(\*\.)?[A-Za-z0-9_.-]+", host):
            raise BadInputError(f"{host!r} is not a host name or an IP address") from None
        return x509.DNSName(host)


class Authority:
    """The CA in a folder that `create` has made."""

    def __init__(self, folder: Path) -> None:
        if not (folder / _CA_KEY).exists():
            raise BadInputError(f"{folder} holds no CA. Make one with `trimfleet certs init`.")
        self.path = folder / _CA_CERT
        try:
            self.pem, self._key = self.path.read_bytes(), _read_key(folder / _CA_KEY)
            self._name = x509.load_pem_x509_certificate(self.pem).subject
        except (OSError, ValueError, TypeError) as error:
            raise BadInputError(f"cannot use the CA in {folder}: {error}") from None

    def sign(self, who: Identity, hosts: Sequence[str], days: float, key: Key) -> bytes:
        names = [*map(x509.UniformResourceIdentifier, who.uris), *map(_host_name, hosts)]
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH]
        if hosts:
            uses.append(ExtendedKeyUsageOID.SERVER_AUTH)
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            _draft(who.name, key, days, ca=False)
            .issuer_name(self._name)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(signer, critical=False)
            .sign(self._key, hashes.SHA256())
            .public_bytes(serialization.Encoding.PEM)
        )

    def mint(self, who: Identity, host: str, days: float) -> tuple[bytes, bytes]:
        """A certificate and its new key, neither of which touches a disk."""
        key = ec.generate_private_key(ec.SECP256R1())
        return self.sign(who, [host], days, key), _pem_of(key)


def holder_of(folder: Path) -> Identity | None:
    """Whose certificate is in a folder that `issue` wrote, if there is one."""
    path = Tls.in_folder(folder).cert
    return identity_in(path.read_bytes()) if path.exists() else None


def issue(authority: Path, who: Identity, hosts: Sequence[str], days: float, folder: Path) -> None:
    """Writes a certificate, its key and the CA's certificate to `folder`.

    A renewal keeps the key, so only cert.pem changes and no reader meets a mismatched pair.
    """
    if not re.fullmatch(NAME_PATTERN, who.name):
        raise BadInputError(f"{who.name!r} cannot be a name: use letters, digits and . _ @ -")
    if who.team and not re.fullmatch(NAME_PATTERN, who.team):
        raise BadInputError(f"{who.team!r} cannot be a team: use letters, digits and . _ @ -")
    if who.team and who.role not in (Role.USER, Role.ADMIN):
        raise BadInputError(f"the role {who.role} is in no team: drop --team")
    serves = who.role in (Role.AGENT, Role.SCHEDULER, Role.SERVER)
    if serves != bool(hosts):
        need = (
            "needs the --host at which it is reached" if serves else "serves nothing: drop --host"
        )
        raise BadInputError(f"the role {who.role} {need}")
    signer, tls = Authority(authority), Tls.in_folder(folder)
    for host in hosts:
        _host_name(host)
    if (holder := holder_of(folder)) and str(holder) != str(who):
        raise BadInputError(f"{folder} holds the certificate of {holder}. Give another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    key = _read_key(tls.key) if tls.key.exists() else _new_key(tls.key)
    _write(tls.ca, signer.pem)
    _write(tls.cert, signer.sign(who, hosts, days, key))

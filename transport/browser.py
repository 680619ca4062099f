"""A certificate with its key as one PKCS#12 file, the form that browsers import."""

import os
import secrets
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.serialization import pkcs12

from trimfleet.core.errors import BadInputError
from trimfleet.core.system.files import atomic_write
from trimfleet.core.text.config import Tls
from trimfleet.transport.identity import Role, identity_in


def write_for_browser(folder: Path) -> tuple[Path, str]:
    """Adds the file to a folder of TLS files. Returns its path, and its new password."""
    tls = Tls.in_folder(folder)
    who = identity_in(pem := tls.cert.read_bytes())
    if who.role not in (Role.USER, Role.ADMIN):
        raise BadInputError(
            f"{folder} holds the certificate of {who}. Give the folder of a user or an admin."
        )
    own, *issuers = x509.load_pem_x509_certificates(pem)
    key: Any = serialization.load_pem_private_key(tls.key.read_bytes(), None)
    password = secrets.token_hex(12)
    # The older cipher, since some systems' key stores cannot read a file that uses AES.
    encryption = (
        serialization.PrivateFormat.PKCS12.encryption_builder()
        .key_cert_algorithm(pkcs12.PBES.PBESv1SHA1And3KeyTripleDESCBC)
        .hmac_hash(hashes.SHA1())
        .build(password.encode())
    )
    name = f"trimfleet {who}".encode()
    packed = pkcs12.serialize_key_and_certificates(name, key, own, issuers, encryption)
    with atomic_write(path := folder / "browser.p12") as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(packed)
    return path, password

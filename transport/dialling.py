"""Makes sure of who is at an address before anything is sent there."""

import ssl

from trimfleet.core.errors import DeniedError, UnavailableError
from trimfleet.transport import channels
from trimfleet.transport.credentials import Credentials
from trimfleet.transport.identity import Identity, Role

_TIMEOUT_S = 5


def verified_peer(address: str, credentials: Credentials, role: Role, name: str = "") -> Identity:
    """Who is at the address, if they have the `role`. This call blocks.

    gRPC would accept any certificate of the CA for that host, whatever its role.
    """
    try:
        peer = credentials.peer_on(
            channels.connect(address, _TIMEOUT_S), name or channels.host_of(address)
        )
    except ssl.SSLCertVerificationError as error:
        raise DeniedError(
            f"the {role} at {address} is not trusted: {error.verify_message}"
        ) from None
    except ssl.SSLError as error:
        raise UnavailableError(
            f"no TLS handshake with the {role} at {address} ({error.reason}). Does it use TLS?"
        ) from None
    except OSError as error:
        raise UnavailableError(f"cannot reach the {role} at {address}: {error}") from None
    credentials.require(peer, [role])
    return peer

"""`trimfleet certs`."""

import argparse
import contextlib
from collections.abc import Iterator

from trimfleet.cli.exit_status import DONE
from trimfleet.core.errors import BadInputError, TrimfleetError
from trimfleet.core.text.user_text import printable
from trimfleet.transport import authority
from trimfleet.transport.identity import Identity, Role


@contextlib.contextmanager
def _files() -> Iterator[None]:
    try:
        yield
    except TrimfleetError:
        raise
    except (OSError, ValueError, TypeError) as error:
        raise BadInputError(f"cannot read or write the certificate files: {error}") from None


def init(args: argparse.Namespace) -> int:
    with _files():
        authority.create(args.ca, args.days)
    folder = printable(str(args.ca))
    print(f"made a CA in {folder}. Keep ca-key.pem off the fleet's hosts, unless it is a pool_ca.")
    return DONE


def issue(args: argparse.Namespace) -> int:
    who = Identity(Role(args.role), args.name)
    with _files():
        authority.issue(args.ca, who, args.host, args.days, args.out)
    print(printable(f"issued {who} for {args.days} days. Use it with --tls {args.out}"))
    return DONE

"""`trimfleet certs`."""

import argparse
import contextlib
from collections.abc import Iterator

from trimfleet.cli.exit_status import DONE
from trimfleet.core.errors import BadInputError, TrimfleetError
from trimfleet.core.text.user_text import printable
from trimfleet.transport import authority
from trimfleet.transport.browser import write_for_browser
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


def _team(args: argparse.Namespace, before: str) -> str:
    if len(set(args.team)) > 1:
        raise BadInputError("a certificate names one team. Issue one certificate for each.")
    if args.team == [""]:
        raise BadInputError("--team is empty. Name a team, or give --no-team.")
    if args.team:
        return str(args.team[0])
    return "" if args.no_team else before


def issue(args: argparse.Namespace) -> int:
    with _files():
        holder = authority.holder_of(args.out)
        renews = holder is not None and str(holder) == f"{args.role}/{args.name}"
        before = holder.team if holder and renews else ""
        who = Identity(Role(args.role), args.name, team=_team(args, before))
        authority.issue(args.ca, who, args.host, args.days, args.out)
    team = f" in the team {who.team}" if who.team else ""
    print(printable(f"issued {who}{team} for {args.days} days. Use it with --tls {args.out}"))
    if before and before != who.team:
        print(f"copies of the old certificate keep access to the team {before} until they expire")
    return DONE


def browser(args: argparse.Namespace) -> int:
    with _files():
        path, password = write_for_browser(args.folder)
    print(printable(f"wrote {path}. Import it among your browser's own certificates."))
    print(f"Its password, which is kept nowhere else: {password}")
    return DONE

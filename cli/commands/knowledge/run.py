"""`trimfleet records` and `trimfleet filter`."""

import argparse
import contextlib
import datetime
import functools
from collections.abc import Callable, Sequence

from trimfleet.cli.exit_status import DONE
from trimfleet.cli.output.listing import aligned, listing, tell
from trimfleet.cli.output.progress import say
from trimfleet.cli.session.connecting import connect_or_embed
from trimfleet.client import Client
from trimfleet.core.knowledge import FilterVersion
from trimfleet.core.text.units import counted

Args = argparse.Namespace


def _connected(command: Callable[[Client, Args], object]) -> Callable[[Args], int]:
    @functools.wraps(command)
    def run(args: Args) -> int:
        with contextlib.ExitStack() as stack:
            command(connect_or_embed(args, stack)[0], args)
        return DONE

    return run


@_connected
def export_records(client: Client, args: Args) -> None:
    count = client.export_records(args.file, device_class=args.device_class)
    tell(args, {"records": count}, f"wrote {count} records to {args.file}")


@_connected
def import_records(client: Client, args: Args) -> None:
    found = client.import_records(args.file)
    for problem in found.problems:
        say(f"{args.file}: skipped {problem}")
    if unnamed := found.damaged - len(found.problems):
        say(f"{args.file}: skipped {counted(unnamed, 'more line')}")
    said = f"added {found.added} records; skipped {found.known} known and {found.damaged} damaged"
    tell(args, found, said)


@_connected
def prune_records(client: Client, args: Args) -> None:
    count = client.prune_records(
        older_than_s=args.older_than, agent=args.agent, dry_run=args.dry_run
    )
    tell(
        args,
        {"trials": count},
        f"{'would delete' if args.dry_run else 'deleted'} {counted(count, 'trial')}",
    )


def _list(args: Args, versions: Sequence[FilterVersion]) -> None:
    in_use = {v.mode: v.number for v in reversed(versions) if v.adopted}
    rows = (
        [
            str(v.number),
            v.mode,
            "in use" if v.number in in_use.values() else "earlier" if v.adopted else "no better",
            datetime.datetime.fromtimestamp(v.at).strftime("%Y-%m-%d %H:%M") if v.at else "",
            v.origin,
        ]
        for v in versions
    )
    listing(args, versions, "VERSION MODE STATE ADDED ORIGIN", rows)


@_connected
def list_filters(client: Client, args: Args) -> None:
    _list(args, client.filters())


@_connected
def train_filter(client: Client, args: Args) -> None:
    _list(args, [client.train_filter(published=args.published, fresh=args.fresh)])


@_connected
def import_filter(client: Client, args: Args) -> None:
    _list(args, [client.import_filter(args.file)])


@_connected
def export_filter(client: Client, args: Args) -> None:
    version = client.export_filter(args.file, published=args.published, version=args.version)
    tell(args, {"version": version}, f"wrote version {version} to {args.file}")


@_connected
def evaluate_filter(client: Client, args: Args) -> None:
    found = client.evaluate_filter(published=args.published, version=args.version)
    shares = {
        "cold": found.cold,
        "would be dropped": found.dropped,
        "of those, cold": found.precision,
        "failures dropped": found.failures_dropped,
        "near-best dropped": found.near_best_dropped,
    }
    rows = [
        ("version", str(found.version)),
        ("trials", f"{found.trials}, of {found.workloads} workloads"),
        *((name, f"{share:.0%}") for name, share in shares.items() if share is not None),
    ]
    tell(args, found, aligned(rows).plain)

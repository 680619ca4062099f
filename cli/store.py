"""`trimfleet store`. It runs on a scheduler's host, and opens the store itself."""

import argparse

from msgspec.structs import replace

from trimfleet.cli.exit_status import DONE
from trimfleet.cli.listing import tell
from trimfleet.core.config import read_toml
from trimfleet.core.units import format_bytes
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.site import upkeep
from trimfleet.scheduler.site.places import Places
from trimfleet.scheduler.store.engines import name_of


def _places(args: argparse.Namespace) -> Places:
    config = read_toml(SchedulerConfig, args.config) if args.config else SchedulerConfig()
    flags = {name: getattr(args, name) for name in ("state", "store", "blobs")}
    return Places.of(replace(config, **{name: value for name, value in flags.items() if value}))


def _copied(copied: upkeep.Copied) -> str:
    counts = (
        f"{copied.rows['jobs']:,} jobs, {copied.rows['trials']:,} trials and {copied.blobs:,} blobs"
    )
    return f"copied {counts} ({format_bytes(copied.blob_bytes)})"


def backup(args: argparse.Namespace) -> int:
    copied = upkeep.back_up(_places(args), args.folder)
    tell(args, copied, f"{_copied(copied)} to {args.folder}, which can serve as a --state")
    return DONE


def copy(args: argparse.Namespace) -> int:
    name = name_of(args.to)
    copied = upkeep.move(_places(args), Places(args.to, args.to_blobs.absolute()))
    tell(
        args,
        copied,
        f"{_copied(copied)} to {name}. Give schedulers that --store, and --blobs {args.to_blobs}",
    )
    return DONE


def gc(args: argparse.Namespace) -> int:
    freed = upkeep.collect(_places(args), args.older_than, dry_run=args.dry_run)
    said = (
        f"{'would delete' if args.dry_run else 'deleted'} {freed.blobs:,} blobs "
        f"({format_bytes(freed.blob_bytes)})"
    )
    tell(
        args,
        freed,
        said
        + f"; the database shrank by {format_bytes(freed.store_bytes)}" * bool(freed.store_bytes),
    )
    return DONE

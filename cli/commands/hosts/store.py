"""`trimfleet store`. It runs on a scheduler's host, and opens the store itself."""

import argparse
import sys

from msgspec.structs import replace

from trimfleet.cli.exit_status import DONE
from trimfleet.cli.output.listing import tell
from trimfleet.core.text.config import read_toml
from trimfleet.core.text.units import format_bytes
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.maintenance import upkeep
from trimfleet.scheduler.store.engines import name_of
from trimfleet.scheduler.store.places import Places


def _places(args: argparse.Namespace) -> Places:
    config = read_toml(SchedulerConfig, args.config) if args.config else SchedulerConfig()
    flags = {name: getattr(args, name) for name in ("state", "store", "blobs")}
    return Places.of(replace(config, **{name: value for name, value in flags.items() if value}))


def _copied(copied: upkeep.Copied) -> str:
    counts = (
        f"{copied.rows['jobs']:,} jobs, {copied.rows['trials']:,} trials and {copied.blobs:,} blobs"
    )
    return f"copied {counts} ({format_bytes(copied.blob_bytes)})"


def _warn_of_losses(copied: upkeep.Copied) -> None:
    for how, losses in (("damaged", copied.damaged), ("missing", copied.missing)):
        for loss in losses:
            whose = f"of job {', '.join(loss.jobs)}" if loss.jobs else "which no job needs"
            print(f"{how}, and not copied: blob {loss.digest}, {whose}", file=sys.stderr)
    if any(loss.jobs for loss in copied.damaged + copied.missing):
        print(
            "Submit those jobs' models again, which is quick since their trials are kept. Models "
            "that `store gc --older-than` deleted count as missing too.",
            file=sys.stderr,
        )


def backup(args: argparse.Namespace) -> int:
    copied = upkeep.back_up(_places(args), args.folder)
    tell(args, copied, f"{_copied(copied)} to {args.folder}, which can serve as a --state")
    _warn_of_losses(copied)
    return DONE


def copy(args: argparse.Namespace) -> int:
    name = name_of(args.to)
    copied = upkeep.move(_places(args), Places(args.to, args.to_blobs.absolute()))
    tell(
        args,
        copied,
        f"{_copied(copied)} to {name}. Give schedulers that --store, and --blobs {args.to_blobs}",
    )
    _warn_of_losses(copied)
    return DONE


def gc(args: argparse.Namespace) -> int:
    freed = upkeep.collect(
        _places(args), args.older_than, dry_run=args.dry_run, unknown_too=args.unknown
    )
    said = (
        f"{'would delete' if args.dry_run else 'deleted'} {freed.blobs:,} blobs "
        f"({format_bytes(freed.blob_bytes)})"
    )
    if freed.store_bytes:
        said += f"; the database shrank by {format_bytes(freed.store_bytes)}"
    if freed.unknown_blobs:
        said += (
            f"; kept {freed.unknown_blobs:,} that may belong to jobs that this store does not "
            "have, which --unknown deletes"
        )
    tell(args, freed, said)
    return DONE

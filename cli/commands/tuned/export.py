"""`trimfleet export`."""

import argparse

from trimfleet.cli.exit_status import DONE
from trimfleet.cli.output.json_lines import print_json
from trimfleet.client.delivery.triton import export
from trimfleet.core.text.user_text import printable


def run(args: argparse.Namespace) -> int:
    done = export(args.folder, args.triton, args.name, args.mounted_at)
    if args.json:
        print_json(done)
        return DONE
    if done.changed:
        lines = [f"exported {args.folder} to {done.folder}, as version {done.version}"]
    else:
        lines = [f"{done.folder} has this model already, as version {done.version}"]
    if done.old_config:
        lines.append(f"the config that it had is now {done.old_config}")
    lines.append(f"Triton will load {done.library}")
    if args.mounted_at is None:
        lines.append("If the server has the repository at another path, give that as --mounted-at.")
    print(*map(printable, lines), sep="\n")
    return DONE

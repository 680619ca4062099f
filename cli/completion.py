"""`trimfleet completion`."""

import argparse

import shtab

from trimfleet.cli import values
from trimfleet.cli.exit_status import DONE
from trimfleet.cli.flags import every_parser, parser


def run(args: argparse.Namespace) -> int:
    root = parser()
    for command in every_parser(root):
        for action in command._actions:
            if action.type is values.path:
                kind = shtab.DIRECTORY if "DIR" in str(action.metavar) else shtab.FILE
                action.complete = kind  # type: ignore[attr-defined]
    print(shtab.complete(root, args.shell))
    return DONE

"""Finds the command, and turns expected errors into a message and an exit status."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from trimfleet.cli.exit_status import FAILED, INTERRUPTED, status_for
from trimfleet.cli.flags import parser
from trimfleet.core.errors import TrimfleetError


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its errors reach the user as ours.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # A .pt2 file is checked in this process.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may have any letter.
    try:
        args = parser().parse_args(argv)
        # Imported late, so that --help and a mistyped flag answer at once.
        module, _, function = args.run.partition(":")
        status: int = getattr(importlib.import_module(f"trimfleet.cli.{module}"), function)(args)
    except TrimfleetError as error:
        print(f"error: {error}", file=sys.stderr)
        return status_for(error.reason)
    except ModuleNotFoundError as error:
        print(
            f"error: this command needs the Python package {error.name}. Install it.",
            file=sys.stderr,
        )
        return FAILED
    except BrokenPipeError:  # As in `trimfleet jobs | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return FAILED
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
    return status

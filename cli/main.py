"""Finds the command, and turns expected errors into a message and an exit status."""

import importlib
import os
import sys
from collections.abc import Sequence

from trimfleet.cli.exit_status import FAILED, INTERRUPTED, status_for
from trimfleet.cli.output.streams import command_streams, print_error
from trimfleet.cli.parser import parser
from trimfleet.core.errors import TrimfleetError


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its errors reach the user as ours.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # A .pt2 file is checked in this process.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its threads spin once numpy is imported.
    try:
        with command_streams():
            args = parser().parse_args(argv)
            # Imported late, so that --help and a mistyped flag answer at once.
            module, _, function = args.run.partition(":")
            run = getattr(importlib.import_module(f"trimfleet.cli.commands.{module}"), function)
            status: int = run(args)
    except TrimfleetError as error:
        print_error(error)
        return status_for(error.reason)
    except ModuleNotFoundError as error:
        print_error(f"this command needs the Python package {error.name}. Install it.")
        return FAILED
    except BrokenPipeError:  # Standard error's own, as in `trimfleet tune ... 2>&1 | head`.
        return FAILED
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
    return status

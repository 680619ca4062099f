"""What several commands' flags have in common."""

import argparse
import os
import textwrap
from collections.abc import Iterator
from typing import Any

from trimfleet.cli.arguments.values import checked, path
from trimfleet.core.text import units


def add_command(
    commands: Any, name: str, run: str, summary: str, more: str = ""
) -> argparse.ArgumentParser:
    """`run` names its function within `trimfleet.cli.commands`, as "tuning.tune:run"."""
    description = f"{summary[0].upper()}{summary[1:]}. {more}"
    command: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=description
    )
    command.set_defaults(run=run, verb=name)
    return command


EXIT_STATUS = """\
exit status:
  0 done, 1 failed, 2 bad input, 130 interrupted
  3 the model was written, but it misses --require-speedup"""


def add_epilog(command: argparse.ArgumentParser, text: str) -> None:
    """Its lines are kept as they are."""
    command.formatter_class = argparse.RawDescriptionHelpFormatter
    command.description, command.epilog = textwrap.fill(command.description or "", 78), text


def add_connection(command: argparse.ArgumentParser, otherwise: str = "") -> None:
    add, variables = command.add_argument, os.environ
    add(
        "--scheduler",
        default=variables.get("TRIMFLEET_SCHEDULER"),
        metavar="ADDRESS",
        help="HOST:PORT or unix:PATH, or several with commas; "
        f"default: $TRIMFLEET_SCHEDULER{otherwise}",
    )
    add(
        "--tls",
        type=path,
        default=variables.get("TRIMFLEET_TLS") or None,
        metavar="DIR",
        help="holds ca.pem, cert.pem and key.pem; default: $TRIMFLEET_TLS",
    )
    add("--json", action="store_true", help="print one JSON object a line")


def add_state(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--state",
        type=path,
        metavar="DIR",
        help="the folder for trials and caches; default: $XDG_STATE_HOME/trimfleet",
    )


def add_daemon_settings(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--config", type=path, metavar="FILE", help="its settings, in TOML")
    add("--tls", type=path, metavar="DIR", help="holds ca.pem, cert.pem and key.pem")
    add("--insecure", action="store_true", help="listen beyond this host without TLS")
    add("--log-level", choices=("debug", "info", "warning", "error"), help="default: info")


def add_embedding(command: argparse.ArgumentParser) -> None:
    add_state(command)
    command.add_argument(
        "--agent-config",
        type=path,
        metavar="FILE",
        help="a config for the embedded agent, with keys such as cores, watts and prices",
    )
    add_connection(command, ", else an embedded one")


def add_requirement(command: argparse.ArgumentParser, examples: str = "") -> None:
    command.add_argument(
        "--require-speedup",
        type=checked(units.parse_ratio),
        metavar="X",
        help="time the model again, and exit with 3 unless it is X times as fast as ONNX Runtime",
    )
    add_epilog(command, f"{examples}\n\n{EXIT_STATUS}".strip())


def every_parser(root: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    yield root
    for action in root._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from every_parser(command)

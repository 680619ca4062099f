"""The flags of `agents`, `drain`, `pools` and `quota`."""

import argparse
from typing import Any

from trimfleet.cli.arguments.common import add_command, add_connection


def _add(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    command = add_command(commands, name, f"fleet.run:{name}", summary)
    add_connection(command)
    return command


def add_agents(commands: Any) -> None:
    _add(commands, "agents", "list agents, their devices and their state")


def add_drain(commands: Any) -> None:
    add = _add(commands, "drain", "send agents no more work").add_argument
    add("agents", nargs="+", metavar="AGENT", help="a name or an address")
    add("--undo", action="store_true", help="put them back to work")


def add_quota(commands: Any) -> None:
    _add(commands, "quota", "show your team's weight, limits and use")


def add_pools(commands: Any) -> None:
    _add(commands, "pools", "list the pools of Slurm agents")

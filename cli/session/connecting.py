"""Connects to the scheduler that the flags name, or else starts an embedded fleet."""

import argparse
import contextlib

from trimfleet.cli.output.progress import say
from trimfleet.client import Client, EmbeddedFleet, embedded_fleet
from trimfleet.core.errors import BadInputError


def connect(args: argparse.Namespace) -> Client:
    if not args.scheduler:
        raise BadInputError("name the scheduler with --scheduler or TRIMFLEET_SCHEDULER")
    return Client(args.scheduler, args.tls, say=say)


def connect_or_embed(
    args: argparse.Namespace, stack: contextlib.ExitStack, *, join: bool = False
) -> tuple[Client, EmbeddedFleet | None]:
    if args.scheduler:
        if args.agent_config:
            raise BadInputError(
                "--agent-config is for an embedded agent, and --scheduler has its own agents. Drop "
                "--agent-config, or --scheduler and $TRIMFLEET_SCHEDULER."
            )
        return stack.enter_context(connect(args)), None
    fleet = stack.enter_context(
        embedded_fleet(args.state, agent_config=args.agent_config, join=join, say=say)
    )
    return stack.enter_context(Client(fleet.address, patience_s=0)), fleet

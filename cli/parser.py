"""Joins every command's flags, in the order of --help. Imports nothing heavy."""

import argparse
import importlib.metadata

from trimfleet.cli.arguments.common import EXIT_STATUS, add_epilog
from trimfleet.cli.commands.completion import add_completion
from trimfleet.cli.commands.fleet.flags import add_agents, add_drain, add_pools, add_quota
from trimfleet.cli.commands.history.flags import add_history
from trimfleet.cli.commands.hosts.flags import add_certs, add_hosts, add_store
from trimfleet.cli.commands.jobs.flags import add_jobs
from trimfleet.cli.commands.knowledge.flags import add_filter, add_records
from trimfleet.cli.commands.server.flags import add_serve
from trimfleet.cli.commands.serving.flags import add_serving
from trimfleet.cli.commands.tuned.flags import add_export, add_measure, add_profile
from trimfleet.cli.commands.tuning.flags import add_plan, add_submit, add_tune


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="trimfleet",
        description="Compiles and tunes ONNX models for your hardware.",
    )
    add_epilog(root, f"start with:\n  trimfleet tune model.onnx --out tuned/\n\n{EXIT_STATUS}")
    root.add_argument(
        "--version", action="version", version=importlib.metadata.version("trimfleet")
    )
    commands = root.add_subparsers(required=True, metavar="COMMAND")
    add_tune(commands)
    add_measure(commands)
    add_profile(commands)
    add_export(commands)
    add_serve(commands)
    add_serving(commands)
    add_submit(commands)
    add_jobs(commands)
    add_agents(commands)
    add_drain(commands)
    add_plan(commands)
    add_pools(commands)
    add_quota(commands)
    add_history(commands)
    add_records(commands)
    add_filter(commands)
    add_hosts(commands)
    add_store(commands)
    add_certs(commands)
    add_completion(commands, root)
    return root

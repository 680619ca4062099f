"""Every command's flags. Imports nothing heavy."""

import argparse
import importlib.metadata

from trimfleet.cli.flags.history import add_history
from trimfleet.cli.flags.hosts import add_certs, add_hosts
from trimfleet.cli.flags.jobs import add_measure, add_remote, add_tune
from trimfleet.cli.flags.knowledge import add_filter, add_records


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="trimfleet",
        description="Compiles and tunes ONNX models for your hardware.",
        epilog="Exit status: 0 done, 1 failed, 2 bad input, 130 interrupted.",
    )
    root.add_argument(
        "--version", action="version", version=importlib.metadata.version("trimfleet")
    )
    commands = root.add_subparsers(required=True, metavar="COMMAND")
    add_tune(commands)
    add_measure(commands, "measure", "report a tuned model's latency, throughput and energy")
    add_measure(commands, "profile", "report each kernel's time, share and distance from the peak")
    add_remote(commands)
    add_history(commands)
    add_records(commands)
    add_filter(commands)
    add_hosts(commands)
    add_certs(commands)
    return root

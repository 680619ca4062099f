"""The flags of `trimfleet serve`."""

from typing import Any

from trimfleet.cli.arguments.common import add_command, add_daemon_settings, add_epilog
from trimfleet.cli.arguments.values import checked, path
from trimfleet.core.text import units

_EXAMPLES = """\
examples:
  trimfleet serve tuned/
  trimfleet serve resnet/ minilm/ --slo 100ms --slo minilm=20ms
  trimfleet serve --config /etc/trimfleet/server.toml"""


def _target(text: str) -> tuple[str, float]:
    name, _, seconds = text.rpartition("=")
    return name, units.parse_seconds(seconds)


def add_serve(commands: Any) -> None:
    summary = "serve tuned models over the Open Inference Protocol"
    more = "Flags replace the config file's values. SIGTERM waits for requests in progress."
    command = add_command(commands, "serve", "server.run:run", summary, more)
    add = command.add_argument
    add(
        "folders",
        type=path,
        nargs="*",
        metavar="DIR",
        help="a tuned model, served under its folder's name",
    )
    add(
        "--listen",
        metavar="ADDRESS|off",
        help="for gRPC: HOST:PORT or unix:PATH; default: 127.0.0.1:8001",
    )
    add("--http", metavar="ADDRESS|off", help="for REST and /metrics; default: 127.0.0.1:8000")
    add(
        "--slo",
        type=checked(_target),
        action="append",
        default=[],
        metavar="[NAME=]20ms",
        help="the latency target of all models or of one; default: ten times its latency, and at "
        "least 100ms",
    )
    add(
        "--cores",
        type=checked(units.parse_cores),
        metavar="0-3,8",
        help="the cores to use; default: all",
    )
    add_daemon_settings(command)
    add_epilog(command, _EXAMPLES)

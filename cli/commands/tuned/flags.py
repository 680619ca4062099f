"""The flags of `measure`, `profile` and `export`."""

from typing import Any

from trimfleet.cli.arguments.common import (
    add_command,
    add_embedding,
    add_epilog,
)
from trimfleet.cli.arguments.values import LABELS, SIZES, path, whole

_EXAMPLES = """\
examples:
  trimfleet export tuned/ --triton repository/
  trimfleet export tuned/ --triton repository/ --name resnet --mounted-at /models"""


def _add_timing(commands: Any, name: str, summary: str) -> None:
    measure = add_command(commands, name, "tuned.measure:run", summary)
    add = measure.add_argument
    add("folder", type=path, metavar="DIR", help="a tuned model")
    add("--threads", type=whole(1), metavar="N", help="default: those it was tuned for")
    add("--label", **LABELS, help="only agents with this label; repeat for several")
    add("--device-class", default="", metavar="CLASS", help="default: its own, if connected")
    add("--sizes", **SIZES)
    add_embedding(measure)


def add_measure(commands: Any) -> None:
    _add_timing(commands, "measure", "report a tuned model's latency, throughput and energy")


def add_profile(commands: Any) -> None:
    _add_timing(commands, "profile", "report each kernel's time, share and distance from the peak")


def add_export(commands: Any) -> None:
    summary = "write a tuned model into a Triton model repository"
    more = "Under a name that was exported before, it becomes the next version."
    command = add_command(commands, "export", "tuned.export:run", summary, more)
    add = command.add_argument
    add("folder", type=path, metavar="DIR", help="a model that was tuned for a CPU")
    add("--triton", type=path, required=True, metavar="DIR", help="the model repository")
    add("--name", metavar="NAME", help="the model's name in Triton; default: its folder's")
    add(
        "--mounted-at",
        metavar="PATH",
        help="the repository's path in the server's container; default: its path here",
    )
    add("--json", action="store_true", help="print one JSON object")
    add_epilog(command, _EXAMPLES)

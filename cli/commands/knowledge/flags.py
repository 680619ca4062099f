"""The flags of the commands on what a scheduler has learnt."""

from collections.abc import Callable
from typing import Any

from trimfleet.cli.arguments.common import add_command, add_connection, add_state
from trimfleet.cli.arguments.values import checked, path, whole
from trimfleet.core.text import units


def _steps(commands: Any, name: str, summary: str) -> Callable[[str, str, str], Any]:
    """For a command on what a scheduler has learnt: a function that adds a step to it."""
    steps = add_command(commands, name, "", summary).add_subparsers(required=True, metavar="STEP")

    def step(name: str, run: str, summary: str) -> Any:
        command = add_command(steps, name, f"knowledge.run:{run}", summary)
        command.set_defaults(agent_config=None)
        add_state(command)
        add_connection(command, ", else an embedded one")
        return command.add_argument

    return step


def add_records(commands: Any) -> None:
    step = _steps(commands, "records", "move trials between sites, or delete some")
    add = step("export", "export_records", "write the trials as JSON lines")
    add("file", type=path, metavar="FILE", help="where to write them")
    add("--device-class", default="", metavar="CLASS", help="only those of this class")
    add = step("import", "import_records", "add exported trials")
    add("file", type=path, metavar="FILE", help="as `records export` wrote it")
    add = step("prune", "prune_records", "delete the trials that meet every condition given")
    add("--older-than", type=checked(units.parse_seconds), metavar="90d", help="by their age")
    add("--agent", default="", metavar="NAME", help="measured by this agent")
    add("--dry-run", action="store_true", help="only count them")


def add_filter(commands: Any) -> None:
    step = _steps(
        commands, "filter", "train, evaluate and move the filter that drops slow candidates"
    )
    step("list", "list_filters", "list its versions")
    train = step("train", "train_filter", "train a version from the latest trials")
    train("--fresh", action="store_true", help="train from scratch, not from the version in use")
    evaluate = step("evaluate", "evaluate_filter", "compare its verdicts with the latest trials")
    export = step("export", "export_filter", "write it as safetensors")
    for add in (train, evaluate, export):
        add("--published", action="store_true", help="the filter with the paper's settings")
    for add in (evaluate, export):
        add("--version", type=whole(0), metavar="N", help="default: the one in use")
    for add in (export, step("import", "import_filter", "use an exported filter from now on")):
        add("file", type=path, metavar="FILE", help="a .safetensors file")

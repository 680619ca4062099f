"""The flags of the commands on what jobs have done."""

import argparse
from typing import Any

from trimfleet.cli.arguments.common import add_command, add_embedding
from trimfleet.cli.arguments.values import checked, path, whole
from trimfleet.core.audit import Action
from trimfleet.core.history import Grouping, parse_grouping
from trimfleet.core.text import units
from trimfleet.core.text.moments import parse_moment


def _add(commands: Any, name: str, summary: str, more: str = "") -> argparse.ArgumentParser:
    command = add_command(commands, name, f"history.run:{name}", summary, more)
    if name not in ("usage", "audit"):
        command.add_argument(
            "job", metavar="JOB", help="an id, or a model's name for its newest job"
        )
    add_embedding(command)
    return command


class _Groupings(tuple[str, ...]):
    """The choices of `--by`, for completion. A key may follow one, as in tag:project."""

    def __contains__(self, text: object) -> bool:
        return super().__contains__(str(text).partition(":")[0])


def _grouping(text: str) -> str:
    return ":".join(filter(None, parse_grouping(text)))


def add_history(commands: Any) -> None:
    add = _add(commands, "report", "write a job's report, also while it runs").add_argument
    add("--out", type=path, default="report.html", metavar="FILE", help="default: report.html")

    add = _add(commands, "trials", "list a job's trials, or export them").add_argument
    add("--csv", action="store_true", help="print CSV")
    add("--failed", action="store_true", help="only those that failed")

    add = _add(commands, "explain", "show a task's winner: its knobs and its code").add_argument
    add("task", metavar="TASK", help="as `trials` names it; conv3 is enough for conv3_1x64x56x56")
    add(
        "--code",
        choices=("tir", "machine", "none"),
        default="tir",
        help="machine is assembly or CUDA C; default: tir",
    )

    more = "Exits with 1 if it fails. Nothing is stored."
    add = _add(
        commands, "reproduce", "build and run one trial's candidate again", more
    ).add_argument
    add("number", type=whole(1), metavar="TRIAL", help="as `trials` numbers it")
    add(
        "--trial-timeout",
        type=checked(units.parse_seconds),
        metavar="30s",
        help="default: the trial's own",
    )
    add(
        "--trial-memory",
        type=checked(units.parse_bytes),
        metavar="4GiB",
        help="default: the trial's own",
    )

    more = "Jobs count by when they were submitted, failed ones too."
    add = _add(commands, "usage", "total the time, energy and money of jobs", more).add_argument
    moment: dict[str, Any] = {"type": checked(parse_moment), "metavar": "DATE"}
    add(
        "--since",
        **moment,
        help="such as 2026-03-01, in local time, or 30d; default: the first job",
    )
    add("--until", **moment, help="before this; default: now")
    add(
        "--by",
        type=checked(_grouping),
        choices=_Groupings(map(str, Grouping)),
        default="owner",
        metavar="WHAT",
        help="owner (the default), team, model, tag, label, or one key, as in tag:project",
    )
    add("--csv", action="store_true", help="print CSV")

    more = "Newest first. Admins see all; users see what was done to their team's jobs."
    summary = "list who submitted, downloaded, changed or deleted what"
    add = _add(commands, "audit", summary, more).add_argument
    add("--since", **moment, help="such as 2026-03-01, in local time, or 30d")
    add("--until", **moment, help="before this; default: now")
    add("--user", default="", metavar="NAME", help="only what this user did")
    add("--team", default="", help="only what its users did, or was done to its jobs")
    add("--job", default="", metavar="ID", help="only what was done to this job")
    add("--action", choices=[action.value for action in Action], help="only these")
    add(
        "--limit",
        type=whole(0),
        metavar="N",
        help="default: 50, or all with --json or --csv; 0 for all",
    )
    add("--csv", action="store_true", help="print CSV")

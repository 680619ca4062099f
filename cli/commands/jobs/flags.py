"""The flags of the commands that list, follow, change and fetch jobs."""

import argparse
from typing import Any

from trimfleet.cli.arguments.common import add_command, add_connection, add_requirement
from trimfleet.cli.arguments.values import path, whole


def add_jobs(commands: Any) -> None:
    def connected(name: str, run: str, summary: str) -> argparse.ArgumentParser:
        command = add_command(commands, name, f"jobs.run:{run}", summary)
        add_connection(command)
        return command

    add = connected("jobs", "jobs", "list jobs, newest first").add_argument
    add("jobs", nargs="*", metavar="JOB", help="only these")
    add("--owner", default="", metavar="NAME", help="only this user's")
    add("--team", default="", help="only this team's; user/NAME for a user without one")
    add("--state", choices=("running", "paused", "done", "failed", "cancelled"), help="only these")
    add("--limit", type=whole(0), default=50, metavar="N", help="default: 50; 0 for all")
    add("--forecast", action="store_true", help="also what running jobs need, and why any is slow")
    for name, run, summary in (
        ("watch", "watch", "follow jobs until they end or pause"),
        ("pause", "change", "have jobs deliver their best model so far, and pause"),
        ("resume", "change", "continue paused jobs"),
        ("cancel", "change", "end jobs for good"),
        ("delete", "delete", "delete ended jobs and their files; their usage and trials stay"),
    ):
        command = connected(name, run, summary)
        command.add_argument("jobs", nargs="+", metavar="JOB", help="an id, as `jobs` lists it")
        if name == "watch":
            add_requirement(command)
    download = connected("download", "download", "write a job's best model so far to a folder")
    add = download.add_argument
    add("job", metavar="JOB", help="an id, as `jobs` lists it")
    add("--out", type=path, required=True, metavar="DIR", help="the folder for the model")
    add_requirement(download)
    add = connected("rank", "rank", "show how the running jobs are ranked").add_argument
    add("--device-class", default="", metavar="CLASS", help="only those of this class")
    add("--follow", action="store_true", help="show it again at each change, until no job runs")

"""`trimfleet report`, `trials`, `explain`, `reproduce`, `usage` and `audit`."""

import argparse
import contextlib
import datetime
import functools
import itertools
import os
import shlex
from collections.abc import Callable

import msgspec

from trimfleet.cli.exit_status import DONE, FAILED
from trimfleet.cli.output.json_lines import print_encoded, print_json
from trimfleet.cli.output.listing import aligned, listing, tell, write_csv
from trimfleet.cli.output.progress import console, say
from trimfleet.cli.session.connecting import connect_or_embed
from trimfleet.client import Client
from trimfleet.core.audit import AuditEntry
from trimfleet.core.errors import BadInputError
from trimfleet.core.history import JobTrial, UsageTotal, trial_line
from trimfleet.core.system.host import default_state
from trimfleet.core.text.units import counted, format_money
from trimfleet.core.text.user_text import printable_lines
from trimfleet.core.trial import Outcome, Trial

Args = argparse.Namespace
_SHOWN_OF_AN_ERROR = 200
_SHOWN_ENTRIES = 50
_TRIAL_COLUMNS = (
    *("number", "task", "candidate", "outcome", "latency_us", "ratio"),
    *("agent", "cpu_s", "energy_j", "energy_source", "error"),
)


def _connected(command: Callable[[Client, Args], int]) -> Callable[[Args], int]:
    @functools.wraps(command)
    def run(args: Args) -> int:
        if args.json and getattr(args, "csv", False):
            raise BadInputError("give --json or --csv, not both")
        if not args.scheduler:
            state = args.state or default_state()
            if not os.path.isdir(state / "scheduler"):
                raise BadInputError(f"no job has run in {state}. Give --state or --scheduler.")
        with contextlib.ExitStack() as stack:
            return command(connect_or_embed(args, stack, join=True)[0], args)

    return run


@_connected
def report(client: Client, args: Args) -> int:
    client.report(args.job, args.out)
    tell(args, {"out": str(args.out)}, f"wrote {args.out}")
    return DONE


def _trial_cells(each: JobTrial) -> list[object]:
    trial, cost = each.trial, each.trial.cost
    ratio = trial.measurements[-1].ratio if trial.measurements else None
    what = [each.number, each.task, trial.candidate.key, trial.outcome, trial.latency_us, ratio]
    joules = None if cost.source == "absent" else cost.joules
    return [*what, trial.agent, cost.cpu_s, joules, cost.source, trial.error]


def _in_words(trial: Trial) -> str:
    outcome = ", ".join([trial.outcome.replace("_", " "), *trial.flags])
    return f"{outcome}, {trial.latency_us:.4g} µs" if trial.latency_us else outcome


def _trial_row(each: JobTrial) -> list[str]:
    trial = each.trial
    error = trial.error[:_SHOWN_OF_AN_ERROR]
    if error != trial.error:
        error += "... (--json has all)"
    return [str(each.number), each.task, _in_words(trial), trial.candidate.key, error]


def _reproducing(args: Args, number: int) -> str:
    """The command, with the flags that led to this job."""
    words = ["trimfleet", "reproduce", args.job, number]
    for flag in ("scheduler", "tls") if args.scheduler else ("state",):
        words += [f"--{flag}", value] if (value := getattr(args, flag)) else []
    return shlex.join(map(str, words))


@_connected
def trials(client: Client, args: Args) -> int:
    found = client.trials(args.job)
    found = [each for each in found if not (args.failed and each.trial.outcome is Outcome.OK)]
    if args.json:
        print_encoded(map(trial_line, found))
    elif args.csv:
        write_csv(_TRIAL_COLUMNS, map(_trial_cells, found))
    else:
        listing(args, found, "TRIAL TASK OUTCOME CANDIDATE ERROR", map(_trial_row, found))
        if failed := [each.number for each in found if each.trial.outcome is not Outcome.OK]:
            say(f"to run one again: {_reproducing(args, failed[0])}")
    return DONE


@_connected
def explain(client: Client, args: Args) -> int:
    found = client.explain(args.job, args.task)
    if args.json:
        print_json(found)
        return DONE
    timed = "never timed"
    if found.latency_us and found.over_first:
        timed = f"{found.latency_us:.4g} µs, {found.over_first:.2f} times the first candidate's"
    rows = [
        ("task", f"{found.task}, called {counted(found.calls, 'time')}"),
        ("operator", ", ".join(f"{k}={v}" for k, v in sorted(found.arguments.items()))),
        ("sketch", f"{found.winner.sketch}, version {found.winner.version}"),
        ("knobs", ", ".join(f"{k}={v}" for k, v in sorted(found.winner.knobs.items())) or "none"),
        ("time", f"{timed}; the task has {counted(found.trials, 'trial')}"),
        ("no code", found.problem if args.code != "none" else ""),
    ]
    console(stderr=False).print(aligned(rows), soft_wrap=True)
    if code := getattr(found.code, args.code, ""):
        print(f"\n{printable_lines(code.expandtabs())}")
    return DONE


@_connected
def reproduce(client: Client, args: Args) -> int:
    limits = {"timeout_s": args.trial_timeout, "memory_bytes": args.trial_memory}
    before, now = client.reproduce(args.job, args.number, **limits)
    if args.json:
        print_encoded([trial_line(JobTrial(before.number, before.task, now))])
    else:
        rows = [
            ("task", before.task),
            ("candidate", now.candidate.key),
            ("then", f"{_in_words(before.trial)}, on {before.trial.agent or 'no agent'}"),
            ("now", f"{_in_words(now)}, on {now.agent}"),
            ("error", now.error),
        ]
        console(stderr=False).print(aligned(rows), soft_wrap=True)
    return DONE if now.outcome is Outcome.OK else FAILED


def _usage_row(total: UsageTotal) -> list[str]:
    key, *counts, money, currency = msgspec.structs.astuple(total)
    figures = ["-" if each is None else f"{each:,.0f}" for each in counts]
    return [key or "(none)", *figures, "-" if money is None else format_money(money, currency)]


@_connected
def usage(client: Client, args: Args) -> int:
    totals = client.usage(since=args.since, until=args.until, by=args.by)
    columns = (args.by.partition(":")[0], *UsageTotal.__struct_fields__[1:])
    if args.csv:
        write_csv(columns, map(msgspec.structs.astuple, totals))
        return DONE
    return listing(args, totals, " ".join(columns[:-1]).upper(), map(_usage_row, totals))


def _audit_row(entry: AuditEntry, *, with_zone: bool) -> list[str]:
    at = datetime.datetime.fromtimestamp(entry.at)
    when = at.astimezone().isoformat(timespec="seconds") if with_zone else f"{at:%Y-%m-%d %H:%M:%S}"
    return [when, *msgspec.structs.astuple(entry)[1:]]


@_connected
def audit(client: Client, args: Args) -> int:
    wanted = {name: getattr(args, name) or "" for name in ("user", "team", "job", "action")}
    found = client.audit(since=args.since, until=args.until, **wanted)
    limit = _SHOWN_ENTRIES if args.limit is None and not (args.json or args.csv) else args.limit
    entries = list(itertools.islice(found, limit or None))
    rows = (_audit_row(entry, with_zone=args.csv) for entry in entries)
    if args.csv:
        write_csv(AuditEntry.__struct_fields__, rows)
    else:
        listing(args, entries, "WHEN USER TEAM ACTION ID JOB_TEAM DETAIL", rows)
    if next(found, None):
        say(f"these are only the newest {limit} entries; --limit 0 lists all")
    return DONE

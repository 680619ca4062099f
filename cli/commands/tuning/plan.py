"""`trimfleet plan`."""

import argparse
import contextlib

from trimfleet.cli import exit_status
from trimfleet.cli.commands.tuning.submission import read_submission
from trimfleet.cli.output.listing import print_table, tell
from trimfleet.cli.session.connecting import connect_or_embed
from trimfleet.core.forecast import Mix, Plan
from trimfleet.core.text.units import counted, format_joules, format_seconds


def _machines(mix: Mix) -> str:
    fixed = [f"{mix.fixed} fixed"] if mix.fixed else []
    return " + ".join(fixed + [f"{count} {pool}" for pool, count in mix.agents.items()])


def _mix_row(mix: Mix, currency: str) -> list[str]:
    return [
        _machines(mix),
        mix.time_s.words(format_seconds),
        mix.money.as_money(currency) if mix.agents else "",
        f"{mix.revocations:.1f}" if mix.revocations else "",
        "met" if mix.meets_deadline else "missed",
        mix.device_class or "not seen yet",
    ]


def _show(args: argparse.Namespace, plan: Plan) -> None:
    best, deadline = plan.mixes[0], format_seconds(plan.deadline_s)
    energy = f", {plan.energy_j.words(format_joules)}" if plan.energy_j else ""
    basis = f"from {counted(plan.history, 'past job')} of this kind"
    basis = basis if plan.history else "a rough one, since no such job has run on this class"
    work = (
        f"about {plan.trials:,} trials, {plan.device_s.words(format_seconds)} of one device{energy}"
    )
    tell(args, plan, f"{', '.join(plan.models)}: {work}\nThis is a forecast, {basis}.\n")
    if not args.json:
        rows = (_mix_row(mix, plan.currency) for mix in plan.mixes)
        print_table("MACHINES TIME MONEY REVOCATIONS DEADLINE CLASS", rows)
        verdict = (
            f"The cheapest within {deadline}"
            if best.meets_deadline
            else f"No mix is likely to end within {deadline}. The nearest"
        )
        tell(args, plan, f"\n{verdict} is {_machines(best)}.")


def run(args: argparse.Namespace) -> int:
    with contextlib.ExitStack() as stack:
        submission = read_submission(args, stack)
        client, _ = connect_or_embed(args, stack)
        plans = client.plan(submission.models, **submission.settings)
    for each in plans:
        _show(args, each)
    budget = submission.settings["budget"]
    late = budget and budget.deadline_s and not all(each.mixes[0].meets_deadline for each in plans)
    return exit_status.TOO_SLOW if late else exit_status.DONE

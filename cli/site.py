"""`trimfleet plan` and `trimfleet pools`."""

import argparse
import contextlib

from trimfleet.cli import exit_status
from trimfleet.cli.lineup import make_lineup
from trimfleet.cli.listing import listing, print_table, tell
from trimfleet.cli.submission import connect, connect_or_embed, settings_of
from trimfleet.core.fleet import PoolStatus
from trimfleet.core.forecast import Mix, Plan
from trimfleet.core.text.units import counted, format_joules, format_seconds


def _machines(mix: Mix) -> str:
    fixed = [f"{mix.fixed} fixed"] * bool(mix.fixed)
    return " + ".join(fixed + [f"{count} {pool}" for pool, count in mix.agents.items()])


def _mix_row(mix: Mix) -> list[str]:
    return [
        _machines(mix),
        mix.time_s.words(format_seconds),
        mix.money.words() if mix.agents else "",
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
        print_table("MACHINES TIME MONEY REVOCATIONS DEADLINE CLASS", map(_mix_row, plan.mixes))
        verdict = (
            f"The cheapest within {deadline}"
            if best.meets_deadline
            else f"No mix is likely to end within {deadline}. The nearest"
        )
        tell(args, plan, f"\n{verdict} is {_machines(best)}.")


def plan(args: argparse.Namespace) -> int:
    with contextlib.ExitStack() as stack:
        lineup = make_lineup(args, stack)
        client, _ = connect_or_embed(args, stack)
        plans = client.plan(
            [each.model for each in lineup.models.values()], **settings_of(args, lineup)
        )
    for each in plans:
        _show(args, each)
    late = lineup.budget.deadline_s and not all(each.mixes[0].meets_deadline for each in plans)
    return exit_status.TOO_SLOW if late else exit_status.DONE


def _pool_row(pool: PoolStatus) -> list[str]:
    retry = f"; trying again in {format_seconds(pool.retry_in_s)}" * bool(pool.retry_in_s)
    return [
        pool.name,
        pool.partition,
        f"{pool.price_per_hour:g}",
        f"{pool.wanted} of {pool.max_agents}",
        *map(str, (pool.starting, pool.ready, pool.revocations)),
        *(
            format_seconds(seconds) if seconds else ""
            for seconds in (pool.start_up_s, pool.lifetime_s)
        ),
        f"{pool.money:.3g}",
        pool.reason + retry,
    ]


def pools(args: argparse.Namespace) -> int:
    head = "POOL PARTITION PRICE WANTED STARTING READY REVOKED START-UP LIFETIME SPENT REASON"
    with connect(args) as client:
        found = client.pools()
    return listing(args, found, head, map(_pool_row, found))

"""Times a group of candidates in one child, and divides the child's cost among them.

A shared child can only pass a candidate. Any other outcome comes from a run of its own.
"""

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from trimfleet.agent.cache import DamageError
from trimfleet.agent.executors.executor import Bill, Executor, StepFailedError
from trimfleet.agent.executors.gathering import Member
from trimfleet.agent.workers import steps
from trimfleet.core.errors import TrimfleetError
from trimfleet.core.trial import Limits

# A candidate that hangs costs this much before it gets its own time limit, alone.
_LONGEST_S = 4.0
# A child starts candidates only in this part of its time, so that the last one can finish.
_STARTING_SHARE = 0.25


async def time_together(executor: Executor, limits: Limits, members: Sequence[Member]) -> None:
    """The child has one candidate's limits at most, so whatever passes has kept its own."""
    limits = replace(limits, timeout_s=min(limits.timeout_s, _LONGEST_S))
    # If the cache or the host is at fault, the runs that follow find that out again.
    with contextlib.suppress(StepFailedError, DamageError, TrimfleetError, OSError):
        while len(waiting := [each for each in members if not each.timings.done()]) > 1:
            await _time_some(executor, limits, waiting)


async def _time_some(executor: Executor, limits: Limits, members: Sequence[Member]) -> None:
    first = members[0].run
    step = steps.RunTogether(
        cpu=first.cpu,
        threads=first.threads,
        definition=first.definition,
        kernels=tuple(member.run.kernel for member in members),
        rival=first.rival,
        footprint_bytes=first.footprint_bytes,
        reference=first.reference,
        start_within_s=_STARTING_SHARE * limits.timeout_s,
    )
    bill: Bill = []
    try:
        turns = await executor.perform(step, limits, bill, list[steps.Turn])
    except BaseException:
        _divide(bill, [(member, 1.0) for member in members])
        raise
    _divide(bill, [(members[turn.kernel], turn.seconds) for turn in turns])
    for turn in turns:
        if not (timings := members[turn.kernel].timings).done():
            timings.set_result(turn.timings)


def _divide(bill: Bill, weighted: Sequence[tuple[Member, float]]) -> None:
    """Each member that still waits gets a slice of each step's time, in proportion to its weight.

    The slices follow each other, so no two claim the same energy from a meter.
    """
    payers = [(member, weight) for member, weight in weighted if not member.timings.done()]
    if weighted and not payers:
        weighted[0][0].unpaid.extend(bill)
    total = sum(weight for _, weight in payers)
    for reply, timed in bill:
        at = reply.ended_at - reply.wall_s
        for member, weight in payers:
            cpu_s, wall_s = reply.cpu_s * weight / total, reply.wall_s * weight / total
            at += wall_s
            member.bill.append((replace(reply, cpu_s=cpu_s, wall_s=wall_s, ended_at=at), timed))

"""One Slurm job that runs an agent, and what a pool's allocations say about the pool. Pure."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

from msgspec import Struct

from trimfleet.core.fleet import Description

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 10, 600
_RECENT, _NEVER = 20, 1e18


class Ending(StrEnum):
    """How an allocation ended."""

    LEFT = auto()
    """It was idle, released, or at its time limit."""
    REVOKED = auto()
    FAILED = auto()


class Allocation(Struct):
    """One Slurm job that runs an agent.

    Times are by the scheduler's clock. `shape` is a digest of what its pool asked Slurm for.
    `reason` says why it waits, why its state is unknown, or why it ended.
    """

    id: str
    pool: str
    shape: str
    price_per_hour: float
    submitted_at: float
    slurm_id: str = ""
    started_at: float | None = None
    ready_at: float | None = None
    released_at: float | None = None
    ended_at: float = _NEVER
    ending: Ending | None = None
    reason: str = ""
    address: str = ""
    description: Description | None = None

    @property
    def live(self) -> bool:
        return self.ending is None

    @property
    def counts(self) -> bool:
        """Whether it counts towards the size of its pool."""
        return self.live and self.released_at is None

    @property
    def job_name(self) -> str:
        return f"trimfleet-{self.id}"

    def ran_s(self, now: float) -> float:
        return 0.0 if self.started_at is None else min(now, self.ended_at) - self.started_at

    def end(self, now: float, ending: Ending, reason: str = "") -> None:
        self.ended_at, self.ending, self.reason = now, ending, reason


@dataclass(frozen=True)
class Past:
    """What a pool's allocations have shown so far.

    `failures` counts the latest requests in a row that failed. Requests that were made together
    count as one.
    """

    ran_s: float
    revocations: int
    money: float
    start_up_s: float | None
    failures: int
    retry_at: float
    reason: str

    @property
    def lifetime_s(self) -> float | None:
        """The mean time to a revocation. Allocations that were never revoked add their time too."""
        return self.ran_s / self.revocations if self.revocations else None

    def expected_lifetime_s(self, guess_s: float) -> float:
        """As `lifetime_s`, with a prior guess that weighs as much as one revocation."""
        return (self.ran_s + guess_s) / (self.revocations + 1)


def past_of(allocations: Sequence[Allocation], now: float) -> Past:
    """Sums up one pool's allocations, which are given oldest first."""
    failed: list[Allocation] = []
    for each in allocations:
        if each.ending is Ending.FAILED:
            failed.append(each)
        elif each.ready_at is not None:
            failed = [other for other in failed if other.submitted_at > each.submitted_at]
    failures = len({each.submitted_at for each in failed})
    pause_s = min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S * 2 ** min(failures - 1, 20))
    start_ups = [a.ready_at - a.submitted_at for a in allocations if a.ready_at is not None]
    held_up = [a for a in allocations if a.counts and a.reason]
    return Past(
        ran_s=sum(each.ran_s(now) for each in allocations),
        revocations=sum(each.ending is Ending.REVOKED for each in allocations),
        money=sum(each.ran_s(now) * each.price_per_hour for each in allocations) / 3600,
        start_up_s=statistics.median(start_ups[-_RECENT:]) if start_ups else None,
        failures=failures,
        retry_at=max((each.ended_at + pause_s for each in failed), default=0.0),
        reason=next((each.reason for each in (*failed[-1:], *held_up)), ""),
    )

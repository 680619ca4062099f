"""A group's shared budget: what a job may send, with every final build paid for. Pure."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from trimfleet.core.budget import Budget
from trimfleet.core.job import StopReason
from trimfleet.core.text.units import format_money
from trimfleet.scheduler.policy.survey import Stop

Amounts = dict[StopReason, float]
"""Amounts by the limit that they count against. Time is in device seconds."""

_KINDS = (StopReason.TIME, StopReason.TRIALS, StopReason.ENERGY, StopReason.MONEY)
_UNITS = {StopReason.TIME: "s", StopReason.TRIALS: "trials", StopReason.ENERGY: "J"}
# The part of an even share that is kept for a job until it has had its warm-up.
_KEPT = 0.5
# While a first build's cost is unknown, the others' trials may spend only this much of a limit.
_AT_RISK = 0.05
# A trial's cost is an estimate, so one batch takes at most this much of what is left.
_AT_ONCE = 0.5
_SHORTEST_TIMEOUT_S = 2.0


class Status(Enum):
    """How far a job is, as its group's budget sees it."""

    UNPLACED = auto()
    FIRST_BUILD = auto()
    WARM_UP = auto()
    TUNING = auto()
    DELIVERING = auto()
    ENDED = auto()


_UNTRIED = (Status.UNPLACED, Status.FIRST_BUILD, Status.WARM_UP)


@dataclass(frozen=True)
class Account:
    """What one job has spent, and what it is about to spend.

    `out` counts trials on their way. `trial` and `delivery` are estimates for one of each.
    """

    status: Status = Status.UNPLACED
    spent: Amounts = field(default_factory=dict)
    out: int = 0
    trial: Amounts = field(default_factory=dict)
    delivery: Amounts = field(default_factory=dict)
    device_class: str = ""

    def committed(self, kind: StopReason) -> float:
        if self.status is Status.ENDED:
            return self.spent.get(kind, 0)
        coming = self.out * self.trial.get(kind, 0) + self.delivery.get(kind, 0)
        return self.spent.get(kind, 0) + coming


def limits_of(budget: Budget) -> Amounts:
    limits = (budget.time_s, budget.trials, budget.energy_j, budget.money)
    return {kind: limit for kind, limit in zip(_KINDS, limits, strict=True) if limit is not None}


def amount_in_words(amount: float, kind: StopReason, currency: str) -> str:
    if kind is StopReason.MONEY:
        return format_money(amount, currency)
    return f"{amount:.3g} {_UNITS[kind]}"


class GroupBudget:
    """The limits that a submission's jobs share, with an account for each job."""

    def __init__(self, budget: Budget, currency: str = "") -> None:
        self.limits, self._currency = limits_of(budget), currency
        self._metered = self.limits.keys() & {StopReason.ENERGY, StopReason.MONEY}
        self._accounts: dict[str, Account] = {}
        self.stranded: frozenset[str] = frozenset()
        """Jobs that have lost their devices. Nobody waits for those."""

    def update(self, job: str, account: Account) -> None:
        self._accounts[job] = account

    def _in(self, *statuses: Status) -> list[Account]:
        accounts = self._accounts.items()
        return [
            each for name, each in accounts if each.status in statuses and name not in self.stranded
        ]

    @property
    def closed(self) -> bool:
        return all(account.status is Status.ENDED for account in self._accounts.values())

    @property
    def members(self) -> int:
        return len(self._accounts)

    def spent(self, kind: StopReason) -> float:
        return sum(account.spent.get(kind, 0) for account in self._accounts.values())

    def _kept(self, job: str, kind: StopReason, *, for_good: bool) -> Iterator[float]:
        """What is reserved for each other job that has not had its warm-up yet.

        Trials kept for a job at work may soon be free again, so they are worth waiting for. With
        `for_good` they are left out.
        """
        even = self.limits[kind] / self.members
        for name, other in self._accounts.items():
            absent = other.status is Status.UNPLACED or name in self.stranded
            if name == job or other.status not in _UNTRIED:
                continue
            if kind is not StopReason.TRIALS:
                yield max(0, even * (1 if absent else _KEPT) - other.committed(kind))
            elif absent or not for_good:
                yield max(0, max(min(1, int(even)), int(_KEPT * even)) - other.committed(kind))

    def left(self, job: str, kind: StopReason, *, for_good: bool = False) -> float:
        """What is left of a limit for the job's further trials.

        It is not for time, which passes for all jobs at once.
        """
        committed = sum(account.committed(kind) for account in self._accounts.values())
        return self.limits[kind] - committed - sum(self._kept(job, kind, for_good=for_good))

    def time_left(self, job: str, elapsed_s: float) -> float:
        """The seconds until tuning must stop, for the jobs on its class to deliver one by one."""
        device_class = self._accounts[job].device_class
        reserve_s = sum(
            other.delivery.get(StopReason.TIME, 0)
            for other in self._accounts.values()
            if other.status is not Status.ENDED and other.device_class == device_class
        )
        return self.limits.get(StopReason.TIME, math.inf) - elapsed_s - reserve_s

    def _affordable(self, job: str, *, for_good: bool = False) -> dict[StopReason, float]:
        each = self._accounts[job].trial
        counted = (kind for kind in self.limits if kind is not StopReason.TIME)
        return {
            kind: self.left(job, kind, for_good=for_good) / max(each.get(kind, 0), 1e-18)
            for kind in counted
        }

    def _stop(self, kind: StopReason, spent: float) -> Stop:
        limit = self.limits[kind]
        if kind is StopReason.MONEY:
            why = " of ".join(format_money(each, self._currency) for each in (spent, limit))
        else:
            why = f"{spent:.4g} of {limit:g} {_UNITS[kind]}"
        why += " are spent"
        if spent < limit:
            why += ", and the rest is reserved for final builds or for other jobs"
        return Stop(kind, why, {"limit": limit, "spent": spent})

    def stop(self, job: str, elapsed_s: float) -> Stop | None:
        """Why the job must stop, if it can afford no further trial."""
        for kind, trials in self._affordable(job, for_good=True).items():
            if trials < 1:
                return self._stop(kind, self.spent(kind))
        return (
            self._stop(StopReason.TIME, elapsed_s) if self.time_left(job, elapsed_s) <= 0 else None
        )

    def overdrawn(self, job: str) -> bool:
        """Whether the job's running trials cost more than was thought, and must be called back."""
        account = self._accounts[job]
        return any(
            self.left(job, kind) + account.out * account.trial.get(kind, 0) <= 0
            for kind in self._metered
        )

    def longest_trial_s(self, job: str, devices: int = 1) -> float:
        """A timeout for each of a trial's two steps, so that not even a hang breaks the budget."""
        each, longest_s = self._accounts[job].trial, math.inf
        for kind in self._metered:
            if each.get(kind):
                spare = max(0, self.left(job, kind)) + _AT_RISK * self.limits[kind]
                longest_s = min(
                    longest_s, spare / each[kind] * each[StopReason.TIME] / (2 * devices)
                )
        return max(_SHORTEST_TIMEOUT_S, longest_s)

    def affords_delivery(self, job: str) -> bool:
        """Whether the budget covers one more delivery, beside the final one."""
        delivery = self._accounts[job].delivery
        return all(self.left(job, k) >= delivery.get(k, 0) for k in self._metered)

    def room(self, job: str) -> int | None:
        """How many trials the job may send now. With 0 and no `stop`, it should ask again."""
        rooms, tuning = [], len(self._in(Status.WARM_UP, Status.TUNING)) or 1
        for kind, trials in self._affordable(job).items():
            part = trials / tuning * (1 if kind is StopReason.TRIALS else _AT_ONCE)
            rooms.append(min(math.floor(trials), math.ceil(part)))
        building = {other.device_class for other in self._in(Status.FIRST_BUILD)}
        for kind in self.limits:
            if not building or kind is StopReason.TRIALS:
                continue
            if kind is StopReason.TIME and self._accounts[job].device_class not in building:
                continue
            risked = sum(
                (other.spent.get(StopReason.TRIALS, 0) + other.out) * other.trial.get(kind, 0)
                for other in self._accounts.values()
            )
            each = max(self._accounts[job].trial.get(kind, 0), 1e-18)
            rooms.append(math.floor((_AT_RISK * self.limits[kind] - risked) / each))
        return max(0, min(2**31, *rooms)) if rooms else None

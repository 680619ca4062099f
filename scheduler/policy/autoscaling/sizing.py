"""Brings one pool to the size that the plan asks for. Pure: the time is passed in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from trimfleet.scheduler.data.allocation import Allocation, past_of
from trimfleet.scheduler.data.pool import Pool
from trimfleet.scheduler.policy.autoscaling.planner import PoolOffer

_AT_ONCE = 100


@dataclass(frozen=True)
class Resize:
    """A change to a pool: how many allocations to launch, and which to release."""

    launch: int = 0
    release: tuple[Allocation, ...] = ()


def offer_of(
    pool: Pool, allocations: Sequence[Allocation], now: float, devices: int = 1
) -> PoolOffer:
    """What the pool can give, judging by its allocations.

    A pool that is slow to start agents now, or is failing, offers them that much later.
    """
    past, counted = past_of(allocations, now), [each for each in allocations if each.counts]
    ages = [now - each.submitted_at for each in counted if each.ready_at is None]
    usual_s, oldest_s = past.start_up_s or float(pool.start_up), max(ages, default=0.0)
    # One that is overdue is taken to need as long again.
    starting_s = max(usual_s - min(ages, default=0.0), oldest_s - usual_s, 0.1 * usual_s)
    # A failing pool tries only one at a time.
    most = len(counted) + (now >= past.retry_at and not ages) if past.failures else pool.max_agents
    return PoolOffer(
        pool=pool.name,
        price_per_hour=pool.price_per_hour,
        most=min(pool.max_agents, most),
        start_up_s=max(usual_s, starting_s),
        lifetime_s=past.expected_lifetime_s(pool.lifetime) if pool.revocable else math.inf,
        idle_s=pool.idle,
        devices=devices,
        ready=len(counted) - len(ages),
        starting=len(ages),
        starting_s=starting_s,
    )


class Sizer:
    """Decides when one pool launches and releases allocations.

    It grows at once. It shrinks only after `idle`, since the next plan may want the agents back.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool, self.wanted = pool, 0
        self._surplus_since = math.inf

    def resize(self, wanted: int, allocations: Sequence[Allocation], now: float) -> Resize:
        pool, past = self.pool, past_of(allocations, now)
        self.wanted = max(pool.min_agents, min(pool.max_agents, wanted))
        counted = [each for each in allocations if each.counts]
        if len(counted) <= self.wanted:
            self._surplus_since = math.inf
            room = pool.max_agents - sum(each.live for each in allocations)
            if past.failures:  # One at a time, until one works.
                trying = any(each.ready_at is None for each in counted)
                room = min(room, int(now >= past.retry_at and not trying))
            return Resize(launch=max(0, min(self.wanted - len(counted), room, _AT_ONCE)))
        self._surplus_since = min(self._surplus_since, now)
        # Working agents are kept first; then the oldest requests, which have queued the longest.
        counted.sort(key=lambda each: (each.ready_at is None, each.started_at is None))
        surplus = counted[self.wanted :]
        if now - self._surplus_since < pool.idle:
            surplus = [each for each in surplus if each.started_at is None and not wanted]
        return Resize(release=tuple(surplus))

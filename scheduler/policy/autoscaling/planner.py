"""Finds the cheapest mix of pools that does some work by a deadline. Pure."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from trimfleet.core.forecast import Mix, Range
from trimfleet.scheduler.policy.forecast.work import NINTH_DECILE, Work

# Beside the start-up of its successor, a revocation costs the time to notice it.
_NOTICING_S = 15.0
# Of mixes that miss the deadline, those this close to the fastest are as good.
_NEARLY = 1.1
_PAIRED = 4


@dataclass(frozen=True)
class PoolOffer:
    """What a pool can give. Of its agents, `ready` work now, and `starting` soon will.

    `idle_s` is billed after the work. `lifetime_s` is the mean time to a revocation.
    """

    pool: str
    price_per_hour: float
    most: int
    start_up_s: float
    lifetime_s: float = math.inf
    idle_s: float = 0.0
    devices: int = 1
    ready: int = 0
    starting: int = 0
    starting_s: float = 0.0

    @property
    def downtime_s(self) -> float:
        return self.start_up_s + _NOTICING_S

    @property
    def uptime(self) -> float:
        return 1 / (1 + self.downtime_s / self.lifetime_s)

    def delays(self, agents: int) -> list[tuple[int, float]]:
        """For so many agents, pairs of a count and the seconds until those begin to work."""
        ready = min(agents, self.ready)
        starting = min(agents - ready, self.starting)
        counts = (ready, starting, agents - ready - starting)
        pairs = zip(counts, (0.0, self.starting_s, self.start_up_s), strict=True)
        return [(count, delay_s) for count, delay_s in pairs if count]


Counts = Mapping[PoolOffer, int]


class Planner:
    """Compares mixes of pools for some jobs' work, by time and price.

    `fixed` devices cost nothing more, and are free for this work after `backlog_s`.
    """

    def __init__(self, works: Sequence[Work], fixed: int = 0, backlog_s: float = 0.0) -> None:
        self._fixed, self._backlog_s = fixed, backlog_s
        self._total_s = sum(work.device_s for work in works)
        self._longest = {max(works, key=lambda work: work.time_s(k)) for k in (1, 8, math.inf)}
        self._width = sum(work.width for work in works)
        # The jobs share one model of their costs, so its errors do not cancel.
        self._spread = sum(work.spread * work.device_s for work in works) / (self._total_s or 1)

    def _revocations(self, counts: Counts, time_s: float) -> dict[PoolOffer, float]:
        return {
            offer: sum(n * max(0, time_s - delay_s) for n, delay_s in offer.delays(agents))
            / offer.lifetime_s
            for offer, agents in counts.items()
        }

    def _time_s(self, counts: Counts, deviations: float = 0.0) -> float:
        """The time that the work takes with these agents.

        It is so many standard `deviations` above the median, in both the work and the revocations.
        """
        scale = math.exp(deviations * self._spread)
        supplies = [(float(self._fixed), self._backlog_s)] if self._fixed else []
        supplies += [
            (n * offer.devices * offer.uptime, delay_s)
            for offer, agents in counts.items()
            for n, delay_s in offer.delays(agents)
        ]
        if not supplies:
            return math.inf
        first_s = min(delay_s for _, delay_s in supplies)

        def suffices(time_s: float) -> bool:
            supplied_s = sum(devices * max(0, time_s - delay_s) for devices, delay_s in supplies)
            losses = self._revocations(counts, time_s).items()
            scatter = sum(n * (o.devices * min(o.downtime_s, time_s / 2)) ** 2 for o, n in losses)
            supplied_s -= max(0, deviations) * math.sqrt(scatter)
            working_s = time_s - first_s
            return supplied_s >= scale * self._total_s and all(
                scale * work.time_s(supplied_s / working_s) <= working_s for work in self._longest
            )

        low, high = first_s, first_s + 1.0
        while not suffices(high):
            low, high = high, first_s + 4 * (high - first_s)
        while high - low > 1e-3 * high:
            middle = (low + high) / 2
            low, high = (low, middle) if suffices(middle) else (middle, high)
        return high

    def mix(self, counts: Counts, deadline_s: float) -> Mix:
        counts = {offer: agents for offer, agents in counts.items() if agents}
        low, likely, high = (self._time_s(counts, n * NINTH_DECILE) for n in (-1, 0, 1))

        def money(time_s: float) -> float:
            return sum(n * o.price_per_hour * (time_s + o.idle_s) for o, n in counts.items()) / 3600

        return Mix(
            agents={offer.pool: agents for offer, agents in counts.items()},
            time_s=Range(low, likely, high),
            money=Range(money(low), money(likely), money(high)),
            meets_deadline=high <= deadline_s,
            revocations=sum(self._revocations(counts, likely).values()),
            fixed=self._fixed,
        )

    def _filled(self, order: Sequence[PoolOffer], agents: int) -> Counts:
        before = itertools.accumulate((offer.most for offer in order), initial=0)
        return {o: max(0, min(o.most, agents - n)) for o, n in zip(order, before, strict=False)}

    def _fewest(self, order: Sequence[PoolOffer], deadline_s: float) -> Counts:
        """The fewest agents that meet the deadline, or else are nearly as fast as any.

        Each pool is full before the next is used. More agents only add start-ups to the bill.
        """
        sizes = range(min(sum(offer.most for offer in order), 2 * self._width) + 1)

        def high_s(agents: int) -> float:
            return self._time_s(self._filled(order, agents), NINTH_DECILE)

        fastest_s = high_s(sizes[-1])
        within_s = deadline_s if fastest_s <= deadline_s else _NEARLY * fastest_s
        return self._filled(
            order, bisect.bisect_left(sizes, True, key=lambda n: high_s(n) <= within_s)
        )

    def _orders(self, offers: Sequence[PoolOffer]) -> Iterator[Sequence[PoolOffer]]:
        ranked = sorted(offers, key=lambda o: (o.price_per_hour / (o.devices * o.uptime), -o.ready))
        yield ranked
        yield [offer for offer in ranked if offer.lifetime_s == math.inf]
        yield sorted(ranked, key=lambda offer: offer.start_up_s)
        yield from ([offer] for offer in ranked)
        yield from itertools.permutations(ranked[:_PAIRED], 2)

    def mixes(self, offers: Sequence[PoolOffer], deadline_s: float) -> list[Mix]:
        """The mixes worth comparing, best first. Empty if there is nothing to do the work."""
        found = (
            self.mix(self._fewest(order, deadline_s), deadline_s)
            for order in dict.fromkeys(map(tuple, self._orders(offers)))
        )
        distinct = {frozenset(m.agents.items()): m for m in found if m.agents or self._fixed}
        return ranked([*distinct.values()])


def ranked(mixes: Sequence[Mix]) -> list[Mix]:
    """The mixes that meet the deadline, cheapest first; then the others, the nearest first."""
    fastest_s = min((mix.time_s.high for mix in mixes), default=0.0)

    def order(mix: Mix) -> tuple[bool, float, float, int]:
        late_s = 0 if mix.meets_deadline else max(mix.time_s.high, _NEARLY * fastest_s)
        return not mix.meets_deadline, late_s, mix.money.likely, sum(mix.agents.values())

    return sorted(mixes, key=order)

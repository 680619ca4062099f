"""The real planner and pool sizing on a simulated clock, with machines that are taken back.

The work is recorded trials. With hundreds of jobs some candidate always waits, so one queue stands
for them all.
"""

import functools
import math
import random
import statistics
from collections import Counter, deque
from dataclasses import dataclass

from benchmarks import harness, subspaces
from trimfleet.core.text.config import Price, Seconds
from trimfleet.scheduler.data.allocation import Allocation, Ending
from trimfleet.scheduler.data.pool import Pool
from trimfleet.scheduler.policy.autoscaling.market import Market, Need, Supply, Want, due_in
from trimfleet.scheduler.policy.autoscaling.sizing import Sizer, offer_of
from trimfleet.scheduler.policy.forecast.work import Work

JOBS, TRIALS, SERIAL_S, DEADLINE_S, SEEDS = 1200, 600, 25.0, 7200, 5
ON_DEMAND_PRICE, REVOCABLE_PRICE, START_UP_S = 0.40, 0.12, 90
# The work is this much off its forecast, and a revocation without notice is found out this late.
_FORECAST_ERROR, _NOTICED_S, _PLAN_EVERY_S = 0.1, 15, 60
_ANY = Want(frozenset(), 0, "", False)


@dataclass
class _Machine:
    allocation: Allocation
    dies_at: float
    job: int | None = None
    item_s: float = 0.0
    free_at: float = 0.0


class _Site:
    def __init__(self, pools: list[Pool], costs: list[float], lifetime_s: float, seed: int) -> None:
        self._random, self._lifetime_s = random.Random(seed), lifetime_s
        self._sizers, self._trial_s = [Sizer(pool) for pool in pools], statistics.fmean(costs)
        speed = self._random.lognormvariate(0, _FORECAST_ERROR)
        self._queue = deque(
            (job, speed * seconds)
            for job in range(JOBS)
            for seconds in (SERIAL_S, *self._random.choices(costs, k=TRIALS))
        )
        self._left = Counter(job for job, _ in self._queue)
        self.allocations: list[Allocation] = []
        self._machines: list[_Machine] = []

    def _of(self, pool: Pool) -> list[Allocation]:
        return [each for each in self.allocations if each.pool == pool.name]

    def _plan(self, now: float) -> None:
        pools = (sizer.pool for sizer in self._sizers)
        supplies = [Supply(p, (), functools.partial(offer_of, p, self._of(p), now)) for p in pools]
        works = (
            Work(SERIAL_S * (left > TRIALS), left * self._trial_s, 30, _FORECAST_ERROR)
            for left in self._left.values()
            if left
        )
        sizes = Market((), supplies).sizes(
            Need(_ANY, work, due_in(DEADLINE_S, now)) for work in works
        )
        for sizer in self._sizers:
            pool = sizer.pool
            resize = sizer.resize(sizes[pool.name], self._of(pool), now)
            for allocation in resize.release:
                allocation.released_at = now
            for _ in range(resize.launch):
                allocation = Allocation(
                    str(len(self.allocations)),
                    pool.name,
                    "",
                    pool.price_per_hour,
                    now,
                    started_at=now,
                )
                life_s = (
                    self._random.expovariate(1 / self._lifetime_s) if pool.revocable else math.inf
                )
                self.allocations.append(allocation)
                self._machines.append(_Machine(allocation, now + life_s, free_at=now + START_UP_S))

    def _advance(self, machine: _Machine, now: float) -> None:
        allocation = machine.allocation
        while machine.free_at <= min(now, machine.dies_at):
            allocation.ready_at = allocation.ready_at or now
            if machine.job is not None:
                self._left[machine.job] -= 1
            machine.job = None
            if not self._queue:
                machine.free_at = now
                break
            machine.job, machine.item_s = self._queue.popleft()
            machine.free_at += machine.item_s
        if now >= machine.dies_at + _NOTICED_S or allocation.released_at is not None:
            allocation.end(now, Ending.REVOKED if allocation.released_at is None else Ending.LEFT)
            if machine.job is not None:
                self._queue.appendleft((machine.job, machine.item_s))

    def run(self) -> float:
        now = 0
        while self._left.total():
            if now % _PLAN_EVERY_S == 0:
                self._plan(now)
            now += 1
            for machine in self._machines:
                self._advance(machine, now)
            self._machines = [machine for machine in self._machines if machine.allocation.live]
        for machine in self._machines:  # They are billed until they leave.
            machine.allocation.end(now + self._sizers[0].pool.idle, Ending.LEFT)
        return now


def _runs(costs: list[float], revocable: int, lifetime_s: float) -> harness.Figures:
    """The planner is told the start-up time, and has only its default guess of the lifetime."""
    start_up = Seconds(START_UP_S)
    pools = [
        Pool("on-demand", max_agents=64, price_per_hour=Price(ON_DEMAND_PRICE), start_up=start_up),
        Pool(
            "spot",
            max_agents=revocable,
            price_per_hour=Price(REVOCABLE_PRICE),
            revocable=True,
            start_up=start_up,
        ),
    ]
    sites = [_Site(pools, costs, lifetime_s, seed) for seed in range(SEEDS)]
    times = [site.run() for site in sites]
    allocations = [each for site in sites for each in site.allocations]
    return {
        "money": sum(each.ran_s(math.inf) * each.price_per_hour for each in allocations)
        / 3600
        / SEEDS,
        "longest_s": max(times),
        "in_time": statistics.fmean(time_s <= DEADLINE_S for time_s in times),
        "revocations": sum(each.ending is Ending.REVOKED for each in allocations) / SEEDS,
    }


def simulated() -> dict[str, harness.Figures]:
    tasks = subspaces.read("training-x86-64-v3").tasks
    costs = [trial.cost.device_s for task in tasks for trial in task.trials]
    rows = {"on demand only": _runs(costs, 0, math.inf)}
    for most, hours in ((64, 8), (64, 2), (64, 0.25), (6, 2)):
        found = _runs(costs, most, 3600 * hours)
        saving = 1 - found["money"] / rows["on demand only"]["money"]
        rows[f"up to {most} revocable, for {hours} h"] = found | {"saving": saving}
    return rows

"""Poisson load on a way of serving, and the highest rate at which its models meet their targets."""

import contextlib
import functools
import heapq
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import THREADS, until_idle
from benchmarks.serve_ways import Way
from trimfleet.runtime.load_generator import arrivals
from trimfleet.server import OverloadedError

IN_TIME = 0.95
STEP = 1.15
"""The ratio between two neighbouring rates that are tried."""
_PATIENCE_S = 1.0
_MOST_COST, _MOST_STOLEN = 1.15, 0.01


@dataclass(frozen=True)
class Traffic:
    """Each model's target, share of the requests and cost, and how long one run lasts."""

    targets_s: Sequence[float]
    shares: Sequence[float]
    seconds: float
    costs_s: Sequence[float] = ()

    def requests(self, rate: float, seed: int) -> list[tuple[float, int]]:
        """The moment and the model of each. Another rate stretches the same arrivals."""

        def of(model: int) -> list[tuple[float, int]]:
            moments = arrivals(rate * self.shares[model], 100 * seed + model)
            within = itertools.takewhile(lambda moment: moment < self.seconds, moments)
            return [(moment, model) for moment in within]

        return list(heapq.merge(*map(of, range(len(self.shares)))))


def latencies(way: Way, traffic: Traffic, rate: float, seed: int) -> list[list[float]]:
    """For each model, from when a request was due. One that was refused or cut off has infinity."""
    requests = traffic.requests(rate, seed)
    taken, futures = [math.inf] * len(requests), []

    def answered(number: int, due: float, future: Future[Any]) -> None:
        if not future.cancelled() and not future.exception():
            taken[number] = time.monotonic() - due

    until_idle(0.01)
    wait([submit(time.monotonic()) for submit in way])
    began = time.monotonic()
    for number, (moment, model) in enumerate(requests):
        if (early_s := began + moment - time.monotonic()) > 0:
            time.sleep(early_s)
        with contextlib.suppress(OverloadedError):
            futures.append(way[model](began + moment))
            futures[-1].add_done_callback(functools.partial(answered, number, began + moment))
    for future in wait(futures, _PATIENCE_S).not_done:
        future.cancel()
    wait(futures)
    time.sleep(0.005)  # For the last callback.
    found: list[list[float]] = [[] for _ in way]
    for (_, model), seconds in zip(requests, taken, strict=True):
        found[model].append(seconds)
    return found


@dataclass(frozen=True)
class Run:
    """One run's latencies by model, and two signs of the host's state during it.

    `cost` is the CPU time for a unit of work, and `stolen` the share of the time that the
    hypervisor gave to others.
    """

    latencies: list[list[float]]
    cost: float
    stolen: float


@dataclass
class Ladder:
    """A way's runs, at the rates `STEP ** rung`. A rung's runs have the seeds 0, 1, and so on."""

    way: Way
    traffic: Traffic
    runs: dict[int, list[Run]] = field(default_factory=lambda: defaultdict(list))

    def run(self, rung: int) -> None:
        runs, cpu_s, steal_s = self.runs[rung], time.process_time(), psutil.cpu_times().steal
        found = latencies(self.way, self.traffic, STEP**rung, len(runs))
        cpu_s, steal_s = time.process_time() - cpu_s, psutil.cpu_times().steal - steal_s
        work = np.dot([np.isfinite(each).sum() for each in found], self.traffic.costs_s)
        runs.append(Run(found, cpu_s / work, steal_s / self.traffic.seconds / THREADS))

    def undisturbed(self, rung: int) -> list[Run]:
        """A shared host can run at half speed for a second, which fails any way at any rate.

        Runs are judged by the host's signs, never by their latencies.
        """
        runs = self.runs[rung]
        least = min((each.cost for each in runs), default=0)
        calm = [r for r in runs if r.cost <= _MOST_COST * least and r.stolen <= _MOST_STOLEN]
        return calm or sorted(runs, key=lambda each: each.stolen)[:1]

    def _by_model(self, rung: int) -> list[Any]:
        by_run = (each.latencies for each in self.undisturbed(rung))
        return [np.concatenate(each) for each in zip(*by_run, strict=True)]

    def in_time(self, rung: int) -> float:
        """The share of the requests that met their target, for the model with the lowest."""
        pairs = zip(self._by_model(rung), self.traffic.targets_s, strict=True)
        return min(float(np.mean(taken <= target)) for taken, target in pairs if taken.size)

    def mean_ms(self, rung: int) -> float:
        """Of the requests that were answered."""
        taken = np.concatenate(self._by_model(rung))
        return 1e3 * float(taken[np.isfinite(taken)].mean())

    def highest_rung(self, first: int) -> int:
        """The rung that passes below one that fails, looked for from `first`.

        A rung without runs ends the search, since nothing is known against it.
        """
        rung = first
        while self.runs[rung] and self.in_time(rung) < IN_TIME and rung > 0:
            rung -= 1
        while self.runs[rung + 1] and self.in_time(rung + 1) >= IN_TIME:
            rung += 1
        return rung

    def rate_above(self, rung: int) -> float:
        """Where the share in time falls to the bound, between this rung and the next."""
        below, above = self.in_time(rung), self.in_time(rung + 1)
        return float(STEP ** (rung + max(0, below - IN_TIME) / max(below - above, 1e-9)))


def climb(ladders: Mapping[str, Ladder], firsts: Mapping[str, int], rounds: int) -> dict[str, int]:
    """Each one's highest rung, which like the one above it then has `rounds` / 2 runs or more.

    In each round, each in turn runs the two rungs between which its limit lies so far. So the
    host's drift, which is large, hits all alike.
    """
    rungs, enough = dict(firsts), math.ceil(rounds / 2)
    for number in itertools.count():
        due = [(name, rungs[name] + above) for above in (0, 1) for name in ladders]
        if number >= rounds:
            due = [(name, rung) for name, rung in due if len(ladders[name].runs[rung]) < enough]
        if not due:
            break
        for name, rung in due:
            ladders[name].run(rung)
        rungs = {name: each.highest_rung(rungs[name]) for name, each in ladders.items()}
    return rungs

"""The server's policy on simulated cores, with times extrapolated from one and two real ones."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.serve_load import IN_TIME, Traffic
from trimfleet.runtime.native import function_of
from trimfleet.runtime.tensors import Array
from trimfleet.server import Rules
from trimfleet.server.engine.dispatcher import compiled
from trimfleet.server.engine.policy import Profile

_HALVINGS = 7


@functools.cache
def _simulate() -> Any:
    address, library = ctypes.c_void_p, compiled(Path(__file__).with_suffix(".c"))
    numbers = (ctypes.c_int, ctypes.c_double, ctypes.c_int)
    return function_of(library, "simulate", ctypes.c_long, address, *numbers, *[address] * 4)


def extrapolated(on_one: Array, on_two: Array, cores: int) -> Profile:
    """By Amdahl's law for each call: what a second core did not halve stays on any number."""
    parallel = np.clip(2 * (on_one - on_two), 0, on_one)
    return Profile({1: on_one, cores: on_one - parallel + parallel / cores})


@dataclass(frozen=True)
class Outcome:
    """A simulated run. `in_time` is the share of the model with the lowest."""

    in_time: float
    mean_ms: float
    blocks_a_request: float


@dataclass(frozen=True)
class Simulation:
    """Some models on simulated cores. A run has about `requests`, whatever its rate."""

    profiles: Sequence[Profile]
    targets_s: Sequence[float]
    shares: Sequence[float]
    cores: int
    deciding_s: float
    requests: int = 30_000

    def run(self, rules: Rules, rate: float) -> Outcome:
        traffic = Traffic(self.targets_s, self.shares, self.requests / rate)
        moments, models = map(np.array, zip(*traffic.requests(rate, 0), strict=True))
        profiles = np.array([each.address for each in self.profiles], np.uintp)[models]
        targets, latencies = np.array(self.targets_s)[models], np.zeros(len(models))
        arrays = (array.ctypes.data for array in (profiles, moments, targets, latencies))
        numbers = self.cores, self.deciding_s, len(models)
        if (blocks := _simulate()(ctypes.byref(rules.as_c()), *numbers, *arrays)) < 0:
            raise MemoryError
        in_time = np.bincount(models, latencies <= targets) / np.bincount(models)
        return Outcome(float(in_time.min()), 1e3 * float(latencies.mean()), blocks / len(models))

    @property
    def capacity(self) -> float:
        """The rate that fills the cores, if each request has one."""
        pairs = zip(self.profiles, self.shares, strict=True)
        return self.cores / sum(profile.on_one_core_s * share for profile, share in pairs)

    def highest_rate(self, rules: Rules) -> float:
        """Never above the capacity, which only a run of limited length could pass."""
        low, high = 0.0, self.capacity
        for _ in range(_HALVINGS):
            rate = (low + high) / 2
            low, high = (rate, high) if self.run(rules, rate).in_time >= IN_TIME else (low, rate)
        return low

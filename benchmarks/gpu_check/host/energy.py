"""Measures a device's power while it works."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TypeVar

from trimfleet.agent.gpus import Card
from trimfleet.agent.meters import Meter
from trimfleet.agent.meters.counter_steps import CounterSteps, Reading
from trimfleet.agent.meters.nvml import meter_of
from trimfleet.agent.meters.rapl import find_rapl

WORK_S = 2.5
"""How long the work should last."""
_SETTLING_S, _READ_EVERY_S = 0.8, 0.01
T = TypeVar("T")


def meters_of(card: Card | None) -> tuple[list[Meter], str]:
    """The GPU's or else the CPU's, and why there are none."""
    if card is None:
        rapl = find_rapl(Path("/sys/class/powercap"))
        return rapl.meters, rapl.problem
    meter, problem = meter_of(card)
    return [meter] if meter else [], problem


def watts_during(work: Callable[[], T], meters: list[Meter]) -> tuple[T, float | None]:
    """The work's result, and its mean power once that has settled."""
    counters, began = [CounterSteps() for _ in meters], time.monotonic()
    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        while not wait([working], _READ_EVERY_S).done:
            for meter, counter in zip(meters, counters, strict=True):
                before, joules = time.monotonic(), meter.read()
                counter.add(Reading(before, time.monotonic(), joules))
    watts = [counter.watts(began + _SETTLING_S, time.monotonic()) for counter in counters]
    return working.result(), None if None in watts else sum(filter(None, watts))

"""A GPU that idles, then runs a kernel and its rival in turns, and a counter that steps."""

import math
import random

from trimfleet.agent.meters.counter_steps import Reading
from trimfleet.agent.meters.gpu_watch import READ_EVERY_S

STEP_S, LATE_S, IDLE_WATTS = 0.1, 0.03, 70


def turns(draws, began, window_s):
    """One trial's windows, each with its start, its end and its watts."""
    ours, theirs = draws.uniform(150, 700), draws.uniform(150, 700)
    return [
        (began + index * window_s, began + (index + 1) * window_s, watts)
        for index, watts in enumerate((ours, theirs, theirs, ours))
    ]


def joules_until(windows, at):
    busy = ((watts - IDLE_WATTS) * max(0, min(at, end) - start) for start, end, watts in windows)
    return IDLE_WATTS * at + sum(busy)


def simulated_trial(seed, window_s, *, late, read_every_s=READ_EVERY_S):
    """Its windows and readings. What is `late` is the "driver" with a step, or the "reader"."""
    draws = random.Random(seed)
    windows = turns(draws, draws.uniform(0.5, 1), window_s)
    end = windows[-1][1] + 0.2
    delays = [draws.uniform(0, LATE_S) for _ in range(int(end / STEP_S) + 20)]
    readings, at, before_j = [], 0.2, None
    while at < end:
        step = math.floor(at / STEP_S)
        if late == "driver" and at < step * STEP_S + delays[step]:
            step -= 1
        total_j = joules_until(windows, step * STEP_S)
        readings.append(Reading(at, at, None if before_j is None else total_j - before_j))
        at += read_every_s + (draws.uniform(0, LATE_S) if late == "reader" else 0)
        before_j = total_j
    return windows, readings

"""A GPU's power, from a counter that steps every 100 ms and is seen up to 30 ms late."""

import numpy as np
import pytest

from support.stepping import simulated_trial
from trimfleet.agent.meters.counter_steps import CounterSteps, Reading
from trimfleet.agent.workers.steps import GPU_ENERGY_WINDOW_S


def counter_of(readings):
    counter = CounterSteps()
    for reading in readings:
        counter.add(reading)
    return counter


@pytest.mark.parametrize("late", ["reader", "driver"])
def test_a_window_is_within_three_percent_whatever_runs_before_and_after(late):
    errors = []
    for seed in range(150):
        windows, readings = simulated_trial(seed, GPU_ENERGY_WINDOW_S, late=late)
        counter = counter_of(readings)
        errors += [counter.watts(began, ended) / watts - 1 for began, ended, watts in windows]
    assert np.percentile(np.abs(errors), 95) < 0.03
    assert abs(np.mean(errors)) < 0.003


def test_a_burst_near_the_end_of_a_long_window_counts_in_full():
    counter = counter_of(
        Reading(tick / 100, tick / 100, 0 if tick % 10 else 60 if 100 < tick <= 300 else 10)
        for tick in range(2000)
    )
    assert counter.watts(0, 20) == pytest.approx(100 + 500 * 2 / 20, rel=0.02)


@pytest.mark.parametrize(("window_s", "read_every_s"), [(0.05, 0.01), (0.25, 0.01), (1.2, 0.4)])
def test_too_few_steps_or_readings_give_no_figure(window_s, read_every_s):
    windows, readings = simulated_trial(0, window_s, late="driver", read_every_s=read_every_s)
    counter = counter_of(readings)
    assert [counter.watts(began, ended) for began, ended, _ in windows] == [None] * 4


def test_a_counter_that_stands_still_gives_no_figure():
    assert counter_of(Reading(n / 100, n / 100, 0) for n in range(200)).watts(0, 2) is None


def test_steps_are_not_compared_across_a_failed_reading():
    counter = counter_of(
        Reading(tick / 100, tick / 100, None if 100 < tick < 150 else 0 if tick % 10 else 10)
        for tick in range(300)
    )
    assert counter.watts(0, 3) == pytest.approx(100)

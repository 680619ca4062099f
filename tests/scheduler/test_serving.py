import itertools
import math
import random
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks import clock_model
from benchmarks.replay import DEVICE
from trimfleet.core.cost import EnergySource
from trimfleet.core.load import Control
from trimfleet.core.serving import Point, Share, Throttled, Variant
from trimfleet.scheduler.policy.placement.deadlines import engine_scale, finishes
from trimfleet.scheduler.policy.placement.packing import Layout, Option, cheapest, ways_to_share
from trimfleet.scheduler.policy.placement.queueing import (
    Stream,
    busiest,
    next_scale,
    simulated_scale,
)
from trimfleet.scheduler.policy.throttling.settings import next_setting
from trimfleet.scheduler.policy.throttling.verdict import by_merit, judged

DEFAULT = {"gpu_clock_mhz": 1980, "memory_clock_mhz": 1593, "power_limit_w": 400, "batch": 1}


def searched(grid, slo_ms, seed):
    points, setting = [], DEFAULT
    while len(points) < 15:
        points.append(next(point for point in grid if point.setting == setting))
        setting = next_setting(clock_model.CONTROLS, points, slo_ms, 15, seed)
    return points


def test_fifteen_samples_come_near_the_best_of_many_settings():
    regrets = []
    for seed in range(3):
        points = searched(grid := clock_model.grid(seed), 12, seed)
        assert len({str(point.setting) for point in points}) == 15
        regrets.append(by_merit(points, 12)[0].energy_mj / by_merit(grid, 12)[0].energy_mj)
    assert statistics.median(regrets) < 1.05


def test_with_an_slo_that_nothing_meets_the_fastest_is_looked_for():
    times = [(p, p.tail_ms * (1 + 9 / p.setting["batch"] ** 2)) for p in clock_model.grid(0)]
    grid = [replace(point, median_ms=ms, tail_ms=ms) for point, ms in times]
    assert by_merit(searched(grid, 0.01, 0), 0.01)[0].tail_ms < 1.05 * min(p.tail_ms for p in grid)


def test_the_search_ends_with_its_settings():
    points = [Point({"threads": n}, 1, 1, 1, 1, 1) for n in (1, 2)]
    assert next_setting([Control("threads", (1, 2))], points[:1], 5, 15, 0) == {"threads": 2}
    assert next_setting([Control("threads", (1, 2))], points, 5, 15, 0) is None


def test_the_verdict_prefers_what_was_confirmed_and_says_how_to_apply_it():
    def point(mhz, tail_ms, energy_mj, confirmed=False):
        return Point({"cpu_clock_mhz": mhz, "batch": 1}, 1, tail_ms, 1, energy_mj, 9, confirmed)

    def verdict(slo_ms, *points):
        found = Throttled("a", controls, {}, EnergySource.MEASURED, (*samples, *points))
        return judged(found, slo_ms, {1: Variant({}, "there")}, DEVICE)

    controls = (Control("cpu_clock_mhz", (800, 1000, 2000, 3000)), Control("batch", (1,)))
    samples = (point(3000, 4, 100), point(2000, 6, 80), point(1000, 9, 60), point(800, 12, 70))
    assert verdict(10).front == samples[:3] and verdict(10).saving == pytest.approx(0.4)
    found = verdict(
        10, point(1000, 11, 60, True), point(2000, 6, 90, True), point(3000, 4, 120, True)
    )
    assert (found.best.tail_ms, found.saving, found.meets_slo, found.folder) == (
        6,
        0.25,
        True,
        "there",
    )
    assert (
        found.apply == ("cpupower --cpu 0 frequency-set --max 2000MHz",)
        and "3000MHz" in found.undo[0]
    )
    assert (verdict(1).meets_slo, verdict(1).best, verdict(1).apply) == (False, samples[0], ())


def test_the_simulation_agrees_with_queueing_theory():
    # In an M/M/1 queue, latency is exponential with the rate that the server has to spare.
    services = np.random.default_rng(1).exponential(10, 40_000).tolist()
    spare = math.log(100) / 0.1
    assert simulated_scale([[Stream(1, 100, services)]], 99) == pytest.approx(100 - spare, rel=0.07)
    assert simulated_scale([[Stream(1, 100, services)] * 2], 99) == pytest.approx(
        (100 - spare) / 2, rel=0.07
    )
    steady, bursts = np.ones(100), np.array([20.0] + [0.0] * 19)
    assert simulated_scale(
        [[Stream(1, 100, [10], steady)], [Stream(2, 100, [1], steady)]], 99
    ) == pytest.approx(100, rel=0.01)
    assert (
        simulated_scale([[Stream(1, 100, [10], bursts)]], 99)
        == simulated_scale([[Stream(1, 9, [10])]], 99)
        == 0
    )


def earliest_deadline_first(arrival, work, allowed):
    """When each call ends, event by event."""
    left, ends, now = dict(enumerate(work)), np.zeros(len(work)), 0.0
    while left:
        coming = min((arrival[n] for n in left if arrival[n] > now), default=math.inf)
        if not (here := [n for n in left if arrival[n] <= now]):
            now = coming
            continue
        first = min(here, key=lambda n: arrival[n] + allowed[n])
        if now + left[first] <= coming:
            ends[first] = now = now + left.pop(first)
        else:
            left[first], now = left[first] - (coming - now), coming
    return ends


@pytest.mark.parametrize("seed", range(5))
def test_the_closed_form_finds_the_calls_that_earliest_deadline_first_makes_late(seed):
    chance = np.random.default_rng(seed)
    arrival, kind = np.cumsum(chance.exponential(1, 400)), chance.integers(0, 3, 400)
    work, allowed = np.array([0.2, 0.6, 2.0])[kind], np.array([1.0, 3.0, 8.0])[kind]
    exact, found = earliest_deadline_first(arrival, work, allowed), finishes(arrival, work, allowed)
    late = exact > arrival + allowed
    assert late.any() and (found >= exact - 1e-9).all()
    assert (late == (found > arrival + allowed)).mean() > 0.99


def test_an_engine_gains_by_overtaking_and_by_running_calls_side_by_side():
    alike = [Stream(1, 100, [10]), Stream(2, 100, [5])]
    assert engine_scale(alike, 99) == pytest.approx(simulated_scale([alike], 99), rel=0.01)
    unlike = [Stream(1, 500, [50]), Stream(10, 10, [1])]
    assert engine_scale(unlike, 99) > 10 * simulated_scale([unlike], 99) > 0
    steady = np.ones(100)
    assert engine_scale([Stream(1, 11, [10], steady, busy_ms=5)], 99) == pytest.approx(200, 0.01)
    assert engine_scale([Stream(1, 9, [10], steady, busy_ms=5)], 99) == 0


def test_the_engine_wins_a_tie_but_is_not_worth_a_device():
    queue = Option(Layout("c", (Share(("a",), 2),)), 5, 1)
    engine = Layout("c", (Share(("a",), 2, engine=True),))
    assert cheapest("a", [queue, tied := Option(engine, 2, 1)]) == (tied,)
    assert cheapest("a", [queue, Option(engine, 1, 1)]) == (queue,)


def test_a_short_run_takes_the_busiest_part_of_a_trace():
    assert busiest(np.array([5, 5, 0.1, 0.2, 0.3, 5, 5]), 1) == (0, 0.1, 0.2, 0.3, 1)
    assert busiest(np.array([1.0, 1.0]), 9) == (1, 1)


@given(st.floats(0.01, 100), st.floats(0.2, 5))
def test_runs_close_in_on_the_limit_from_any_guess(limit, error):
    runs = []
    while scale := next_scale(runs, limit * error, 1.1):
        runs.append((scale, scale <= limit))
        assert len(runs) < 14
    assert limit / 1.1 <= max(scale for scale, met in runs if met) <= limit


def test_lanes_get_threads_by_their_load():
    assert list(ways_to_share({"a": 6, "b": 1, "c": 1}, 8)) == [
        (Share(("a", "b", "c"), 8),),
        (Share(("a",), 6), Share(("b", "c"), 2)),
        (Share(("a",), 6), Share(("b",), 1), Share(("c",), 1)),
    ]
    assert list(ways_to_share({"a": 1, "b": 1}, 1)) == [(Share(("a", "b"), 1),)]


@pytest.mark.parametrize("seed", range(5))
def test_no_placement_is_cheaper(seed):
    chance, models = random.Random(seed), "abcd"
    groups = [group for size in (1, 2, 3) for group in itertools.combinations(models, size)]
    options = [
        Option(
            Layout("c", (Share(g, 1),)), chance.uniform(0.2, 3) / len(g), chance.choice([1, 1.5])
        )
        for g in groups
    ]
    every = (each for count in range(1, 5) for each in itertools.combinations(options, count))
    whole = [
        each
        for each in every
        if sorted(name for o in each for name in o.layout.models) == list(models)
    ]
    found = cheapest(models, options)
    assert sum(o.cost for o in found) == min(sum(o.cost for o in each) for each in whole)
    assert all(o.devices * o.scale > 1.1 for o in found) and cheapest("abcde", options) == ()

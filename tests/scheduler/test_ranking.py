"""Turns, plateaus and shared budgets, as lists of events and over made-up models."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks.replayed_jobs import ReplayedJob, Site, replay
from support import landscape
from trimfleet.core.budget import Budget
from trimfleet.core.cost import Cost
from trimfleet.core.job import StopReason
from trimfleet.core.ranking import Form, Stage
from trimfleet.core.tune_spec import Search, StopRule
from trimfleet.scheduler.policy.ranking.budget import Account, GroupBudget, Status
from trimfleet.scheduler.policy.ranking.ranking import (
    OVERTIME_S,
    PATIENCE,
    WARM_UP,
    RankedJob,
    Ranking,
)
from trimfleet.scheduler.policy.survey import Interval

TIME, TRIALS, ENERGY = StopReason.TIME, StopReason.TRIALS, StopReason.ENERGY
ONE = frozenset("1")


class Table:
    def __init__(self, name, width, trial_s):
        self.task, self._cost = landscape.task(name, width), Cost(cpu_s=trial_s, device_s=trial_s)
        costs = {c.key: landscape.cost(self.task, c) for c in landscape.everything(self.task)}
        self.cost_us = {key: cost for key, cost in costs.items() if cost}

    def trial(self, candidate, rival):
        return replace(landscape.trial(self.task, candidate, rival), cost=self._cost)


MODELS = st.lists(
    st.tuples(
        st.lists(
            st.tuples(st.sampled_from([2, 4, 12]), st.floats(0.1, 0.6)), min_size=1, max_size=3
        ),
        st.sampled_from(["auto", "random", "genetic"]),
        st.sampled_from([0.1, 1, 100]),
    ),
    min_size=1,
    max_size=4,
)


def played(models, budget, agents=1, stop=StopRule.AUTO, measuring_s=0.0):
    jobs = [
        ReplayedJob(
            str(n),
            [Table(f"{n}.{at}", *each) for at, each in enumerate(tasks)],
            Search(tuner, stop=stop),
            priority=priority,
        )
        for n, (tasks, tuner, priority) in enumerate(models)
    ]
    return jobs, replay(jobs, Site(landscape.DEVICE, agents, measuring_s=measuring_s), budget, 0)


@settings(max_examples=40)
@given(MODELS, st.integers(0, 40), st.integers(1, 3))
def test_a_shared_trial_budget_is_exact_and_each_model_gets_some(models, trials, agents):
    jobs, _ = played(models, Budget(trials=trials), agents, StopRule.BUDGET)
    spent = sum(job.trials for job in jobs)
    assert spent == trials or (spent < trials and all(j.stop.reason == "converged" for j in jobs))
    assert trials < len(jobs) or all(job.trials for job in jobs)


@settings(max_examples=40)
@given(MODELS, st.integers(10, 60), st.integers(1, 3))
def test_a_shared_energy_budget_holds(models, joules, agents):
    jobs, _ = played(models, Budget(energy_j=joules), agents, StopRule.BUDGET, 0.1)
    spent = sum(job.cpu_s for job in jobs)
    assert spent < 1.1 * joules
    assert spent > 0.6 * joules or any(job.stop.reason == "converged" for job in jobs)


@settings(max_examples=15)
@given(MODELS, st.integers(1, 3), st.floats(0, 5))
def test_the_same_events_give_the_same_decisions_and_measuring_stays_cheap(models, agents, each_s):
    (jobs, turns), (again, same) = (
        played(models, Budget(), agents, measuring_s=each_s) for _ in "12"
    )
    assert turns == same
    assert [(j.stop, j.latency_us) for j in jobs] == [(j.stop, j.latency_us) for j in again]
    assert all(job.measuring_s < 0.15 * job.cpu_s for job in jobs)


def veterans(*entrants, **gains):
    ranking = Ranking()
    for entrant in entrants or map(RankedJob, gains):
        ranking.join(entrant, Form(WARM_UP, gains[entrant.job], 1.0))
        ranking.move(entrant.job, Stage.SUSPENDED, 0)
    return ranking


def decide(ranking, now=0, devices=ONE):
    return ranking.decide(now, dict.fromkeys(ranking.scores(), devices))


@given(st.lists(st.floats(0, 0.5), min_size=2, max_size=6), st.randoms())
def test_no_job_starves_whatever_the_others_gain_or_whoever_comes(gains, chance):
    ranking, waited = veterans(**{str(n): gain for n, gain in enumerate(gains)}), Counter()
    for step in range(150):
        if newcomer := chance.random() < 0.2:
            ranking.join(RankedJob("new"), Form())
            ranking.move("new", chance.choice([Stage.SUSPENDED, Stage.BUILDING]), 0)
        chosen = decide(ranking)
        waited.update(map(str, range(len(gains))))
        for job in set(chosen) - {"new"}:
            waited[job] = 0
            ranking.report(job, Interval(gains[int(job)], 1.0))
            ranking.move(job, Stage.SUSPENDED, 0)
        if newcomer:
            ranking.leave("new")
        assert max(waited.values()) <= (PATIENCE + 1) * len(gains), step


def test_the_best_gain_for_its_cost_goes_first_weighted_by_priority_or_traffic():
    assert decide(veterans(a=0.01, b=0.02)) == ["b"]
    assert decide(veterans(RankedJob("a", priority=3), RankedJob("b"), a=0.01, b=0.02)) == ["a"]
    busy, idle = RankedJob("a", inferences=3000), RankedJob("b", inferences=1000)
    assert decide(veterans(busy, idle, a=0.01, b=0.02)) == ["a"]
    ranking = veterans(a=0.01, b=0.02)
    ranking.report("b", Interval(0.02, 5.0))
    assert decide(ranking) == ["a"]


def test_jobs_on_other_devices_do_not_compete():
    ranking = veterans(a=0.01, b=0.02)
    assert ranking.decide(0, {"a": ONE, "b": frozenset("2")}) == ["b", "a"]
    assert not ranking.form_of("a").competed


def test_a_rebuild_goes_before_a_newcomer_and_that_before_the_rest():
    ranking = veterans(a=0.5)
    for job, stage in (("new", Stage.SUSPENDED), ("rebuild", Stage.BUILDING)):
        ranking.join(RankedJob(job), Form())
        ranking.move(job, stage, 0)
    assert list(ranking.scores()) == ["rebuild", "new", "a"]
    assert decide(ranking) == []
    ranking.leave("rebuild")
    assert decide(ranking) == ["new"]


def test_a_slow_job_holds_nobody_up():
    ranking = veterans(slow=0.5, b=0.1, c=0.01)
    assert decide(ranking, devices=frozenset("12")) == ["slow", "b"]
    ranking.report("b", Interval(0.0, 1.0))
    ranking.move("b", Stage.SUSPENDED, 1)
    assert decide(ranking, 1, frozenset("12")) == ["c"]
    assert decide(ranking, OVERTIME_S, frozenset("12")) == ["b"]


@pytest.mark.parametrize(("gains", "stops"), [((0, 0.001), True), ((0, 0.05, 0), False)])
def test_a_job_ends_after_its_plateau_intervals_even_if_the_others_have_gone(gains, stops):
    ranking = veterans(RankedJob("a", plateau=2), RankedJob("b"), a=0.1, b=0.01)
    decide(ranking)
    ranking.leave("b")
    for gain in gains:
        ranking.report("a", Interval(gain, 1.0, 100.0))
    assert bool(ranking.stop("a")) == stops


def test_a_racer_that_gains_too_slowly_to_catch_up_is_outraced():
    racers = [RankedJob(job, plateau=2, race="r") for job in ("leader", "slow", "fast")]
    ranking = veterans(*racers, leader=0, slow=0, fast=0)
    for _ in range(2):
        for job, gain, time_us in (("leader", 0.01, 100), ("slow", 0.02, 150), ("fast", 0.2, 150)):
            ranking.report(job, Interval(gain, 1.0, time_us))
    assert [ranking.stop(job) for job in ("leader", "fast")] == [None, None]
    assert ranking.stop("slow").reason == "outraced"
    for job in ("leader", "fast"):
        ranking.leave(job, delivered=False)
    ranking.report("slow", Interval(0.02, 1.0, 147))
    assert ranking.stop("slow") is None


def shared(budget, **accounts):
    made = GroupBudget(budget)
    for job, account in accounts.items():
        made.update(job, account)
    return made


def test_time_is_kept_for_every_delivery_on_the_same_devices():
    here, there = (Account(Status.TUNING, delivery={TIME: 5}, device_class=c) for c in "ht")
    group = shared(Budget(time_s=60), a=here, b=here, c=there, d=Account(Status.ENDED))
    assert (group.time_left("a", 20), group.time_left("c", 20)) == (30, 35)
    assert (group.stop("a", 50).reason, group.stop("c", 50)) == (TIME, None)


def test_little_is_risked_until_every_first_build_is_paid_for():
    tuning = Account(Status.TUNING, trial={ENERGY: 10, TRIALS: 1})
    assert shared(Budget(energy_j=1000), a=tuning, b=Account(Status.FIRST_BUILD)).room("a") == 5
    assert shared(Budget(energy_j=1000), a=tuning, b=Account(Status.ENDED)).room("a") == 50


def test_a_job_waits_for_trials_that_may_come_free_but_not_for_a_stranded_job():
    group = shared(
        Budget(trials=100),
        a=Account(Status.TUNING, {TRIALS: 75}, trial={TRIALS: 1}),
        b=Account(Status.FIRST_BUILD),
    )
    assert (group.room("a"), group.stop("a", 0)) == (0, None)
    group.stranded = frozenset("b")
    assert group.stop("a", 0).reason == TRIALS
    group.update("b", Account(Status.ENDED))
    assert group.room("a") == 25


def test_dear_trials_are_called_back_and_a_hang_cannot_break_the_budget():
    def after(spent):
        account = Account(Status.TUNING, {ENERGY: spent}, 3, {ENERGY: 10, TIME: 1}, {ENERGY: 100})
        return shared(Budget(energy_j=1000), a=account)

    assert [after(spent).overdrawn("a") for spent in (890, 900)] == [False, True]
    assert 770 + 2 * 10 * after(770).longest_trial_s("a") + 100 < 1100

"""The tuning decisions, against a made-up device whose speed drifts."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from trimfleet.core.budget import Budget
from trimfleet.core.cost import Cost, Objective
from trimfleet.core.job import StopReason
from trimfleet.core.model import Evaluation, Roofline
from trimfleet.core.space import PLAIN, Candidate, Knob, Sketch, Space, Task
from trimfleet.core.trial import Conditions, Limits, Measurement, Outcome, Purpose, Trial
from trimfleet.core.tune_spec import Search, StopRule, Strategy
from trimfleet.scheduler.policy.survey import Survey
from trimfleet.scheduler.tuners.standings import Standings


def candidate(name, a=0, b=0, version=1):
    return Candidate(name, "s", version, {"a": a, "b": b})


def task(name, flops=1):
    sketch = Sketch("s", 1, (Knob("a", tuple(range(8))), Knob("b", tuple(range(8)))))
    space = Space((sketch,), (candidate(name), candidate(name, 1, 1)), Candidate(name, PLAIN, 1))
    return Task(name, name, b"", "conv", 1, flops, 1, space)


def trial(tried, latency=None, rival=None, ratio=None, purpose=Purpose.CONFIRM, outcome=Outcome.OK):
    measurements = (Measurement(purpose, latency, 1, ratio),) if outcome is Outcome.OK else ()
    return Trial(tried, outcome, Conditions(1), Limits(), "a", str(outcome), measurements, rival)


def cost(tried):
    return 100 + 20 * abs(tried.knobs["a"] - 5) + 20 * abs(tried.knobs["b"] - 2)


def epoch(survey, room=None, fails=lambda _: False, cost=cost, drift=lambda: 1):
    log = []
    for p in survey.propose(survey.allot(), room):
        ratio = p.rival and cost(p.candidate) / cost(p.rival)
        outcome = Outcome.RUNTIME_ERROR if fails(p.candidate) else Outcome.OK
        log.append(trial(p.candidate, cost(p.candidate) * drift(), p.rival, ratio, outcome=outcome))
        survey.record(log[-1], own=True)
    return log


def play(survey, fails=lambda _: False, cost=cost):
    chance, log = random.Random(0), []
    while not (stop := survey.stop()) and not survey.hopeless(final=False):
        log += epoch(survey, None, fails, cost, lambda: chance.uniform(0.5, 2))
    return stop and stop.reason, log


def counts(log):
    return Counter(each.candidate.workload for each in log)


def test_starts_come_first_and_the_search_finds_the_optimum_despite_drift():
    survey = Survey([task("t")], Budget(), 0)
    reason, log = play(survey)
    assert [t.candidate for t in log[:2]] == list(task("t").space.starts)
    assert reason is StopReason.CONVERGED
    assert survey.selection().candidates == (candidate("t", 5, 2),)


@pytest.mark.parametrize("strategy", Strategy)
def test_a_search_on_shared_gpus_times_each_winner_again_and_ends_at_the_optimum(strategy):
    survey = Survey(
        [task("t")], Budget(), 0, search=Search(strategy=strategy, stop=StopRule.BUDGET)
    )
    times = Counter()
    while proposals := survey.propose(survey.allot()):
        for p in proposals:
            ratio = p.rival and cost(p.candidate) / cost(p.rival)
            found = trial(p.candidate, cost(p.candidate), p.rival, ratio)
            survey.record(replace(found, flags=("shared",)), own=True)
            times[p.candidate.key] += 1
    assert survey.selection().candidates == (candidate("t", 5, 2),)
    assert times[candidate("t", 5, 2).key] == max(times.values()) == 3


@given(tasks=st.integers(1, 5), seed=st.integers(0, 9))
def test_nothing_is_tried_twice(tasks, seed):
    _, log = play(Survey([task(str(n)) for n in range(tasks)], Budget(), seed))
    assert len({(t.candidate.workload, t.candidate.key) for t in log}) == len(log)


def test_trials_go_by_share_and_a_suspended_task_is_woken_when_its_share_grows():
    def costs(tried):
        if tried.workload == "light":
            return 1
        return 1000 if tried.knobs == {"a": 0, "b": 0} else 2

    survey = Survey([task("light"), task("heavy")], Budget(), 0)
    epoch(survey, cost=costs)
    (change,) = survey.task_changes()
    assert change.message == "light is suspended: it takes only 0.1% of the model's time"
    assert change.figures["share"] == pytest.approx(1 / 1001)
    assert set(counts(epoch(survey, cost=costs))) == {"heavy"}
    assert [change.suspended for change in survey.task_changes()] == [False]
    assert "light" in counts(epoch(survey, cost=costs))


def test_a_task_at_the_roofline_gets_no_trial_after_its_first():
    survey = Survey([task("near", 91_000), task("far", 10_000)], Budget(), 0)
    survey.record_roofline(Roofline(1, 1, 1))
    epoch(survey, cost=lambda _: 100)
    got = counts(play(survey, cost=lambda _: 100)[1])
    assert 0 == got["near"] < got["far"]


def test_a_dear_task_gets_fewer_trials_than_an_equal_cheap_one():
    survey, got = Survey([task("dear"), task("cheap")], Budget(), 0), Counter()
    while not survey.stop():
        for p in survey.propose(survey.allot()):
            price = Cost(device_s=10 if p.task.name == "dear" else 1)
            survey.record(replace(trial(p.candidate, 100, p.rival, 1), cost=price), own=True)
            got[p.task.name] += 1
    assert got["dear"] < got["cheap"]


def test_gains_within_the_noise_count_as_none():
    survey = Survey([task("t")], Budget(), 0)
    epoch(survey)
    survey.record(trial(candidate("t", 1), 1.0, candidate("t"), 0.985), own=True)
    assert survey.end_interval().gain == 0
    survey.record(trial(candidate("t", 2), 1.0, candidate("t", 1), 0.9), own=True)
    assert survey.end_interval().gain == pytest.approx(0.1)


def test_tuning_goes_on_for_longer_the_more_the_model_is_used():
    def run(inferences):
        survey = Survey([task("t")], Budget(inferences=inferences), 0)
        survey.measured(survey.selection(), 0.24)
        reason, log = play(survey)
        return reason, len(log), survey.stop().figures

    (never, none, figures), (early, few, _), (late, many, _) = map(run, (10, 10**5, 10**12))
    assert (never, early, late) == ("break_even", "break_even", "converged")
    assert 0 == none < few < many
    assert figures["saved_s"] < figures["cost_s"]


@pytest.mark.parametrize(
    ("latencies", "stops"),
    [
        ((100, 90), False),
        ((100, 90, 82), False),
        ((100, 90, 82.5), True),
        ((9, 9, 8), False),
        ((9, 9, 9), True),
    ],
)
def test_the_published_rule_stops_when_the_rate_of_gain_falls_by_a_quarter(latencies, stops):
    for rule in (StopRule.PUBLISHED, StopRule.AUTO):
        survey = Survey([task("t")], Budget(), 0, search=Search(stop=rule))
        for latency_ms in latencies:
            survey.record_epoch(latency_ms, 2.0)
        assert bool(survey.stop()) == (stops and rule is StopRule.PUBLISHED)


@pytest.mark.parametrize(("trials", "expected"), [(None, "aaaabbbbcccc"), (8, "aaabbbcc")])
def test_the_sequential_strategy_finishes_one_task_before_the_next(trials, expected):
    search = Search(strategy=Strategy.SEQUENTIAL, patience=3)
    survey = Survey(list(map(task, "abc")), Budget(trials=trials), 0, search=search)
    _, log = play(survey, cost=lambda _: 100)
    assert "".join(each.candidate.workload for each in log) == expected


def test_a_small_budget_goes_to_the_heaviest_tasks():
    survey = Survey([task("light", 1), task("heavy", 9)], Budget(), 0)
    epoch(survey, room=1)
    assert survey.untuned() == ("light",)


def test_a_converged_task_costs_another_job_nothing():
    first, second = (Survey([task("t")], Budget(), seed) for seed in (0, 1))
    for each in play(first)[1]:
        second.record(each, own=False)
    assert second.allot() == []
    assert second.selection() == first.selection()


@pytest.mark.parametrize("outcome", [Outcome.OK, Outcome.INVALID])
def test_a_poor_search_by_another_tuner_does_not_keep_the_start_out_of_the_model(outcome):
    survey = Survey([task("t")], Budget(), 0)
    survey.record(trial(candidate("t", 7, 7), 900.0, outcome=outcome), own=False)
    survey.measured(survey.selection(), 1.0)
    offered = [each.candidates[0] for each in survey.finalists()]
    assert offered == [candidate("t", 7, 7)] * (outcome is Outcome.OK) + [candidate("t")]


def test_another_versions_trial_is_never_applied():
    survey = Survey([task("t")], Budget(), 0)
    survey.record(trial(candidate("t", 7, 7, version=2), 1.0), own=False)
    assert survey.selection().candidates == (candidate("t"),)


def test_a_task_that_never_works_is_given_up_and_the_others_go_on():
    survey = Survey([task("bad"), task("good")], Budget(), 0)
    reason, log = play(survey, lambda tried: tried.workload == "bad")
    assert reason is StopReason.CONVERGED
    assert sum(t.candidate.workload == "bad" for t in log) == 8
    assert survey.fallbacks(survey.selection()) == ("bad",)
    assert not survey.hopeless(final=True)


def test_a_hopeless_job_names_the_first_real_error():
    survey = Survey([task(str(n)) for n in range(6)], Budget(), 0)
    survey.record(trial(candidate("0", 7), outcome=Outcome.INVALID), own=True)
    assert len(play(survey, lambda _: True)[1]) == 12
    assert survey.hopeless(final=False).endswith(": runtime_error")


def test_only_a_confirmed_clear_win_takes_the_lead():
    standings, first = Standings(), candidate("t")
    standings.add(trial(first, 100.0))
    standings.add(trial(candidate("t", 1), 1.0, first, 0.5, Purpose.SCREEN))
    standings.add(trial(candidate("t", 2), 1.0, first, 0.995))
    standings.add(trial(candidate("t", 3), 1.0))
    assert standings.best == first
    standings.add(trial(candidate("t", 4), 500.0, first, 0.9))
    assert standings.best == candidate("t", 4)


def test_a_timeout_holds_only_for_its_limit():
    timed_out = trial(candidate("t"), outcome=Outcome.TIMEOUT)
    assert timed_out.holds_under(Limits(timeout_s=5))
    assert not timed_out.holds_under(Limits(timeout_s=60))


@pytest.mark.parametrize(("objective", "wins"), [("energy", True), ("edp", False)])
def test_a_slower_thriftier_candidate_wins_only_on_energy(objective, wins):
    standings, first, thrifty = Standings(), candidate("t"), candidate("t", 1)
    conditions = Conditions(1, 0, Objective(objective))
    for tried, rival, ratios in (
        (first, None, (None, 1.0, None)),
        (thrifty, first, (1.5, 1.0, 0.8)),
    ):
        measured = (Measurement(Purpose.ENERGY, 100.0, 1, *ratios),)
        standings.add(Trial(tried, Outcome.OK, conditions, Limits(), "", "", measured, rival))
    assert standings.best == (thrifty if wins else first)


def test_a_success_says_nothing_about_another_objective():
    assert not trial(candidate("t"), 1.0).holds_under(Limits(), Objective.ENERGY)
    assert trial(candidate("t"), outcome=Outcome.WRONG_RESULT).holds_under(
        Limits(), Objective.ENERGY
    )


def won_its_trials(*names):
    """A survey whose model has the starts, each of which a trial has since beaten."""
    survey = Survey(list(map(task, names)), Budget(), 0)
    survey.measured(survey.selection(), 10.0)
    for name in names:
        survey.record(trial(candidate(name), 100.0), own=True)
        survey.record(trial(candidate(name, 1), 50.0, candidate(name), 0.5), own=True)
    return survey


def test_a_kernel_that_loses_inside_the_model_stays_out_and_the_others_go_in():
    survey = won_its_trials("a", "b")
    found = Evaluation(latency_ms=17.0, ratio=0.95, changes={"a": -0.1, "b": 0.05})
    (lost,) = survey.judge(survey.selection(), found)
    assert (lost.loser, lost.upheld) == (candidate("b", 1), candidate("b"))
    assert survey.selection().candidates == (candidate("a", 1), candidate("b"))
    assert not survey.changed
    assert survey.incumbent.latency_ms == pytest.approx(9.0)  # Not the 17 of a slow minute.

    resumed = won_its_trials("a", "b")
    resumed.recall({"b": lost})
    assert resumed.selection() == survey.selection()
    survey.record(trial(candidate("b", 2), 25.0, candidate("b", 1), 0.5), own=True)
    assert survey.selection().candidates[1] == candidate("b", 2)


@pytest.mark.parametrize(
    "found",
    [
        Evaluation(latency_ms=10.0, ratio=1.1, changes={"a": -0.01, "b": -0.01}),
        Evaluation(latency_ms=10.0, ratio=1.1, chosen=1),
        Evaluation(latency_ms=10.0, chosen=1),
    ],
    ids=["the others got slower", "no single calls", "an older agent"],
)
def test_no_kernel_goes_in_if_the_whole_model_is_slower(found):
    survey = won_its_trials("a", "b")
    assert len(survey.judge(survey.selection(), found)) == 2
    assert survey.selection() == survey.incumbent.first
    assert survey.incumbent.latency_ms == 10.0


def test_a_start_that_failed_its_trial_leaves_the_model_however_fast_it_is():
    survey = Survey([task("t")], Budget(), 0)
    survey.measured(survey.selection(), 10.0)
    survey.record(trial(candidate("t"), outcome=Outcome.WRONG_RESULT), own=True)
    survey.record(trial(candidate("t", 1), 50.0), own=True)
    found = Evaluation(latency_ms=10.0, chosen=1, ratio=2.0, changes={"t": 1.0})
    assert survey.judge(survey.selection(), found) == []
    assert survey.selection().candidates == (candidate("t", 1),)

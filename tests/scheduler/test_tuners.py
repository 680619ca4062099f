"""One contract for every tuner, then what each is for."""

import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from support import landscape
from support.landscape import play
from trimfleet.core.budget import Budget
from trimfleet.core.errors import BadInputError
from trimfleet.core.job import StopReason
from trimfleet.core.space import Candidate, Knob, Sketch
from trimfleet.scheduler.policy.survey import Survey
from trimfleet.scheduler.policy.survey.search import TaskSearch
from trimfleet.scheduler.tuners import tuner_named, tuner_names
from trimfleet.scheduler.tuners.standings import Standings

NAMES = ["auto", "random", "grid", "genetic", "annealing"]
every_tuner = pytest.mark.parametrize("name", NAMES)


def search(name, task=None, seed=0):
    return TaskSearch(task or landscape.task(), tuner_named(name), seed, None)


def task_with(*shapes):
    """A sketch for each tuple of knob sizes, none at all included."""
    sketches = tuple(
        Sketch(f"s{n}", 1, tuple(Knob(f"k{k}", tuple(range(-1, e - 1))) for k, e in enumerate(s)))
        for n, s in enumerate(shapes)
    )
    starts = tuple(Candidate("t", s.name, 1, {k.name: -1 for k in s.knobs}) for s in sketches)
    task = landscape.task()
    return replace(task, space=replace(task.space, sketches=sketches, starts=starts))


def rough(_, candidate):
    number = sum((n + 2) * (v + 2) for n, v in enumerate(candidate.knobs.values()))
    return None if number % 5 == 4 else 100 + number % 7 * 10


@every_tuner
@settings(max_examples=15)
@given(
    shapes=st.lists(st.lists(st.integers(1, 4), max_size=3), max_size=3),
    seed=st.integers(0, 99),
    count=st.integers(1, 40),
)
def test_proposals_are_new_distinct_inside_the_space_and_repeatable(name, shapes, seed, count):
    task, standings = task_with(*shapes), Standings()
    tuner = tuner_named(name)(task.space, seed)
    while batch := tuner.propose(standings, count):
        keys = {candidate.key for candidate in batch}
        assert len(keys) == len(batch) <= count and not keys & standings.tried
        assert all(task.space.holds(each) and each.workload == "t" for each in batch)
        assert batch == tuner_named(name)(task.space, seed).propose(standings, count)
        for candidate in batch[::2]:  # The filter drops the rest.
            standings.add(landscape.trial(task, candidate, standings.best, rough))
    everything = {candidate.key for candidate in landscape.everything(task)}
    assert standings.tried == everything or (name == "auto" and standings.tried)


@every_tuner
def test_a_space_too_large_to_list_is_no_trouble(name):
    assert len(play(search(name, task_with([9] * 30)), 20, lambda *_: 1.0)) >= 20


@every_tuner
@pytest.mark.parametrize("cost", [landscape.cost, lambda *_: None])
def test_a_job_ends_by_itself_even_if_everything_fails(name, cost):
    task = landscape.task()
    survey = Survey([task], Budget(), 0, tuner_named(name))
    while not (stop := survey.stop()):
        for p in survey.propose(survey.allot()):
            survey.record(landscape.trial(task, p.candidate, p.rival, cost), own=True)
    assert stop.reason is StopReason.CONVERGED
    assert bool(survey.hopeless(final=True)) == (cost is not landscape.cost)


@pytest.mark.parametrize("name", NAMES[1:])
def test_the_classic_ones_use_no_starts(name):
    task = landscape.task()
    startless = replace(task, space=replace(task.space, starts=()))
    assert play(search(name, task), 24) == play(search(name, startless), 24)


def test_those_that_learn_find_the_best_sooner_than_chance():
    def trials_to_best(name, seed):
        costs = [landscape.cost(landscape.task(), c) for c in play(search(name, seed=seed), 160)]
        return costs.index(100)

    means = {n: statistics.mean(trials_to_best(n, seed) for seed in range(8)) for n in NAMES}
    assert max(means["genetic"], means["annealing"]) < 0.7 * 80  # Half of the 160 candidates.
    assert means["auto"] < 25


def test_what_auto_converged_costs_no_tuner_anything_but_not_the_other_way_round():
    def after(first, second):
        task, earlier, later = landscape.task(), search(first, seed=3), search(second)
        while batch := earlier.propose(earlier.wanted()):
            rival = earlier.standings.best
            for trial in (landscape.trial(task, each, rival) for each in batch):
                earlier.record(trial, own=True)
                later.record(trial, own=False)
        return later.propose(later.wanted())

    assert not any(after("auto", name) for name in NAMES)
    assert after("annealing", "auto") == [landscape.task().space.starts[0]]


def test_another_package_adds_a_tuner(tmp_path, monkeypatch):
    (tmp_path / "own_tuner.py").write_text(
        "from trimfleet.scheduler.tuners import Tuner\n"
        "class Stubborn(Tuner):\n"
        "    def propose(self, standings, count): return [self.space.starts[1]] * 9\n"
    )
    (info := tmp_path / "own_tuner-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: own_tuner\nVersion: 1\n")
    entries = "stubborn = own_tuner:Stubborn\nbroken = nowhere:X\nodd = os:sep"
    (info / "entry_points.txt").write_text(f"[trimfleet.tuners]\n{entries}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert tuner_names() == [*NAMES, "broken", "odd", "stubborn"]
    assert play(search("stubborn"), 10) == [landscape.task().space.starts[1]]
    for name, said in (("broken", "cannot load"), ("odd", "not a subclass"), ("x", "auto, random")):
        with pytest.raises(BadInputError, match=said):
            tuner_named(name)

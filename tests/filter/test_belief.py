"""The network that ships, on the recorded workloads that its training set aside."""

import importlib.resources
import math

import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks import subspaces
from benchmarks.replayed_search import records_of
from support import landscape
from trimfleet.core.budget import Budget
from trimfleet.core.space import Knob, Sketch
from trimfleet.core.subject import subject_of
from trimfleet.core.tune_spec import Search, StopRule
from trimfleet.filter.candidate_filter import CandidateFilter
from trimfleet.filter.network import Network
from trimfleet.filter.shortlist import Shortlist
from trimfleet.filter.training import is_set_aside
from trimfleet.scheduler.filter_training.examples import examples_of
from trimfleet.scheduler.policy.survey import Survey

SHIPPED = Network.from_bytes(
    (importlib.resources.files("trimfleet.filter") / "pretrained.safetensors").read_bytes()
)


@pytest.fixture(scope="module")
def unseen():
    found = subspaces.read("training-x86-64-v4")
    return replace(found, tasks=[r for r in found.tasks if is_set_aside(r.task.workload)])


@pytest.fixture(scope="module")
def product(unseen):
    return next(r.task for r in unseen.tasks if r.task.kind == "matmul" and r.task.flops > 1e7)


def filter_of(task, device):
    candidate_filter = CandidateFilter({task.workload: subject_of(task, device, 2)}, 0)
    candidate_filter.ranker = SHIPPED
    return candidate_filter


def test_it_orders_candidates_and_its_doubts_are_about_as_large_as_its_errors(unseen):
    right, within = [], []
    for subject, history in examples_of(records_of(unseen)):
        candidates, costs = zip(*((c, cost) for c, cost in history if cost), strict=True)
        found, measured = SHIPPED.predict(subject, candidates), np.log(costs)
        said, were = (each[1:] - each[0] for each in (found.cost, measured))
        right += ((said > 0) == (were > 0))[abs(were) > 0.1].tolist()
        within += (abs(said - were) < np.sqrt(found.variance[1:] + found.variance[0])).tolist()
    assert np.mean(right) > 0.85
    assert 0.5 < np.mean(within) < 0.95


def test_its_search_finds_the_best_of_a_space_too_large_to_list(unseen, product):
    subject = subject_of(product, unseen.device, 2)
    space = replace(product.space, sketches=product.space.sketches[:1])
    task = replace(product, space=space.without(()))
    everything = list(subspaces.everything(task.space))
    assert len(everything) > 10_000
    found = SHIPPED.predict(subject, everything)
    shortlist = Shortlist.of(SHIPPED, subject, task.space, 0)
    assert shortlist.found.cost.min() < found.cost[found.failure < 1].min() + 0.01


def test_a_trial_corrects_its_neighbours_and_each_one_leaves_less_to_hope_for(unseen, product):
    belief = filter_of(product, unseen.device).belief_in(product)
    first = belief.likeliest
    history, tried = [(first, 100.0)], {first.key}
    (hope,) = belief.chances(history, first, tried, 1)
    neighbour = replace(hope.candidate, knobs=hope.candidate.knobs | {"shares": 4})
    leads = [belief.lead(neighbour, [*history, (hope.candidate, us)], first) for us in (80, 120)]
    assert leads[0] > leads[1] + 0.05
    for chance in belief.chances(history, first, tried, 12):
        history.append((chance.candidate, 104.0))
        tried.add(chance.candidate.key)
    assert len(tried) == 13
    assert belief.chances(history, first, tried, 1)[0].gain < hope.gain / 2


def played(task, device, trials=math.inf, **search):
    """On a device where the network's first choice is the best, by a little."""
    survey = Survey(
        [task], Budget(), 0, candidate_filter=filter_of(task, device), search=Search(**search)
    )
    (first,), log = survey.selection().candidates, []
    while not survey.stop() and len(log) < trials:
        for p in survey.propose(survey.allot()):
            log.append(
                landscape.trial(task, p.candidate, p.rival, lambda _, c: 100 + 3 * (c != first))
            )
            survey.record(log[-1], own=True)
    return survey, first, log


def test_a_job_builds_its_choice_first_and_soon_stops_unless_told_to_go_on(unseen, product):
    survey, first, log = played(product, unseen.device)
    assert log[0].candidate == first and len(log) < 10
    assert len(played(product, unseen.device, 40, stop=StopRule.BUDGET)[2]) >= 40
    later = Survey([product], Budget(), 1, candidate_filter=filter_of(product, unseen.device))
    for trial in log:
        later.record(trial, own=False)
    assert later.allot() == [] and later.selection() == survey.selection()


def test_a_job_that_doubts_it_goes_back_to_the_starts(unseen):
    tasks = [recorded.task for recorded in unseen.tasks[:8]]
    subjects = {task.workload: subject_of(task, unseen.device, 2) for task in tasks}
    candidate_filter = CandidateFilter(subjects, 0)
    candidate_filter.ranker = SHIPPED
    survey = Survey(tasks, Budget(), 0, candidate_filter=candidate_filter)
    assert survey.doubt_network()
    assert survey.selection().candidates == tuple(task.space.starts[0] for task in tasks)


def test_it_ranks_no_plug_in_and_nothing_on_an_unknown_instruction_set(unseen, product):
    plug_in = Sketch("mine", 1, (Knob("shares", (0, 1)),))
    sketches = (*product.space.sketches, plug_in)
    task = replace(product, space=replace(product.space, sketches=sketches))
    assert filter_of(task, unseen.device).belief_in(task) is None
    arm = replace(unseen.device, cpu=replace(unseen.device.cpu, isa="armv8-a"))
    assert filter_of(product, arm).belief_in(product) is None


@pytest.mark.parametrize("value", [0, -1, 2**62, None])
def test_damaged_traits_in_imported_records_give_finite_numbers(unseen, value):
    for subject, history in examples_of(records_of(unseen))[:12]:
        sketch, candidates = history[0][0].sketch, [candidate for candidate, _ in history]
        for name in subject.traits[sketch]:
            traits = {
                k: v for k, v in (subject.traits[sketch] | {name: value}).items() if v is not None
            }
            found = SHIPPED.predict(replace(subject, traits={sketch: traits}), candidates)
            assert np.isfinite(found.cost).all()

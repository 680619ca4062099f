"""Networks that torch really trained, on a made-up family of tasks, and the one that ships."""

import importlib.resources
import random

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks import subspaces
from benchmarks.pretrain import training_records
from benchmarks.replayed_search import records_of, replay
from support import landscape
from trimfleet.core.errors import BadInputError, WrongStateError
from trimfleet.core.knowledge import FilterMode
from trimfleet.filter import rules
from trimfleet.filter.candidate_filter import CandidateFilter
from trimfleet.filter.labels import cold_labels
from trimfleet.filter.network import Network
from trimfleet.filter.quality import quality_of
from trimfleet.filter.training import train
from trimfleet.scheduler.filter_training.examples import examples_of
from trimfleet.scheduler.policy.survey.search import TaskSearch
from trimfleet.scheduler.tuners import tuner_named

UNSEEN = landscape.task("unseen", width=6, rows=(1, 2, 5, 7, 10, 14))


def examples(*tasks):
    return examples_of(record for task in tasks for record in landscape.records(task))


KNOWN = examples(*(landscape.task(f"t{width}", width) for width in (1, 2, 4, 8, 12)))


@pytest.fixture(scope="module")
def ours():
    return train(FilterMode.ON, KNOWN).network


@pytest.fixture(scope="module")
def published():
    return train(FilterMode.PUBLISHED, KNOWN).network


def filtered(network, task=UNSEEN, tuner="random", device=landscape.DEVICE):
    candidate_filter = CandidateFilter({task.workload: landscape.subject(task, device)}, 0)
    candidate_filter.network = network
    return TaskSearch(task, tuner_named(tuner), 0, candidate_filter), candidate_filter


def test_ours_carries_over_to_a_shape_and_knob_values_that_it_never_saw(ours):
    candidates = list(landscape.everything(UNSEEN))
    costs = np.array([landscape.cost(UNSEEN, each) for each in candidates], float)
    found, works = ours.predict(landscape.subject(UNSEEN), candidates), ~np.isnan(costs)
    assert np.corrcoef(found.cost[works], np.log(costs[works]))[0, 1] > 0.8
    assert np.mean((found.failure > 0.5) == ~works) > 0.85
    quality = quality_of(ours, 1, examples(UNSEEN))
    assert quality.precision > quality.cold and quality.near_best_dropped == 0


def test_the_published_network_has_the_paper_s_shape(published):
    shapes = {name: weight.shape for name, weight in published.weights.items()}
    assert shapes["embedding"][1] == 10 and shapes["first_of_slots"] == (6 * 10, 32)
    assert (shapes["middle"], shapes["cost"]) == ((32, 32), (32,))
    assert not any(name.startswith("knob") for name in published.vocabulary.numbers)


def test_algorithm_1_drops_what_has_only_cold_neighbours_and_less_as_epsilon_falls(published):
    about, history = KNOWN[2]
    history, proposals = history[::2], [candidate for candidate, _ in history[1::2]]
    measured = published.predict(about, [candidate for candidate, _ in history]).direction
    wanted = [
        cold_labels(history)[np.argsort(-measured @ each)[:3]].all()
        for each in published.predict(about, proposals).direction
    ]

    def drops(updates):
        return rules.judge(published, about, history, proposals, updates, random.Random(0)).drop

    assert drops(0).tolist() == wanted
    assert drops(0).sum() > drops(14).sum() > drops(500).sum() == 0


def test_further_training_learns_a_new_sketch_and_keeps_the_old(ours):
    newer = [landscape.task(f"n{width}", width, version=2) for width in (2, 4)]
    assert filtered(ours, newer[0])[1].ignorant
    trained = train(FilterMode.ON, examples(*newer), ours)
    assert not filtered(trained.network, newer[0])[1].ignorant
    assert quality_of(trained.network, 2, KNOWN).failures_dropped > 0.9
    with pytest.raises(WrongStateError, match="Tune a model first"):
        train(FilterMode.ON, [], ours)


def test_it_spares_a_tuner_slow_and_failing_trials_and_reports_its_precision(ours):
    def mean_cost(search):
        return np.mean([landscape.cost(UNSEEN, c) or 500 for c in landscape.play(search, 24)])

    search, candidate_filter = filtered(ours)
    assert mean_cost(search) < 0.8 * mean_cost(filtered(None)[0])
    landscape.play(search, 40)
    news = candidate_filter.take_news()
    assert news.dropped == len(candidate_filter.dropped["unseen"]) > 0
    assert news.audited >= news.audited_cold > 0 and not news.stepped_back


def test_it_steps_back_when_it_is_wrong(ours):
    def reversed_cost(task, candidate):
        return 1e4 / (landscape.cost(task, candidate) or 1000)

    tasks = [landscape.task(f"w{n}") for n in range(8)]
    candidate_filter = CandidateFilter(
        {task.workload: landscape.subject(task) for task in tasks}, 0
    )
    candidate_filter.network = ours
    for task in tasks:
        landscape.play(
            TaskSearch(task, tuner_named("random"), 0, candidate_filter), 24, reversed_cost
        )
    assert (
        candidate_filter.stepped_back
        and candidate_filter.dropped["w0"]
        and not candidate_filter.dropped["w7"]
    )


def test_it_says_nothing_of_an_instruction_set_that_it_never_saw(ours):
    arm = replace(landscape.DEVICE, cpu=replace(landscape.DEVICE.cpu, isa="neon"))
    search, candidate_filter = filtered(ours, device=arm)
    assert landscape.play(search, 20) == landscape.play(filtered(None)[0], 20)
    assert candidate_filter.ignorant


@given(size=st.integers(0, 40), count=st.integers(1, 6), seed=st.integers(0, 99))
def test_it_never_starves_a_task(ours, published, size, count, seed):
    about, history = KNOWN[2]
    failing = [candidate for candidate, cost in history if cost is None]
    pool = random.Random(seed).sample(failing, min(size, len(failing)))
    for network in (ours, published):
        candidate_filter = CandidateFilter({about.workload: about}, seed)
        candidate_filter.network = network
        chosen = candidate_filter.select(about.workload, history[:seed], pool, count)
        assert len({c.key for c in chosen if c in pool}) == len(chosen) == min(count, len(pool))


def test_a_file_comes_back_the_same_and_a_wrong_one_is_refused(ours):
    data = ours.to_bytes()
    assert Network.from_bytes(data).to_bytes() == data
    tensors = safetensors.numpy.load(data)
    for wrong, said in (
        ({"middle": tensors["middle"][1:]}, "do not fit"),
        ({"cost": tensors["cost"] * np.float32("nan")}, "not all finite"),
        ({"about": np.frombuffer(b'{"format": 3}', np.uint8)}, "newer trimfleet"),
    ):
        with pytest.raises(BadInputError, match=said):
            Network.from_bytes(safetensors.numpy.save(tensors | wrong))
    for wrong in (b"", data[:-9], b"{}" * 9, safetensors.numpy.save({"w": tensors["cost"]})):
        with pytest.raises(BadInputError, match="filter export"):
            Network.from_bytes(wrong)


def test_the_filter_that_ships_saves_trials_on_workloads_that_it_never_saw():
    recordings = subspaces.read("subspaces")
    held_out = {record.subject.workload for record in records_of(recordings)}
    assert not held_out & {record.subject.workload for record in training_records()}
    shipped = importlib.resources.files("trimfleet.filter") / "pretrained.safetensors"
    off, on = (
        replay(recordings, tuner_named("random"), network, seed=0)
        for network in (None, Network.from_bytes(shipped.read_bytes()))
    )
    assert on["to_near_best_s"] < 0.75 * off["to_near_best_s"]
    assert on["failed"] < off["failed"] / 2

"""The filter on a GPU's products. Costs are made up, since what is tested is what it can see."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from support.gpu_workloads import in_precision, matmul
from support.kernels import CPU
from trimfleet.compiler.spaces import task_of
from trimfleet.compiler.target import Target
from trimfleet.core.device import Device, absent_gpu
from trimfleet.core.gpu.products import ProductBlocks, ProductTraits
from trimfleet.core.knowledge import FilterMode
from trimfleet.core.model import SpaceKind
from trimfleet.core.precision import Precision
from trimfleet.core.subject import subject_of
from trimfleet.filter.candidate_filter import CandidateFilter
from trimfleet.filter.mechanics import mechanics_of
from trimfleet.filter.training import train
from trimfleet.scheduler.filter_training.learner import _shipped

DEVICE = Device("GPU-a", CPU, (0,), 1, "none", absent_gpu("sm_90"))


def example(rows, depth, columns):
    """A task, its subject, and trials on a GPU on which occupancy is all that the model misses."""
    workload = in_precision(matmul(rows, depth, columns), Precision.FLOAT16)
    task = task_of(0, workload, 1, Target.of(CPU, 1, DEVICE.gpu), SpaceKind.OWN)
    chance, history = random.Random(rows + depth), []
    while len(history) < 40:
        start = chance.choice(task.space.starts)
        sketch = task.space.sketch_of(start)
        knobs = {knob.name: chance.choice(knob.values) for knob in sketch.knobs}
        blocks = ProductBlocks(ProductTraits(**sketch.traits), knobs)
        if not blocks.declined:
            history.append((replace(start, knobs=knobs), float(blocks.cycles / blocks.occupancy)))
    return task, subject_of(task, DEVICE, 1), history


def test_candidates_differ_in_conflicts_occupancy_and_spills():
    _, subject, _ = example(256, 256, 256)
    knobs = {"rows": [64, 4, 128], "columns": [64, 8, 128], "split": [1, 8, 1]}
    knobs |= {"thread_rows": [4, 4, 4], "thread_columns": [4, 8, 4], "depth": [32] * 3}
    knobs |= {"stages": [2] * 3, "slices": [1] * 3}
    columns = {name: np.array(values) for name, values in knobs.items()}
    found = mechanics_of(subject, "gpu_tiled", columns)
    assert not found.declined.any()
    assert found.features["bank_conflicts"][0] <= 1 < found.features["bank_conflicts"][1]
    assert found.features["spills"][0] == 0 < found.features["spills"][2]
    assert len(set(found.features["occupancy"][:2])) == 2
    for traits in ({}, {"gpu_tiled": {"height": 1}}):
        assert mechanics_of(replace(subject, traits=traits), "gpu_tiled", columns).features == {}


@pytest.mark.sweep
def test_the_shipped_network_learns_a_gpu_and_then_ranks_its_spaces():
    sizes = [(rows, depth, 512) for rows in (64, 128, 200, 784, 2048) for depth in (256, 768, 3072)]
    examples = [example(*each)[1:] for each in sizes]
    network = train(FilterMode.ON, examples, _shipped()).network
    assert {"bank_conflicts", "occupancy", "spills"} <= set(network.vocabulary.numbers)
    task, subject, history = example(512, 1024, 1024)
    candidates, costs = zip(*history, strict=True)

    def error(of):
        return np.std(of.predict(subject, candidates).cost - np.log(costs))

    assert error(network) < 0.6 * error(_shipped())
    candidate_filter = CandidateFilter({task.workload: subject}, 0)
    candidate_filter.ranker = _shipped()
    assert candidate_filter.belief_in(task) is None
    candidate_filter.ranker = network
    likeliest = candidate_filter.belief_in(task).likeliest
    traits = ProductTraits(**task.space.sketch_of(likeliest).traits)
    assert not ProductBlocks(traits, likeliest.knobs).declined

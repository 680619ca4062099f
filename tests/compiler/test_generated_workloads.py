"""The generated workloads that the shipped network is trained on."""

import itertools

import pytest
from msgspec.structs import replace

from benchmarks import subspaces
from benchmarks.generated import FAMILIES, shape_of, workloads
from support.kernels import CPU, TARGET
from trimfleet.compiler.sketches import BUILT_IN
from trimfleet.compiler.target import Target


def first(count, family, target=TARGET, seed=0):
    return list(itertools.islice(workloads(family, target, seed), count))


def target_of(isa, *extensions):
    return Target.of(replace(CPU, isa=isa), 2, extensions=extensions)


def test_every_built_in_sketch_gets_work():
    newest = target_of("x86-64-v4", "avx512_vnni", "avx512_bf16")
    others = [
        target_of("x86-64-v3", "avx_vnni"),
        target_of("x86-64-v3"),
        target_of("armv8-a", "asimddp"),
        target_of("armv8-a"),
    ]
    tasks = [task for family in FAMILIES for task in first(60, family, newest)]
    tasks += [task for target in others for task in first(15, "int8", target)]
    offered = {sketch.name for task in tasks for sketch in task.space.sketches}
    assert offered == {sketch.name for sketch in BUILT_IN}
    assert all(task.space.starts and not task.space.errors for task in tasks)
    assert any(task.versions > 1 for task in tasks)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_fixes_the_workloads(family):
    assert first(4, family) == first(4, family) != first(4, family, seed=1)


@pytest.mark.sweep
@pytest.mark.parametrize("family", FAMILIES)
def test_no_shape_repeats_or_is_held_out(family):
    held_out = {shape_of(each.task) for each in subspaces.read("subspaces").tasks}
    tasks = first(600, family)
    assert len(set(map(shape_of, tasks)) - held_out) == len(tasks)
    assert all(task.space.starts and not task.space.errors for task in tasks)

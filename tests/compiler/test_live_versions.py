"""A product has a kernel for each part of its range, and all read one copy of the weights."""

import itertools

import numpy as np
import pytest

from support import models
from support.kernels import TARGET
from support.live_models import assert_right_at_many_sizes, build_ranged, ranges_of
from trimfleet.compiler.build import packings_of
from trimfleet.compiler.check.samples import Origin
from trimfleet.compiler.spaces import space_of
from trimfleet.core.model import SpaceKind
from trimfleet.core.space import Candidate

CONV = "m (float[n,32,h,w] x) => (float[n,64,h,w] y) { y = Conv <pads=[1,1,1,1]> (x, k) }"
ENDS = {"n": (1, 4), "h": (6, 40), "w": (6, 40)}


@pytest.fixture(scope="module")
def conv(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("conv"), models.model(CONV, k=(64, 32, 3, 3))
    lowered, built = build_ranged(model, ranges_of(model, ENDS), folder)
    versions = [each for each in lowered.workloads.values() if each.kind == "conv"]
    tasks = lowered.analysis(TARGET, SpaceKind.OWN).tasks
    assert [each.versions for each in tasks] == [3 if each.kind == "conv" else 1 for each in tasks]
    return folder, model, built, versions


def versions_run(built, n, h, w):
    calls = built._timed([np.zeros((n, 32, h, w), np.float32)])
    return tuple(name for name, _ in calls if name.startswith("conv"))


def test_one_version_runs_at_each_size_and_is_right(conv):
    folder, model, built, versions = conv
    at_own_sizes = [versions_run(built, *each.sizes) for each in versions]
    assert len(set(at_own_sizes)) == 3 and set(map(len, at_own_sizes)) == {1}
    assert_right_at_many_sizes(built, model, ranges_of(model, ENDS), folder, 1e-4, most=12)


def test_the_check_has_neighbouring_sizes_around_each_change_of_version(conv):
    folder, _, built, _ = conv
    checked = [tuple(each.sizes.values()) for each in Origin.read(folder / "lowered").sizes]
    pairs = itertools.combinations(checked, 2)
    near = (pair for pair in pairs if np.abs(np.subtract(*pair)).max() == 1)
    changes = {frozenset(versions_run(built, *sizes) for sizes in pair) for pair in near}
    assert len([change for change in changes if len(change) == 2]) == 2


@pytest.mark.parametrize(("excluded", "left"), [((), "winograd"), (("winograd",), "tiled")])
def test_every_candidate_of_every_version_packs_the_weights_alike(conv, excluded, left):
    packings = set()
    for workload in conv[-1]:
        space = space_of(workload, TARGET).without(excluded)
        (sketch,), first = space.sketches, space.starts[0].knobs
        assert sketch.name == left
        for knob in sketch.knobs:
            for value in knob.values:
                knobs = first | {knob.name: value}
                candidate = Candidate(workload.digest, sketch.name, sketch.version, knobs)
                packings.add(packings_of(workload, candidate, TARGET)[1])
    assert len(packings) == 1

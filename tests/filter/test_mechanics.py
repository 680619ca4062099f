"""The scheduler's model of the sketches, held against the sketches themselves."""

import itertools
import random

import pytest
from msgspec.structs import replace

from benchmarks import generated
from trimfleet.compiler.build import resolve
from trimfleet.compiler.kernel.base import InvalidCandidateError
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Workload
from trimfleet.core.device import Cpu, Device
from trimfleet.core.subject import subject_of
from trimfleet.filter.features import Encoder, Vocabulary
from trimfleet.filter.mechanics import mechanics_of

pytestmark = pytest.mark.sweep


def is_declined(task, candidate, target):
    workload = Workload.decode(task.definition)
    sketch, target, knobs = resolve(workload, candidate, target)
    try:
        sketch.function(workload, target, knobs)
    except InvalidCandidateError:
        return True
    return False


@pytest.mark.parametrize("family", generated.FAMILIES)
@pytest.mark.parametrize("isa", ["x86-64-v3", "x86-64-v4"])
def test_it_knows_which_candidates_a_sketch_declines(family, isa):
    cpu, chance, verdicts = Cpu("any", isa, 2**15, 2**20, 2**25), random.Random(0), set()
    target = Target.of(cpu, 2, None, ["avx512_bf16"] * (isa == "x86-64-v4"))
    for task in itertools.islice(generated.workloads(family, target, 1), 12):
        subject = subject_of(task, Device("cpu0", cpu, (0, 1), 2, "none"), 2)
        for start in subject.starts * 3:
            knobs = task.space.sketch_of(start).knobs
            candidate = replace(start, knobs={k.name: chance.choice(k.values) for k in knobs})
            thought = Encoder(Vocabulary()).encode(subject, [candidate]).declined[0]
            verdicts.add(declined := is_declined(task, candidate, target))
            # Winograd's limit on the stack is taken a little early.
            assert thought == declined or (thought and start.sketch == "winograd"), candidate
            assert mechanics_of(replace(subject, traits={}), start.sketch, {}).features == {}
    assert verdicts == {True, False}

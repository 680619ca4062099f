"""For random shapes, layouts and knobs, every sketch equals the reference implementation."""

import dataclasses

import msgspec
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support.kernels import TARGET, run_kernel
from support.workloads import (
    CPU_FAMILIES,
    dense_windows,
    matmuls,
    near_a_start,
    settings_of,
)
from trimfleet.compiler import pointwise
from trimfleet.compiler import workload as w
from trimfleet.compiler.check.reference import POISON, reference
from trimfleet.compiler.kernel import typed_math, vector_math
from trimfleet.compiler.kernel.base import InvalidCandidateError
from trimfleet.compiler.kernel.stealing import STEAL
from trimfleet.compiler.spaces import space_of


@pytest.mark.parametrize("family", CPU_FAMILIES)
@settings(max_examples=40)
@given(data=st.data())
def test_any_candidate_is_right(family, data):
    workload = data.draw(CPU_FAMILIES[family])
    # Other instruction sets' tiles, compiled for this one.
    lanes, registers = data.draw(st.sampled_from([(8, 16), (16, 32), (4, 32)]))
    target = dataclasses.replace(TARGET, lanes=lanes, registers=registers)
    space = space_of(workload, target)
    drawn = data.draw(settings_of(workload, data.draw(st.sampled_from(space.sketches))))
    candidate = data.draw(st.sampled_from([drawn, drawn, drawn, space.starts[0], space.fallback]))
    expected = reference(workload)
    try:
        got = run_kernel(workload, candidate, expected.inputs, target)
    except InvalidCandidateError:
        assert candidate is drawn, "a first start or the fallback was declined"
        assume(False)
    assert expected.mismatch(got) == ""


@pytest.mark.sweep
@settings(max_examples=40)
@given(workload=dense_windows(), data=st.data())
def test_any_winograd_candidate_is_right(workload, data):
    lanes, registers = data.draw(st.sampled_from([(8, 16), (16, 32), (4, 32)]))
    target = dataclasses.replace(TARGET, lanes=lanes, registers=registers)
    space, expected = space_of(workload, target), reference(workload)
    candidate = data.draw(near_a_start(space, "winograd"))
    try:
        got = run_kernel(workload, candidate, expected.inputs, target)
    except InvalidCandidateError:
        assert candidate not in space.starts
        assume(False)
    assert expected.mismatch(got) == ""


def test_threads_that_help_each_other_leave_nothing_out():
    args = (w.Arg.dense((301, 64)), w.Arg.dense((64, 96), constant=True))
    workload = w.Workload(w.Matmul(), args, (w.Step("core"),), w.Arg.dense((301, 96)))
    start, expected = space_of(workload, TARGET).starts[0], reference(workload)
    stealing = msgspec.structs.replace(start, knobs=start.knobs | {"shares": STEAL, "block": 1})
    for threads in (2, 3, 5):  # More than there are cores, so that some run late or alone.
        target = dataclasses.replace(TARGET, threads=threads)
        got = run_kernel(workload, stealing, expected.inputs, target, repeats=300)
        assert expected.mismatch(got) == ""


def test_every_fusable_operator_has_vector_code():
    assert vector_math.OPS.keys() == pointwise.OPS.keys()
    assert typed_math.OPS.keys() == {*pointwise.TYPED_OPS, *pointwise.INTEGER_OPS}


@given(workload=matmuls())
@settings(max_examples=20)
def test_the_check_rejects_one_wrong_or_unwritten_element(workload):
    expected = reference(workload)
    assert expected.mismatch(expected.expected) == ""
    for value, said in (
        (expected.expected[-1] + 0.01, "should be"),
        (POISON, "never"),
        (np.nan, "nan"),
    ):
        got = expected.expected.copy()
        got[-1] = value
        assert said in expected.mismatch(got)

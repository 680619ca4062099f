"""Every sketch on other CPUs: each compiles for all of them, and NEON builds run under qemu."""

import msgspec
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support.kernels import CPU
from support.narrow_workloads import NARROW_FAMILIES
from support.neon import run_under_qemu
from support.workloads import FAMILIES, dense_windows, near_a_start
from trimfleet.compiler.build import build_kernel, packings_of
from trimfleet.compiler.check.reference import reference
from trimfleet.compiler.kernel.base import InvalidCandidateError
from trimfleet.compiler.sketches import BUILT_IN
from trimfleet.compiler.spaces import space_of
from trimfleet.compiler.target import Target
from trimfleet.core.precision import Precision
from trimfleet.core.system.host import INSTRUCTION_SETS

SERVED_BY = {
    "tiled": st.one_of(FAMILIES["conv"], FAMILIES["matmul"]),
    "winograd": dense_windows(),
    "sliding": st.one_of(FAMILIES["depthwise"], FAMILIES["pool"]),
    "folding": FAMILIES["fold"],
    "streaming": FAMILIES["concat"],
    "attention": NARROW_FAMILIES["attention"],
    "ranging": NARROW_FAMILIES["extremes"],
}
# Those of the narrow microkernels have tests of their own.
SKETCHES = [sketch.name for sketch in BUILT_IN if sketch.precision is Precision.FLOAT32]


def build_any(data, sketch, isa, path):
    workload, target = (
        data.draw(SERVED_BY[sketch]),
        Target.of(msgspec.structs.replace(CPU, isa=isa), 2),
    )
    candidate = data.draw(near_a_start(space_of(workload, target), sketch))
    assume(candidate)
    try:
        build_kernel(workload, candidate, target, path)
    except InvalidCandidateError:
        assume(False)
    return workload, packings_of(workload, candidate, target)


@pytest.mark.parametrize(
    "isa", [isa for isa in INSTRUCTION_SETS if isa not in (CPU.isa, "armv8-a")]
)
@pytest.mark.parametrize("sketch", SKETCHES)
@settings(max_examples=3)
@given(data=st.data())
def test_any_candidate_compiles(sketch, isa, data, tmp_path_factory):
    build_any(data, sketch, isa, path := tmp_path_factory.mktemp("isa") / "kernel.o")
    assert int.from_bytes(path.read_bytes()[18:20], "little") == 62, "an ELF file for x86-64"


@pytest.mark.parametrize("sketch", SKETCHES)
@settings(max_examples=8)
@given(data=st.data())
def test_any_neon_candidate_is_right_under_qemu(sketch, data, tmp_path_factory):
    kernel = tmp_path_factory.mktemp("neon") / "kernel.o"
    workload, packings = build_any(data, sketch, "armv8-a", kernel)
    expected = reference(workload)
    assert expected.mismatch(run_under_qemu(workload, kernel, packings, expected.inputs)) == ""

"""Every microkernel's packing and epilogue on any host, and its instruction where that can run."""

import msgspec
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support.kernels import CPU, TARGET, run_kernel
from support.narrow_workloads import BFLOAT16_PRODUCTS, INT8_PRODUCTS, NARROW_FAMILIES, everywhere
from support.neon import run_under_qemu
from support.workloads import near_a_start
from trimfleet.compiler import sketches
from trimfleet.compiler import workload as w
from trimfleet.compiler.build import build_kernel, code_of, packings_of
from trimfleet.compiler.check.reference import reference
from trimfleet.compiler.cpu import microkernels
from trimfleet.compiler.cpu.tiled import Tiled
from trimfleet.compiler.kernel.base import InvalidCandidateError
from trimfleet.compiler.spaces import space_of
from trimfleet.compiler.target import Target
from trimfleet.core.precision import Precision
from trimfleet.core.system.host import INSTRUCTION_SETS, cpu_flags

NARROW = {each.name: each for each in microkernels.MICROKERNELS if each is not microkernels.FMA}
PRODUCTS = {Precision.INT8: INT8_PRODUCTS, Precision.BFLOAT16: BFLOAT16_PRODUCTS}


def target_for(isa, flags=()):
    return Target.of(msgspec.structs.replace(CPU, isa=isa), 2, extensions=flags)


@pytest.fixture
def offer():
    """Has every target offer one microkernel's sketch."""

    def offered(microkernel):
        sketch = Tiled(microkernel)
        sketch.name, sketch.suits = "offered", lambda target: True
        sketches.SKETCHES.append(sketch)
        return sketch.name

    before = list(sketches.SKETCHES)
    yield offered
    sketches.SKETCHES[:] = before


def assert_right(data, workload, target, sketch=None):
    space, expected = space_of(workload, target), reference(workload)
    assert not space.errors
    candidate = data.draw(near_a_start(space, sketch))
    if sketch is None and data.draw(st.integers(0, 4)) == 0:
        candidate = space.fallback
    try:
        got = run_kernel(workload, candidate, expected.inputs, target)
    except InvalidCandidateError:
        assert candidate not in (space.starts[0], space.fallback)
        assume(False)
    assert expected.mismatch(got) == ""


def right_with(microkernel, target, offer, examples):
    sketch = offer(microkernel)

    @settings(max_examples=examples)
    @given(data=st.data(), workload=PRODUCTS[microkernel.precision])
    def any_candidate_is_right(data, workload):
        workload = msgspec.structs.replace(workload, seven_bit=microkernel.seven_bit)
        assert_right(data, workload, target, sketch)

    any_candidate_is_right()


@pytest.mark.parametrize("name", NARROW)
def test_the_portable_twin_is_right(name, offer):
    right_with(NARROW[name].portable(), TARGET, offer, 12)


@pytest.mark.sweep
@pytest.mark.parametrize("name", NARROW)
def test_the_instruction_is_right_at_each_level_that_this_cpu_has(name, offer):
    """The twin stands in where there is none."""
    microkernel, flags = NARROW[name], cpu_flags()
    levels = [isa for isa in microkernel.levels if INSTRUCTION_SETS[isa].flags <= flags]
    if not (levels and flags.issuperset(microkernel.flags)):
        microkernel, levels = microkernel.portable(), [CPU.isa]
    for isa in levels:
        right_with(microkernel, target_for(isa, microkernel.flags), offer, 40 // len(levels))


@pytest.mark.parametrize("family", NARROW_FAMILIES)
@settings(max_examples=15)
@given(data=st.data())
def test_any_candidate_is_right(family, data):
    assert_right(data, data.draw(NARROW_FAMILIES[family]), TARGET)


@pytest.mark.parametrize("flags", [("asimddp",), ()])
@settings(max_examples=8)
@given(data=st.data(), workload=INT8_PRODUCTS)
def test_arm_is_right_under_qemu(flags, data, workload, tmp_path_factory):
    target, kernel = target_for("armv8-a", flags), tmp_path_factory.mktemp("arm") / "kernel.o"
    candidate = data.draw(near_a_start(space_of(workload, target)))
    assert candidate.sketch == ("tiled_sdot" if flags else "tiled_int32")
    try:
        build_kernel(workload, candidate, target, kernel)
    except InvalidCandidateError:
        assume(False)
    expected, packings = reference(workload), packings_of(workload, candidate, target)
    assert expected.mismatch(run_under_qemu(workload, kernel, packings, expected.inputs)) == ""


def matmul(*dtypes, **flags):
    left, right, out = dtypes or ["float32"] * 3
    args = w.Arg.dense((24, 64), dtype=left), w.Arg.dense((64, 64), constant=True, dtype=right)
    steps = (w.Step("core"),)
    return w.Workload(w.Matmul(), args, steps, w.Arg.dense((24, 64), dtype=out), **flags)


@pytest.mark.parametrize(
    ("isa", "flags", "sketch", "instruction"),
    [
        ("x86-64-v4", ["avx512_vnni", "avx_vnni"], "tiled_avx512_vnni", "vpdpbusd\t%zmm"),
        ("x86-64-v4", [], "tiled_pmaddwd", "vpmaddwd"),
        ("x86-64-v3", ["avx_vnni"], "tiled_avx_vnni", "{vex}\tvpdpbusd"),
        ("x86-64-v3", [], "tiled_pmaddwd", "vpmaddwd"),
        ("x86-64", [], "tiled_pmaddwd", "pmaddwd"),
        ("x86-64-v4", [], "tiled_pmaddubsw", "vpmaddubsw\t%zmm"),
        ("x86-64-v3", [], "tiled_pmaddubsw", "vpmaddubsw"),
        ("armv8-a", ["asimddp"], "tiled_sdot", "sdot"),
        ("x86-64-v4", ["avx512_bf16"], "tiled_avx512_bf16", "vdpbf16ps"),
    ],
)
def test_a_cpu_starts_with_its_best_instruction(isa, flags, sketch, instruction):
    target = target_for(isa, flags)
    workload = matmul(bfloat16=True) if "bf16" in sketch else matmul("uint8", "int8", "int32")
    workload = msgspec.structs.replace(workload, seven_bit=sketch == "tiled_pmaddubsw")
    start = space_of(workload, target).starts[0]
    code = code_of(workload, start, target).machine
    assert start.sketch == sketch
    assert instruction in code
    assert "dpbf16ps@" not in code, "the wrapper is inlined"
    assert flags or "vpdp" not in code


def test_bfloat16_competes_with_float32_and_only_where_it_is_allowed():
    target = target_for("x86-64-v4", ["avx512_bf16"])
    allowed, plain = (space_of(matmul(bfloat16=flag), target) for flag in (True, False))
    assert {each.name for each in allowed.sketches} == {"tiled", "tiled_avx512_bf16"}
    assert {each.name for each in plain.sketches} == {"tiled"}


def test_bfloat16_rounds_to_the_nearest_even(offer):
    workload, sketch = matmul(bfloat16=True), offer(microkernels.AVX512_BF16.portable())
    start = next(each for each in space_of(workload, TARGET).starts if each.sketch == sketch)
    x, step = np.zeros((24, 64), np.float32), 2.0**-7
    x[0, :4] = 1 + step / 2, 1 + 3 * step / 2, -1 - 0.6 * step, 1 + 0.4 * step
    x[1, 0] = np.uint32(0x7FFFFFFF).view(np.float32)  # Rounding would carry this NaN into a zero.
    got = run_kernel(workload, start, [x.ravel(), np.eye(64, dtype=np.float32).ravel()])
    assert got[:4].tolist() == [1, 1 + 2 * step, -1 - step, 1]
    assert np.isnan(got[64])


def test_the_check_sees_one_step_and_one_wrong_product():
    bare, shape = matmul("uint8", "int8", "uint8"), (24, 64)
    ops = [("core",), ("to_float32", (0,)), ("arg", (2,)), ("multiply", (1, 2))]
    ops += [("arg", (3,)), ("add", (3, 4)), ("saturate", (5,))]
    args = (*bare.args, everywhere(shape, along=1), everywhere(shape))
    workload = w.Workload(w.Matmul(), args, tuple(w.Step(*op) for op in ops), bare.out)
    expected = reference(workload)
    assert np.isin(expected.expected, (0, 255)).mean() < 0.25
    assert (expected.allowed > 0).mean() < 0.01
    assert "should be" in expected.mismatch(expected.expected ^ (np.arange(24 * 64) == 7))
    inputs = [x.copy() for x in expected.inputs]
    inputs[1][:64] //= 2
    start = space_of(workload, TARGET).starts[0]
    assert "should be" in expected.mismatch(run_kernel(workload, start, inputs))


def test_a_long_epilogue_takes_no_registers_from_the_tile():
    shape, steps = (197, 3072), [w.Step("core"), w.Step("to_float32", (0,))]
    args = [w.Arg.dense((197, 768), dtype="uint8")]
    args.append(w.Arg.dense((768, 3072), constant=True, dtype="int8"))
    args.append(everywhere(shape, "uint8"))
    rescaled = ("multiply", "add", "saturate")
    for op in (*rescaled, "to_float32", "subtract", "multiply", "add", "gelu", *rescaled):
        inputs = [len(steps) - 1]
        if op in ("add", "subtract", "multiply"):
            inputs.append(len(steps))
            steps.append(w.Step("arg", (len(args),)))
            args.append(everywhere(shape, along=1 if len(args) in (3, 7) else None))
        steps.append(w.Step(op, tuple(inputs)))
    out = w.Arg.dense(shape, dtype="uint8")
    workload = w.Workload(w.Matmul(zero_point=True), tuple(args), tuple(steps), out)
    target = target_for("x86-64-v4", ["avx512_vnni"])
    start = space_of(workload, target).starts[0]
    start = msgspec.structs.replace(start, knobs=start.knobs | {"rows": 9, "vectors": 3})
    gaps = code_of(workload, start, target).machine.split("vpdpbusd")
    spills = sum(gap.count("(%rsp)") for gap in gaps if gap.count("\n") < 8)
    assert spills < 0.05 * len(gaps)

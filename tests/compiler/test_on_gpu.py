"""The CUDA source, TVM's CUDA runtime and ours: on the stand-in driver, and on a real GPU."""

import msgspec
import numpy as np
import pytest
import tvm
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support import gpu_kernels, gpu_runs, gpus, models, on_gpu
from support.cases import CASES
from support.gpu_workloads import (
    GPU_FAMILIES,
    TENSOR_PRECISIONS,
    attention,
    convolution,
    in_precision,
    matmul,
    narrowed,
)
from support.kernels import CPU
from support.workloads import FAMILIES, near_a_start
from trimfleet.compiler import pointwise
from trimfleet.compiler import workload as w
from trimfleet.compiler.check.reference import reference
from trimfleet.compiler.gpu import scalar_math
from trimfleet.compiler.kernel.base import InvalidCandidateError
from trimfleet.compiler.spaces import space_of
from trimfleet.compiler.target import Target
from trimfleet.core.device import Gpu, absent_gpu
from trimfleet.core.model import SpaceKind
from trimfleet.core.precision import Precision

PRECISIONS = (Precision.FLOAT32, *TENSOR_PRECISIONS)
H100 = Target.of(CPU, 1, absent_gpu("sm_90"))
# With few multiprocessors, small workloads get the large tiles that real ones get on a real GPU.
TARGET = Target.of(CPU, 1, Gpu("small", "sm_90", 2))


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    with gpus.stand_in_process(tmp_path_factory.mktemp("driver")) as call:
        yield call


@pytest.fixture(scope="module", params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def there(request):
    if request.param == "stand-in":
        yield request.getfixturevalue("stand_in")
        return
    gpus.require_gpu()
    with gpus.process_with({}) as call:
        yield call


def assert_right(there, workload, candidate):
    assume(candidate)
    try:
        assert there(gpu_kernels.mismatch, workload, candidate, TARGET) == ""
    except InvalidCandidateError:
        assume(False)
    except tvm.error.InternalError:  # A failed trial, which MetaSchedule's spaces do have.
        assume(not candidate.sketch.startswith("metaschedule"))
        raise


def check_a_draw(there, data, family, precision):
    workload = data.draw(narrowed(GPU_FAMILIES[family], precision))
    target = data.draw(st.sampled_from([TARGET, H100]))
    space = space_of(workload, target)
    assert not space.errors
    candidate = data.draw(st.one_of(near_a_start(space), st.just(space.fallback)))
    try:
        assert there(gpu_kernels.mismatch, workload, candidate, target) == ""
    except InvalidCandidateError:
        assert candidate not in (space.fallback, *space.starts)
        assume(False)


@pytest.mark.parametrize("family", GPU_FAMILIES)
@settings(max_examples=6)
@given(data=st.data())
def test_any_candidate_is_right(there, family, data):
    check_a_draw(there, data, family, data.draw(st.sampled_from(PRECISIONS)))


@pytest.mark.sweep
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["conv", "matmul", "attention"])
@settings(max_examples=10)
@given(data=st.data())
def test_any_product_is_right_in_every_precision(there, family, precision, data):
    check_a_draw(there, data, family, precision)


def start_with(workload, target=TARGET, **knobs):
    start = space_of(workload, target).starts[0]
    return msgspec.structs.replace(start, knobs=start.knobs | knobs)


def large_tile(precision):
    """128 by 128, in more than 48 KiB, with ragged edges and split-K across blocks."""
    workload = in_precision(convolution(40, 136, 12), precision)
    own = {"thread_rows": 8, "thread_columns": 8, "split": 1}
    if precision is not Precision.FLOAT32:
        own = {"warp_rows": 4, "warp_columns": 2, "split": 1}
    return workload, start_with(
        workload, rows=128, columns=128, depth=32, stages=3, slices=2, **own
    )


@pytest.mark.parametrize("precision", PRECISIONS)
def test_split_k_gives_the_same_bits_whichever_block_comes_last(there, precision):
    assert there(gpu_kernels.mismatch, *large_tile(precision), TARGET, runs=3) == ""


@pytest.mark.parametrize(
    "edit",
    [
        ("trimfleet::wait_for_copies<1>();", "trimfleet::wait_for_copies<2>();"),
        (
            "trimfleet::wait_for_copies<1>();\n    __syncthreads();",
            "trimfleet::wait_for_copies<1>();",
        ),
        ("{%8, %9}", "{%9, %8}"),
        ("blocks - 1) == blocks - 1", "blocks) == blocks - 1"),
    ],
    ids=["a copy is not waited for", "no barrier", "operands in disorder", "a count stays"],
)
def test_the_stand_in_catches(stand_in, edit):
    assert "wrong" in stand_in(
        gpu_kernels.mismatch, *large_tile(Precision.FLOAT16), TARGET, edit=edit
    )


@pytest.mark.parametrize("workload", [convolution(32, 32, 9), attention(2, 20, 40, 32)])
def test_sm_75_multiplies_float16_without_asynchronous_copies(stand_in, workload):
    workload, t4 = in_precision(workload, Precision.FLOAT16), Target.of(CPU, 1, absent_gpu("sm_75"))
    assert stand_in(gpu_kernels.mismatch, workload, start_with(workload, t4), t4) == ""


def test_tf32_rounds_its_operands_to_the_nearest(there):
    """Tensor cores alone would cut both down to 1."""
    workload = in_precision(matmul(16, 8, 16), Precision.TF32)
    inputs = [np.full(128, 1 + 0.9 * 2**-10, np.float32)] * 2
    got = there(gpu_kernels.output, workload, start_with(workload), inputs, TARGET)
    np.testing.assert_allclose(got, 8 * (1 + 2**-10) ** 2, rtol=1e-6)


@pytest.mark.parametrize(
    ("precision", "clears_nan"), [(Precision.FLOAT32, False), (Precision.BFLOAT16, True)]
)
def test_attention_takes_keys_that_are_masked_tile_by_tile(there, precision, clears_nan):
    workload = in_precision(attention(2, 4, 48, 16, clears_nan=clears_nan), precision, [0] * 5)
    q, k, v, mask = inputs = reference(workload).inputs
    q[:], mask[:] = 0, 0
    rows = mask.reshape(4, 48)
    rows[0, :32] = rows[1, 16:] = rows[2] = -np.inf
    rows[3] = np.finfo(np.float32).min
    got = there(
        gpu_kernels.output, workload, start_with(workload, keys=16, warps=1), inputs, TARGET
    )
    values = workload.args[2].view(v)
    nothing = np.full((2, 16), 0 if clears_nan else np.nan)
    want = [values[:, 32:].mean(1), values[:, :16].mean(1), nothing, values.mean(1)]
    np.testing.assert_allclose(workload.out.view(got), np.stack(want, 1), atol=1e-6)


def test_every_fusable_operator_is_right(there):
    assert scalar_math.OPS.keys() == pointwise.OPS.keys()
    vector, binary = w.Arg.dense((512,)), ("add", "subtract", "multiply", "divide", "prelu")
    steps = [w.Step("arg", (0,)), w.Step("arg", (1,)), w.Step("abs", (0,))]
    for op in pointwise.OPS:
        two = op in (*binary, "maximum", "minimum")
        inputs = (0, 1) if two else (2,) if op in ("sqrt", "log", "log1p") else (0,)
        steps += [w.Step(op, inputs), w.Step("add", (len(steps) - 1, len(steps)))]
    workload = w.Workload(w.Map(), (vector, vector), tuple(steps), vector)
    assert there(gpu_kernels.mismatch, workload, start_with(workload), TARGET) == ""


@given(data=st.data())
@settings(max_examples=4)
def test_a_candidate_of_metaschedule_is_right(there, data):
    workload = data.draw(st.one_of(FAMILIES["matmul"], FAMILIES["fold"]))
    space = space_of(workload, TARGET, SpaceKind.METASCHEDULE)
    assert_right(there, workload, data.draw(near_a_start(space)))


@pytest.mark.parametrize("name", CASES)
def test_model_matches_onnx_runtime(there, name, tmp_path):
    replays_a_graph = there(on_gpu.check_case, name, tmp_path)
    if name in ("residual block", "attention", "a branch"):
        assert replays_a_graph == (name != "a branch")


def test_tensor_cores_are_for_float16_models_and_for_those_who_ask(there, tmp_path_factory):
    def sketches(dtype, **options):
        folder, name = tmp_path_factory.mktemp("m"), {np.float16: "float16", np.float32: "float"}
        text = f"g ({name[dtype]}[20,64] x) => ({name[dtype]}[20,32] y) {{ y = MatMul(x, w) }}"
        weights = np.random.default_rng(0).normal(0, 0.1, (64, 32)).astype(dtype)
        path = models.save(folder / "m.onnx", text, w=weights)
        return there(on_gpu.check_tensor_cores, path, folder, **options)

    assert sketches(np.float16) == ["gpu_tensor"]
    assert sketches(np.float32, precision=Precision.FLOAT16) == ["gpu_tensor"]
    assert sketches(np.float32) == ["gpu_tiled"]


def test_a_call_is_one_graph_launch_with_no_allocation_and_its_results_last(there, tmp_path):
    there(gpu_runs.check_model, tmp_path)


def test_outputs_whose_sizes_depend_on_the_data_last_too(there, tmp_path):
    there(gpu_runs.check_model_without_a_graph, tmp_path)


def test_kernels_are_timed_in_graphs_with_rotating_weights_and_must_repeat(there, tmp_path):
    there(gpu_runs.check_timing, tmp_path)


def test_a_failure_to_start_has_the_drivers_words_and_a_way_out(tmp_path):
    with gpus.process_with(gpus.stand_in_host(tmp_path)) as call:
        for code, *words in [
            (35, "cudaErrorInsufficientDriver: CUDA driver version is insufficient", "driver 580"),
            (100, "cudaErrorNoDevice", "CUDA_VISIBLE_DEVICES"),
            (802, "cudaErrorSystemNotReady", "fabricmanager"),
            (999, "cudaErrorUnknown", "/dev/nvidia-uvm"),
            (801, "cudaErrorNotSupported", "dmesg"),
        ]:
            said = call(gpu_runs.start_failure, tmp_path, code)
            assert all(each in said for each in words), said

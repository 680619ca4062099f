"""The CUDA source, TVM's CUDA runtime and ours: on the stand-in driver, and on a real GPU."""

import msgspec
import numpy as np
import pytest
import tvm
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support import gpu_runs, gpus, models, on_gpu
from support.cases import CASES
from support.kernels import CPU
from support.workloads import FAMILIES, near_a_start
from trimfleet.compiler.kernel.base import InvalidCandidateError
from trimfleet.compiler.spaces import space_of
from trimfleet.compiler.target import Target
from trimfleet.core.device import Gpu
from trimfleet.core.model import SpaceKind
from trimfleet.core.precision import Precision

TARGET = Target.of(CPU, 1, Gpu("small", "sm_90", 2))


@pytest.fixture(scope="module", params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def there(request, tmp_path_factory):
    environment = {}
    if request.param == "real":
        gpus.require_gpu()
    else:
        environment = gpus.stand_in_host(tmp_path_factory.mktemp("driver")) | {"SKIP_NVRTC": "1"}
    with gpus.process_with(environment) as call:
        yield call


def assert_right(there, workload, candidate):
    assume(candidate)
    try:
        assert there(on_gpu.mismatch, workload, candidate, TARGET) == ""
    except InvalidCandidateError:
        assume(False)
    except tvm.error.InternalError:  # A failed trial, which MetaSchedule's spaces do have.
        assume(not candidate.sketch.startswith("metaschedule"))
        raise


@pytest.mark.parametrize("family", ["conv", "matmul"])
@settings(max_examples=10)
@given(data=st.data())
def test_any_tensor_core_candidate_is_right(there, family, data):
    workload = msgspec.structs.replace(data.draw(FAMILIES[family]), reduced=True)
    assert_right(there, workload, data.draw(near_a_start(space_of(workload, TARGET), "gpu_tensor")))


@pytest.mark.parametrize("family", FAMILIES)
@given(data=st.data())
@settings(max_examples=6)
def test_any_other_candidate_is_right(there, family, data):
    workload = data.draw(FAMILIES[family])
    assert_right(there, workload, data.draw(near_a_start(space_of(workload, TARGET))))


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

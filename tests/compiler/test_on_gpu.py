"""The CUDA source, TVM's CUDA runtime and ours: on the stand-in driver, and on a real GPU."""

import msgspec
import numpy as np
import pytest
import tvm
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support import gpus, models, on_gpu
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


def test_the_runtime_borrows_dlpack_tensors_and_replays_a_graph(there, tmp_path):
    # The first and the last kernel are launched directly, and the one copy is the output's.
    assert there(on_gpu.check_runtime, tmp_path) in (None, [2, 1, 1])

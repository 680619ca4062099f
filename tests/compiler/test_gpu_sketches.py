"""The GPU sketches without a GPU: their numbers as OpenCL, and their binaries from NVRTC."""

import json

import msgspec
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support import models
from support.kernels import CPU, link_model
from support.opencl import run_as_opencl
from support.workloads import FAMILIES, near_a_start
from trimfleet.compiler import pointwise
from trimfleet.compiler import workload as w
from trimfleet.compiler.build import RESOURCES, build_kernel, member_of
from trimfleet.compiler.check.reference import reference
from trimfleet.compiler.gpu import GPU_SKETCHES, nvrtc, packaging, scalar_math
from trimfleet.compiler.kernel.base import InvalidCandidateError
from trimfleet.compiler.spaces import space_of
from trimfleet.compiler.target import Target
from trimfleet.core.device import Gpu, absent_gpu
from trimfleet.core.precision import Precision
from trimfleet.core.space import Candidate

H100 = Target.of(CPU, 1, absent_gpu("sm_90"))
# With few multiprocessors, small workloads get the large tiles that real ones get on a real GPU.
SMALL = Target.of(CPU, 1, Gpu("small", "sm_90", 1))


def matmul(rows, depth, columns):
    args = (w.Arg.dense((rows, depth)), w.Arg.dense((depth, columns), constant=True))
    return w.Workload(w.Matmul(), args, (w.Step("core"),), w.Arg.dense((rows, columns)))


def tiled(workload, **knobs):
    usual = {"rows": 32, "columns": 32, "depth": 16, "thread_rows": 4, "thread_columns": 4}
    return Candidate(workload.digest, "gpu_tiled", 1, usual | {"split": 1, "double": 1} | knobs)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=12)
@given(data=st.data())
def test_any_candidate_is_right_as_opencl(family, data):
    workload, target = data.draw(FAMILIES[family]), data.draw(st.sampled_from([SMALL, H100]))
    space = space_of(workload, target)
    candidate = data.draw(st.one_of(near_a_start(space), st.just(space.fallback)))
    expected = reference(workload)
    try:
        got = run_as_opencl(workload, candidate, expected.inputs, target)
    except InvalidCandidateError:
        assert candidate not in (space.fallback, *space.starts)
        assume(False)
    assert expected.mismatch(got) == ""


@pytest.mark.parametrize(("double", "split"), [(0, 1), (1, 4)])
def test_the_opencl_check_catches_a_missing_barrier(double, split):
    workload = matmul(64, 64, 64)
    expected, candidate = reference(workload), tiled(workload, double=double, split=split)
    args = (workload, candidate, expected.inputs, H100)
    assert expected.mismatch(run_as_opencl(*args)) == ""
    unfenced = run_as_opencl(*args, lambda source: source.replace("barrier(CLK_LOCAL", "//"))
    assert "wrong" in expected.mismatch(unfenced)


def test_every_fusable_operator_is_right_on_a_gpu():
    assert scalar_math.OPS.keys() == pointwise.OPS.keys()
    vector, binary = w.Arg.dense((512,)), ("add", "subtract", "multiply", "divide", "prelu")
    steps = [w.Step("arg", (0,)), w.Step("arg", (1,)), w.Step("abs", (0,))]
    for op in pointwise.OPS:
        two = op in (*binary, "maximum", "minimum")
        inputs = (0, 1) if two else (2,) if op in ("sqrt", "log", "log1p") else (0,)
        steps += [w.Step(op, inputs), w.Step("add", (len(steps) - 1, len(steps)))]
    workload = w.Workload(w.Map(), (vector, vector), tuple(steps), vector)
    expected, start = reference(workload), space_of(workload, H100).starts[0]
    assert expected.mismatch(run_as_opencl(workload, start, expected.inputs, H100)) == ""


def architectures_in(tree):
    """Of each binary: a cubin is an ELF file for machine 190, with its architecture in a flag."""
    cubins = [
        packaging.split_cuda(m.data)[1] for m in packaging.cuda_modules(packaging.decode(tree))
    ]
    assert all(c[:4] == b"\x7fELF" and c[18] == 190 for c in cubins)
    return [f"sm_{cubin[49]}" for cubin in cubins]


SERVED_BY = {
    "gpu_tensor": ("conv", "matmul"),
    "gpu_tiled": ("conv", "matmul"),
    "gpu_sliding": ("depthwise", "pool"),
    "gpu_folding": ("fold",),
    "gpu_streaming": ("concat",),
}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("sketch", [sketch.name for sketch in GPU_SKETCHES])
@settings(max_examples=4)
@given(data=st.data())
def test_sampled_candidates_compile(sketch, arch, data, tmp_path_factory):
    workload = data.draw(st.one_of(*(FAMILIES[family] for family in SERVED_BY[sketch])))
    workload = msgspec.structs.replace(workload, reduced=sketch == "gpu_tensor")
    target, path = Target.of(CPU, 1, absent_gpu(arch)), tmp_path_factory.mktemp("cubin") / "k"
    candidate = data.draw(near_a_start(space_of(workload, target), sketch))
    assume(candidate)
    try:
        build_kernel(workload, candidate, target, path)
    except InvalidCandidateError:
        assume(False)
    assert architectures_in(member_of(path, packaging.TREE)) == [arch]
    assert json.loads(member_of(path, RESOURCES))["registers"] > 0


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_whole_model_compiles(arch, tmp_path):
    text = """g (float[1,3,16,16] x) => (float[1,8,8,8] y) {
        a = Conv <pads=[1,1,1,1]> (x, w)  b = Sin(a)  c = MaxPool <kernel_shape=[2,2], strides=[2,2]> (b)
        y = Softmax <axis=1> (c) }"""  # noqa: E501
    path = models.save(tmp_path / "m.onnx", text, w=(8, 3, 3, 3))
    target = Target.of(CPU, 1, absent_gpu(arch))
    precision = Precision.FLOAT16 if arch == "sm_90" else Precision.FLOAT32
    linker, _ = link_model(path, tmp_path, target, precision=precision)
    library = (tmp_path / "out/model.so").read_bytes()
    assert linker.lowered.plain_operators == ("sin",)
    assert architectures_in((linker.folder / packaging.TREE).read_bytes()) == [arch]
    assert library.count(f"-arch {arch} ".encode()) == 1 + len(linker.lowered.workloads)
    assert b"__global__" not in library, "source would be compiled when the model is loaded"


@pytest.mark.parametrize(
    ("knobs", "said"),
    [
        ({"rows": 128, "columns": 128, "thread_rows": 1, "thread_columns": 1}, "16384 threads"),
        ({"rows": 128, "columns": 128, "depth": 64}, "bytes of shared memory"),
        ({"rows": 128, "columns": 128, "thread_rows": 8, "thread_columns": 1}, "2048 threads"),
        ({"rows": 4, "columns": 8, "depth": 128, "thread_columns": 8}, "registers a thread"),
    ],
)
def test_a_candidate_over_the_limits_never_reaches_the_compiler(knobs, said, tmp_path, monkeypatch):
    monkeypatch.setattr(nvrtc, "compile_cubin", None)
    workload = matmul(256, 256, 256)
    with pytest.raises(InvalidCandidateError, match=said):
        build_kernel(workload, tiled(workload, **knobs), H100, tmp_path / "k")


def test_aligned_operands_are_moved_as_vectors(tmp_path, monkeypatch):
    sources = []
    monkeypatch.setattr(
        nvrtc, "compile_cubin", lambda s, _: sources.append(s) or nvrtc.Cubin(b"", {})
    )
    workload = matmul(256, 256, 256)
    build_kernel(workload, tiled(workload), H100, tmp_path / "k")
    assert all(f"*(float4*)({name}_ptr" in sources[0] for name in ("arg0", "arg1", "arg2", "tiles"))


def test_spills_are_reported():
    values = range(120)
    source = 'extern "C" __global__ void __launch_bounds__(1024) k(volatile float* x) {'
    source += "".join(f"float v{i} = x[{i}];" for i in values)
    source += "".join(f"x[{i}] = v{119 - i};" for i in values) + "}"
    report = nvrtc.compile_cubin(source, "sm_80").resources
    assert report["registers"] == 64
    assert min(report["spill_store_bytes"], report["spill_load_bytes"]) >= 4 * (120 - 64)


def test_starts_follow_the_number_of_multiprocessors():
    def blocks(workload, target):
        knobs = space_of(workload, target).starts[0].knobs
        return workload.out.size / (knobs["rows"] * knobs["columns"]), knobs["split"]

    deep = matmul(64, 4608, 512)
    assert blocks(deep, H100)[0] >= 64 > blocks(deep, SMALL)[0]
    assert blocks(deep, H100)[1] > 1, "too few outputs to fill the GPU without split-K"

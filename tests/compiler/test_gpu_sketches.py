"""The GPU sketches without a GPU: their binaries from NVRTC, their starts, and their limits."""

import json

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support import models
from support.gpu_workloads import (
    GPU_FAMILIES,
    TENSOR_PRECISIONS,
    attention,
    convolution,
    in_precision,
    matmul,
    narrowed,
)
from support.kernels import CPU, link_model
from support.workloads import near_a_start, settings_of
from trimfleet.compiler.build import RESOURCES, build_kernel, member_of, resolve
from trimfleet.compiler.gpu import GPU_SKETCHES, inspecting, nvrtc, packaging
from trimfleet.compiler.gpu.kernel import GpuKernel, load_run
from trimfleet.compiler.kernel.base import InvalidCandidateError
from trimfleet.compiler.lowered import Lowered
from trimfleet.compiler.lowering import lower
from trimfleet.compiler.narrow_floats import rounded
from trimfleet.compiler.spaces import space_of
from trimfleet.compiler.target import Target
from trimfleet.core.device import Gpu, absent_gpu
from trimfleet.core.gpu.multiprocessor import multiprocessor_of
from trimfleet.core.gpu.products import ProductBlocks, ProductTraits
from trimfleet.core.model import SpaceKind
from trimfleet.core.precision import Precision
from trimfleet.core.space import Candidate

H100 = Target.of(CPU, 1, absent_gpu("sm_90"))
SMALL = Target.of(CPU, 1, Gpu("small", "sm_90", 1))
PRECISIONS = (Precision.FLOAT32, *TENSOR_PRECISIONS)


def tiled(workload, **knobs):
    usual = {"rows": 32, "columns": 32, "depth": 16, "thread_rows": 4, "thread_columns": 4}
    usual |= {"split": 1, "stages": 2, "slices": 1}
    return Candidate(workload.digest, "gpu_tiled", 2, usual | knobs)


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
    "gpu_attention": ("attention",),
}


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize("sketch", [sketch.name for sketch in GPU_SKETCHES])
@settings(max_examples=4)
@given(data=st.data())
def test_sampled_candidates_compile(sketch, arch, data, tmp_path_factory):
    precision = data.draw(
        st.sampled_from(TENSOR_PRECISIONS if sketch == "gpu_tensor" else PRECISIONS)
    )
    workloads = st.one_of(*(GPU_FAMILIES[family] for family in SERVED_BY[sketch]))
    workload = data.draw(narrowed(workloads, Precision.FLOAT16 if arch == "sm_75" else precision))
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
        ({"rows": 128, "columns": 128, "depth": 64, "stages": 4}, "bytes of shared memory"),
        ({"rows": 128, "columns": 128, "thread_rows": 8, "thread_columns": 1}, "2048 threads"),
        (
            {"rows": 64, "columns": 128, "thread_rows": 8, "thread_columns": 4, "split": 4},
            "registers",
        ),
        ({"rows": 4, "thread_rows": 8}, "exceeds the block's"),
        ({"depth": 64, "slices": 3}, "last slice of the depth is empty"),
        ({"depth": 64, "slices": 4, "stages": 3}, "more stages"),
    ],
)
def test_a_candidate_over_the_limits_never_reaches_the_compiler(knobs, said, tmp_path, monkeypatch):
    monkeypatch.setattr(nvrtc, "compile_cubin", None)
    workload = matmul(256, 256, 256)
    with pytest.raises(InvalidCandidateError, match=said):
        build_kernel(workload, tiled(workload, **knobs), H100, tmp_path / "k")


@pytest.mark.parametrize(
    ("arch", "precision"),
    [("sm_75", Precision.FLOAT16), ("sm_80", Precision.TF32), ("sm_90", Precision.BFLOAT16)],
)
@pytest.mark.parametrize("workload", [convolution(256, 256, 14), attention(12, 128, 128, 64)])
def test_a_first_start_neither_spills_nor_conflicts(workload, arch, precision, tmp_path):
    workload, target = in_precision(workload, precision), Target.of(CPU, 1, absent_gpu(arch))
    build_kernel(workload, space_of(workload, target).first, target, tmp_path / "k")
    resources = json.loads(member_of(tmp_path / "k", RESOURCES))
    assert resources["spill_store_bytes"] == 0 and resources["bank_conflict_ways"] <= 2
    assert 0 < resources["occupancy_percent"] <= 100 and resources["shared_bytes"] > 4096


@pytest.mark.parametrize(
    ("pitch", "width", "active", "ways"),
    [(1, 1, 64, 1), (0, 1, 64, 1), (32, 1, 64, 32), (33, 1, 64, 1), (16, 1, 4, 2), (2, 2, 64, 1)]
    + [(4, 4, 64, 1), (8, 4, 64, 2), (32, 4, 64, 8), (36, 4, 64, 1)],
)
@pytest.mark.parametrize("stores", [False, True])
def test_bank_conflicts_are_read_from_the_code(pitch, width, active, ways, stores):
    k = GpuKernel(matmul(4, 4, 4), H100, {})
    with k.launch(1, 64) as (_, thread):
        ends = [(k.shared("tile", 4096), k.let(thread * pitch)), (k.buffers[-1], 0)]
        with k.when(thread < active):
            to, source = ends if stores else reversed(ends)
            k.store(*to, load_run(*source, width))
    assert inspecting.resources_of(k.function(), {}, "sm_90")["bank_conflict_ways"] == ways


@pytest.mark.parametrize(
    ("capability", "threads", "registers", "shared_bytes", "blocks"),
    [
        (80, 256, 32, 0, 8),
        (80, 256, 33, 0, 6),
        (80, 32, 16, 0, 32),
        (80, 128, 255, 0, 2),
        (90, 128, 32, 76_800, 3),
        (90, 128, 32, 76_801, 2),
        (86, 1024, 32, 0, 1),
    ],
)
def test_occupancy_follows_the_scarcest_resource(
    capability, threads, registers, shared_bytes, blocks
):
    assert multiprocessor_of(capability).resident_blocks(threads, registers, shared_bytes) == blocks


@pytest.mark.sweep
@settings(max_examples=40)
@given(data=st.data())
def test_the_filter_knows_a_product_as_its_code_is(data):
    workload = in_precision(matmul(128, 256, 128), data.draw(st.sampled_from(PRECISIONS)))
    space = space_of(workload, H100)
    candidate = data.draw(st.one_of(near_a_start(space), settings_of(workload, space.sketches[0])))
    blocks = ProductBlocks(ProductTraits(**space.sketch_of(candidate).traits), candidate.knobs)
    try:
        function = resolve(workload, candidate, H100)[0].function(workload, H100, candidate.knobs)
    except InvalidCandidateError:
        assert blocks.declined
        return
    found = inspecting.resources_of(function, {}, "sm_90")
    assert not blocks.declined and found["shared_bytes"] == blocks.shared_bytes
    assert found["bank_conflict_ways"] == blocks.conflicts


def test_only_values_that_a_product_multiplies_are_narrow(tmp_path):
    text = """g (float[1,8,16,16] x) => (float[1,8,8,8] y, float[1,8,8,8] z) {
        a = Conv(x, w)  b = MaxPool <kernel_shape=[2,2], strides=[2,2]> (a)
        c = Conv(b, w)  d = Softmax <axis=1> (c)  e = Conv(d, w)  s = Sin(e)
        f = Conv(e, w)  z = Add(f, s)  y = Conv(z, w) }"""
    path = models.save(tmp_path / "m.onnx", text, w=(8, 8, 1, 1))
    lower(path, (), H100, tmp_path, precision=Precision.BFLOAT16)
    calls = [call for call in Lowered.read(tmp_path).calls if call.kind != "map"]
    narrow = [call.out.dtype == "bfloat16" for call in calls]
    assert Lowered.read(tmp_path).analysis(H100, SpaceKind.OWN).weight_bytes == 5 * 8 * 8 * 2
    assert dict(zip("abcdefy", narrow, strict=True)) == {name: name in "abd" for name in "abcdefy"}


@pytest.mark.parametrize(
    "body",
    [
        "a = Relu(x)  b = Pad <mode='reflect'> (a, pads)  y = Conv(b, w)  z = Relu(y)",
        "a = Concat <axis=1> (x, x)  b, d = Split <axis=1> (a)  y = Conv(b, w)  z = Relu(d)",
    ],
    ids=["TVM's code writes it", "a product reads only a part"],
)
def test_a_value_stays_float32_if(body, tmp_path):
    text = f"""g (float[1,8,130,130] x) => (float[1,8,?,?] y, float[1,8,?,?] z)
        <int64[8] pads = {{0,0,1,1,0,0,1,1}}> {{ {body.replace("'", '"')} }}"""
    path = models.save(tmp_path / "m.onnx", text, 17, w=(8, 8, 1, 1))
    lower(path, (), H100, tmp_path, precision=Precision.FLOAT16)
    calls = Lowered.read(tmp_path).calls
    assert len(calls) >= 3 and {call.out.dtype for call in calls} == {"float32"}


@pytest.mark.parametrize(
    ("width", "kinds"), [(128, ["attention"]), (136, ["matmul", "softmax", "matmul"])]
)
def test_attention_is_fused_unless_its_heads_are_too_wide(width, kinds, tmp_path):
    text = f"""g (float[2,9,{width}] q, float[2,{width},9] k) => (float[2,9,{width}] y) {{
        s = MatMul(q, k)  p = Softmax <axis=-1> (s)  y = MatMul(p, q) }}"""
    lower(models.save(tmp_path / "m.onnx", text), (), H100, tmp_path)
    assert [call.kind for call in Lowered.read(tmp_path).calls] == kinds


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_widest_head_has_starts_on_the_smallest_gpu(precision):
    workload = in_precision(attention(2, 512, 512, 128), precision)
    t4 = Target.of(CPU, 1, absent_gpu("sm_75"))
    space = space_of(workload, t4)
    for candidate in (space.starts[0], space.fallback):
        sketch, target, knobs = resolve(workload, candidate, t4)
        assert sketch.kernel(workload, target, knobs).shared_bytes <= 64 * 1024


def test_tf32_has_ten_bits_of_fraction():
    values = np.array([1 + 2**-11, 1 + 2**-12, -3 - 2**-9, np.inf, np.nan], np.float32)
    want = [1 + 2**-10, 1, -3 - 2**-9, np.inf, np.nan]
    np.testing.assert_array_equal(rounded(values, Precision.TF32), want)


def test_spills_are_reported():
    values = range(120)
    source = 'extern "C" __global__ void __launch_bounds__(1024) k(volatile float* x) {'
    source += "".join(f"float v{i} = x[{i}];" for i in values)
    source += "".join(f"x[{i}] = v{119 - i};" for i in values) + "}"
    report = nvrtc.compile_cubin(source, "sm_80").resources
    assert report["registers"] == 64
    assert min(report["spill_store_bytes"], report["spill_load_bytes"]) >= 4 * (120 - 64)


def test_starts_follow_the_number_of_multiprocessors():
    def first(workload, target):
        space = space_of(workload, target)
        return ProductBlocks(
            ProductTraits(**space.sketch_of(space.first).traits), space.first.knobs
        )

    deep = matmul(64, 4608, 512)
    assert first(deep, H100).count >= 64 > first(deep, SMALL).count
    deepest = first(matmul(16, 65536, 64), H100)
    assert deepest.count > deepest.tiles, "too few outputs to fill the GPU without split-K"


def test_a_large_product_starts_from_a_large_tile_in_more_than_48_kib():
    workload = in_precision(matmul(4096, 4096, 4096), Precision.FLOAT16)
    start = space_of(workload, H100).first
    assert (
        start.sketch == "gpu_tensor" and start.knobs["rows"] * start.knobs["columns"] >= 128 * 128
    )
    sketch = resolve(workload, start, H100)[0]
    assert sketch.kernel(workload, H100, start.knobs).shared_bytes > 48 * 1024

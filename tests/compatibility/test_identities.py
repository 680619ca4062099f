"""Workload digests and device classes, as the release that brought each computed them.

Stored trials and paused jobs are found by these names, so a change to one orphans them. A digest
hashes the workload's JSON: give a new field the default `msgspec.UNSET`, which is left out. A class
hashes the `repr` of `Cpu` or `Gpu`: keep a new property outside those types.
"""

from typing import get_args

import msgspec
import numpy as np
import pytest

from support import models
from trimfleet.compiler import workload as w
from trimfleet.compiler.lowered import Lowered
from trimfleet.compiler.lowering import lower
from trimfleet.compiler.target import Target
from trimfleet.core.device import Cpu, Device, Gpu, absent_gpu, gpu_class, hardware_of
from trimfleet.core.model import SpaceKind
from trimfleet.core.system import host

CORE_ONLY = (w.Step("core"),)
ROWS, SQUARE = w.Arg.dense((6, 8)), w.Arg.dense((8, 8))
IMAGE = w.Arg.dense((1, 4, 8, 8), w.channels_last(4))
SAME = w.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
HALVING = w.Window((2, 2), (2, 2), (1, 1), (0, 0), (0, 0))


def weights(*shape):
    return w.Arg.dense(shape, constant=True)


def alone(core, args, out):
    return w.Workload(core, tuple(args), CORE_ONLY, out)


MATMUL = alone(w.Matmul(), [ROWS, weights(8, 8)], ROWS)
WORKLOADS = {
    "map": w.Workload(w.Map(), (ROWS,), (w.Step("arg", (0,)), w.Step("exp", (0,))), ROWS),
    "conv": alone(w.Conv(SAME, 1, (1, 1)), [IMAGE, weights(4, 4, 3, 3)], IMAGE),
    "depthwise": alone(w.Conv(SAME, 4, (1, 1)), [IMAGE, weights(4, 1, 3, 3)], IMAGE),
    "transposed conv": alone(
        w.Conv(w.Window((3,), (1,), (2,), (4,), (3,)), 2, (2,)),
        [w.Arg.dense((2, 4, 5)), weights(6, 2, 3)],
        w.Arg.dense((2, 6, 12)),
    ),
    "matmul": MATMUL,
    "reduced precision": msgspec.structs.replace(MATMUL, reduced=True),
    "variable operand": alone(w.Matmul(), [ROWS, w.Arg.dense((8, 8))], ROWS),
    "strides and offsets": alone(
        w.Matmul(),
        [w.Arg.of((6, 8), (1, 10), 3), w.Arg.of((8, 8), (-8, 1), 56, constant=True)],
        w.Arg.of((6, 8), (16, 1), 8),
    ),
    "epilogue": w.Workload(
        w.Matmul(),
        (*MATMUL.args, w.Arg.of((6, 8), (0, 1), constant=True)),
        (*CORE_ONLY, w.Step("arg", (2,)), w.Step("add", (0, 1)), w.Step("relu", (2,))),
        ROWS,
    ),
    "max pool": alone(w.Pool(HALVING, "max"), [IMAGE], w.Arg.dense((1, 4, 4, 4))),
    "mean pool": alone(w.Pool(SAME, "mean", count_padding=True), [IMAGE], IMAGE),
    "sum": alone(w.Reduce((1,), "sum"), [ROWS], w.Arg.dense((6, 1))),
    "min": alone(w.Reduce((0, 1), "min"), [ROWS], w.Arg.dense((1, 1))),
    "softmax": alone(w.Softmax((1,)), [ROWS], ROWS),
    "log softmax": alone(w.Softmax((0,), log=True), [ROWS], ROWS),
    "normalize": alone(w.Normalize((1,), 1e-5), [ROWS], ROWS),
    "concat": alone(w.Concat(0, 2), [ROWS, weights(2, 8)], w.Arg.dense((8, 8))),
    "lookup": alone(w.Lookup(0), [weights(9, 8), w.Arg.dense((6,), dtype="int64")], ROWS),
    "generic": alone(w.Generic("cumsum", '{"nodes": ["é"]}', 1, 48), [ROWS], ROWS),
    "attention": alone(w.Attention(CORE_ONLY, 3), [ROWS, SQUARE, SQUARE], ROWS),
    "extremes": alone(w.Extremes(), [ROWS], w.Arg.dense((2,))),
    "rms norm": alone(w.Normalize((1,), 1e-5, rms=True), [ROWS], ROWS),
    "bfloat16": msgspec.structs.replace(MATMUL, bfloat16=True),
    "int8": alone(
        w.Matmul(zero_point=True),
        [
            w.Arg.dense((6, 8), dtype="uint8"),
            w.Arg.dense((8, 8), constant=True, dtype="int8"),
            w.Arg.of((6, 8), (0, 0), dtype="uint8"),
        ],
        w.Arg.dense((6, 8), dtype="int32"),
    ),
}
DIGESTS = {
    "map": "d1009dfbaeef66cbeeac593f19010569bbb06e165b98e868d19cb567baa13cdd",
    "conv": "1bcf1df1a48b89fcf8b279c64823cf4801ef8f313bb7df946c3a21646a06f3c9",
    "depthwise": "55cb21988f8d3821d4fba4a96a38ed31f200ae3d6f8a49a4de927224bb2e0d29",
    "transposed conv": "dccec582811057136117eadb05573a8c4b0049ee9baf28178e9ea4e14571b84a",
    "matmul": "7088d58b9e061b5b3d922f64290f7f5badabbd62d04972c7f60ba6e3502d62fc",
    "reduced precision": "c2dacb773ad9dcbadce22a4f359ebf96157b8c8733ae8f6ec1c58bd41ea2a2c7",
    "variable operand": "bbda3f4e384d2b28eaaa18f87d3f2460d0a6bd47cf1d1ae6ef2e9048052d6b91",
    "strides and offsets": "5874ee2089861ffc5b04bbff9f98b85b054d798790dc4869faa9a2796d28406a",
    "epilogue": "4ff33ef774cc927203b00c4f976d7d6143fb4228eccd12b98f9240782fb4888b",
    "max pool": "50b6346e240c30c4954e66037d6374260fdd91d7474b94459906c3845793d8b7",
    "mean pool": "f70df40bf302bc94f4791133f415d0ddd3fe5cc628f4be6ab570dbfcdf7172b8",
    "sum": "8f65b31a26ce0b8db8ceaaf83c007b8596cc0836efaf5642022a9c2ce55725b9",
    "min": "7a71b17651fba4d6d6221fbc946a1db0dc6ba439bb53518747b5683c041cf0f8",
    "softmax": "40649199642bb8d493c923cb7e60db92e5a0530ece2cd6974acd06af460f0de3",
    "log softmax": "c6fc1c28caa8adb28e3e22ca2249ecc5e1f254f6122b28d06f8c52becd642f14",
    "normalize": "13996b0af302c545ff0b8e23716cb086f27abf57ae90e9976dcbfa08a6172944",
    "concat": "9abaa94f3c8c5db6ef17da22c2308f8bb0d433ae64e3be2c6dc9e703b4960f97",
    "lookup": "b7782cdc500aaf31a26e31aa3cf53fdd63cbf39f804f87831235fe355df3cda4",
    "generic": "70b31e64e962a8f4bb7c0727ce9cb1e96573e2202602643f4e16ebede37188e6",
    "attention": "76cf48fbad6183813d499f31dc1bb4a2c72dcfc4b6459a8e1aa4a85ccf6bee9f",
    "extremes": "e4c0083121ee0b9b4a0dc2c57fb162b513c5b9b7cdb301adf2bfc225ffd96424",
    "rms norm": "29a189650e5781e93dbdc916caa478596809873b587669ead5e5882a0a34591c",
    "bfloat16": "8b6ab60eb366eec42e04d48530320a7d26f69b84d4374e1dc61e3b4fe2fef022",
    "int8": "e282c318211741dab5392e4f0c6b92412ad8a16905dbf89dce18cc020e37ee74",
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_keeps_its_digest(name):
    workload = WORKLOADS[name]
    assert workload.digest == w.Workload.decode(workload.encode()).digest == DIGESTS[name]


def test_every_kind_of_core_has_a_pinned_digest():
    assert {type(each.core) for each in WORKLOADS.values()} == set(get_args(w.Core))


def attention(path):
    text = """attention (float[2,8,16] x) => (float[2,8,24] y) {
        normal = LayerNormalization(x, scale, shift)
        both = MatMul(normal, w)
        q = Slice(both, zero, sixteen, last)
        k = Slice(both, sixteen, end, last)
        turned = Transpose <perm = [0,2,1]> (k)
        scores = MatMul(q, turned)
        shares = Softmax(scores)
        mixed = MatMul(shares, x)
        residual = Add(mixed, x)
        y = Concat <axis = 2> (residual, shares)
    }"""
    bounds = {"zero": 0, "sixteen": 16, "end": 32, "last": 2}
    bounds = {name: np.array([value]) for name, value in bounds.items()}
    return models.save(path, text, scale=(16,), shift=(16,), w=(16, 32), **bounds)


ZEN3 = Cpu("AMD EPYC 7763 64-Core Processor 25 1", "x86-64-v3", 2**15, 2**19, 2**25)
IMPORTED = {
    "tiny_cnn": [
        ("conv", "45601af2621cfa7a"),
        ("conv", "6f2ec12515931c02"),
        ("reduce", "65ea45cdab0dbb7f"),
        ("matmul", "7e1e259d04a7c0a5"),
    ],
    "attention": [
        ("normalize", "4a6ad5af4b5bfd1b"),
        ("matmul", "ba6882bbbbd6ed48"),
        ("matmul", "78b2d9f14281d4e1"),
        ("softmax", "5ce31cdf31ed73b4"),
        ("matmul", "afb7abb876f22d1e"),
        ("concat", "0756c72d8b687478"),
    ],
}


@pytest.mark.parametrize("make", [models.tiny_cnn, attention])
def test_a_model_is_imported_as_the_same_workloads(make, tmp_path):
    def calls(space):
        (folder := tmp_path / space).mkdir()
        lower(make(tmp_path / "m.onnx"), (), Target.of(ZEN3, 2), folder, space=space)
        return [(call.kind, call.digest[:16]) for call in Lowered.read(folder).calls]

    pinned = IMPORTED[make.__name__]
    assert calls(SpaceKind.METASCHEDULE) == pinned
    # Our own sketches write the parts of a concatenation in place, as other workloads.
    kept = 3 if make is attention else len(pinned)
    assert calls(SpaceKind.OWN)[:kept] == pinned[:kept]


TVM = "tvm 0.27.0.post1"
NVRTC = f"{TVM}, nvrtc 13.0.88"
XEON = Cpu("Intel(R) Xeon(R) Platinum 8480+ 6 143", "x86-64-v4", 49152, 2**21, 105 * 2**20, True)
ARM = Cpu("Arm 0x41 0xd40", "armv8-a", 2**16, 2**20, 0)
H100 = Gpu("NVIDIA H100 80GB HBM3", "sm_90", 132, 700)
CLASSES = [
    (Device("cpu0", ZEN3, (0, 1), 2, TVM), 0, "amd-epyc-7763-64-core-25-1-x86-64-v3-t2-5e1c.3f43"),
    (Device("cpu1", ZEN3, (4, 5), 2, TVM), 1, "amd-epyc-7763-64-core-25-1-x86-64-v3-t1-5e1c.3f43"),
    (
        Device("cpu0", XEON, (0, 56), 2, TVM),
        0,
        "intel-xeon-platinum-8480-6-143-x86-64-v4-t2-2ede.3f43",
    ),
    (Device("cpu0", ARM, (0,), 1, TVM), 0, "arm-0x41-0xd40-armv8-a-t1-b0f5.3f43"),
    (Device("GPU-1", XEON, (0,), 1, NVRTC, H100), 0, "nvidia-h100-80gb-hbm3-sm_90-661c.5a07"),
]


@pytest.mark.parametrize(("device", "threads", "name"), CLASSES)
def test_a_device_keeps_its_class(device, threads, name):
    assert device.device_class(threads) == name
    assert hardware_of(name) == name[:-5]


def test_a_gpu_that_is_only_built_for_keeps_its_class():
    assert gpu_class(absent_gpu("sm_80"), NVRTC) == "absent-sm_80-d9bd.5a07"
    assert gpu_class(absent_gpu("sm_100"), NVRTC) == "absent-sm_100-9200.5a07"


def test_instruction_sets_keep_their_names():
    """A host takes the best level that it has, so a new level would move it to a new class."""
    levels = ["x86-64-v4", "x86-64-v3", "x86-64-v2", "x86-64", "armv8-a"]
    assert list(host.INSTRUCTION_SETS) == levels


@pytest.mark.parametrize(
    ("info", "model"),
    [
        (
            {"model name": "Intel(R) Xeon(R) CPU @ 2.20GHz", "cpu family": "6", "model": "79"},
            "Intel(R) Xeon(R) CPU 6 79",
        ),
        ({"CPU implementer": "0x41", "CPU part": "0xd40"}, ARM.model),
    ],
)
def test_a_processor_keeps_its_name(info, model, monkeypatch):
    monkeypatch.setattr(host, "cpu_info", lambda: info)
    assert host.cpu_model() == model

"""Runs single kernels in a process with a GPU: a real one, or the stand-in driver."""

import tempfile
from pathlib import Path
from unittest import mock

import tvm

from support import on_gpu
from trimfleet.compiler.build import LIBRARY, build_kernel, member_of, packings_of, symbol_of
from trimfleet.compiler.check.reference import poisoned, reference
from trimfleet.compiler.gpu import nvrtc
from trimfleet.runtime.cuda import gpu_device


def _library(workload, candidate, target, edit):
    compile_cubin = nvrtc.compile_cubin

    def edited(source, arch):
        assert edit[0] in source
        return compile_cubin(source.replace(*edit), arch)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(nvrtc, "compile_cubin", edited):
        build_kernel(workload, candidate, target, Path(folder, "k"))
        Path(folder, "k.so").write_bytes(member_of(Path(folder, "k"), LIBRARY))
        return tvm.runtime.load_module(f"{folder}/k.so")


def output(workload, candidate, inputs, target, runs=1, edit=("", "")):
    """The flat output, which must be the same in every run. `edit` replaces text in the source.

    The stand-in runs any architecture's kernels, and a real GPU only its own.
    """
    target, device = target if on_gpu.STAND_IN else on_gpu.here(), gpu_device()
    kernel = _library(workload, candidate, target, edit)[symbol_of(workload)]
    packings = packings_of(workload, candidate, target)
    arrays = [packings[i].apply(x) if i in packings else x for i, x in enumerate(inputs)]
    tensors, outputs = [tvm.runtime.tensor(array, device) for array in arrays], []
    for _ in range(runs):
        out = tvm.runtime.tensor(poisoned(workload.out), device)
        kernel(*tensors, out)
        outputs.append(out.numpy())
    assert edit[0] or len({each.tobytes() for each in outputs}) == 1
    return outputs[-1]


def mismatch(workload, candidate, target, runs=2, edit=("", "")):
    expected = reference(workload)
    return expected.mismatch(output(workload, candidate, expected.inputs, target, runs, edit))

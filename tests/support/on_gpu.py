"""Checks that run in a process with a GPU: a real one, or the stand-in driver."""

import os

from support import models
from support.cases import CASES, assert_like_onnx_runtime
from support.kernels import CPU, build_model
from trimfleet.compiler.target import Target
from trimfleet.core.device import Gpu
from trimfleet.runtime.cuda import gpu_device

STAND_IN = "SKIP_NVRTC" in os.environ
if STAND_IN:
    import support.emulated_gpu  # noqa: F401


def here():
    arch = f"sm_{gpu_device().compute_version.replace('.', '')}"
    return Target.of(CPU, 1, Gpu("test", arch, gpu_device().multi_processor_count))


def check_case(name, folder):
    text, opset, weights, *_ = CASES[name]
    path = models.save(folder / "m.onnx", text, opset, **weights)
    _, model = build_model(path, folder, here())
    assert_like_onnx_runtime(model, path, 1e-4)
    return model.manifest.cuda_graph


def check_tensor_cores(path, folder, **options):
    _, model = build_model(path, folder, here(), **options)
    assert_like_onnx_runtime(model, path, 5e-3)
    return [kernel["candidate"].partition(".")[0] for kernel in model.manifest.kernels]

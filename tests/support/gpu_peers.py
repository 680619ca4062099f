"""A stand-in for ONNX Runtime's CUDA provider, which computes on the CPU from the GPU's memory."""

import contextlib
import functools
import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnxruntime

from support import models
from trimfleet.agent.workers import cuda_provider, gpu_peer
from trimfleet.core.manifest import Port
from trimfleet.core.precision import Precision
from trimfleet.runtime import cudart
from trimfleet.runtime.cuda import gpu_device

_CPU = "CPUExecutionProvider"
_on_cpu = functools.partial(onnxruntime.InferenceSession, providers=[_CPU])


class _Binding:
    def __init__(self):
        self.inputs, self.outputs = {}, {}

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        assert (device_type, device_id) == ("cuda", 0)
        self.inputs[name] = element_type, shape, buffer_ptr

    def bind_output(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        assert (device_type, device_id) == ("cuda", 0)
        self.outputs[name] = element_type, shape, buffer_ptr


class _Session:
    """`fault` is "refuses graphs", "fails in capture", "falls back" or ""."""

    def __init__(self, fault, made, path, options, providers, enable_fallback):
        ((self._provider, settings),) = providers
        self._fault, self._graph = fault, settings.get("enable_cuda_graph") == "1"
        self._stream = int(settings.pop("user_compute_stream", 0))
        if self._graph and fault == "refuses graphs":
            raise RuntimeError("some nodes are on the CPU")
        self.run, self.io_binding = _on_cpu(path, options).run, _Binding
        made.append(settings)

    def get_providers(self):
        return [_CPU] if self._fault == "falls back" else [self._provider, _CPU]

    def run_with_iobinding(self, binding, _options):
        if self._graph and self._fault == "fails in capture":
            cudart.library().cudaStreamBeginCapture(self._stream, 0)
            raise RuntimeError("an operator waits for the GPU")
        feed = {name: np.empty(shape, kind) for name, (kind, shape, _) in binding.inputs.items()}
        for array, (*_, address) in zip(feed.values(), binding.inputs.values(), strict=True):
            cudart.copy(array.ctypes.data, address, array.nbytes, cudart.TO_HOST, self._stream)
        found = self.run(list(binding.outputs), feed)
        for array, (kind, shape, address) in zip(found, binding.outputs.values(), strict=True):
            assert (array.dtype, array.size) == (kind, math.prod(shape))
            cudart.copy(address, array.ctypes.data, array.nbytes, cudart.TO_DEVICE, self._stream)
        cudart.synchronise(self._stream)


def compared(folder, precision=Precision.FLOAT32, fault="", *, fixed=True):
    """The peer's note, its last session's settings, and its relative error on new inputs."""
    gpu_device()
    path, made = models.one_matmul(folder / "m.onnx"), []
    manifest = SimpleNamespace(
        inputs=[Port("x", (12, 32), "float32")], outputs=[Port("y", (12, 16), "float32")]
    )
    first, second = np.random.default_rng(0).standard_normal((2, 12, 32), np.float32)
    (wanted,) = _on_cpu(path).run(None, {"x": second})
    with (
        mock.patch.object(cuda_provider, "load", return_value=""),
        mock.patch("onnxruntime.InferenceSession", functools.partial(_Session, fault, made)),
        contextlib.chdir(folder),
    ):
        outputs = [wanted] if fixed else None
        peer = gpu_peer.gpu_peer(path, precision, manifest, {"x": first}, outputs)
    if peer.run is None:
        return peer.note, None, None
    (found,) = peer.run({"x": second})
    return peer.note, made[-1], float(abs(found - wanted).max() / abs(wanted).max())

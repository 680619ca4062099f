"""Runs a model on ONNX Runtime's CUDA provider, on the same terms as the tuned model.

Those are the job's precision, a CUDA graph, and copies through pinned memory.
"""

import functools
import gc
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tvm

from trimfleet.agent.workers import cuda_provider
from trimfleet.compiler.check.runtimes import Run
from trimfleet.compiler.graph import weights
from trimfleet.compiler.graph.source import session_options
from trimfleet.core.errors import brief
from trimfleet.core.manifest import Manifest
from trimfleet.core.precision import Precision
from trimfleet.runtime import cudart, transfers
from trimfleet.runtime.cuda import gpu_device
from trimfleet.runtime.tensors import Array

_PRECISIONS = {
    Precision.FLOAT32: "in the model's own types, without TF32",
    Precision.TF32: "in the model's own types, with TF32",
    Precision.FLOAT16: "in float16",
    Precision.BFLOAT16: "in float16, since its CUDA provider lacks most operators in bfloat16",
}
_NOT_TIMED = "ONNX Runtime was not timed"
# ONNX Runtime captures its graph after some ordinary runs.
_WARM_UP_RUNS = 4


@dataclass(frozen=True)
class Peer:
    """A way to run the model in ONNX Runtime. `note` says how it runs, or why `run` is None."""

    run: Run | None
    note: str


def in_float16(source: Path, out: Path) -> Path:
    """Writes what ONNX Runtime's converter makes of the model. Inputs and outputs keep types."""
    from onnxruntime.transformers.float16 import convert_float_to_float16  # It changes sys.path.

    model = onnx.shape_inference.infer_shapes(onnx.load_model_from_string(source.read_bytes()))
    for tensor in weights.external(model):
        weights.embed(tensor, weights.bytes_of(tensor, source.parent))
    model = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)
    onnx.save(model, out, save_as_external_data=True, location=f"{out.name}.data")
    return out


def _session(path: Path, **settings: int | bool) -> onnxruntime.InferenceSession:
    """Raises unless it uses the GPU. ONNX Runtime would turn to the CPU by itself."""
    provider = (cuda_provider.PROVIDER, {name: str(int(value)) for name, value in settings.items()})
    options = session_options(1, path.parent)
    session = onnxruntime.InferenceSession(str(path), options, [provider], enable_fallback=False)
    if cuda_provider.PROVIDER not in session.get_providers():
        raise RuntimeError("its CUDA provider did not start")
    return session


class _BoundRun:
    """A session whose inputs and outputs stay at fixed addresses, as a CUDA graph needs.

    It shares a stream with the copies, so the host waits only for the outputs.
    """

    def __init__(
        self, path: Path, manifest: Manifest, outputs: Sequence[Array], **settings: bool
    ) -> None:
        device, stream = gpu_device(), cudart.Stream()
        handle = stream.handle
        self._session = _session(path, user_compute_stream=handle, **settings)
        self._binding, self._options = self._session.io_binding(), onnxruntime.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._inputs = {p.name: transfers.Input(p, device, handle) for p in manifest.inputs}
        for name, each in self._inputs.items():
            self._binding.bind_input(name, *_place_of(each.tensor))
        self._outputs = [transfers.Output(device, handle) for _ in outputs]
        for port, output, like in zip(manifest.outputs, self._outputs, outputs, strict=True):
            output.follow(tensor := tvm.runtime.empty(like.shape, str(like.dtype), device))
            self._binding.bind_output(port.name, *_place_of(tensor))
        self.stream = stream  # Attributes are dropped in order, and it must outlive the session.

    def __call__(self, feed: dict[str, Array]) -> list[Array]:
        for name, each in self._inputs.items():
            each.upload(feed[name])
        self._session.run_with_iobinding(self._binding, self._options)
        staged = [output.download() for output in self._outputs]
        cudart.synchronise(self.stream.handle)
        return [array.copy() for array in staged]


def _place_of(tensor: Any) -> tuple[Any, ...]:
    dtype = np.dtype(str(tensor.dtype)).type
    return "cuda", tensor.device.index, dtype, list(tensor.shape), tensor.data_ptr()


def _warm(run: Run, feed: dict[str, Array]) -> Run:
    for _ in range(_WARM_UP_RUNS):
        run(feed)
    return run


def _with_fixed_sizes(
    path: Path, manifest: Manifest, feed: dict[str, Array], outputs: Sequence[Array], *, tf32: bool
) -> tuple[Run, str]:
    bound, captured = functools.partial(_BoundRun, path, manifest, outputs, use_tf32=tf32), None
    gc.collect()  # Freeing device memory during its capture would spoil that.
    try:
        captured = bound(enable_cuda_graph=True)
        return _warm(captured, feed), "with a CUDA graph and pinned copies"
    except Exception as error:  # Its errors share no base.
        why = brief(error)
    if captured:
        captured.stream.end_any_capture()
    return _warm(bound(), feed), f"with pinned copies, but it refused a CUDA graph ({why})"


def gpu_peer(
    source: Path,
    precision: Precision,
    manifest: Manifest,
    feed: dict[str, Array],
    outputs: Sequence[Array] | None,
) -> Peer:
    """`outputs` are the model's for `feed`, or None if it branches or its sizes depend on data.

    A model that is converted to float16 is written into the current folder.
    """
    if problem := cuda_provider.load():
        return Peer(None, f"{_NOT_TIMED}: {problem}. On the agent, {cuda_provider.FIX}")
    # With narrow types, the operators that stay float32 may use TF32 too.
    tf32 = precision is not Precision.FLOAT32
    try:
        if precision in (Precision.FLOAT16, Precision.BFLOAT16):
            source = in_float16(source, Path("float16.onnx").absolute())
        if outputs is None:
            run = _warm(functools.partial(_session(source, use_tf32=tf32).run, None), feed)
            how = "with its own copies and no CUDA graph, since its work depends on the data"
        else:
            run, how = _with_fixed_sizes(source, manifest, feed, outputs, tf32=tf32)
    except Exception as error:  # Its errors share no base.
        return Peer(None, f"{_NOT_TIMED}: it fails on the GPU ({brief(error)})")
    return Peer(run, f"ONNX Runtime ran {_PRECISIONS[precision]}, {how}")

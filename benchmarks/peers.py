"""Other runtimes at their best settings, as calls on the same inputs with the same threads."""

import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnxruntime

from benchmarks.paths import model_path

Call = Callable[[], Any]
Run = Callable[[Mapping[str, Any]], Any]
"""From inputs by name to a list of outputs, which the next run may overwrite."""


def onnx_runtime_on(
    path: Path, threads: int, *, sizes: Mapping[str, int] | None = None, exact: bool = False
) -> Run:
    """`sizes` fixes the named free axes. With `exact`, int8 sums do not saturate without VNNI."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    for axis, size in (sizes or {}).items():
        options.add_free_dimension_override_by_name(axis, size)
    return functools.partial(onnxruntime.InferenceSession(path, options).run, None)


def free_sizes(path: Path, feed: Mapping[str, Any]) -> dict[str, int]:
    """The sizes that `feed` has along the model's named axes."""
    return {
        axis: size
        for port in onnxruntime.InferenceSession(path).get_inputs()
        for axis, size in zip(port.shape, feed[port.name].shape, strict=True)
        if isinstance(axis, str)
    }


def openvino_on(path: Path, feed: Mapping[str, Any], threads: int, floats: str = "f32") -> Run:
    """Compiled for the shapes of `feed`, or if that is empty for the file's symbolic ones.

    `floats` is the type of its float arithmetic.
    """
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # It reports to its maker.
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": floats,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    core = openvino.Core()
    model = core.read_model(path)
    if feed:
        model.reshape({name: list(array.shape) for name, array in feed.items()})
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda inputs: list(
        request.infer(dict(inputs), share_inputs=True, share_outputs=True).values()
    )


def openvino(name: str, feed: Mapping[str, Any], threads: int) -> Call:
    return functools.partial(openvino_on(model_path(name), feed, threads), feed)


def torch_compile(name: str, feed: Mapping[str, Any], threads: int) -> Call:
    """With its weights frozen, which lets it fold batch norms and pack them."""
    import torch

    from benchmarks.models import build

    torch.set_num_threads(threads)
    compiled = torch.compile(build(name)[0], options={"freezing": True})
    inputs = list(map(torch.from_numpy, feed.values()))

    def call() -> list[Any]:
        with torch.no_grad():
            return [compiled(*inputs).numpy()]

    return call

"""ONNX Runtime as the reference for a whole model. It runs the user's file as it is."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from trimfleet.compiler.graph.source import session_options
from trimfleet.compiler.samples import given_inputs, sample_inputs
from trimfleet.core.errors import BadInputError, brief
from trimfleet.core.manifest import Port
from trimfleet.runtime.tensors import Array

_CUDA = "CUDAExecutionProvider"


def reference_session(
    path: Path, threads: int, changed: bytes | None = None
) -> onnxruntime.InferenceSession:
    """`changed` is a model to run in the file's place, with the same external weights."""
    options = session_options(threads, path.parent)
    return onnxruntime.InferenceSession(
        changed or str(path), options, providers=["CPUExecutionProvider"]
    )


def gpu_reference_session(path: Path) -> onnxruntime.InferenceSession | None:
    """None unless it really uses the GPU: ONNX Runtime falls back to the CPU by itself."""
    if _CUDA not in onnxruntime.get_available_providers():
        return None
    try:
        onnxruntime.preload_dlls()
        session = onnxruntime.InferenceSession(
            str(path), session_options(1, path.parent), providers=[_CUDA]
        )
    except Exception:  # Its errors share no base.
        return None
    session.disable_fallback()
    return session if _CUDA in session.get_providers() else None


def _share_of_nans(outputs: Sequence[Array]) -> float:
    return sum(int(np.isnan(each).sum()) for each in outputs) / max(1, sum(o.size for o in outputs))


def record_sample(
    path: Path,
    inputs: Sequence[Port],
    folder: Path,
    given: Path | None = None,
    changed: bytes | None = None,
) -> tuple[Port, ...]:
    """Saves the `given` or seeded inputs with ONNX Runtime's outputs, and describes those."""
    problem, samples = "", []
    which = "the given inputs" if given else "generated inputs"
    advice = "" if given else " Give real ones with --inputs FILE.npz."
    # A model that divides by an input, or takes its logarithm, needs positive values.
    for positive in (False,) if given else (False, True):
        feed = given_inputs(given, inputs) if given else sample_inputs(inputs, positive=positive)
        try:
            session = reference_session(path, 1, changed)
            outputs = session.run(None, feed)
        except Exception as error:
            problem = brief(error)
            continue
        names = [output.name for output in session.get_outputs()]
        for name, output in zip(names, outputs, strict=True):
            if not isinstance(output, np.ndarray) or output.dtype.kind not in "fiub":
                raise BadInputError(
                    f"output {name!r} is not a numeric tensor, which is unsupported"
                )
        samples.append((_share_of_nans(outputs), feed, outputs))
        if samples[-1][0] == 0:
            break
    if not samples:
        raise BadInputError(f"ONNX Runtime cannot run the model on {which}: {problem}.{advice}")
    nans, feed, outputs = min(samples, key=lambda sample: sample[0])
    if nans == 1:
        raise BadInputError(
            f"the model gives nothing but NaN on {which}, so no result could be checked.{advice}"
        )
    np.savez(folder / "inputs.npz", *feed.values())
    np.savez(folder / "outputs.npz", *outputs)
    return tuple(Port(n, o.shape, str(o.dtype)) for n, o in zip(names, outputs, strict=True))

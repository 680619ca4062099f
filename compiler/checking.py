"""The reference for a whole model, which runs the user's file as it is.

That is ONNX Runtime, or `onnx.reference` where ONNX Runtime lacks the opset or a kernel.
"""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx.external_data_helper import uses_external_data
from onnx.reference import ReferenceEvaluator

from trimfleet.compiler.graph import weights
from trimfleet.compiler.graph.source import is_plain, runtime_lacks, session_options
from trimfleet.compiler.samples import (
    ONNX_REFERENCE,
    ONNX_RUNTIME,
    Origin,
    given_inputs,
    sample_inputs,
)
from trimfleet.core.errors import BadInputError, brief
from trimfleet.core.manifest import Port
from trimfleet.runtime.tensors import Array

_CUDA = "CUDAExecutionProvider"


def _cpu_session(
    path: Path, threads: int, changed: bytes | None = None
) -> onnxruntime.InferenceSession:
    """`changed` is a model to run in the file's place, with the same external weights."""
    options = session_options(threads, path.parent)
    return onnxruntime.InferenceSession(
        changed or str(path), options, providers=["CPUExecutionProvider"]
    )


def _gpu_session(path: Path) -> onnxruntime.InferenceSession | None:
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


def session_to_time(path: Path, threads: int, *, gpu: bool) -> onnxruntime.InferenceSession | None:
    """ONNX Runtime on the model's own device. None if the file's opset is too old for it."""
    if gpu:
        return _gpu_session(path)
    try:
        return _cpu_session(path, threads)
    except Exception as error:
        if runtime_lacks(error):
            return None
        raise


def _reference_outputs(
    path: Path, changed: bytes | None, feed: dict[str, Array]
) -> tuple[str, list[str], list[Array]]:
    """Who computed them, their names, and the outputs."""
    try:
        session = _cpu_session(path, 1, changed)
        return ONNX_RUNTIME, [each.name for each in session.get_outputs()], session.run(None, feed)
    except Exception as error:
        if not runtime_lacks(error):
            raise
    model = onnx.load_model_from_string(changed or path.read_bytes())
    # The evaluator checks nothing, and would compute something for an invalid model too.
    onnx.shape_inference.infer_shapes(model, check_type=True)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    outside = {t.name: t for t in model.graph.initializer if uses_external_data(t)}
    mapped = {name: weights.mapped(tensor, path.parent) for name, tensor in outside.items()}
    for index in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[index].name in outside:
            del model.graph.initializer[index]
    with warnings.catch_warnings(action="ignore"):
        outputs: Any = ReferenceEvaluator(model).run(None, feed | mapped)
    arrays = [np.asarray(each) if isinstance(each, np.generic) else each for each in outputs]
    return ONNX_REFERENCE, [each.name for each in model.graph.output], arrays


def _share_of_nans(outputs: Sequence[Array]) -> float:
    return sum(int(np.isnan(each).sum()) for each in outputs) / max(1, sum(o.size for o in outputs))


def record_sample(
    path: Path,
    inputs: Sequence[Port],
    folder: Path,
    given: Path | None = None,
    changed: bytes | None = None,
    *,
    half: bool = False,
) -> tuple[Port, ...]:
    """Saves the `given` or seeded inputs with the reference's outputs, and describes those."""
    problem, samples = "", []
    which = "the given inputs" if given else "generated inputs"
    advice = "" if given else " Give real ones with --inputs FILE.npz."
    # A model that divides by an input, or takes its logarithm, needs positive values.
    for positive in (False,) if given else (False, True):
        feed = given_inputs(given, inputs) if given else sample_inputs(inputs, positive=positive)
        try:
            reference, names, outputs = _reference_outputs(path, changed, feed)
        except MemoryError:
            raise
        except Exception as error:
            problem = brief(error)
            continue
        for name, output in zip(names, outputs, strict=True):
            if not isinstance(output, np.ndarray) or not is_plain(output.dtype):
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
    Origin(reference, half).save(folder)
    np.savez(folder / "inputs.npz", *feed.values())
    np.savez(folder / "outputs.npz", *outputs)
    return tuple(Port(n, o.shape, str(o.dtype)) for n, o in zip(names, outputs, strict=True))

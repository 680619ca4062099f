"""Runs a tuned model on this host, to compare it with the torch source that it was made from."""

import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from trimfleet.client.onnx_files.model_file import Answers
from trimfleet.core.errors import TrimfleetError, UnsuitableHostError
from trimfleet.core.job import Job
from trimfleet.core.tolerance import tolerance

# The export may be one tolerance from torch, and the tuned model one from the export.
_STEPS = 2
# The error bound holds over many samples, and one sample may exceed it by this factor. An output
# with few values may be near zero by chance, so its relative error says nothing.
_ONE_SAMPLE, _LEAST_VALUES = 5, 8


class MismatchError(TrimfleetError):
    """A tuned model does not give its source's outputs."""

    reason = "mismatch"


def _run(folder: Path, inputs: Mapping[str, Any]) -> list[Any]:
    from trimfleet.runtime import load

    return list(load(folder).run(dict(inputs)))


def _narrow_difference(got: Any, want: Any, max_error: float) -> str:
    """Only floats are judged, since a small error may change an index or a comparison."""
    import numpy as np

    if want.dtype.kind != "f":
        return ""
    finite = np.isfinite(want)
    got, want = got[finite].astype(np.float64), want[finite].astype(np.float64)
    if not np.isfinite(got).all():
        return "it has a NaN or an infinity where torch has a number"
    error, size = np.linalg.norm(got - want), np.linalg.norm(want)
    if want.size < _LEAST_VALUES or not size or error <= _ONE_SAMPLE * max_error * size:
        return ""
    return f"its relative error is {error / size:.3g}, far above the bound of {max_error:g}"


def _difference(got: Any, want: Any, job: Job) -> str:
    import numpy as np  # Slow to load, and most commands need none.

    got = np.asarray(got)
    if got.shape != want.shape:
        return f"its shape is {got.shape}, not {want.shape}"
    options = job.tuning.options
    if job.narrowed and job.narrowed.narrowing:
        return _narrow_difference(got, want, options.max_error)
    if want.dtype.kind == "f":
        largest = float(np.abs(want[np.isfinite(want)]).max(initial=0))
        each, floor = tolerance(want.itemsize, largest, options.on_tensor_cores)
        right = np.isclose(got, want, _STEPS * each, _STEPS * floor, equal_nan=True)
    else:
        right = got == want
    if np.all(right):
        return ""
    if job.result and job.result.evaluation.accuracy:
        # On tensor cores, the agent also allows what the type's rounding explains.
        return _narrow_difference(got, want, options.max_error)
    first = np.argmin(right)
    return f"element {first} is {got.flat[first]}, not {want.flat[first]}"


def require_match(folder: Path, answers: Answers, job: Job) -> None:
    """The fleet compares with the export, and only this side has torch's own outputs."""
    assert job.result is not None
    if job.result.evaluation.unchecked:
        return
    try:
        # TVM's pool belongs to the thread that runs a model, pins it, and does not survive a fork.
        with ThreadPoolExecutor(1) as thread:
            found = thread.submit(_run, folder, answers.inputs).result()
    except UnsuitableHostError:
        warnings.warn(
            f"{job.name} cannot run on this host, so it was compared with torch only by way of "
            "its export to ONNX",
            stacklevel=1,
        )
        return
    for number, (got, want) in enumerate(zip(found, answers.outputs, strict=True)):
        if difference := _difference(got, want, job):
            raise MismatchError(
                f"{job.name}: the tuned model differs from torch in output {number}: {difference}. "
                "It was not written. Report this as a fault of trimfleet, and try excluding "
                "sketches meanwhile."
            )

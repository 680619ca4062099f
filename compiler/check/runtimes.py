"""Runs a model as it is written, for its outputs, or at ONNX Runtime's best, for its time."""

import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx.external_data_helper import uses_external_data
from onnx.reference import ReferenceEvaluator

from trimfleet.compiler.check.exact_integers import runtime_saturates, with_float_products
from trimfleet.compiler.check.samples import ONNX_REFERENCE, ONNX_RUNTIME
from trimfleet.compiler.graph import weights
from trimfleet.compiler.graph.source import cpu_session, runtime_lacks
from trimfleet.compiler.graph.support import inlined
from trimfleet.runtime.tensors import Array

Run = Callable[[dict[str, Array]], Sequence[Array]]


def session_to_time(path: Path, threads: int) -> onnxruntime.InferenceSession | None:
    """ONNX Runtime at its best, on the CPU. None if it cannot load the file."""
    try:
        return cpu_session(str(path), path.parent, threads, optimised=True)
    except Exception as error:
        if runtime_lacks(error):
            return None
    return cpu_session(str(path), path.parent, threads)  # Its optimiser fails on some valid models.


def _evaluator(model: onnx.ModelProto, blobs: Path) -> Run:
    # The evaluator checks nothing, and would compute something for an invalid model too.
    onnx.shape_inference.infer_shapes(model, check_type=True)
    model = inlined(model)
    outside = {t.name: t for t in model.graph.initializer if uses_external_data(t)}
    mapped = {name: weights.array_of(tensor, blobs) for name, tensor in outside.items()}
    for index in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[index].name in outside:
            del model.graph.initializer[index]
    evaluator = ReferenceEvaluator(model)

    def run(feed: dict[str, Array]) -> list[Array]:
        with warnings.catch_warnings(action="ignore"):
            outputs: Any = evaluator.run(None, feed | mapped)
        return [np.asarray(each) if isinstance(each, np.generic) else each for each in outputs]

    return run


class Reference:
    """Runs a model. It falls back to `onnx.reference` if ONNX Runtime lacks something."""

    def __init__(self, model: Path | onnx.ModelProto, blobs: Path) -> None:
        self._given, self._blobs = model, blobs
        self._run: Run | None = None
        self.name = ONNX_RUNTIME

    @property
    def is_loaded(self) -> bool:
        return self._run is not None

    def _model(self) -> onnx.ModelProto:
        given = self._given
        return onnx.load_model_from_string(given.read_bytes()) if isinstance(given, Path) else given

    def _session(self) -> onnxruntime.InferenceSession:
        if runtime_saturates():
            return cpu_session(with_float_products(self._model()).SerializeToString(), self._blobs)
        given = self._given
        loadable = str(given) if isinstance(given, Path) else given.SerializeToString()
        return cpu_session(loadable, self._blobs)

    def run(self, feed: dict[str, Array], *, may_fall_back: bool) -> Sequence[Array]:
        try:
            if self._run is None:
                self._run = functools.partial(self._session().run, None)
            return self._run(feed)
        except Exception as error:
            if not may_fall_back or self.name == ONNX_REFERENCE or not runtime_lacks(error):
                raise
        self._run = _evaluator(self._model(), self._blobs)
        self.name = ONNX_REFERENCE
        return self._run(feed)

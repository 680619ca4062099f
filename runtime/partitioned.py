"""Runs a model of which some nodes stay ONNX: in ONNX Runtime, with its regions as operators."""

import ctypes
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from trimfleet.core.errors import TrimfleetError, UnsuitableHostError, brief
from trimfleet.core.manifest import Manifest
from trimfleet.core.ranges import require_within
from trimfleet.runtime.model import Model, validated
from trimfleet.runtime.native import function_of, plans_of
from trimfleet.runtime.tensors import Array

OWN_NODES = "ONNX Runtime's own nodes"
"""What a profile calls the time outside the regions."""
_REMEMBERED = 1024


def session_with(
    library: ctypes.CDLL, model: Path | bytes, options: onnxruntime.SessionOptions
) -> onnxruntime.InferenceSession:
    """An ONNX Runtime session with the library's operators.

    Given the name of a library that is loaded already, ONNX Runtime gets that very one.
    """
    options.register_custom_ops_library(library._name)
    try:
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception:  # Its optimiser fails on some valid models. Its errors share no base.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


class PartitionedModel(Model):
    """A model that ONNX Runtime runs, with our regions as custom operators."""

    def __init__(self, manifest: Manifest, library: ctypes.CDLL, path: Path, threads: int) -> None:
        super().__init__(manifest)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        options.add_session_config_entry("session.x64quantprecision", "1")  # As it was checked.
        try:
            self._session = session_with(library, path, options)
        except Exception as error:
            raise UnsuitableHostError(
                f"ONNX Runtime {onnxruntime.__version__} cannot load {path}: {brief(error)}. "
                "Use a version of ONNX Runtime that can run the original ONNX model. If the folder "
                "holds symbolic links, replace them with the files (`cp -rL`)."
            ) from None
        self._plans = plans_of(library)
        self._fitting: set[object] = set()
        self._record_times = function_of(library, "trimfleet_record_times", None, ctypes.c_void_p)

    def _require_fit(self, feed: Mapping[str, Array]) -> None:
        """Remembers what fitted, since checking ranges takes as long as a small model's run."""
        kinds = tuple((array.shape, array.dtype) for array in feed.values())
        if kinds in self._fitting:
            return
        for port in self.manifest.inputs:
            validated(port, feed[port.name], self.manifest.ranges)
        require_within(self.manifest.ranges, {name: array.shape for name, array in feed.items()})
        if len(self._fitting) >= _REMEMBERED:
            self._fitting.clear()
        self._fitting.add(kinds)

    def _run(self, values: Sequence[Any]) -> list[Any]:
        pairs = zip(self.manifest.inputs, values, strict=True)
        feed = {port.name: np.asarray(value) for port, value in pairs}
        self._require_fit(feed)
        try:
            return list(self._session.run(None, feed))
        except Exception as error:
            raise TrimfleetError(f"ONNX Runtime failed on these inputs: {brief(error)}") from None

    def timed_entries(self, inputs: Mapping[str, Any]) -> dict[str, list[tuple[str, float]]]:
        """As `timed_calls`, for each region that ran, and for `OWN_NODES`."""
        return self._by_entry(self._in_order(inputs))

    def _by_entry(self, values: Sequence[Any]) -> dict[str, list[tuple[str, float]]]:
        seconds = [np.zeros(plan.call_count) for plan in self._plans.values()]
        addresses = (ctypes.c_void_p * len(seconds))(*(each.ctypes.data for each in seconds))
        self._record_times(addresses)
        try:
            began = time.perf_counter()
            self._run(values)
            rest = time.perf_counter() - began - sum(each.sum() for each in seconds)
        finally:
            self._record_times(None)
        pairs = zip(self._plans.items(), seconds, strict=True)
        regions = {name: plan.timed(each.tolist()) for (name, plan), each in pairs if each.any()}
        return regions | {OWN_NODES: [(OWN_NODES, float(rest))]}

    def _timed(self, values: Sequence[Any]) -> list[tuple[str, float]]:
        return [call for calls in self._by_entry(values).values() for call in calls]

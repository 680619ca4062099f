"""One run of a model, as the dispatcher takes it: call by call, or else as one block."""

import ctypes
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from trimfleet.core.ranges import require_within
from trimfleet.runtime.model import Model, validated, wrong_inputs
from trimfleet.runtime.native import Internals, NativeModel
from trimfleet.runtime.tensors import Array
from trimfleet.server.engine.dispatcher import Runner, RunWhole

Feed = Mapping[str, Any]
"""Arrays by input name."""


@dataclass(slots=True)
class Run:
    """Checked inputs in the model's order, and the outputs once they are there.

    `addresses` and `values` are those of runtime/c/plan.h. A run of one block has neither, and
    gets its `error` or its `outputs`, and its `seconds`, from `OneBlock.perform`.
    """

    inputs: list[Array]
    outputs: list[Any]
    addresses: Any = None
    values: Any = None
    error: Exception | None = None
    seconds: float = 0.0


class Runnable(ABC):
    """A loaded model. If it has `exact_cores`, it runs on no other count."""

    calls: list[str]
    runner: Runner
    exact_cores = 0

    def __init__(self, model: Model) -> None:
        self.model, self.manifest = model, model.manifest

    @abstractmethod
    def prepare(self, inputs: Feed) -> Run:
        """Raises BadInputError unless the model takes these inputs."""


class CallByCall(Runnable):
    """A native model, whose calls the dispatcher makes itself."""

    def __init__(self, model: NativeModel) -> None:
        super().__init__(model)
        self._inside = inside = Internals(model)
        names = (f"trimfleet_{name}_1" for name in ("begin", "perform", "end", "version"))
        functions = (ctypes.cast(getattr(inside.library, n, 0), ctypes.c_void_p) for n in names)
        self.calls, self.runner = inside.call_names, Runner(inside.engine, *functions)

    @staticmethod
    def suits(model: NativeModel) -> bool:
        inside = Internals(model)
        return hasattr(inside.library, "trimfleet_perform_1") and bool(inside.call_names)

    def prepare(self, inputs: Feed) -> Run:
        return Run(*self._inside.operands(inputs))


class OneBlock(Runnable):
    """A model of any other kind, which runs through Python while the dispatcher holds its cores.

    It has threads of its own, since TVM starts a pool for each thread that ever calls it.
    """

    def __init__(self, model: Model, threads: int, cores: int, run_whole: Any) -> None:
        super().__init__(model)
        self.calls, self.runner = ["model"], Runner(run_whole=ctypes.cast(run_whole, RunWhole))
        self.runner.one_at_a_time = bool(model.manifest.gpu)
        self.exact_cores = 1 if model.manifest.gpu else threads
        self._callers = ThreadPoolExecutor(1 if model.manifest.gpu else cores // threads)
        self._names = [port.name for port in model.manifest.inputs]

    def prepare(self, inputs: Feed) -> Run:
        if not isinstance(inputs, Mapping) or inputs.keys() != set(self._names):
            raise wrong_inputs(self.manifest.inputs, inputs)
        ports, ranges = self.manifest.inputs, self.manifest.ranges
        feed = {port.name: validated(port, np.asarray(inputs[port.name]), ranges) for port in ports}
        require_within(ranges, {name: array.shape for name, array in feed.items()})
        return Run(list(feed.values()), [])

    def perform(self, run: Run) -> None:
        feed, began = dict(zip(self._names, run.inputs, strict=True)), time.perf_counter()
        try:
            run.outputs = self._callers.submit(self.model.run, feed).result()
        except Exception as error:  # It goes to the request's future.
            run.error = error
        run.seconds = time.perf_counter() - began

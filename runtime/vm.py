"""Runs a model on TVM's virtual machine: one of format 1, or one whose sizes depend on its data."""

import functools
import shutil
import tempfile
import threading
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from trimfleet.core.errors import BadInputError, UnsuitableHostError
from trimfleet.core.manifest import (
    LIBRARY,
    MAIN_ENTRY,
    NATIVE_VERSION,
    WEIGHTS,
    Manifest,
    Port,
)
from trimfleet.runtime import cuda, cudart, transfers
from trimfleet.runtime.model import Model, validated
from trimfleet.runtime.tensors import Array, aligned
from trimfleet.runtime.threads import use_threads

_CARRY_ON = 0


def shared(arrays: Sequence[Array]) -> list[Any]:
    """TVM tensors over the same memory as the aligned `arrays`."""
    # numpy gives an empty array strides that TVM does not take for compact.
    return [tvm.runtime.from_dlpack(a) if a.size else tvm.runtime.tensor(a) for a in arrays]


class _VmModel(Model):
    def __init__(self, manifest: Manifest, library: Any, device: Any) -> None:
        super().__init__(manifest)
        self._library, self._device = library, device

    def _timed(self, values: Sequence[Any]) -> list[tuple[str, float]]:
        machine, timed = VirtualMachine(self._library, self._device), []

        def note(_function: object, name: str, before: bool, *_: object) -> int:
            if not name.startswith("vm.builtin"):
                self._device.sync()
                timed.append((str(name), time.perf_counter()))
            return _CARRY_ON

        machine.set_instrument(note)
        self._run(values, machine[MAIN_ENTRY])
        pairs = zip(timed[::2], timed[1::2], strict=True)
        return [(name, ended - began) for (name, began), (_, ended) in pairs]

    @abstractmethod
    def _run(self, values: Sequence[Any], main: Any = None) -> list[Any]:
        """Runs the model through `main`, or by default through its own entry."""


class CpuModel(_VmModel):
    """A model that TVM's virtual machine runs on the CPU."""

    def __init__(
        self, manifest: Manifest, library: Any, weights: Sequence[Array], threads: int
    ) -> None:
        super().__init__(manifest, library, tvm.cpu())
        self._threads = threads
        self._weights = tvm_ffi.Array(shared(aligned(weights)))
        self._local = threading.local()
        self._use_threads = use_threads
        if manifest.version == NATIVE_VERSION:  # It runs on its own pool, and not on TVM's.
            self._use_threads = library.get_function("trimfleet_use_threads", query_imports=True)

    def _run(self, values: Sequence[Any], main: Any = None) -> list[Any]:
        local, ports = self._local, self.manifest.inputs
        if not hasattr(local, "main"):
            local.arrays = aligned([np.zeros(port.shape, port.dtype) for port in ports])
            local.tensors = shared(local.arrays)
            local.main = VirtualMachine(self._library, self._device)[MAIN_ENTRY]
        for port, array, value in zip(ports, local.arrays, values, strict=True):
            array[...] = validated(port, np.asarray(value))
        self._use_threads(self._threads)
        outputs = (main or local.main)(*local.tensors, self._weights)
        return [np.from_dlpack(output).copy() for output in outputs]


class GpuModel(_VmModel):
    """A model on a GPU. TVM's virtual machine launches its kernels.

    If the manifest allows a CUDA graph, the machine runs only while that is captured. A call then
    copies the inputs, launches the graph, copies the outputs and waits once.
    """

    # Calls take turns, since a model's memory is fixed and all models use one stream.
    _turn = threading.RLock()

    def __init__(
        self, manifest: Manifest, library: Any, weights: Sequence[Array], device: Any
    ) -> None:
        super().__init__(manifest, library, device)
        cuda.mend_host_operators()
        with self._turn:
            cudart.use_device(device.index)
            self._inputs = [transfers.Input(port, device) for port in manifest.inputs]
            self._outputs = [transfers.Output(device) for _ in manifest.outputs]
            on_device = tvm_ffi.Array([tvm.runtime.tensor(each, device) for each in weights])
            self._arguments = [*(each.tensor for each in self._inputs), on_device]
            self._machine = VirtualMachine(library, device)
            self._main, self._storages = self._machine[MAIN_ENTRY], list[object]()
            self._graph = self._captured() if manifest.cuda_graph else None

    def _follow(self, results: Sequence[Any]) -> None:
        for output, tensor in zip(self._outputs, results, strict=True):
            output.follow(tensor)

    def _captured(self) -> cudart.Graph:
        """Keeps the memory that the machine takes, or its pool would lend that to other models."""
        storages = self._storages

        def keep(_function: object, name: str, before: bool, result: object, *_: object) -> int:
            if name == "vm.builtin.alloc_storage" and not before:
                storages.append(result)
            return _CARRY_ON

        # A rehearsal loads the kernels and fills the pool, so that the capture allocates nothing.
        rehearsal = VirtualMachine(self._library, self._device)
        rehearsal.set_instrument(keep)
        rehearsal[MAIN_ENTRY](*self._arguments)
        cudart.synchronise()
        del rehearsal
        storages.clear()
        self._machine.set_instrument(keep)
        results: list[Any] = []
        graph = cudart.Graph(self._device, lambda: results.extend(self._main(*self._arguments)))
        self._follow(results)
        return graph

    def _borrowed(self, port: Port, value: Any) -> Any:
        try:
            tensor = cuda.borrowed(value)
        except (RuntimeError, BufferError, ValueError) as error:
            raise BadInputError(
                f"input {port.name!r} cannot be shared through DLPack ({error}). Give a contiguous "
                "tensor with no storage offset, such as `x.contiguous().clone()` in torch."
            ) from None
        if tensor.device != self._device:
            raise BadInputError(
                f"input {port.name!r} is on {tensor.device}, and the model on {self._device}. Move "
                "the tensor there, or choose the model's GPU with `load(..., gpu=N)`."
            )
        return validated(port, tensor)

    def _run(self, values: Sequence[Any], main: Any = None) -> list[Any]:
        there = list(map(cuda.is_on_gpu, values))
        with self._turn:
            cudart.use_device(self._device.index)  # torch lends a tensor only on the current GPU.
            checked = [
                self._borrowed(port, value) if on_gpu else validated(port, np.asarray(value))
                for port, value, on_gpu in zip(self.manifest.inputs, values, there, strict=True)
            ]
            for own, value, on_gpu in zip(self._inputs, checked, there, strict=True):
                if on_gpu:
                    own.copy_from(value)
                else:
                    own.upload(value)
            if main is not None:  # Only its time is wanted, and the graph's outputs stay in place.
                main(*self._arguments)
                cudart.synchronise()
                return []
            if self._graph:
                self._graph.launch()
            else:
                self._follow(self._main(*self._arguments))
            if any(there):
                tensors = [output.duplicate() for output in self._outputs]
                cudart.synchronise()
                return tensors
            staged = [output.download() for output in self._outputs]
            cudart.synchronise()
            return [array.copy() for array in staged]


def device_seconds(model: Model, inputs: Mapping[str, Any], runs: int) -> float:
    """The mean time of a CUDA model's run by its GPU's clock, with the inputs already there.

    A model without a graph is launched from the host, and the GPU's waits for the host count.
    """
    if not isinstance(model, GpuModel):
        raise BadInputError("only a CUDA model can be timed on a GPU")
    with model._turn:
        model.run(inputs)
        if model._graph:
            return model._graph.seconds(runs) / runs
        launch = functools.partial(model._main, *model._arguments)
        return cudart.device_seconds(launch, runs, warm_up=True) / runs


_opened: dict[Path, str] = {}


def open_for_tvm(path: Path, digest: str) -> Any:
    try:
        real = path.resolve()
        if real.suffix == ".so" and _opened.setdefault(real, digest) == digest:
            return tvm.runtime.load_module(str(real))
        # TVM goes by the suffix of what a link points to. And the dynamic loader knows libraries
        # by path, so it would hand back the one that it has.
        with tempfile.TemporaryDirectory() as folder:
            return tvm.runtime.load_module(str(shutil.copy(path, folder)))
    except RuntimeError as error:
        raise UnsuitableHostError(
            f"TVM {tvm.__version__} cannot load {path}: {error}. "
            "Install the TVM version that its manifest names."
        ) from None


def open_model(folder: Path, manifest: Manifest, threads: int, gpu: int) -> Model:
    device = cuda.gpu_device(gpu) if manifest.gpu else None
    library = open_for_tvm(folder / LIBRARY, manifest.sha256[LIBRARY])
    with np.load(folder / WEIGHTS) as archive:
        weights = list(archive.values())
    if device is not None:
        return GpuModel(manifest, library, weights, device)
    return CpuModel(manifest, library, weights, threads)

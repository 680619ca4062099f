"""A tuned model in memory."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import GRAPH_ENTRY, PLAIN_ENTRY, Manifest, Port
from trimfleet.core.units import format_shape
from trimfleet.runtime import cuda
from trimfleet.runtime.tensors import Array, aligned, shared
from trimfleet.runtime.threads import use_threads

_CARRY_ON = 0


class Model(ABC):
    """Made by `load`. Several threads may call `run` at once; they share the weights.

    `manifest` holds the folder's manifest.json, as attributes.
    """

    def __init__(self, manifest: Manifest, library: Any, device: Any) -> None:
        self.manifest = manifest
        self._library, self._device = library, device
        self._names = {port.name for port in manifest.inputs}

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """Arrays by ONNX input name, to a list of new arrays in ONNX output order.

        A CUDA model also takes DLPack tensors on its GPU, without copying them. If it is given
        any, its outputs stay on the GPU, as DLPack tensors.
        """
        return self._run(self._in_order(inputs))

    def timed_calls(self, inputs: Mapping[str, Any]) -> list[tuple[str, float]]:
        """Runs the model once, and returns each kernel call's symbol and seconds, in order."""
        machine, timed = VirtualMachine(self._library, self._device), []

        def note(_function: object, name: str, before: bool, *_: object) -> int:
            if not name.startswith("vm.builtin"):
                self._device.sync()
                timed.append((str(name), time.perf_counter()))
            return _CARRY_ON

        machine.set_instrument(note)
        self._run(self._in_order(inputs), machine[PLAIN_ENTRY])
        pairs = zip(timed[::2], timed[1::2], strict=True)
        return [(name, ended - began) for (name, began), (_, ended) in pairs]

    def _in_order(self, inputs: Mapping[str, Any]) -> list[Any]:
        ports = self.manifest.inputs
        if not isinstance(inputs, Mapping) or inputs.keys() != self._names:
            given = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
            names = [port.name for port in ports]
            raise BadInputError(f"run() takes a dict with the inputs {names}, but got {given}")
        return [inputs[port.name] for port in ports]

    @abstractmethod
    def _run(self, values: Sequence[Any], main: Any = None) -> list[Any]:
        """By default through the model's own entry."""


class CpuModel(Model):
    def __init__(
        self, manifest: Manifest, library: Any, weights: Sequence[Array], threads: int
    ) -> None:
        super().__init__(manifest, library, tvm.cpu())
        self._threads = threads
        self._weights = tvm_ffi.Array(shared(aligned(weights)))
        self._local = threading.local()

    def _run(self, values: Sequence[Any], main: Any = None) -> list[Any]:
        local, ports = self._local, self.manifest.inputs
        if not hasattr(local, "main"):
            local.arrays = aligned([np.zeros(port.shape, port.dtype) for port in ports])
            local.tensors = shared(local.arrays)
            local.main = VirtualMachine(self._library, self._device)[PLAIN_ENTRY]
        for port, array, value in zip(ports, local.arrays, values, strict=True):
            array[...] = _validated(port, np.asarray(value))
        use_threads(self._threads)
        outputs = (main or local.main)(*local.tensors, self._weights)
        return [np.from_dlpack(output).copy() for output in outputs]


class GpuModel(Model):
    # Calls take turns: a graph's memory is fixed, and capturing one forbids other allocations.
    _turn = threading.Lock()

    def __init__(
        self, manifest: Manifest, library: Any, weights: Sequence[Array], device: Any
    ) -> None:
        super().__init__(manifest, library, device)
        cuda.mend_host_operators()
        with self._turn:
            self._weights = tvm_ffi.Array([tvm.runtime.tensor(each, device) for each in weights])
            self._inputs = [tvm.runtime.empty(p.shape, p.dtype, device) for p in manifest.inputs]
            entry = GRAPH_ENTRY if manifest.cuda_graph else PLAIN_ENTRY
            self._main = VirtualMachine(library, device)[entry]
        if manifest.cuda_graph:  # Captured now, since other CUDA work of the process must wait.
            self._run([np.zeros(port.shape, port.dtype) for port in manifest.inputs])

    def _borrowed(self, port: Port, value: Any) -> Any:
        try:
            tensor = cuda.borrowed(value)
        except (RuntimeError, BufferError, ValueError) as error:
            raise BadInputError(
                f"input {port.name!r} cannot be used where it is ({error}). Give a contiguous "
                "tensor that starts its memory, such as a clone."
            ) from None
        if tensor.device != self._device:
            raise BadInputError(
                f"input {port.name!r} is on {tensor.device}, and the model on {self._device}"
            )
        return _validated(port, tensor)

    def _run(self, values: Sequence[Any], main: Any = None) -> list[Any]:
        ports, there = self.manifest.inputs, list(map(cuda.is_on_gpu, values))
        with self._turn:
            if any(there):  # Makes the GPU this thread's current one, without which torch refuses.
                self._device.sync()
            tensors = [
                self._borrowed(port, value)
                if on_gpu
                else own.copyfrom(_validated(port, np.asarray(value)))
                for port, own, value, on_gpu in zip(ports, self._inputs, values, there, strict=True)
            ]
            outputs = (main or self._main)(*tensors, self._weights)
            if not any(there):
                return [output.numpy() for output in outputs]
            # An output may be the model's own memory, which the next call would overwrite.
            copies = [output.copyto(self._device) for output in outputs]
            self._device.sync()
            return copies


def _validated(port: Port, tensor: Any) -> Any:
    if tuple(tensor.shape) != port.shape:
        raise BadInputError(
            f"input {port.name!r} has shape {format_shape(tuple(tensor.shape))}, but the model was "
            f"tuned for {format_shape(port.shape)}. Reshape it, or tune again with --shape."
        )
    if tensor.dtype != port.dtype:
        raise BadInputError(
            f"input {port.name!r} is {tensor.dtype}, but the model takes {port.dtype}. "
            f"Convert it with .astype('{port.dtype}')."
        )
    return tensor

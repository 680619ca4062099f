"""Runs a model on TVM's virtual machine: one of format 1, or one whose sizes depend on its data."""

import shutil
import tempfile
import threading
import time
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from trimfleet.core.errors import BadInputError, UnsuitableHostError
from trimfleet.core.manifest import (
    GRAPH_ENTRY,
    LIBRARY,
    MAIN_ENTRY,
    NATIVE_VERSION,
    WEIGHTS,
    Manifest,
    Port,
)
from trimfleet.runtime import cuda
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
    """A model that TVM's virtual machine runs on a GPU."""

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
            entry = GRAPH_ENTRY if manifest.cuda_graph else MAIN_ENTRY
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
        return validated(port, tensor)

    def _run(self, values: Sequence[Any], main: Any = None) -> list[Any]:
        ports, there = self.manifest.inputs, list(map(cuda.is_on_gpu, values))
        with self._turn:
            if any(there):  # Makes the GPU this thread's current one, without which torch refuses.
                self._device.sync()
            tensors = [
                self._borrowed(port, value)
                if on_gpu
                else own.copyfrom(validated(port, np.asarray(value)))
                for port, own, value, on_gpu in zip(ports, self._inputs, values, there, strict=True)
            ]
            outputs = (main or self._main)(*tensors, self._weights)
            if not any(there):
                return [output.numpy() for output in outputs]
            # An output may be the model's own memory, which the next call would overwrite.
            copies = [output.copyto(self._device) for output in outputs]
            self._device.sync()
            return copies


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

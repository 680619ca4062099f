"""Loads built kernels of one workload, with the tensors that they are called with."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from trimfleet.agent.workers import sandbox, timing
from trimfleet.agent.workers.steps import Built
from trimfleet.compiler.build import LIBRARY, member_of, packings_of, symbol_of
from trimfleet.compiler.check.reference import poisoned
from trimfleet.compiler.kernel.base import Packing
from trimfleet.compiler.target import Target
from trimfleet.compiler.toolchain import link_native
from trimfleet.compiler.workload import Workload
from trimfleet.runtime.cuda import gpu_device
from trimfleet.runtime.native import function_of, open_library
from trimfleet.runtime.tensors import Array, aligned

# Bounds on the copies of the weights: enough to outgrow the caches, and quick to make.
_MAX_COPIES, _MAX_FOOTPRINT_BYTES = 64, 64 * 2**20
# The dynamic loader knows libraries by path, so a path is never used twice.
_names = (f"{number}.so" for number in itertools.count())


def _library_of(built: Built) -> Path:
    """A kernel is an object file, or a library if its name says so."""
    path = Path(built.path)
    if path.suffix == ".so":
        return path
    link_native([path], library := Path(next(_names)))
    return library


def kernel_in(library: Path, symbol: str, threads: int) -> Callable[[Any], None]:
    """A function that runs the kernel as a delivered model would, on `addresses_of` its tensors."""
    return kernel_of(open_library(library.read_bytes(), library), symbol, threads)


def kernel_of(
    loaded: ctypes.CDLL,
    symbol: str,
    threads: int,
    values: Sequence[int] = (0,),
    shapes: Sequence[int] = (),
) -> Callable[[Any], None]:
    """A loop nest with live sizes needs a run's `values`, and each shape's place among them."""
    address = ctypes.c_void_p
    lists = [(ctypes.c_int64 * len(each))(*each) if each else None for each in (values, shapes)]
    kernel = ctypes.cast(loaded[f"__tvm_ffi_{symbol}"], address)
    types = (address, address, ctypes.c_int, ctypes.c_int, address, address)
    call_kernel = function_of(loaded, "trimfleet_call_with_shapes", ctypes.c_char_p, *types)

    def call(addresses: Any) -> None:
        if problem := call_kernel(kernel, addresses, len(addresses), threads, *lists):
            raise MemoryError(problem.decode())

    return call


def addresses_of(arrays: Sequence[Array]) -> Any:
    return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))


class CpuHarness:
    """Calls a workload's kernels. They rotate through copies of the weights, to keep those cold."""

    def __init__(
        self, workload: Workload, inputs: Sequence[Array], target: Target, footprint_bytes: int
    ) -> None:
        self._workload, self._inputs, self._target = workload, inputs, target
        self._footprint_bytes = min(footprint_bytes, _MAX_FOOTPRINT_BYTES)
        variable = [i for i, arg in enumerate(workload.args) if not arg.constant]
        arrays = aligned([*(inputs[i] for i in variable), poisoned(workload.timed.out)])
        self._fixed = dict(zip([*variable, len(inputs)], arrays, strict=True))
        if workload.sizes:
            self._fixed[len(inputs) + 1] = np.array(workload.sizes, np.int64)
        self._out = arrays[-1]
        self._rotations: dict[str, Iterator[Any]] = {}
        self._copies: list[list[Array]] = []

    def _rotation(self, packings: Mapping[int, Packing]) -> Iterator[Any]:
        """Argument lists that differ in their copy of the weights."""
        constants = {
            i: packings[i].apply(array) if i in packings else array
            for i, array in enumerate(self._inputs)
            if i not in self._fixed
        }
        size = sum(array.nbytes for array in constants.values())
        copies = max(1, min(_MAX_COPIES, self._footprint_bytes // size)) if size else 1
        self._copies.append(aligned([*constants.values()] * copies))
        tensors = iter(self._copies[-1])
        indices = range(len(self._fixed) + len(constants))
        return itertools.cycle(
            [
                addresses_of(
                    [self._fixed[i] if i in self._fixed else next(tensors) for i in indices]
                )
                for _ in range(copies)
            ]
        )

    def _arguments(self, built: Built) -> Iterator[Any]:
        packings = packings_of(self._workload, built.candidate, self._target)
        if repr(packings) not in self._rotations:
            self._rotations[repr(packings)] = self._rotation(packings)
        return self._rotations[repr(packings)]

    def _call(self, library: Path, arguments: Iterator[Any]) -> timing.Call:
        kernel = kernel_in(library, symbol_of(self._workload), self._target.threads)
        return functools.partial(self._run, kernel, arguments)

    def _run(self, kernel: Callable[[Any], None], arguments: Iterator[Any]) -> None:
        """A method, so that a call keeps the harness's arrays alive."""
        kernel(next(arguments))

    def calls(self, kernels: Sequence[Built]) -> list[timing.Call]:
        # The step has every core, so the linker runs while the weights are packed.
        with ThreadPoolExecutor(1) as linker:
            libraries = linker.map(_library_of, kernels)
            arguments = list(map(self._arguments, kernels))
        sandbox.forbid_processes()
        return list(map(self._call, libraries, arguments))

    def output(self) -> Array:
        return self._out


class GpuHarness:
    """Calls a workload's kernels on tensors in the GPU's memory."""

    def __init__(self, workload: Workload, inputs: Sequence[Array], target: Target) -> None:
        sandbox.forbid_processes()
        self._workload, self._inputs, self._target = workload, inputs, target
        self._device = gpu_device()
        self._out = tvm.runtime.tensor(poisoned(workload.out), self._device)

    def _call(self, built: Built) -> timing.Call:
        path = Path(next(_names))
        path.write_bytes(member_of(Path(built.path), LIBRARY))
        library = tvm.runtime.load_module(str(path))
        path.unlink()
        packings = packings_of(self._workload, built.candidate, self._target)
        args = [
            tvm.runtime.tensor(packings[i].apply(x) if i in packings else x, self._device)
            for i, x in enumerate(self._inputs)
        ]
        return timing.GpuCall(library, symbol_of(self._workload), self._device, [*args, self._out])

    def calls(self, kernels: Sequence[Built]) -> list[timing.Call]:
        return list(map(self._call, kernels))

    def output(self) -> Array:
        return np.asarray(self._out.numpy())


def harness_for(
    workload: Workload, inputs: Sequence[Array], target: Target, footprint_bytes: int = 0
) -> CpuHarness | GpuHarness:
    if target.gpu:
        return GpuHarness(workload, inputs, target)
    return CpuHarness(workload, inputs, target, footprint_bytes)

"""Loads built kernels of one workload, with the tensors that they are called with."""

import ctypes
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from trimfleet.agent.workers import sandbox, timing
from trimfleet.agent.workers.blocks import Block
from trimfleet.agent.workers.gpu_call import GpuCall, copies_on
from trimfleet.agent.workers.steps import Built
from trimfleet.compiler.build import LIBRARY, member_of, packings_of, symbol_of
from trimfleet.compiler.check.reference import poisoned
from trimfleet.compiler.kernel.base import Packing
from trimfleet.compiler.target import Target
from trimfleet.compiler.toolchain import link_kernel
from trimfleet.compiler.workload import Workload
from trimfleet.runtime.cuda import gpu_device, takes_workspace
from trimfleet.runtime.cudart import l2_bytes
from trimfleet.runtime.native import function_of, open_library
from trimfleet.runtime.tensors import Array

# Bounds on the copies of the weights: enough to outgrow the caches, and quick to make.
_MAX_COPIES, _MAX_FOOTPRINT_BYTES = 64, 64 * 2**20
_MAX_GPU_COPIES, _L2_MULTIPLE = 512, 2
# The dynamic loader knows libraries by path, so a path is never used twice.
_names = (f"{number}.so" for number in itertools.count())


def _library_of(built: Built) -> Path:
    """A kernel is an object file, or a library if its name says so."""
    path = Path(built.path)
    if path.suffix == ".so":
        return path
    link_kernel(path, library := Path(next(_names)))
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
    """Calls a workload's kernels. They rotate through copies of the weights, to keep those cold.

    With `read_only`, a kernel that writes to an input crashes, and so cannot spoil it for others.
    """

    def __init__(
        self,
        workload: Workload,
        inputs: Sequence[Array],
        target: Target,
        footprint_bytes: int,
        *,
        read_only: bool = False,
    ) -> None:
        self._workload, self._inputs, self._target = workload, inputs, target
        self._footprint_bytes = min(footprint_bytes, _MAX_FOOTPRINT_BYTES)
        self._read_only, self._poison = read_only, poisoned(workload.timed.out)
        variable = {i: inputs[i] for i, arg in enumerate(workload.args) if not arg.constant}
        if workload.sizes:
            variable[len(inputs) + 1] = np.array(workload.sizes, np.int64)
        arrays = self._block().fill([*variable.values()])
        (self._out,) = Block().fill([self._poison])
        self._fixed = dict(zip(variable, arrays, strict=True)) | {len(inputs): self._out}

    def _block(self) -> Block:
        return Block(read_only=self._read_only)

    def _rotation(self, packings: Mapping[int, Packing], block: Block) -> Iterator[Any]:
        """Argument lists that differ in their copy of the weights. They keep their arrays alive."""
        constants = {
            i: packings[i].apply(array) if i in packings else array
            for i, array in enumerate(self._inputs)
            if i not in self._fixed
        }
        size = sum(array.nbytes for array in constants.values())
        copies = max(1, min(_MAX_COPIES, self._footprint_bytes // size)) if size else 1
        tensors, lists = iter(block.fill([*constants.values()] * copies)), []
        indices = range(len(self._fixed) + len(constants))
        for _ in range(copies):
            arrays = [self._fixed[i] if i in self._fixed else next(tensors) for i in indices]
            lists.append((addresses_of(arrays), arrays))
        return (addresses for addresses, _ in itertools.cycle(lists))

    def _packings(self, built: Built) -> dict[int, Packing]:
        return packings_of(self._workload, built.candidate, self._target)

    def _call(self, library: Path, arguments: Iterator[Any]) -> timing.Call:
        kernel = kernel_in(library, symbol_of(self._workload), self._target.threads)
        return lambda: kernel(next(arguments))

    def calls(self, kernels: Sequence[Built]) -> list[timing.Call]:
        """For a kernel, or for a kernel and its rival."""
        return next(self.calls_of_each(kernels[:1], *kernels[1:]))[1]

    def calls_of_each(
        self, kernels: Sequence[Built], rival: Built | None = None
    ) -> Iterator[tuple[int, list[timing.Call]]]:
        """Each kernel's index, with its call and the rival's, and the output poisoned again.

        Kernels that pack alike follow each other. The next packing overwrites their weights, so
        memory holds two packings at most, and a call is valid only until the next is yielded.
        """
        everyone = [*kernels, rival] if rival else kernels
        # The step has every core, so the linker runs while the first weights are packed.
        with ThreadPoolExecutor(self._target.threads) as linker:
            linking = linker.map(_library_of, everyone)
            packings = list(map(self._packings, everyone))
            kept = self._rotation(packings[-1], self._block())
        libraries, names = list(linking), list(map(repr, packings))
        sandbox.forbid_processes()
        rivals = [self._call(libraries[-1], kept)] if rival else []
        alike: dict[str, list[int]] = {names[-1]: []}
        for index in range(len(kernels)):
            alike.setdefault(names[index], []).append(index)
        block = self._block()
        for name, indices in alike.items():
            arguments = kept if name == names[-1] else self._rotation(packings[indices[0]], block)
            for index in indices:
                self._out[...] = self._poison
                yield index, [self._call(libraries[index], arguments), *rivals]

    def output(self) -> Array:
        return self._out


class GpuHarness:
    """Calls a workload's kernels on tensors in the GPU's memory.

    They rotate through copies of the weights, so a model that outgrows the L2 cache is tuned with
    weights that come from memory.
    """

    def __init__(
        self, workload: Workload, inputs: Sequence[Array], target: Target, footprint_bytes: int
    ) -> None:
        sandbox.forbid_processes()
        self._workload, self._inputs, self._target = workload, inputs, target
        self._device, self._poison = gpu_device(), poisoned(workload.out)
        self._out = tvm.runtime.tensor(self._poison, self._device)
        self._footprint_bytes = min(footprint_bytes, _L2_MULTIPLE * l2_bytes(self._device.index))

    def _rotation(self, packings: Mapping[int, Packing]) -> list[Sequence[Any]]:
        """Argument lists that differ in their copy of the weights."""
        arrays = [packings[i].apply(x) if i in packings else x for i, x in enumerate(self._inputs)]
        pairs = list(zip(arrays, self._workload.args, strict=True))
        size = sum(array.nbytes for array, arg in pairs if arg.constant)
        copies = max(1, min(_MAX_GPU_COPIES, self._footprint_bytes // size)) if size else 1
        columns = [
            copies_on(self._device, array, copies)
            if arg.constant
            else [tvm.runtime.tensor(array, self._device)] * copies
            for array, arg in pairs
        ]
        return list(zip(*columns, [self._out] * copies, strict=True))

    def _call(self, built: Built) -> timing.Call:
        path, code = Path(next(_names)), member_of(Path(built.path), LIBRARY)
        path.write_bytes(code)
        kernel = tvm.runtime.load_module(str(path))[symbol_of(self._workload)]
        path.unlink()
        rotation = self._rotation(packings_of(self._workload, built.candidate, self._target))
        return GpuCall(kernel, self._device, rotation, takes_workspace=takes_workspace(code))

    def calls(self, kernels: Sequence[Built]) -> list[timing.Call]:
        return list(map(self._call, kernels))

    def output(self) -> Array:
        return np.asarray(self._out.numpy())

    def poison(self) -> None:
        self._out.copyfrom(self._poison)


def harness_for(
    workload: Workload, inputs: Sequence[Array], target: Target, footprint_bytes: int = 0
) -> CpuHarness | GpuHarness:
    if target.gpu:
        return GpuHarness(workload, inputs, target, footprint_bytes)
    return CpuHarness(workload, inputs, target, footprint_bytes)

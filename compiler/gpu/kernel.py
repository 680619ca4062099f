"""What GPU sketches share: one launch, shared memory within the GPU's limits, and the epilogue.

Kernels keep to what OpenCL has too, tensor cores aside, so that their numbers can be checked on
a CPU.
"""

import contextlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from trimfleet.compiler.gpu.scalar_math import OPS
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import (
    BaseKernel,
    BaseSketch,
    InvalidCandidateError,
    Knobs,
    LoopAxis,
    Packing,
)
from trimfleet.compiler.kernel.builder import Buffer, Expr, ceil_div
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Ints, Workload
from trimfleet.core.device import Gpu

WIDE = 4
"""Floats in the widest load."""
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024)
_MAX_THREAD_REGISTERS = 255
# For addresses and loop counters.
_SPARE_REGISTERS = 20
_SHARED_ALIGNMENT = 64


def gpu_of(target: Target) -> Gpu:
    assert target.gpu is not None
    return target.gpu


def over_limits(gpu: Gpu, threads: int, shared_bytes: int = 0, values: int = 0) -> str:
    """Why a block cannot run, if so. `values` are what each thread must keep in registers."""
    registers = min(_MAX_THREAD_REGISTERS, gpu.registers // max(1, threads))
    needs = (
        ("threads", threads, gpu.max_threads),
        ("bytes of shared memory", shared_bytes, gpu.shared_bytes),
        ("registers a thread", values + _SPARE_REGISTERS, registers),
    )
    over = (
        f"a block needs {n} {what}, and the GPU has {most}" for what, n, most in needs if n > most
    )
    return next(over, "")


def is_aligned(width: int, offset: int, stride: int, others: Iterable[int]) -> bool:
    """Whether runs of `width` along an axis of `stride` can be moved by one instruction."""
    return width > 1 and stride == 1 and not any(n % width for n in (offset, *others))


def aligned_tensors(
    width: int, origin: Sequence[int], outer: Sequence[LoopAxis], inner: LoopAxis
) -> list[bool]:
    return [
        is_aligned(width, offset, inner.strides[i], (axis.strides[i] for axis in outer))
        for i, offset in enumerate(origin)
    ]


def likely_block_sizes(gpu: Gpu, threads: int) -> list[int]:
    """Large blocks, unless that would leave multiprocessors without one. Best first."""
    fitting = [n for n in (256, 128, 64) if threads >= 2 * n * gpu.multiprocessors]
    return [*fitting, 64, 32][:2]


def _known_aligned(at: Expr, lanes: int) -> Expr:
    """TVM moves a vector in one piece only if it can see that its offset is a multiple."""
    return at if lanes == 1 else (at >> lanes.bit_length() - 1) * lanes


def load_run(buffer: Buffer, at: Expr, lanes: int) -> Expr:
    """`at` must be a multiple of `lanes`, as for a vector that is stored."""
    return ir.load(buffer, _known_aligned(at, lanes), lanes)


class GpuKernel(BaseKernel):
    """The builder of a GPU's kernel: one launch, with shared and private memory."""

    def __init__(self, workload: Workload, target: Target, packings: Mapping[int, Packing]) -> None:
        super().__init__(workload, target, packings)
        self.blocks = self.block_threads = self.shared_bytes = self.values = 0

    def _bound(self, var: Expr, tag: str, extent: int) -> contextlib.AbstractContextManager[None]:
        axis = tirx.IterVar(tvm.ir.Range(0, extent), var, tirx.IterVar.ThreadIndex, tag)
        size = tirx.IntImm("int32", extent)
        return self._nested(lambda body: tirx.AttrStmt(axis, "thread_extent", size, body))

    @contextlib.contextmanager
    def launch(self, blocks: int, threads: int) -> Iterator[tuple[Expr, Expr]]:
        """The grid and its blocks have one dimension. Yields the block's and the thread's index."""
        self.blocks, self.block_threads = blocks, threads
        block, thread = tirx.Var("block", "int32"), tirx.Var("thread", "int32")
        with self._bound(block, "blockIdx.x", blocks), self._bound(thread, "threadIdx.x", threads):
            yield block, thread

    def unrolled(self, extent: int, name: str) -> contextlib.AbstractContextManager[Expr]:
        """The CUDA compiler unrolls it, and can then keep arrays that it indexes in registers."""
        return self.loop(extent, name, tirx.ForKind.UNROLLED)

    def _allocate(self, name: str, size: int, dtype: str, scope: str) -> Buffer:
        buffer = ir.declare(name, size, dtype, scope)
        self.emit(tirx.AllocBuffer(buffer))
        return buffer

    def shared(self, name: str, size: int, dtype: str = "float32") -> Buffer:
        blocks = ceil_div(size * np.dtype(dtype).itemsize, _SHARED_ALIGNMENT)
        self.shared_bytes += blocks * _SHARED_ALIGNMENT
        return self._allocate(name, size, dtype, "shared")

    def private(self, name: str, size: int, dtype: str = "float32") -> Buffer:
        return self._allocate(name, size, dtype, "local")

    def fragments(self, scope: str, count: int, dtype: str) -> Buffer:
        return self._allocate(scope, count * 16 * 16, dtype, f"wmma.{scope}")

    def store(self, buffer: Buffer, index: Expr, value: Expr, stride: int = 1) -> None:
        super().store(buffer, _known_aligned(index, ir.lanes_of(value)), value, stride)

    def call(self, name: str, *args: Any) -> None:
        self.emit(tirx.Evaluate(tirx.call_intrin("int32", f"tirx.{name}", *args)))

    def barrier(self) -> None:
        self.call("tvm_storage_sync", "shared")

    def read(self, buffer: Buffer, at: Expr, count: int, stride: int, wide: bool) -> list[Expr]:
        if not wide:
            return [self.let(ir.load(buffer, at + i * stride)) for i in range(count)]
        held = self.private("run", count)
        self.store(held, 0, load_run(buffer, at, count))
        return [ir.load(held, i) for i in range(count)]

    def finish(
        self, core: Sequence[Expr], offsets: Sequence[Expr], strides: Ints, wide: Sequence[bool]
    ) -> None:
        """Applies the epilogue to a run of the core's results, and stores it."""
        values: list[Sequence[Expr]] = []
        for step in self.workload.epilogue:
            if step.op == "core":
                values.append(core)
            elif step.op == "arg":
                i = step.inputs[0]
                values.append(
                    self.read(self.buffers[i], offsets[i], len(core), strides[i], wide[i])
                )
            else:
                operands = zip(*(values[i] for i in step.inputs), strict=True)
                values.append([self.let(OPS[step.op](*each)) for each in operands])
        self._write(offsets[-1], values[-1], strides[-1], wide[-1])

    def _write(self, at: Expr, values: Sequence[Expr], stride: int, wide: bool) -> None:
        held = self.private("results", len(values)) if wide else self.buffers[-1]
        for i, value in enumerate(values):
            self.store(held, i if wide else at + i * stride, value)
        if wide:
            self.store(self.buffers[-1], at, ir.load(held, 0, len(values)))


class GpuSketch(BaseSketch):
    """The base of sketches for a GPU. A subclass emits into a `GpuKernel`."""

    @abstractmethod
    def fits(self, workload: Workload) -> bool: ...

    @abstractmethod
    def emit(self, kernel: GpuKernel, knobs: Knobs) -> None: ...

    def serves(self, workload: Workload, target: Target) -> bool:
        return target.gpu is not None and self.fits(workload)

    def kernel(self, workload: Workload, target: Target, knobs: Knobs) -> GpuKernel:
        k = GpuKernel(workload, target, self.prepare(workload, target, knobs))
        self.emit(k, knobs)
        if problem := over_limits(gpu_of(target), k.block_threads, k.shared_bytes, k.values):
            raise InvalidCandidateError(problem)
        return k

    def function(self, workload: Workload, target: Target, knobs: Knobs) -> Any:
        return self.kernel(workload, target, knobs).function()

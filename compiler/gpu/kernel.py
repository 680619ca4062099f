"""What GPU sketches share: one launch, shared memory within the GPU's limits, and the epilogue."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from trimfleet.compiler.kernel.builder import Buffer, Expr, Register, ceil_div
from trimfleet.compiler.narrow_floats import NARROW_FLOATS
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Ints, Step, Workload
from trimfleet.core.device import Gpu
from trimfleet.core.gpu.banks import WORD_BYTES
from trimfleet.core.gpu.multiprocessor import WARP, capability_of, most_registers, multiprocessor_of
from trimfleet.core.gpu.products import SPARE_REGISTERS

WIDE = 4
"""Floats in the widest load."""
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024)
_SHARED_ALIGNMENT = 64


def gpu_of(target: Target) -> Gpu:
    assert target.gpu is not None
    return target.gpu


def over_limits(gpu: Gpu, threads: int, shared_bytes: int = 0, values: int = 0) -> str:
    """Why a block cannot run, if so. `values` are what each thread must keep in registers."""
    most_shared_bytes = multiprocessor_of(capability_of(gpu.arch)).block_shared_bytes
    needs = (
        ("threads", threads, gpu.max_threads),
        ("bytes of shared memory", shared_bytes, most_shared_bytes),
        ("registers a thread", values + SPARE_REGISTERS, int(most_registers(threads))),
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


def address_of(buffer: Buffer, at: Expr) -> Expr:
    return tirx.address_of(ir.load(buffer, at))


class GpuKernel(BaseKernel):
    """The builder of a GPU's kernel: one launch, with shared and private memory.

    All values are float32. `read` and `write` convert those of a float16 or bfloat16 tensor.
    """

    def __init__(self, workload: Workload, target: Target, packings: Mapping[int, Packing]) -> None:
        super().__init__(workload, target, packings)
        self.blocks = self.block_threads = self.shared_bytes = self.values = 0
        self.thread: Expr = 0
        self._static_bytes = 0

    def _bound(self, var: Expr, tag: str, extent: int) -> contextlib.AbstractContextManager[None]:
        axis = tirx.IterVar(tvm.ir.Range(0, extent), var, tirx.IterVar.ThreadIndex, tag)
        size = tirx.IntImm("int32", extent)
        return self._nested(lambda body: tirx.AttrStmt(axis, "thread_extent", size, body))

    @contextlib.contextmanager
    def launch(self, blocks: int, threads: int, together: int = 0) -> Iterator[tuple[Expr, Expr]]:
        """The grid and its blocks have one dimension. Yields the block's and the thread's index.

        With `together`, ptxas leaves registers for so many blocks on a multiprocessor. Otherwise it
        guesses, and may spill a few to fit one more block.
        """
        self.blocks, self.block_threads = blocks, threads
        block, thread = tirx.Var("block", "int32"), tirx.Var("thread", "int32")
        self.thread = thread
        with contextlib.ExitStack() as nest:
            nest.enter_context(self._bound(block, "blockIdx.x", blocks))
            nest.enter_context(self._bound(thread, "threadIdx.x", threads))
            if together:
                bound = (0, "tirx.launch_bounds_min_blocks_per_sm", tirx.IntImm("int32", together))
                nest.enter_context(self._nested(lambda body: tirx.AttrStmt(*bound, body)))
            yield block, thread

    def unrolled(self, extent: int, name: str) -> contextlib.AbstractContextManager[Expr]:
        """The CUDA compiler unrolls it, and can then keep arrays that it indexes in registers."""
        return self.loop(extent, name, tirx.ForKind.UNROLLED)

    def _allocate(self, name: str, size: int, dtype: str, scope: str) -> Buffer:
        buffer = ir.declare(name, size, dtype, scope)
        self.emit(tirx.AllocBuffer(buffer))
        return buffer

    def shared(self, name: str, size: int, dtype: str = "float32") -> Buffer:
        """All of these together get 48 KiB at most."""
        size_bytes = (
            ceil_div(size * np.dtype(dtype).itemsize, _SHARED_ALIGNMENT) * _SHARED_ALIGNMENT
        )
        self._static_bytes += size_bytes
        self.shared_bytes += size_bytes
        if self._static_bytes > (most := gpu_of(self.target).shared_bytes):
            raise InvalidCandidateError(
                f"a block needs {self._static_bytes} bytes of shared memory, and CUDA allows "
                f"{most} to be allocated statically"
            )
        return self._allocate(name, size, dtype, "shared")

    def dynamic_shared(self, words: int) -> Buffer:
        """A kernel has one at most, which may take all the shared memory that the GPU has."""
        self.shared_bytes += words * WORD_BYTES
        return self._allocate("tiles", words, "float32", "shared.dyn")

    def private(self, name: str, size: int, dtype: str = "float32") -> Buffer:
        return self._allocate(name, size, dtype, "local")

    def store(self, buffer: Buffer, index: Expr, value: Expr, stride: int = 1) -> None:
        super().store(buffer, _known_aligned(index, ir.lanes_of(value)), value, stride)

    def device_result(self, dtype: str, name: str, *args: Any) -> Expr:
        """Of a function in `device.cuh`."""
        return tirx.call_extern(dtype, f"trimfleet::{name}", *args)

    def device_call(self, name: str, *args: Any) -> None:
        self.emit(tirx.Evaluate(self.device_result("void", name, *args)))

    def barrier(self) -> None:
        self.emit(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))

    def fold_lanes(
        self, total: Register, combine: Callable[[Expr, Expr], Expr], count: int, apart: int = 1
    ) -> None:
        """Combines the values of `count` threads of a warp by shuffles. Each then has the result.

        All threads of the warp must get here.
        """
        lanes = tirx.const(2 ** min(self.block_threads, WARP) - 1, "uint32")
        for distance in (apart << step for step in range(count.bit_length() - 1)):
            dtype = ir.type_of(total.get())
            other = tirx.call_extern(dtype, "__shfl_xor_sync", lanes, total.get(), distance)
            total.set(combine(total.get(), self.let(other)))

    def _narrow_type(self, buffer: Buffer) -> str | None:
        tensors = zip(self.buffers, self.workload.tensors, strict=True)
        return next((t.dtype for b, t in tensors if b is buffer and t.dtype in NARROW_FLOATS), None)

    def narrowed(self, value: Expr, dtype: str) -> Expr:
        """The bits of the nearest float16 or bfloat16."""
        return self.device_result("uint16", f"to_{dtype}", value)

    def read(self, buffer: Buffer, at: Expr, count: int, stride: int, wide: bool) -> list[Expr]:
        """A run of values. If it is `wide` it is aligned, and takes one load."""
        narrow = self._narrow_type(buffer)
        if wide:
            held = self.private("run", count, "uint16" if narrow else "float32")
            self.store(held, 0, load_run(buffer, at, count))
            values = [ir.load(held, i) for i in range(count)]
        else:
            values = [self.let(ir.load(buffer, at + i * stride)) for i in range(count)]
        if narrow:
            return [self.let(self.device_result("float32", f"from_{narrow}", x)) for x in values]
        return values

    def write(
        self, buffer: Buffer, at: Expr, values: Sequence[Expr], stride: int, wide: bool
    ) -> None:
        if narrow := self._narrow_type(buffer):
            values = [self.narrowed(value, narrow) for value in values]
        if not wide:
            for i, value in enumerate(values):
                self.store(buffer, at + i * stride, value)
            return
        held = self.private("results", len(values), "uint16" if narrow else "float32")
        for i, value in enumerate(values):
            self.store(held, i, value)
        self.store(buffer, at, ir.load(held, 0, len(values)))

    def applied(
        self,
        steps: Sequence[Step],
        core: Sequence[Expr],
        offsets: Sequence[Expr],
        strides: Ints,
        wide: Sequence[bool],
    ) -> Sequence[Expr]:
        """The steps' results for a run of the core's."""
        values: list[Sequence[Expr]] = []
        for step in steps:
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
        return values[-1]

    def finish(
        self, core: Sequence[Expr], offsets: Sequence[Expr], strides: Ints, wide: Sequence[bool]
    ) -> None:
        """Applies the epilogue to a run of the core's results, and stores it."""
        values = self.applied(self.workload.epilogue, core, offsets, strides, wide)
        self.write(self.buffers[-1], offsets[-1], values, strides[-1], wide[-1])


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

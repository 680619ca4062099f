"""What a sketch is, and the parts that all kernels share."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from tvm import tirx

from trimfleet.compiler.kernel import settings, typed_math, vector_math
from trimfleet.compiler.kernel.builder import Buffer, Builder, Expr, ceil_div, declare, load, locate
from trimfleet.compiler.kernel.stealing import STEAL
from trimfleet.compiler.live.formulas import expression, high, low, variable
from trimfleet.compiler.pointwise import SATURATE
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Arg, Conv, Ints, Lookup, Matmul, Step, Workload
from trimfleet.core.precision import Precision
from trimfleet.runtime.tensors import Array

Knobs = Mapping[str, int]

# Work, in FLOPs plus bytes, that one thread finishes about as fast as it could wake the others.
_WORTH_THREADS = 100_000
_SERIAL_FUNCTION = "trimfleet_stay_serial"
_ANY_SIZE = 2**31 - 1


class InvalidCandidateError(Exception):
    """Says that the knobs make no sense together, or on this target: declining, not failing."""


@dataclass(frozen=True)
class Packing:
    """A constant seen as `source`, whose last two axes are (depth..., columns) after `outer` of
    them, stored as panels of `width` columns: (outer..., panel, depth..., width), zero-filled.
    """

    source: Arg
    outer: int
    width: int
    dtype: str = "float32"

    @property
    def size(self) -> int:
        columns = self.source.shape[-1]
        return self.source.size // columns * ceil_div(columns, self.width) * self.width

    def apply(self, flat: Array) -> Array:
        view = self.source.view(flat)
        *rest, columns = view.shape
        panels = ceil_div(columns, self.width)
        packed = np.zeros(
            (*rest[: self.outer], panels, *rest[self.outer :], self.width), self.dtype
        )
        for panel, target in enumerate(np.moveaxis(packed, self.outer, 0)):
            part = view[..., panel * self.width : (panel + 1) * self.width]
            target[..., : part.shape[-1]] = part
        return packed.reshape(-1)


@dataclass(frozen=True)
class LoopAxis:
    """A loop's extent, and its stride in each of the kernel's tensors."""

    extent: int
    strides: Ints


def axes_of(workload: Workload, which: Iterable[int], shape: Ints | None = None) -> list[LoopAxis]:
    """Logical axes, merged where every tensor allows it. Tensors of another rank get stride 0."""
    shape = shape or workload.out.shape
    axes: list[LoopAxis] = []
    for index in which:
        strides = tuple(
            tensor.strides[index] if len(tensor.shape) == len(shape) else 0
            for tensor in workload.tensors
        )
        if axes and axes[-1].strides == tuple(shape[index] * s for s in strides):
            axes[-1] = LoopAxis(axes[-1].extent * shape[index], strides)
        elif shape[index] != 1:
            axes.append(LoopAxis(shape[index], strides))
    return axes


def total_extent(axes: Iterable[LoopAxis]) -> int:
    return math.prod(axis.extent for axis in axes)


def split_innermost(
    workload: Workload, axes: Sequence[LoopAxis]
) -> tuple[Sequence[LoopAxis], LoopAxis]:
    return axes[:-1], axes[-1] if axes else LoopAxis(1, (0,) * len(workload.tensors))


def advance(offsets: Sequence[Expr], axes: Sequence[LoopAxis], index: Expr) -> list[Expr]:
    """Each tensor's offset after `index` steps through `axes`."""
    return [
        offset + locate(index, [(axis.extent, axis.strides[tensor]) for axis in axes])
        for tensor, offset in enumerate(offsets)
    ]


class BaseKernel(Builder):
    """A builder with the workload's buffers declared: its arguments, then its output."""

    def __init__(self, workload: Workload, target: Target, packings: Mapping[int, Packing]) -> None:
        super().__init__(target.threads)
        self.workload, self.target = workload, target
        self.origin = [tensor.offset for tensor in workload.tensors]
        self.buffers = []
        for i, tensor in enumerate(workload.tensors):
            packing = packings.get(i)
            span = _ANY_SIZE if tensor.symbols else tensor.span
            size, dtype = (packing.size, packing.dtype) if packing else (span, tensor.storage)
            # On a CPU it may be the caller's own memory, or a part of a concatenation.
            alignment = 64 if target.gpu else np.dtype(dtype).itemsize
            self.buffers.append(declare(f"arg{i}", size, dtype, alignment=alignment))

    def parameters(self) -> list[Buffer]:
        return self.buffers

    def function(self) -> Any:
        function = tirx.PrimFunc(self.parameters(), self.body()).with_attr("tirx.noalias", True)
        return settings.attached(function, self.settings)


class Kernel(BaseKernel):
    """The builder of a CPU's kernel.

    A live workload's kernel takes one more tensor: its symbols' values, by their numbers.
    """

    def __init__(self, workload: Workload, target: Target, packings: Mapping[int, Packing]) -> None:
        super().__init__(workload, target, packings)
        self._sizes = []
        if not workload.sizes:
            return
        self.has_live_sizes = True
        self._sizes.append(declare("sizes", len(workload.sizes), "int64", alignment=8))
        for number in sorted(symbol.number for symbol in workload.symbols):
            self.emit(tirx.Bind(variable(number), load(self._sizes[0], number).astype("int32")))
        if low(work := _live_work(workload)) < _WORTH_THREADS:
            with self.when(expression(work, "int64") < _WORTH_THREADS):
                self.emit(tirx.Evaluate(tirx.call_extern("int32", _SERIAL_FUNCTION)))

    def parameters(self) -> list[Buffer]:
        return [*self.buffers, *self._sizes]

    def _is_constant(self, step: Step) -> bool:
        """Whether this step reads a constant with one value throughout."""
        if step.op != "arg":
            return False
        arg = self.workload.args[step.inputs[0]]
        return arg.constant and not any(arg.strides)

    def read(self, arg: int, offset: Expr, lanes: int, stride: int) -> Expr:
        """A vector of an argument. Any byte but 0 is true, and is read as 1."""
        value = load(self.buffers[arg], offset, lanes, stride)
        return typed_math.to_bool(value) if self.workload.args[arg].dtype == "bool" else value

    def zero_point(self) -> Expr:
        """The value of a product's first argument that stands for zero."""
        core, args = self.workload.core, self.workload.args
        if isinstance(core, Conv | Matmul) and core.zero_point:
            return load(self.buffers[2], args[2].offset)
        return tirx.const(0, args[0].dtype)

    def applied(
        self, steps: Sequence[Step], core: Expr, offsets: Sequence[Expr], strides: Ints, lanes: int
    ) -> Expr:
        """The steps' result for one vector of the core's."""
        values: list[Expr] = []
        for step in steps:
            before = steps[step.inputs[0]] if step.op not in ("core", "arg") else step
            if step.op == "core":
                value = core
            elif step.op == "arg":
                arg = step.inputs[0]
                value = self.read(arg, offsets[arg], lanes, strides[arg])
            elif (before.op, step.op) == (SATURATE, "to_float32"):  # It need not become a byte.
                above = self.let(typed_math.saturated_above_rounder(values[before.inputs[0]]))
                value = above - typed_math.ROUNDER
            elif typed_math.applies(step.op, values[step.inputs[0]]):
                result = typed_math.OPS[step.op](*(values[i] for i in step.inputs))
                value = self.register(result).get()  # For the reason that `let` gives.
            elif step.op in vector_math.BOUNDS and any(
                self._is_constant(steps[i]) for i in step.inputs
            ):
                x, bound = sorted(step.inputs, key=lambda i: self._is_constant(steps[i]))
                value = vector_math.BOUNDS[step.op](values[x], values[bound])
            else:
                value = vector_math.OPS[step.op](self, *(values[i] for i in step.inputs))
            values.append(self.let(value))
        return values[-1]

    def finish(self, core: Expr, offsets: Sequence[Expr], strides: Ints, lanes: int) -> None:
        """Applies the epilogue to one vector of the core's results, and stores it."""
        value = self.applied(self.workload.epilogue, core, offsets, strides, lanes)
        self.store(self.buffers[-1], offsets[-1], value, strides[-1])


class BaseSketch(ABC):
    """One way to compute workloads. Raise `version` when old trials would mislead: when a knob's
    meaning changes, or which settings are fast.

    A `low_level` sketch's function is ready for code generation; another's needs TVM's lowering.
    A sketch is offered only `Workload.basic` ones, unless it says that it takes `any_workload`,
    and live ones only if it also takes `any_size`.
    Its kernels need the CPU `flags`, and its products round their operands to `precision`.
    """

    name: str
    version: ClassVar[int]
    low_level: ClassVar[bool] = True
    any_workload: ClassVar[bool] = False
    any_size: ClassVar[bool] = False
    flags: tuple[str, ...] = ()
    precision = Precision.FLOAT32

    def suits(self, target: Target) -> bool:
        """Whether a device offers it. Any host can build it, for a device that does."""
        return target.extensions.issuperset(self.flags)

    def precision_for(self, workload: Workload) -> Precision:
        """The type in which its kernels for this workload multiply."""
        return self.precision

    def takes(self, workload: Workload) -> bool:
        """Whether it was written for workloads such as this."""
        return (workload.basic or self.any_workload) and (self.any_size or not workload.sizes)

    @abstractmethod
    def serves(self, workload: Workload, target: Target) -> bool: ...

    @abstractmethod
    def function(self, workload: Workload, target: Target, knobs: Knobs) -> Any:
        """A TIR function of the workload's tensors."""

    @abstractmethod
    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        """Each knob's values. The first of each, taken together, must be a valid candidate."""

    @abstractmethod
    def starts(self, workload: Workload, target: Target) -> list[Knobs]:
        """The settings most likely to be good, best first."""

    def leads(self, workload: Workload, target: Target) -> bool:
        """Whether its starts should come before those of the sketches listed ahead of it."""
        return False

    def prepare(self, workload: Workload, target: Target, knobs: Knobs) -> dict[int, Packing]:
        """How constant arguments, by index, are rearranged once ahead of time."""
        return {}


class CpuSketch(BaseSketch):
    """The base of sketches for a CPU. A subclass emits into a `Kernel`."""

    @abstractmethod
    def fits(self, workload: Workload) -> bool: ...

    @abstractmethod
    def emit(self, kernel: Kernel, knobs: Knobs) -> None: ...

    def serves(self, workload: Workload, target: Target) -> bool:
        return target.gpu is None and self.fits(workload)

    def function(self, workload: Workload, target: Target, knobs: Knobs) -> Any:
        kernel = Kernel(workload, target, self.prepare(workload, target, knobs))
        self.emit(kernel, knobs)
        return kernel.function()


def _live_work(workload: Workload) -> int:
    """In FLOPs plus bytes, roughly."""
    tensors = workload.tensors[isinstance(workload.core, Lookup) :]
    moved = (t.itemsize * math.prod(itertools.compress(t.shape, t.strides)) for t in tensors)
    return workload.live_flops + sum(moved)


def _needs_threads(workload: Workload) -> bool:
    """At some of its live sizes. At those that are too small, its kernel does without."""
    return bool(workload.sizes) and high(_live_work(workload)) >= 10 * _WORTH_THREADS


def share_values(workload: Workload, target: Target, *, stealing: bool = False) -> Ints:
    """The values of the `shares` knob; see `Builder.shared_loop` and `balanced_loop`."""
    if target.threads == 1:
        return likely_shares(workload, target)
    values = (0, 1, STEAL, 2, 4) if stealing else (0, 1, 2, 4)
    return values[1:] if _needs_threads(workload) else values


def likely_shares(workload: Workload, target: Target, *, stealing: bool = False) -> Ints:
    """The values of `shares` worth starting from, best first."""
    work: float = math.inf if _needs_threads(workload) else workload.flops + workload.moved_bytes
    if target.threads == 1:  # No trial can tell them apart, but the model may be run on more.
        return (0,) if work < _WORTH_THREADS else (1,)
    if work < _WORTH_THREADS:
        return (0, 1)
    if work < 10 * _WORTH_THREADS:
        return (1, 0)
    return (STEAL,) if stealing else (1,)


def nearest(values: Ints, wanted: float) -> int:
    return min(values, key=lambda value: abs(value - wanted))


def choices_to(limit: int, choices: Ints) -> Ints:
    """Those of the rising `choices` up to the first that covers `limit`."""
    return tuple(n for i, n in enumerate(choices) if i == 0 or choices[i - 1] < limit)


def vector_counts(extent: int, target: Target, choices: Ints = (1, 2, 4, 8)) -> Ints:
    """Those of `choices` that differ on an axis of `extent`."""
    return choices_to(ceil_div(extent, target.lanes), choices)

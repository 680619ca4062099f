"""Turns a planner's calls on buffers into an execution plan, by giving each buffer its place."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trimfleet.compiler.build import symbol_of
from trimfleet.compiler.graph.reader import MAX_ELEMENTS
from trimfleet.compiler.live.formulas import (
    Extent,
    Shape,
    greatest,
    high,
    least,
    low,
    value_at,
)
from trimfleet.compiler.live.inputs import Live, Point, Requirement
from trimfleet.compiler.live.sizing import FIRST_SYMBOL, Sizing, StepWriter
from trimfleet.compiler.live.text import text_of
from trimfleet.compiler.plan.execution_plan import KernelCall, Operand, lives_of, place_in_arena
from trimfleet.compiler.plan.program import WeightArg
from trimfleet.compiler.plan.versions import RangeParts
from trimfleet.compiler.workload import Conv, Lookup, Pool, Workload
from trimfleet.runtime.tensors import aligned_size

_VALUE_BYTES = 8


@dataclass(eq=False)
class Buffer:
    """Memory for one tensor: in the arena, unless it is the caller's, as the port `port`.

    One that holds `sizes` lies among the plan's values.
    """

    size: Extent
    port: int | None = None
    sizes: Shape = ()

    @property
    def in_arena(self) -> bool:
        return self.port is None and not self.sizes


@dataclass(frozen=True)
class Address:
    """A place `offset` bytes into `base`. A loop nest is also told the tensor's `shape`."""

    base: Buffer | WeightArg
    offset: Extent = 0
    shape: Shape = ()


@dataclass(frozen=True)
class Pending:
    """A call of a `workload`'s kernel, or else of a loop nest. It writes `written` bytes."""

    call: KernelCall
    addresses: Sequence[Address]
    written: Extent
    workload: Workload | None = None


@dataclass
class Addressing:
    """Gives each buffer of a plan with fixed sizes its place.

    It collects the `workloads` and the `weights` of the calls that it makes.
    """

    pending: Sequence[Pending]
    workloads: list[Workload] = field(default_factory=list)
    weights: list[WeightArg] = field(default_factory=list)
    scales: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        bases = ([at.base for at in each.addresses] for each in self.pending)
        self._uses = [[b for b in each if isinstance(b, Buffer) and b.in_arena] for each in bases]
        self._places, self.arena_bytes = place_in_arena(self._sizes(), self._uses)

    def _sizes(self) -> dict[Buffer, int]:
        return {buffer: buffer.size for each in self._uses for buffer in each}

    def _start(self, base: Buffer | WeightArg) -> Operand:
        if isinstance(base, WeightArg):
            self.weights.append(base)
            return Operand("weight", len(self.weights) - 1, 0)
        if base.port is None:
            return Operand("arena", 0, self._places[base])
        return Operand("port", base.port, 0)

    def operand(self, at: Address) -> Operand:
        start = self._start(at.base)
        return replace(start, offset=start.offset + at.offset)

    def calls(self, pending: Pending) -> list[KernelCall]:
        self.workloads += filter(None, [pending.workload])
        return [replace(pending.call, operands=tuple(map(self.operand, pending.addresses)))]

    def sizing(self) -> Sizing | None:
        return None


@dataclass(frozen=True)
class Ranged:
    """What a plan needs to know of its live sizes. `itemsizes` are its ports'."""

    live: Live
    points: Sequence[Point]
    requirements: Sequence[Requirement]
    itemsizes: Sequence[int]


def _needs_of(workload: Workload) -> Iterable[Requirement]:
    """Kernels index with 32 bits, and these cores read their input if they write anything."""
    for tensor in workload.tensors:
        if high(tensor.size) >= MAX_ELEMENTS:
            yield Requirement(MAX_ELEMENTS, tensor.size, exact=False)
    if isinstance(workload.core, Conv | Pool | Lookup):
        yield Requirement(workload.args[0].size, least(workload.out.size, 1), exact=False)


class LiveAddressing(Addressing):
    """Gives each buffer of a plan with live sizes its place, as a formula.

    Buffers keep the order that they have in the arena at the largest usual sizes. At any others,
    each begins where the last of those below it ends.
    """

    def __init__(self, pending: Sequence[Pending], ranged: Ranged) -> None:
        self._ranged, self._steps = ranged, StepWriter(len(ranged.live.symbols))
        self._parts = RangeParts(
            [each.workload for each in pending if each.workload], ranged.points
        )
        self._rows: dict[Shape, int] = {(): 0}
        super().__init__(pending)
        self._starts, self._ends = self._stacked()
        self.arena_bytes = 0

    def _sizes(self) -> dict[Buffer, int]:
        work, points = self._parts.work, self._ranged.points
        largest = max((point.values for point in points), key=lambda at: value_at(work, at))
        return {
            buffer: max(1, value_at(size, largest)) for buffer, size in super()._sizes().items()
        }

    def _stacked(self) -> tuple[Mapping[Buffer, int], Mapping[Buffer, int]]:
        """The places of the values at which each buffer begins and ends."""
        steps, lives = self._steps, lives_of(self._uses)
        starts: dict[Buffer, int] = {}
        ends: dict[Buffer, int] = {}
        for buffer in sorted(lives, key=self._places.__getitem__):
            first, last = lives[buffer]
            below = (ends[b] for b in ends if lives[b][0] <= last and first <= lives[b][1])
            starts[buffer] = steps.greatest(below)
            ends[buffer] = steps.add(starts[buffer], steps(aligned_size(buffer.size)))
        return starts, ends

    def _row(self, extents: Shape) -> int:
        if extents not in self._rows:
            self._rows[extents] = self._steps.in_a_row(extents)
        return self._rows[extents]

    def operand(self, at: Address) -> Operand:
        base, further, shape = at.base, self._steps(at.offset), self._row(at.shape)
        if isinstance(base, Buffer) and base.sizes:
            return Operand("values", 0, _VALUE_BYTES * self._row(base.sizes), further, shape)
        if isinstance(base, Buffer) and base.in_arena:
            return Operand("arena", 0, 0, self._steps.add(self._starts[base], further), shape)
        return replace(self._start(base), further=further, shape=shape)

    def calls(self, pending: Pending) -> list[KernelCall]:
        is_empty = 1 - least(pending.written, 1)
        if pending.workload is None:
            return [replace(super().calls(pending)[0], unless=self._steps(is_empty))]
        calls, symbols = [], Operand("values", 0, _VALUE_BYTES * FIRST_SYMBOL)
        for version in self._parts.versions(pending.workload):
            workload, operands = version.workload, []
            for at in pending.addresses:
                if isinstance(at.base, WeightArg) and at.base.workload:
                    at = replace(at, base=replace(at.base, workload=workload.digest))
                operands.append(self.operand(at))
            operands += [symbols] if workload.sizes else []
            unless = self._steps.add(self._steps(is_empty), self._steps(version.unless))
            name = symbol_of(workload)
            calls.append(KernelCall(name, name, tuple(operands), pending.call.plain, unless))
            self.workloads.append(workload)
            self.scales[workload.digest] = version.scale
        return calls

    def _requirements(self) -> Iterable[tuple[int, str]]:
        needs = (
            need for each in self.pending if each.workload for need in _needs_of(each.workload)
        )
        for each in dict.fromkeys((*self._ranged.requirements, *needs)):
            excess = each.first - each.second
            if excess and (each.exact or low(excess) < 0):
                first, second = (
                    text_of(n, self._ranged.live.names) for n in (each.first, each.second)
                )
                said = f"{first} {'=' if each.exact else '>='} {second}"
                yield self._steps(excess if each.exact else greatest(-excess, 0)), said

    def sizing(self) -> Sizing:
        live, steps = self._ranged.live, self._steps
        shapes = zip((*live.inputs, *live.outputs), self._ranged.itemsizes, strict=True)
        ports = tuple(self._row((*shape, size * math.prod(shape))) for shape, size in shapes)
        requirements, arena = tuple(self._requirements()), steps.greatest(self._ends.values())
        parts = self._parts
        return Sizing(tuple(steps.steps), ports, arena, requirements, parts.work, parts.changes)

"""Makes the execution plan of a model whose sizes follow from those of its inputs."""

import itertools
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, te

from trimfleet.compiler import workload as w
from trimfleet.compiler.build import symbol_of
from trimfleet.compiler.graph import nodes as n
from trimfleet.compiler.graph.dimensions import dimension, shape_in
from trimfleet.compiler.graph.reader import identity, operator_of
from trimfleet.compiler.live.formulas import high, is_live
from trimfleet.compiler.plan.addressing import (
    Address,
    Addressing,
    Buffer,
    LiveAddressing,
    Pending,
    Ranged,
)
from trimfleet.compiler.plan.concatenation import ConcatPart
from trimfleet.compiler.plan.execution_plan import Checkpoint, ExecutionPlan, KernelCall
from trimfleet.compiler.plan.foreign import bindings_of
from trimfleet.compiler.plan.program import Program, Stored, WeightArg

# A part that is contiguous for fewer elements would be written a lane at a time.
_LEAST_RUN = 8


_Whole = Buffer | WeightArg | tuple["_Whole", ...]
"""A value as a loop nest takes it: row-major, and alone in its memory."""


def _buffers_for(ty: Any) -> Any:
    if isinstance(ty, relax.TupleType):
        return tuple(map(_buffers_for, ty.fields))
    return Buffer(math.prod(shape_in(ty) or ()) * tvm.DataType(str(ty.dtype.dtype)).itemsize)


def _shapes_in(ty: Any) -> list[w.Ints]:
    if isinstance(ty, relax.TupleType):
        return [shape for field in ty.fields for shape in _shapes_in(field)]
    return [shape_in(ty) or ()]


def _flat(value: _Whole) -> list[Buffer | WeightArg]:
    return [each for part in value for each in _flat(part)] if isinstance(value, tuple) else [value]


class Planner(Program):
    """A program that becomes an execution plan.

    Its tensors are buffers. `loop_nests` collects the kernels of foreign nodes, by symbol.

    `module` and `functions` are what `foreign.legalised` gave. `parts` says which values to write
    straight into a concatenation. `entry` keeps the symbols apart from other plans'.
    """

    def __init__(
        self,
        module: Any,
        functions: Mapping[n.Node, Any],
        parts: Mapping[n.Node, ConcatPart],
        direct: Container[n.Node],
        entry: str,
    ) -> None:
        super().__init__(direct=direct)
        self._module, self._functions, self._parts = module, functions, parts
        self._entry = entry
        self.loop_nests: dict[str, Any] = {}
        self._symbols: dict[str, str] = {}
        self._inputs: dict[int, Buffer] = {}
        self._wholes: dict[n.Node, _Whole] = {}
        self._concatenations: dict[n.Node, Stored] = {}
        self._steps: list[Pending] = []
        self.scales: dict[str, float] = {}

    def plan(
        self,
        params: Sequence[Any],
        groups: Sequence[Sequence[n.Node]],
        outputs: Sequence[n.Value],
        named: Mapping[str, n.Value],
        ranged: Ranged | None = None,
    ) -> ExecutionPlan:
        """`named` are quantised values. Each that reaches memory becomes a checkpoint."""
        for port, var in enumerate(params):
            self._inputs[identity(var)] = Buffer(_buffers_for(var.ty).size, port)
        ready: dict[n.Node, int] = {}
        for group in groups:
            self._add_groups([group])
            ready[group[-1]] = len(self._steps)
        for port, output in enumerate(outputs, len(params)):
            self._add_output(output, port)
        places = LiveAddressing(self._steps, ranged) if ranged else Addressing(self._steps)
        calls = list(map(places.calls, self._steps))
        counts, checkpoints = list(itertools.accumulate(map(len, calls), initial=0)), []
        for name, value in named.items():
            if isinstance(value, n.Node) and value in ready and _is_computed(value):
                at = self._stored[value]
                operand = places.operand(Address(at.tensor, at.start))
                checkpoints.append(Checkpoint(name, counts[ready[value]], operand, at.arg))
        self.calls, self.weights, self.scales = places.workloads, places.weights, places.scales
        in_order = tuple(itertools.chain(*calls))
        return ExecutionPlan(in_order, places.arena_bytes, tuple(checkpoints), places.sizing())

    def _add_output(self, value: n.Value, port: int) -> None:
        """Its kernel writes it to the caller's memory, unless it has its place elsewhere."""
        (source,) = _flat(self._whole(value))
        if isinstance(source, Buffer) and source.in_arena:
            source.port = port
        elif size := source.size if isinstance(source, Buffer) else source.array.nbytes:
            count = dimension(size) if is_live(size) else size
            given = te.placeholder((count,), "uint8")
            copy = te.create_prim_func([given, te.compute((count,), lambda i: given[i])])
            both = [Address(each, 0, (size,)) for each in (source, Buffer(size, port))]
            self._add_loop_nest(f"copy{count}", copy, both, size)

    def _add_measured(self, node: n.Node, sizes: w.Ints) -> None:
        self._adopt(node, Buffer(len(sizes) * np.dtype(node.dtype).itemsize, sizes=sizes))

    def _add_parameter(self, node: n.Node, var: Any) -> None:
        self._wholes[node] = self._inputs[identity(var)]
        self._adopt(node, self._wholes[node])

    def _new_tensor(self, arg: w.Arg) -> Buffer:
        return Buffer(arg.size * arg.itemsize)

    def _add_call(
        self, workload: w.Workload, args: Sequence[Stored | WeightArg], out: Stored
    ) -> None:
        addresses = [
            Address(each.tensor, each.start * each.arg.itemsize)
            if isinstance(each, Stored)
            else Address(each)
            for each in (*args, out)
        ]
        plain = workload.core.name if isinstance(workload.core, w.Generic) else ""
        call = KernelCall(symbol_of(workload), symbol_of(workload), (), plain)
        self._steps.append(Pending(call, addresses, out.arg.size, workload))

    def _place_of(self, node: n.Node, order: w.Ints) -> Stored:
        """A part goes in place if it agrees on the layout, which the first part chooses."""
        part, shape = self._parts.get(node), n.shape_of(node)
        if part is None or high(_run_of(shape, order, part.axis)) < _LEAST_RUN:
            return super()._place_of(node, order)
        if part.whole not in self._concatenations:
            self._concatenations[part.whole] = self._place_of(part.whole, order)
        place = _slice_of(self._concatenations[part.whole], part.axis, part.start, shape)
        moving = [high(place.arg.strides[axis]) for axis in order if shape[axis] != 1]
        return place if moving == sorted(moving, reverse=True) else super()._place_of(node, order)

    def _add_fused(self, group: Sequence[n.Node]) -> None:
        node = group[0]
        if node not in self._concatenations:
            super()._add_fused(group)
            return
        assert isinstance(node.op, w.Concat)
        whole, start = self._concatenations[node], 0
        self._stored[node] = whole
        for value in node.inputs:
            place = _slice_of(whole, node.op.axis, start, n.shape_of(value))
            source, arg = self._operand(value)
            if not (isinstance(source, Stored) and source == place):
                self._copy(source, arg, place)
            start += n.shape_of(value)[node.op.axis]

    def _whole(self, value: n.Value) -> _Whole:
        if isinstance(value, tuple):
            return tuple(map(self._whole, value))
        if isinstance(value, np.ndarray):
            return WeightArg(value)
        if value not in self._wholes:
            stored = self._stored[value]
            self._wholes[value] = (
                stored if stored.is_whole else self._row_major_copy(stored)
            ).tensor
        return self._wholes[value]

    def _add_loop_nest(
        self, name: str, function: Any, operands: Sequence[Address], written: int, plain: str = ""
    ) -> None:
        symbol = self._symbols.setdefault(name, f"{self._entry}_loop_nest{len(self._symbols)}")
        self.loop_nests[symbol] = function
        self._steps.append(Pending(KernelCall(symbol, name, (), plain), operands, written))

    def _add_foreign(self, node: n.Node, foreign: n.Foreign) -> None:
        function = self._functions[node]
        given = zip(function.params, node.inputs, strict=True)
        values = {identity(var): self._whole(value) for var, value in given}

        def evaluate(expr: Any) -> Any:
            if isinstance(expr, relax.Var):
                return values[identity(expr)]
            if isinstance(expr, relax.Tuple):
                return tuple(map(evaluate, expr.fields))
            if isinstance(expr, relax.TupleGetItem):
                return evaluate(expr.tuple_value)[expr.index]
            if not isinstance(expr, relax.Call):
                return WeightArg(expr.value.numpy())
            (var, args), results = expr.args, _buffers_for(expr.ty)
            if written := sum(each.size for each in _flat(results) if isinstance(each, Buffer)):
                shapes = [*_shapes_in(args.ty), *_shapes_in(expr.ty)]
                tensors = zip(_flat((evaluate(args), results)), shapes, strict=True)
                operands = [Address(tensor, 0, shape) for tensor, shape in tensors]
                self._add_loop_nest(
                    str(var.name_hint), self._module[var], operands, written, operator_of(node)
                )
            return results

        for binding in bindings_of(function):
            values[identity(binding.var)] = evaluate(binding.value)
        if name := operator_of(node):
            self.foreign.add(name)
        result = self._wholes[node] = evaluate(function.body.body)
        self._adopt(node, result)


def _is_computed(node: n.Node) -> bool:
    """By a kernel with a sketch, unlike an input or a view of one."""
    if isinstance(node.op, n.View):
        return any(map(_is_computed, n.nodes_in(tuple(node.inputs))))
    return isinstance(node.op, w.Core | n.Pointwise)


def _run_of(shape: w.Ints, order: w.Ints, axis: int) -> int:
    """How many elements of a part lie side by side in the whole."""
    return math.prod(shape[each] for each in order[order.index(axis) :])


def _slice_of(whole: Stored, axis: int, start: int, shape: w.Ints) -> Stored:
    """The start goes into the address, so that equal parts are one workload."""
    arg = w.Arg.of(shape, whole.arg.strides, dtype=whole.arg.dtype)
    return Stored(whole.tensor, whole.shape, arg, whole.start + start * whole.arg.strides[axis])

"""Turns fused nodes into kernel calls, and chooses each value's layout on the way.

The calls do not depend on any candidate: a kernel is named after its workload, and weights are
packed only when the model is linked. So a model is lowered once.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from trimfleet.compiler import workload as w
from trimfleet.compiler.cpu.winograd import Winograd
from trimfleet.compiler.graph import nodes as n
from trimfleet.compiler.graph.strided import Strided
from trimfleet.compiler.live.formulas import magnitude
from trimfleet.core.precision import Precision
from trimfleet.runtime.tensors import Array


@dataclass(frozen=True)
class WeightArg:
    """A constant, and the argument of the workload that takes it; none for foreign operators."""

    array: Array
    workload: str = ""
    arg: int = 0


@dataclass(frozen=True)
class Stored:
    """Where a value is: the view `arg` of flat memory that begins `start` elements into `tensor`.

    What a tensor is depends on the kind of program. It has the shape `shape`.
    """

    tensor: Any
    shape: w.Ints
    arg: w.Arg
    start: int = 0

    @property
    def is_whole(self) -> bool:
        """Whether the value is all of its tensor, in row-major order."""
        dense = w.Arg.dense(self.arg.shape, dtype=self.arg.dtype)
        return self.arg == dense and self.arg.size == math.prod(self.shape)


def _viewed(arg: w.Arg, view: n.View) -> w.Arg:
    after = view.apply(Strided(arg.shape, arg.strides, arg.offset))
    return w.Arg.of(after.shape, after.strides, after.offset, dtype=arg.dtype)


def _is_seven_bit(weights: "Stored | Array") -> bool:
    if isinstance(weights, Stored):
        return False
    return bool(max(-int(weights.min()), int(weights.max())) <= w.SEVEN_BIT_LIMIT)


def _broadcast(arg: w.Arg, shape: w.Ints) -> w.Arg:
    strides = (0,) * (len(shape) - len(arg.shape)) + arg.strides
    return w.Arg.of(shape, strides, arg.offset, constant=arg.constant, dtype=arg.dtype)


def _constant(array: Array) -> tuple[Array, w.Arg]:
    """A constant stored without the repeats of its broadcast axes."""
    compact = n.compact(array)
    dense = w.Arg.dense(compact.shape, constant=True, dtype=str(array.dtype))
    return compact, _broadcast(dense, array.shape)


def _output_order(core: w.Core, args: Sequence[w.Arg], rank: int) -> w.Ints:
    """Windows put channels last. Other kernels keep their input's layout, so none is converted."""
    if isinstance(core, w.Conv | w.Pool):
        return w.channels_last(rank)
    if isinstance(core, w.Lookup | w.Attention):
        args = args[:1]
    variable = [arg for arg in args if not arg.constant and len(arg.shape) == rank]
    if isinstance(core, w.Matmul | w.Generic) or not variable:
        return tuple(range(rank))
    lead = max(variable, key=lambda arg: sum(map(bool, arg.strides)))
    order = sorted(range(rank), key=lambda axis: -(magnitude(lead.strides[axis]) or np.inf))
    if isinstance(core, w.Attention):  # Its vectors run along the last axis.
        order.sort(key=lambda axis: axis == rank - 1)
    return tuple(order)


class Program(ABC):
    """A model's kernel calls and weights. A subclass says what runs them: a plan, or TVM's VM.

    Products may round their operands to `precision`. The convolutions among the `direct`
    nodes get no Winograd kernel.
    """

    def __init__(
        self, *, precision: Precision = Precision.FLOAT32, direct: Container[n.Node] = ()
    ) -> None:
        self._precision, self._direct = precision, direct
        self.calls: list[w.Workload] = []
        self.weights: list[WeightArg] = []
        self.foreign: set[str] = set()
        self._stored: dict[n.Node, Stored] = {}

    @abstractmethod
    def _add_parameter(self, node: n.Node, var: Any) -> None: ...

    @abstractmethod
    def _add_foreign(self, node: n.Node, foreign: n.Foreign) -> None: ...

    @abstractmethod
    def _new_tensor(self, arg: w.Arg) -> Any: ...

    @abstractmethod
    def _add_call(
        self, workload: w.Workload, args: Sequence[Stored | WeightArg], out: Stored
    ) -> None:
        """`out` lies in a tensor from `_new_tensor`."""

    def _add_measured(self, node: n.Node, sizes: w.Ints) -> None:
        raise NotImplementedError("only a plan has live sizes")

    def _place_of(self, node: n.Node, order: w.Ints) -> Stored:
        """Where a kernel writes the node's value, whose axes it would like in `order`."""
        return self._new(w.Arg.dense(n.shape_of(node), order, dtype=node.dtype))

    def _add_groups(self, groups: Sequence[Sequence[n.Node]]) -> None:
        for group in groups:
            node = group[0]
            if isinstance(node.op, n.Parameter):
                self._add_parameter(node, node.op.var)
            elif isinstance(node.op, n.Foreign):
                self._add_foreign(node, node.op)
            elif isinstance(node.op, n.View):
                self._add_view(node, node.op)
            elif isinstance(node.op, n.Table):
                array, arg = _constant(node.op.array)
                variable = msgspec.structs.replace(arg, constant=False)
                self._stored[node] = Stored(WeightArg(array), array.shape, variable)
            elif isinstance(node.op, n.Measured):
                self._add_measured(node, node.op.sizes)
            else:
                self._add_fused(group)

    def _new(self, arg: w.Arg) -> Stored:
        return Stored(self._new_tensor(arg), arg.shape, arg)

    def _adopt(self, node: n.Node, tensor: Any) -> None:
        """Lets kernels read a row-major tensor that none of them wrote."""
        if node.shape is not None:
            arg = w.Arg.dense(node.shape, dtype=node.dtype)
            self._stored[node] = Stored(tensor, node.shape, arg)

    def _add_view(self, node: n.Node, view: n.View) -> None:
        (source,) = n.nodes_in(tuple(node.inputs))
        stored = self._stored[source]
        try:
            arg = _viewed(stored.arg, view)
        except ValueError:  # A reshape that these strides cannot express.
            stored = self._row_major_copy(stored)
            arg = _viewed(stored.arg, view)
        self._stored[node] = replace(stored, arg=arg)

    def _row_major_copy(self, stored: Stored) -> Stored:
        out = self._new(w.Arg.dense(stored.arg.shape, dtype=stored.arg.dtype))
        self._copy(stored, stored.arg, out)
        return out

    def _copy(self, source: Stored | Array, arg: w.Arg, out: Stored) -> None:
        self._call(w.Workload(w.Map(), (arg,), (w.Step("arg", (0,)),), out.arg), [source], out)

    def _call(self, workload: w.Workload, sources: Sequence[Stored | Array], out: Stored) -> None:
        args = [
            source if isinstance(source, Stored) else WeightArg(source, workload.digest, index)
            for index, source in enumerate(sources)
        ]
        self.calls.append(workload)
        self._add_call(workload, args, out)

    def _operand(self, value: n.Value, *, dense: bool = False) -> tuple[Stored | Array, w.Arg]:
        if not isinstance(value, n.Node):
            return _constant(np.array(value) if dense else np.asarray(value))
        stored = self._stored[value]
        if dense and stored.arg != w.Arg.dense(stored.arg.shape):
            stored = self._row_major_copy(stored)
        return stored, stored.arg

    def _add_fused(self, group: Sequence[n.Node]) -> None:
        shape, generic = n.shape_of(group[-1]), isinstance(group[0].op, w.Generic)
        args: list[w.Arg] = []
        sources: list[Stored | Array] = []

        def take(value: n.Value) -> w.Arg:
            source, arg = self._operand(value, dense=generic)
            sources.append(source)
            return arg

        core: w.Core = w.Map()
        steps: list[w.Step] = []
        step_of: dict[int, int] = {}
        for node in group:
            if isinstance(node.op, n.Pointwise):
                for value in node.inputs:
                    if id(value) not in step_of:
                        step_of[id(value)] = len(steps)
                        steps.append(w.Step("arg", (len(args),)))
                        args.append(_broadcast(take(value), shape))
                steps.append(w.Step(node.op.op, tuple(step_of[id(value)] for value in node.inputs)))
            else:
                assert isinstance(node.op, w.Core)
                core = node.op
                args += map(take, node.inputs)
                if isinstance(core, w.Matmul | w.Attention):
                    count = 3 if isinstance(core, w.Attention) else 2
                    args[:count] = (
                        _broadcast(x, (*shape[:-2], *x.shape[-2:])) for x in args[:count]
                    )
                if isinstance(core, w.Conv | w.Matmul) and core.zero_point:
                    args[-1] = _broadcast(args[-1], shape)
                steps.append(w.Step("core"))
            step_of[id(node)] = len(steps) - 1
        order = _output_order(core, args[: w.core_arity(core) or None], len(shape))
        out = self._stored[group[-1]] = self._place_of(group[-1], order)
        workload = w.Workload(core, tuple(args), tuple(steps), out.arg)
        if workload.kind in ("conv", "matmul", "attention"):
            workload = workload.rounding_to(self._precision)
        if group[0].bfloat16 and not workload.depthwise:
            workload = msgspec.structs.replace(workload, bfloat16=True)
        if workload.multiplies_integers and _is_seven_bit(sources[1]):
            workload = msgspec.structs.replace(workload, seven_bit=True)
        # Only where it makes a difference, since it changes the workload's digest.
        if group[0] in self._direct and Winograd().fits(workload):
            workload = msgspec.structs.replace(workload, direct=True)
        self._call(workload, sources, out)

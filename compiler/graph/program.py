"""Writes the model as a Relax function that calls kernels by name, choosing layouts on the way.

The function does not depend on any candidate: weights come in as one tuple whose kernel entries
are untyped, and a kernel's name is its workload's. It is compiled once for a model.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import tvm
from tvm import relax

from trimfleet.compiler import workload as w
from trimfleet.compiler.build import symbol_of
from trimfleet.compiler.graph import nodes as n
from trimfleet.compiler.graph.reader import identity, name_of
from trimfleet.runtime.tensors import Array

# Smaller constants of foreign operators stay in the code, where TVM may need their values.
# It cannot read back an empty one.
_MIN_LIFTED_ELEMENTS = 65


@dataclass(frozen=True)
class Weight:
    """A constant, and the argument of the workload that takes it; none for foreign operators."""

    array: Array
    workload: str = ""
    arg: int = 0


@dataclass(frozen=True)
class _Stored:
    """A view of a Relax tensor, which kernels treat as flat memory of `shape`'s size."""

    var: Any
    shape: w.Ints
    arg: w.Arg


def _viewed(arg: w.Arg, view: n.View) -> w.Arg:
    before = n.stand_in(arg.shape, arg.strides)
    after = view.apply(before)
    return w.Arg.of(after.shape, after.strides, arg.offset + after.ctypes.data - before.ctypes.data)


def _broadcast(arg: w.Arg, shape: w.Ints) -> w.Arg:
    strides = (0,) * (len(shape) - len(arg.shape)) + arg.strides
    return w.Arg.of(shape, strides, arg.offset, constant=arg.constant)


def _constant(array: Array) -> tuple[Array, w.Arg]:
    """A constant stored without the repeats of its broadcast axes."""
    compact = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    return compact, _broadcast(w.Arg.dense(compact.shape, constant=True), array.shape)


def _output_order(core: w.Core, args: Sequence[w.Arg], rank: int) -> w.Ints:
    """Windows put channels last. Other kernels keep their input's layout, so none is converted."""
    if isinstance(core, w.Conv | w.Pool):
        return w.channels_last(rank)
    variable = [arg for arg in args if not arg.constant and len(arg.shape) == rank]
    if isinstance(core, w.Matmul | w.Generic) or not variable:
        return tuple(range(rank))
    lead = max(variable, key=lambda arg: sum(map(bool, arg.strides)))
    return tuple(sorted(range(rank), key=lambda axis: -abs(lead.strides[axis] or np.inf)))


class Program:
    """`reduced` lets products round their operands to float16."""

    def __init__(self, *, reduced: bool = False) -> None:
        self._reduced = reduced
        self.calls: list[w.Workload] = []
        self.weights: list[Weight] = []
        self.foreign: set[str] = set()
        self._bindings: list[Any] = []
        self._weight_vars: list[Any] = []
        self._stored: dict[n.Node, _Stored] = {}
        self._relax: dict[n.Node, Any] = {}
        self._bound: set[int] = set()

    def write(
        self, module: Any, groups: Sequence[Sequence[n.Node]], outputs: Sequence[n.Value]
    ) -> Any:
        """`module` with its main function replaced: main(inputs..., weights) -> outputs."""
        params = list(module["main"].params)
        self._bound.update(map(identity, params))
        for group in groups:
            node = group[0]
            if isinstance(node.op, n.Parameter):
                self._adopt(node, node.op.var)
            elif isinstance(node.op, n.Foreign):
                self._keep(node, node.op)
            elif isinstance(node.op, n.View):
                self._view(node, node.op)
            else:
                self._fused(group)
        results = [self._whole(output) for output in outputs]
        weights = relax.Var("weights", relax.TupleType([var.ty for var in self._weight_vars]))
        unpack = [
            relax.VarBinding(var, relax.TupleGetItem(weights, index))
            for index, var in enumerate(self._weight_vars)
        ]
        body = relax.SeqExpr([relax.BindingBlock(unpack + self._bindings)], relax.Tuple(results))
        main = relax.Function([*params, weights], body, relax.TupleType([r.ty for r in results]))
        module["main"] = main.with_attr("global_symbol", "main")
        return relax.transform.Normalize()(module)

    def _bind(self, value: Any, ty: Any) -> Any:
        var = relax.Var("v", ty)
        self._bindings.append(relax.VarBinding(var, value))
        return var

    def _weight(self, weight: Weight, ty: Any) -> Any:
        self.weights.append(weight)
        self._weight_vars.append(relax.Var("w", ty))
        return self._weight_vars[-1]

    def _adopt(self, node: n.Node, var: Any) -> None:
        self._relax[node] = var
        if node.shape is not None:
            self._stored[node] = _Stored(var, node.shape, w.Arg.dense(node.shape))

    def _view(self, node: n.Node, view: n.View) -> None:
        (source,) = n.nodes_in(tuple(node.inputs))
        stored = self._stored[source]
        try:
            arg = _viewed(stored.arg, view)
        except ValueError:  # A reshape that these strides cannot express.
            stored = self._copy(stored)
            arg = _viewed(stored.arg, view)
        self._stored[node] = _Stored(stored.var, stored.shape, arg)

    def _copy(self, stored: _Stored) -> _Stored:
        out = w.Arg.dense(stored.arg.shape)
        return self._call(
            w.Workload(w.Map(), (stored.arg,), (w.Step("arg", (0,)),), out), [stored.var]
        )

    def _call(self, workload: w.Workload, sources: Sequence[Any]) -> _Stored:
        args = [
            self._weight(Weight(source, workload.digest, index), relax.AnyType())
            if isinstance(source, np.ndarray)
            else source
            for index, source in enumerate(sources)
        ]
        self.calls.append(workload)
        ty = relax.TensorType(workload.out.shape, "float32")
        call = relax.call_dps_packed(symbol_of(workload), relax.Tuple(args), ty)
        return _Stored(self._bind(call, ty), workload.out.shape, workload.out)

    def _fused(self, group: Sequence[n.Node]) -> None:
        shape, generic = n.shape_of(group[-1]), isinstance(group[0].op, w.Generic)
        args: list[w.Arg] = []
        sources: list[Any] = []

        def take(value: n.Value) -> w.Arg:
            if isinstance(value, n.Node):
                stored = self._stored[value]
                if generic and stored.arg != w.Arg.dense(stored.arg.shape):
                    stored = self._copy(stored)
                source, arg = stored.var, stored.arg
            else:
                source, arg = _constant(np.array(value) if generic else np.asarray(value))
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
                steps.append(w.Step("core"))
            step_of[id(node)] = len(steps) - 1
        out = w.Arg.dense(
            shape, _output_order(core, args[: w.core_arity(core) or None], len(shape))
        )
        workload = w.Workload(core, tuple(args), tuple(steps), out)
        if self._reduced and workload.kind in ("conv", "matmul"):
            workload = msgspec.structs.replace(workload, reduced=True)
        self._stored[group[-1]] = self._call(workload, sources)

    def _whole(self, value: n.Value) -> Any:
        """The value as Relax expects it: row-major, in a tensor of its own shape."""
        if isinstance(value, tuple):
            return relax.Tuple([self._whole(part) for part in value])
        if isinstance(value, np.ndarray):
            if 0 < value.size < _MIN_LIFTED_ELEMENTS:
                return relax.const(value.copy(), str(value.dtype))
            return self._weight(Weight(value), relax.TensorType(value.shape, str(value.dtype)))
        if value not in self._relax:
            stored, shape = self._stored[value], n.shape_of(value)
            if stored.arg != w.Arg.dense(shape) or stored.arg.size != np.prod(stored.shape):
                stored = self._copy(stored)
            self._relax[value] = stored.var
            if stored.shape != shape:
                ty = relax.TensorType(shape, "float32")
                sizes = relax.ShapeExpr(shape)
                alias = relax.call_pure_packed("vm.builtin.reshape", stored.var, sizes, ty_args=ty)
                self._relax[value] = self._bind(alias, ty)
        return self._relax[value]

    def _lifted(self, expr: Any) -> Any:
        if isinstance(expr, relax.Tuple):
            return relax.Tuple([self._lifted(field) for field in expr.fields])
        if isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType):
            return self._whole(expr.value.numpy())
        return expr

    def _keep(self, node: n.Node, foreign: n.Foreign) -> None:
        for var, value in zip(foreign.captured, node.inputs, strict=True):
            if identity(var) not in self._bound:
                self._bound.add(identity(var))
                is_shape = isinstance(var.ty, relax.ShapeType) and isinstance(value, np.ndarray)
                whole = (
                    relax.ShapeExpr(np.asarray(value).tolist()) if is_shape else self._whole(value)
                )
                self._bindings.append(relax.VarBinding(var, whole))
        binding, call = foreign.binding, foreign.binding.value
        if isinstance(binding, relax.VarBinding) and isinstance(call, relax.Call):
            self.foreign.add(name_of(call))
            args = [self._lifted(arg) for arg in call.args]
            binding = relax.VarBinding(
                binding.var, relax.Call(call.op, args, call.attrs, call.ty_args)
            )
        self._bindings.append(binding)
        self._bound.add(identity(binding.var))
        self._adopt(node, binding.var)

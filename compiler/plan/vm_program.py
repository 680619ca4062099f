"""Writes a model as a Relax function that calls kernels by name, for TVM's virtual machine.

That is how CUDA models run. Weights come in as one tuple, whose entries for kernels are untyped.
"""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from trimfleet.compiler import workload as w
from trimfleet.compiler.build import symbol_of
from trimfleet.compiler.graph import nodes as n
from trimfleet.compiler.graph.reader import identity, name_of
from trimfleet.compiler.plan.program import Program, Stored, WeightArg
from trimfleet.core.precision import Precision

# Smaller constants of foreign operators stay in the code, where TVM may need their values.
# It cannot read back an empty one.
_MIN_LIFTED_ELEMENTS = 65


class VmProgram(Program):
    """A program for TVM's virtual machine. Its tensors are Relax variables.

    The values of the `narrow` nodes are stored in `precision`.
    """

    def __init__(
        self,
        *,
        precision: Precision = Precision.FLOAT32,
        direct: Container[n.Node] = (),
        narrow: Container[n.Node] = (),
    ) -> None:
        super().__init__(precision=precision, direct=direct)
        self._narrow = narrow
        self._bindings: list[Any] = []
        self._weight_vars: list[Any] = []
        self._relax: dict[n.Node, Any] = {}
        self._bound: set[int] = set()

    def write(
        self, module: Any, groups: Sequence[Sequence[n.Node]], outputs: Sequence[n.Value]
    ) -> Any:
        """`module` with its main function replaced: main(inputs..., weights) -> outputs."""
        params = list(module["main"].params)
        self._bound.update(map(identity, params))
        self._add_groups(groups)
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

    def _weight(self, weight: WeightArg, ty: Any) -> Any:
        self.weights.append(weight)
        self._weight_vars.append(relax.Var("w", ty))
        return self._weight_vars[-1]

    def _add_parameter(self, node: n.Node, var: Any) -> None:
        self._relax[node] = var
        self._adopt(node, var)

    def _place_of(self, node: n.Node, order: w.Ints) -> Stored:
        dtype = str(self._precision) if node in self._narrow else node.dtype
        return self._new(w.Arg.dense(n.shape_of(node), order, dtype=dtype))

    def _new_tensor(self, arg: w.Arg) -> Any:
        return relax.Var("v", relax.TensorType(arg.shape, arg.storage))

    def _add_call(
        self, workload: w.Workload, args: Sequence[Stored | WeightArg], out: Stored
    ) -> None:
        tensors = [
            arg.tensor if isinstance(arg, Stored) else self._weight(arg, relax.AnyType())
            for arg in args
        ]
        call = relax.call_dps_packed(symbol_of(workload), relax.Tuple(tensors), out.tensor.ty)
        self._bindings.append(relax.VarBinding(out.tensor, call))

    def _whole(self, value: n.Value) -> Any:
        """The value as Relax expects it: row-major, in a tensor of its own shape."""
        if isinstance(value, tuple):
            return relax.Tuple([self._whole(part) for part in value])
        if isinstance(value, np.ndarray):
            if 0 < value.size < _MIN_LIFTED_ELEMENTS:
                return relax.const(value.copy(), str(value.dtype))
            return self._weight(WeightArg(value), relax.TensorType(value.shape, str(value.dtype)))
        if value not in self._relax:
            stored, shape = self._stored[value], n.shape_of(value)
            if not stored.is_whole:
                stored = self._row_major_copy(stored)
            self._relax[value] = stored.tensor
            if stored.shape != shape:
                var, sizes = self._new_tensor(stored.arg), relax.ShapeExpr(shape)
                alias = relax.call_pure_packed(
                    "vm.builtin.reshape", stored.tensor, sizes, ty_args=var.ty
                )
                self._bindings.append(relax.VarBinding(var, alias))
                self._relax[value] = var
        return self._relax[value]

    def _lifted(self, expr: Any) -> Any:
        if isinstance(expr, relax.Tuple):
            return relax.Tuple([self._lifted(field) for field in expr.fields])
        if isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType):
            return self._whole(expr.value.numpy())
        return expr

    def _add_foreign(self, node: n.Node, foreign: n.Foreign) -> None:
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
        self._add_parameter(node, binding.var)

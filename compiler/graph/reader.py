"""Reads a Relax function into nodes. What no sketch covers stays Relax, as a foreign node."""

import math
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from trimfleet.compiler.graph import operators
from trimfleet.compiler.graph.nodes import Foreign, Node, Parameter, Value, nodes_in, shape_of
from trimfleet.compiler.graph.operators import NotNativeError
from trimfleet.compiler.workload import Ints

# Kernels index with 32 bits, and padding or packing may enlarge a tensor.
_MAX_ELEMENTS = 2**29


def static_shape(ty: Any) -> Ints | None:
    if not isinstance(ty, relax.TensorType) or not isinstance(ty.shape, relax.ShapeExpr):
        return None
    sizes = ty.shape.values
    return tuple(map(int, sizes)) if all(isinstance(n, tirx.IntImm) for n in sizes) else None


def _is_float32(ty: Any) -> bool:
    return ty.dtype is not None and str(ty.dtype.dtype) == "float32"


def _kernel_shape(ty: Any) -> Ints | None:
    shape = static_shape(ty)
    usable = shape is not None and _is_float32(ty) and 0 < math.prod(shape) < _MAX_ELEMENTS
    return shape if usable else None


def identity(var: Any) -> int:
    """`==` on a variable builds an expression, so variables are told apart by address."""
    return int(var.__chandle__())


def name_of(call: Any) -> str:
    if call.args and isinstance(call.args[0], relax.GlobalVar):
        return str(call.args[0].name_hint).rstrip("0123456789")
    return str(getattr(call.op, "name", "packed")).removeprefix("relax.").removeprefix("nn.")


class Reader:
    def __init__(self) -> None:
        self._values: dict[int, Value] = {}
        self._order: dict[Node, None] = {}
        self._roots: list[Node] = []

    def read(self, function: Any) -> tuple[list[Node], list[Value]]:
        """The nodes that the outputs need, each after its inputs, and the outputs."""
        for var in function.params:
            self._values[identity(var)] = Node(Parameter(var), [], _kernel_shape(var.ty))
        for block in function.body.blocks:
            for binding in block.bindings:
                try:
                    value = self._native(binding)
                except NotNativeError:
                    value = self._foreign(binding)
                self._values[identity(binding.var)] = value
                self._note(value)
        result = self._value(function.body.body)
        outputs = list(result) if isinstance(result, tuple) else [result]
        self._note(tuple(outputs))
        live = {*self._roots, *nodes_in(tuple(outputs))}
        for node in reversed(self._order):
            if node in live:
                live.update(nodes_in(tuple(node.inputs)))
        return [node for node in self._order if node in live], outputs

    def tensors(self, exprs: Any) -> list[Value] | None:
        """The values of these expressions, if all are tensors that kernels can take."""
        fit = all(_kernel_shape(expr.ty) is not None for expr in exprs)
        try:
            return list(map(self._value, exprs)) if fit else None
        except NotNativeError:
            return None

    def _note(self, value: Value) -> None:
        for node in nodes_in(value):
            if node not in self._order:
                self._note(tuple(node.inputs))
                self._order[node] = None

    def _value(self, expr: Any) -> Any:
        if isinstance(expr, relax.Var) and identity(expr) in self._values:
            return self._values[identity(expr)]
        if isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType):
            return np.from_dlpack(expr.value)
        if isinstance(expr, relax.Tuple):
            return tuple(map(self._value, expr.fields))
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return expr.value
        if isinstance(expr, relax.ShapeExpr):
            return np.array([self._value(size) for size in expr.values], np.int64)
        raise NotNativeError

    def _native(self, binding: Any) -> Value:
        expr = binding.value
        if isinstance(binding, relax.MatchCast):
            raise NotNativeError
        if isinstance(expr, relax.TupleGetItem):
            whole = self._value(expr.tuple_value)
            if not isinstance(whole, tuple):
                raise NotNativeError
            item: Value = whole[expr.index]
            return item
        if isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op):
            return self._call(expr, binding.var.ty)
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            raise NotNativeError
        value: Value = self._value(expr)
        return value

    def _call(self, call: Any, ty: Any) -> Value:
        name = call.op.name.removeprefix("relax.")
        if name == "shape_of" and (known := static_shape(call.args[0].ty)) is not None:
            return np.array(known, np.int64)
        args = [self._value(arg) for arg in call.args]
        constant = all(isinstance(arg, np.ndarray) for arg in args)
        if constant and name in operators.FOLDED:
            return np.asarray(operators.FOLDED[name](call.attrs, *args), str(ty.dtype.dtype))
        if name == "where" and _replaces_nans(*args) and _kernel_shape(ty) == args[2].shape:
            return operators.step("without_nan", args[2])
        data = call.args[:1] if name in operators.FIRST_IS_DATA else call.args
        if not all(map(_fits_kernels, data)):
            raise NotNativeError
        if name == "split":
            shapes = [_kernel_shape(part) for part in getattr(ty, "fields", [None])]
            if None not in shapes:
                return operators.split(call.attrs, [s for s in shapes if s is not None], *args)
        shape = _kernel_shape(ty)
        if name not in operators.CONVERTERS or shape is None:
            raise NotNativeError
        value = operators.CONVERTERS[name](call.attrs, shape, *args)
        if shape_of(value) != shape:
            raise NotNativeError
        return value

    def _foreign(self, binding: Any) -> Node:
        free = relax.analysis.free_vars(binding.value)
        captured = [var for var in free if identity(var) in self._values]
        inputs = [self._values[identity(var)] for var in captured]
        node = Node(Foreign(binding, captured), inputs, _kernel_shape(binding.var.ty))
        if isinstance(binding, relax.MatchCast):
            # It defines symbolic sizes, which later bindings use without naming its variable.
            self._roots.append(node)
        return node


def _replaces_nans(condition: Value, chosen: Value, x: Value) -> bool:
    """Whether this is where(isnan(x), 0, x), which torch exports after attention's softmax."""
    if not (isinstance(condition, Node) and isinstance(condition.op, Foreign)):
        return False
    test = condition.op.binding.value
    tests_x = isinstance(test, relax.Call) and name_of(test) == "isnan" and condition.inputs
    zero = isinstance(chosen, np.ndarray) and not chosen.any()
    return bool(tests_x and zero and condition.inputs[0] is x and getattr(x, "shape", None))


def _fits_kernels(expr: Any) -> bool:
    if isinstance(expr.ty, relax.TupleType):
        return isinstance(expr, relax.Tuple) and all(map(_fits_kernels, expr.fields))
    return _kernel_shape(expr.ty) is not None

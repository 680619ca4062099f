"""Reads a Relax function into nodes. What no sketch covers stays Relax, as a foreign node."""

import math
import re
from collections.abc import Container
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from trimfleet.compiler import pointwise
from trimfleet.compiler.graph import operators
from trimfleet.compiler.graph.dimensions import extent_of, shape_in
from trimfleet.compiler.graph.nodes import (
    Foreign,
    Measured,
    Node,
    Parameter,
    Pointwise,
    Value,
    in_order,
    shape_of,
)
from trimfleet.compiler.graph.operators import NotNativeError
from trimfleet.compiler.live.formulas import high, is_bounded, is_live
from trimfleet.compiler.live.inputs import Requirement
from trimfleet.compiler.workload import Ints, Lookup

# Kernels index with 32 bits, and padding or packing may enlarge a tensor.
MAX_ELEMENTS = 2**29
# Steps that Relax has no operator for, by what `name_of` makes of their loop nests' names.
_FUSED_FUNCTIONS = {"log1p": "log1p", "expm": "expm1"}
RESIZED_AXIS = "trimfleet.resized_axis"
"""The attribute that marks a loop nest as a weighted lookup along this axis."""
_LABEL = re.compile("source_([0-9a-f]+)_")


def label_for(name: str) -> str:
    """A variable's name that says which of the source's values it holds."""
    return f"source_{name.encode().hex()}_"


def static_shape(ty: Any) -> Ints | None:
    if not isinstance(ty, relax.TensorType) or not isinstance(ty.shape, relax.ShapeExpr):
        return None
    sizes = ty.shape.values
    return tuple(map(int, sizes)) if all(isinstance(n, tirx.IntImm) for n in sizes) else None


def dtype_of(tensor: Any) -> str:
    return str(tensor.ty.dtype.dtype)


def _kernel_shape(ty: Any, dtypes: Container[str] = ("float32",)) -> Ints | None:
    shape = shape_in(ty)
    if shape is None or ty.dtype is None or str(ty.dtype.dtype) not in dtypes:
        return None
    size = math.prod(shape)  # If that depends on the data, the plan checks it.
    return shape if size and (high(size) < MAX_ELEMENTS or not is_bounded(size)) else None


def identity(var: Any) -> int:
    """`==` on a variable builds an expression, so variables are told apart by address."""
    return int(var.__chandle__())


def name_of(call: Any) -> str:
    if call.args and isinstance(call.args[0], relax.GlobalVar):
        return str(call.args[0].name_hint).rstrip("0123456789")
    return str(getattr(call.op, "name", "packed")).removeprefix("relax.").removeprefix("nn.")


class Reader:
    """Reads a Relax function into nodes.

    With `typed`, integers, booleans and lookups get kernels too. Otherwise they stay foreign.

    `named` has the values that the importer labelled, as uint8, by their names in the source.
    `requirements` are what live sizes must meet, for the nodes to make sense.
    """

    def __init__(self, module: Any, *, typed: bool) -> None:
        self._module, self._typed = module, typed
        self._dtypes = pointwise.DTYPES if typed else ("float32",)
        self._values: dict[int, Value] = {}
        self.named: dict[str, Value] = {}
        self._roots: list[Node] = []
        self.requirements: list[Requirement] = []

    def read(self) -> tuple[list[Node], list[Value]]:
        """The nodes that the outputs need, each after its inputs, and the outputs."""
        function = self._module["main"]
        for var in function.params:
            self._values[identity(var)] = self._node(Parameter(var), [], var)
        for block in function.body.blocks:
            for binding in block.bindings:
                try:
                    value = self._native(binding)
                except NotNativeError:
                    value = self._foreign(binding)
                self._values[identity(binding.var)] = value
                self._note_requirements(binding)
                if label := _LABEL.match(binding.var.name):
                    self.named[bytes.fromhex(label[1]).decode()] = operators.unsigned(value)
        result = self._value(function.body.body)
        outputs = list(result) if isinstance(result, tuple) else [result]
        made = list(self._values.values())[len(function.params) :]
        return in_order(made, (*self._roots, *outputs)), outputs

    def _note_requirements(self, binding: Any) -> None:
        value, shape = binding.value, shape_in(binding.var.ty) or ()
        self.requirements += (Requirement(n, 0, exact=False) for n in shape if is_live(n))
        if isinstance(binding, relax.MatchCast):
            self.requirements += map(Requirement, shape_in(value.ty) or (), shape)
        elif isinstance(value, relax.Call) and name_of(value) == "reshape":
            given = shape_in(value.args[0].ty)
            if given is not None and is_live(*given, *shape):
                self.requirements.append(Requirement(math.prod(given), math.prod(shape)))

    def tensors(self, exprs: Any) -> list[Value] | None:
        """The values of these expressions, if all are float32 tensors of fixed sizes."""
        fit = all(None not in (_kernel_shape(expr.ty), static_shape(expr.ty)) for expr in exprs)
        try:
            return list(map(self._value, exprs)) if fit else None
        except NotNativeError:
            return None

    def _node(self, op: Parameter | Foreign, inputs: list[Value], var: Any) -> Node:
        shape = _kernel_shape(var.ty, self._dtypes)
        return Node(op, inputs, shape, "" if shape is None else dtype_of(var))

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
            sizes = tuple(map(self._value, expr.values))
            if is_live(*sizes):
                return Node(Measured(sizes), [], (len(sizes),), "int64")
            return np.array(sizes, np.int64)
        if (extent := extent_of(expr)) is not None:
            return extent
        raise NotNativeError

    def _native(self, binding: Any) -> Value:
        expr = binding.value
        if isinstance(binding, relax.MatchCast):
            return self._respelt(expr, binding.var.ty)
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

    def _respelt(self, expr: Any, ty: Any) -> Value:
        given, shape = shape_in(expr.ty), shape_in(ty)
        if given is None or shape is None or not is_live(*given, *shape):
            raise NotNativeError
        value: Value = self._value(expr)
        return value if getattr(value, "shape", None) is None else operators.respelt(value, shape)

    def _call(self, call: Any, ty: Any) -> Value:
        name = call.op.name.removeprefix("relax.")
        if name == "shape_of" and (known := static_shape(call.args[0].ty)) is not None:
            return np.array(known, np.int64)
        if name == "shape_of" and shape_in(call.args[0].ty) is not None:
            return self._value(call.args[0].ty.shape)  # type: ignore[no-any-return]
        if name == "call_tir":
            return self._own_loop_nest(call, ty)
        args = [self._value(arg) for arg in call.args]
        constant = all(isinstance(arg, np.ndarray) for arg in args)
        if name == "shape_to_tensor" and isinstance(getattr(args[0], "op", None), Measured):
            return args[0]  # type: ignore[no-any-return]
        if constant and name in operators.FOLDED:
            return np.asarray(operators.FOLDED[name](call.attrs, *args), str(ty.dtype.dtype))
        if name == "where" and _replaces_nans(*args) and _kernel_shape(ty) == args[2].shape:
            return operators.step("without_nan", args[2])
        data = call.args[:1] if name in operators.FIRST_IS_DATA else call.args
        typed = self._typed and (name in operators.TYPED_CONVERTERS or name == "split")
        converters = operators.TYPED_CONVERTERS if typed else operators.CONVERTERS
        dtypes = self._dtypes if typed else ("float32",)
        if not all(_fits_kernels(expr, dtypes) for expr in data):
            raise NotNativeError
        if name == "split":
            shapes = [_kernel_shape(part, dtypes) for part in getattr(ty, "fields", [None])]
            if None not in shapes:
                return operators.split(call.attrs, [s for s in shapes if s is not None], *args)
        shape = _kernel_shape(ty, dtypes)
        if name not in converters or shape is None:
            raise NotNativeError
        value = converters[name](call.attrs, shape, *args)
        if shape_of(value) != shape:
            raise NotNativeError
        return value

    def _own_loop_nest(self, call: Any, ty: Any) -> Value:
        """Our converters write some operators as loop nests, since Relax lacks them."""
        if (shape := _kernel_shape(ty)) is None:
            raise NotNativeError
        if name_of(call) in _FUSED_FUNCTIONS:
            return operators.step(_FUSED_FUNCTIONS[name_of(call)], *self._value(call.args[1]))
        axis = self._module[call.args[0]].attrs.get(RESIZED_AXIS)
        if self._typed and axis is not None and _fits_kernels(call.args[1], self._dtypes):
            return Node(Lookup(int(axis), weighted=True), list(self._value(call.args[1])), shape)
        raise NotNativeError

    def _foreign(self, binding: Any) -> Node:
        free = relax.analysis.free_vars(binding.value)
        captured = [var for var in free if identity(var) in self._values]
        inputs = [self._values[identity(var)] for var in captured]
        node = self._node(Foreign(binding, captured), inputs, binding.var)
        if isinstance(binding, relax.MatchCast):
            # It defines symbolic sizes, which later bindings use without naming its variable.
            self._roots.append(node)
        return node


def operator_of(node: Node) -> str:
    """The name of an elementwise or a foreign node's operator; empty for any other node."""
    if isinstance(node.op, Pointwise):
        return node.op.op
    if isinstance(node.op, Foreign) and isinstance(node.op.binding.value, relax.Call):
        return name_of(node.op.binding.value)
    return ""


def _replaces_nans(condition: Value, chosen: Value, x: Value) -> bool:
    """Whether this is where(isnan(x), 0, x), which torch exports after attention's softmax."""
    if not isinstance(condition, Node):
        return False
    tests_x = operator_of(condition) == "isnan" and condition.inputs
    zero = isinstance(chosen, np.ndarray) and not chosen.any()
    return bool(tests_x and zero and condition.inputs[0] is x and getattr(x, "shape", None))


def _fits_kernels(expr: Any, dtypes: Container[str]) -> bool:
    if isinstance(expr.ty, relax.TupleType):
        return isinstance(expr, relax.Tuple) and all(_fits_kernels(x, dtypes) for x in expr.fields)
    return _kernel_shape(expr.ty, dtypes) is not None

"""Sizes that depend on the data, and what is known of the small tensors that carry them.

Such a size is a symbol, which gets its value at run time. Shape arithmetic stays arithmetic on
tensors. Beside it, `Sizes` follows which elements are fixed and which are a symbol, so that a
Reshape to (n, 4) still has its 4.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx

from trimfleet.compiler.graph.reader import dtype_of, identity, static_shape
from trimfleet.runtime.tensors import Array

Size = Any
"""An int64 TIR expression."""

# Bounds such as 2**63 - 1 are clamped to this, so that no arithmetic on them overflows.
HUGE = 2**40
# ONNX Runtime takes a slice's end from here on as "to the last element in the step's direction".
TO_THE_END = 2**31 - 1
_MOST_ELEMENTS = 16
_FIXED, _UNKNOWN = 0, -1
_MOVING = {"Concat", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"}
_ELEMENTWISE = {
    "Add",
    "Cast",
    "Div",
    "Equal",
    "Greater",
    "Less",
    "Max",
    "Min",
    "Mul",
    "Sub",
    "Where",
}


def size(value: Any) -> Size:
    if isinstance(value, int | np.integer):
        return tirx.IntImm("int64", max(-HUGE, min(int(value), HUGE)))
    return value


def pick(condition: Any, chosen: Any, other: Any) -> Size:
    return tirx.Select(tvm.runtime.convert(condition), size(chosen), size(other))


def product(sizes: Sequence[Size]) -> Size:
    return functools.reduce(lambda a, b: a * b, sizes, size(1))


def is_fixed(value: Size) -> bool:
    return isinstance(value, tirx.IntImm)


def same(a: Size, b: Size) -> bool:
    return int(a) == int(b) if is_fixed(a) and is_fixed(b) else bool(a.same_as(b))


def is_length(value: Size) -> bool:
    """Whether it is a symbol or a number that cannot be negative."""
    return int(value) >= 0 if is_fixed(value) else bool(tvm.ir.is_prim_var(value))


def simplified(value: Size) -> Size:
    return tvm.sym.Analyzer().simplify(size(value))


def span(extent: Size, start: Size, end: Size, step: Size) -> tuple[Size, Size]:
    """A slice's first place and its length."""
    back, zero = step < 0, size(0)
    last = pick(back, extent - 1, extent)
    first = te.max(te.min(pick(start < 0, start + extent, start), last), zero)
    stop = te.max(te.min(pick(end < 0, end + extent, end), last), pick(back, -1, 0))
    stop = pick(tirx.all(back, end >= TO_THE_END), -1, stop)
    distance, stride = pick(back, first - stop, stop - first), te.max(te.max(step, -step), size(1))
    return first, te.min(te.max((distance + stride - 1) // stride, zero), extent)


def varies(expr: Any) -> bool:
    """Whether this is a tensor with a size that depends on the data."""
    is_tensor = isinstance(expr, relax.Expr) and isinstance(expr.ty, relax.TensorType)
    return is_tensor and static_shape(expr.ty) is None


@dataclass(frozen=True)
class Partial:
    """A small tensor. `codes` marks each element as fixed, as unknown, or by its symbol's number.

    `values` holds the fixed elements, and ones for the others.
    """

    values: Array
    codes: Array

    @property
    def is_constant(self) -> bool:
        return not self.codes.any()


class Sizes:
    """Tracks sizes that depend on the data, and the small tensors that carry them."""

    varying = "depends on the data"
    """What a refusal says of a size that is not fixed."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder
        self._symbols: list[Size] = []
        self._partials: dict[int, tuple[Any, Partial]] = {}

    def named(self, sizes: Sequence[Size]) -> list[Size]:
        """Each as a number or a single symbol, the only sizes that all of TVM's passes take."""
        names = []
        for each in map(simplified, sizes):
            if not is_length(each):
                value, each = relax.ShapeExpr([each]), tirx.Var("size", "int64")
                self._builder.match_cast(self._builder.emit(value), relax.ShapeType([each]))
            names.append(each)
        return names

    def with_named_shape(self, tensor: Any) -> Any:
        """The same tensor, with a new symbol for each size that is a formula or has no name."""
        ty = tensor.ty
        sizes = list(ty.shape.values) if isinstance(ty.shape, relax.ShapeExpr) else [None] * ty.ndim
        is_named = [n is not None and is_length(n) for n in sizes]
        if all(is_named):
            return tensor
        shape = [
            n if ok else tirx.Var("size", "int64") for n, ok in zip(sizes, is_named, strict=True)
        ]
        return self._builder.match_cast(tensor, relax.TensorType(shape, ty.dtype))

    def tensor(self, sizes: Sequence[Size]) -> Any:
        """These sizes as a vector."""
        vector = self._builder.emit(relax.op.shape_to_tensor(relax.ShapeExpr(sizes)))
        values = np.array([int(each) if is_fixed(each) else 1 for each in sizes], np.int64)
        codes = np.array([self._code(each) for each in sizes], np.int64)
        self.note(vector, Partial(values, codes))
        return vector

    def _code(self, value: Size) -> int:
        if is_fixed(value):
            return _FIXED
        self._symbols.append(value)
        return len(self._symbols)

    def note(self, tensor: Any, partial: Partial) -> None:
        self._partials[identity(tensor)] = tensor, partial  # Kept alive, so its address stays.

    def _partial(self, tensor: Any) -> Partial | None:
        """None for anything but a small tensor of integers or booleans."""
        shape = static_shape(tensor.ty) if isinstance(tensor, relax.Expr) else None
        if shape is None or np.prod(shape) > _MOST_ELEMENTS or "float" in dtype_of(tensor):
            return None
        if isinstance(tensor, tvm.ir.GenericConst):
            return Partial(tensor.value.numpy(), np.full(shape, _FIXED))
        if identity(tensor) in self._partials:
            return self._partials[identity(tensor)][1]
        return Partial(np.ones(shape, dtype_of(tensor)), np.full(shape, _UNKNOWN))

    def follow(
        self, operator: str, inputs: Sequence[Any], fold: Callable[[list[Any]], list[Array] | None]
    ) -> list[Partial]:
        """What is known of an operator's results; empty if nothing. `fold` runs it on arrays."""
        if operator not in _MOVING | _ELEMENTWISE:
            return []
        known = [partial for x in inputs if x is not None and (partial := self._partial(x))]
        if len(known) != sum(x is not None for x in inputs):
            return []

        def folded(arrays: Sequence[Array]) -> list[Array]:
            given = iter(arrays)
            return fold([None if x is None else next(given) for x in inputs]) or []

        values = folded([each.values for each in known])
        if operator in _ELEMENTWISE:
            unknown = functools.reduce(np.logical_or, (each.codes != _FIXED for each in known))
            return [Partial(each, np.where(unknown, _UNKNOWN, _FIXED)) for each in values]
        moved = len(known) if operator == "Concat" else 1
        if not all(each.is_constant for each in known[moved:]):
            return []
        codes = folded([x.codes for x in known[:moved]] + [x.values for x in known[moved:]])
        return list(map(Partial, values, codes))

    def elements(self, tensor: Any) -> list[Size]:
        """Those of an integer vector of fixed length, read at run time where they must be."""
        if isinstance(tensor, tvm.ir.GenericConst):
            return list(map(size, tensor.value.numpy().reshape(-1)))
        partial = self._partial(tensor)
        codes = [_UNKNOWN] * int(tensor.ty.shape[0]) if partial is None else [*partial.codes.flat]
        found = self._read(tensor, len(codes)) if _UNKNOWN in codes else [None] * len(codes)
        for index, code in enumerate(codes):
            if code == _FIXED and partial is not None:
                found[index] = size(partial.values.flat[index])
            elif code != _UNKNOWN:
                found[index] = self._symbols[code - 1]
        return found

    def _read(self, tensor: Any, count: int) -> list[Size]:
        """TVM takes a symbol to be at least zero, so each element is read with `HUGE` added."""
        op, huge = relax.op, relax.const(HUGE, "int64")
        vector = op.reshape(op.astype(tensor, "int64"), (count,))
        shifted = op.maximum(op.minimum(vector, huge), relax.const(-HUGE, "int64")) + huge
        symbols = [tirx.Var("element", "int64") for _ in range(count)]
        shape = self._builder.emit(op.tensor_to_shape(self._builder.emit(shifted)))
        self._builder.match_cast(shape, relax.ShapeType(symbols))
        return [symbol - size(HUGE) for symbol in symbols]

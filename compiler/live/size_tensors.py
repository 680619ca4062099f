"""Small tensors of sizes as data, and as ONNX nodes that compute them from a model's symbols."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from trimfleet.compiler.live.formulas import Algebra, Shape, Symbol, is_live
from trimfleet.core.ranges import Axis
from trimfleet.runtime.tensors import Array

MOST_SIZES = 64
"""A larger tensor holds no sizes, axes or bounds."""
_PREFIX = "trimfleet.size"


@dataclass(frozen=True)
class SizeTensor:
    """A small tensor whose elements are sizes, which may be formulas."""

    values: Shape
    shape: tuple[int, ...]
    dtype: str = "int64"

    @staticmethod
    def of(array: Array, dtype: str = "int64") -> "SizeTensor":
        return SizeTensor(tuple(array.reshape(-1).tolist()), array.shape, dtype)

    @property
    def array(self) -> Array:
        return np.array(self.values, object).reshape(self.shape)


class _Nodes(Algebra):
    """Evaluates a formula to ONNX nodes.

    Each value is a vector of one int64, by its name. Only operators of every opset are used.
    """

    def __init__(self, roots: Sequence[Axis]) -> None:
        self._roots = roots
        self.nodes: list[onnx.NodeProto] = []
        self._names: dict[str, str] = {}

    def node(self, op: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        key = repr((op, inputs, name, attributes))
        if key not in self._names:
            self._names[key] = name or f"{_PREFIX}{len(self.nodes)}"
            self.nodes.append(onnx.helper.make_node(op, inputs, [self._names[key]], **attributes))
        return self._names[key]

    def constant(self, values: object, name: str = "") -> str:
        tensor = onnx.numpy_helper.from_array(np.array(values, np.int64))
        return self.node("Constant", name=name, value=tensor)

    def number(self, value: int) -> str:
        return self.constant([value])

    def symbol(self, symbol: Symbol) -> str:
        root = self._roots[symbol.number]
        return self.node("Gather", self.node("Shape", root.input), self.number(root.index))

    def add(self, a: str, b: str) -> str:
        return self.node("Add", a, b)

    def multiply(self, a: str, b: str) -> str:
        return self.node("Mul", a, b)

    def divide(self, a: str, b: str) -> str:
        """ONNX rounds towards zero, so a dividend below zero is first moved further down."""
        minus = self.number(-1)
        is_negative = self.least(
            self.multiply(self.least(a, self.number(0)), minus), self.number(1)
        )
        further = self.multiply(is_negative, self.add(self.multiply(b, minus), self.number(1)))
        return self.node("Div", self.add(a, further), b)

    def least(self, a: str, b: str) -> str:
        floats = (self.node("Cast", x, to=onnx.TensorProto.DOUBLE) for x in (a, b))
        return self.node("Cast", self.node("Min", *floats), to=onnx.TensorProto.INT64)


@dataclass(frozen=True)
class Measures:
    """The results of a model's Shape and Size nodes that follow from its inputs, by name.

    Each symbol is the size of an axis of one of the model's values: its root.
    """

    tensors: dict[str, SizeTensor] = field(default_factory=dict)
    roots: tuple[Axis, ...] = ()

    def nodes(self) -> list[onnx.NodeProto]:
        """These need no value that is measured, which may lie deep inside another region."""
        writer = _Nodes(self.roots)
        for name, tensor in self.tensors.items():
            if is_live(*tensor.values):
                vector = writer.node("Concat", *map(writer, tensor.values), axis=0)
                writer.node("Reshape", vector, writer.constant(tensor.shape), name=name)
            else:
                writer.constant(tensor.array, name)
        return writer.nodes

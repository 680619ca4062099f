"""The graph between TVM's importer and workloads."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from trimfleet.compiler.graph.strided import Strided
from trimfleet.compiler.live.formulas import Shape
from trimfleet.compiler.workload import Core, Ints, dense_strides
from trimfleet.runtime.tensors import Array


@dataclass(frozen=True)
class Pointwise:
    """An elementwise operator, one of `pointwise.ALL_OPS`. Its inputs broadcast."""

    op: str


@dataclass(frozen=True)
class View:
    """A numpy function that only changes shape, strides and offset, or raises ValueError.

    It also takes a `Strided`.
    """

    apply: Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class Table:
    """A constant that is read at live sizes or places, and so is never packed."""

    array: Array


@dataclass(frozen=True)
class Measured:
    """A vector of live sizes."""

    sizes: Shape


@dataclass(frozen=True)
class Quantize:
    """Quantises to uint8, from values, a scale and a uint8 zero point. Patterns replace it."""


@dataclass(frozen=True)
class Dequantize:
    """The inverse of `Quantize`."""


@dataclass(frozen=True)
class Foreign:
    """A Relax binding that stays as it is. The node's inputs are the values of `captured`."""

    binding: Any
    captured: list[Any]


@dataclass(frozen=True)
class Parameter:
    """One of the model's inputs."""

    var: Any


@dataclass(eq=False)
class Node:
    """An operator with its inputs, and the shape and the type of its result.

    `shape` is None for anything that kernels cannot take, such as a tensor of unknown size.

    A `bfloat16` product may round its operands to that type.
    """

    op: Core | Pointwise | View | Table | Measured | Quantize | Dequantize | Foreign | Parameter
    inputs: list["Value"]
    shape: Ints | None
    dtype: str = "float32"
    bfloat16: bool = False


Value = Node | Array | tuple["Value", ...]
"""An array is a constant."""


def nodes_in(value: Value) -> list[Node]:
    if isinstance(value, tuple):
        return [node for part in value for node in nodes_in(part)]
    return [value] if isinstance(value, Node) else []


def in_order(values: Iterable[Value], wanted: Value) -> list[Node]:
    """The nodes that are `wanted`, or needed for those: as `values` come, each after its inputs."""
    order: dict[Node, None] = {}

    def note(value: Value) -> None:
        for node in nodes_in(value):
            if node not in order:
                note(tuple(node.inputs))
                order[node] = None

    note((*values, wanted))
    live = set(nodes_in(wanted))
    for node in reversed(order):
        if node in live:
            live.update(nodes_in(tuple(node.inputs)))
    return [node for node in order if node in live]


def compact(array: Array) -> Array:
    """Without the repeats of its broadcast axes."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def shape_of(value: Value) -> Ints:
    assert not isinstance(value, tuple) and value.shape is not None
    return tuple(value.shape)


def type_of(value: Value) -> str:
    assert not isinstance(value, tuple)
    return str(value.dtype)


def stand_in(value: Value) -> Strided:
    """Row-major, for working out views."""
    return Strided(shape_of(value), dense_strides(shape_of(value)))

"""What a converter is given: one ONNX node, with Relax expressions for its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax

from trimfleet.compiler.graph.converters.sizes import Size, Sizes, is_fixed, varies
from trimfleet.compiler.graph.reader import dtype_of, static_shape
from trimfleet.compiler.workload import Ints
from trimfleet.runtime.tensors import Array


class UnsupportedError(Exception):
    """A use of an operator that cannot be imported.

    The message completes "Operator ...", as in "with a run-time shape".
    """


def constant(value: Any, dtype: str | None = None) -> Any:
    return relax.const(tvm.runtime.tensor(np.asarray(value, dtype)))


def is_constant(expr: Any) -> bool:
    return isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType)


def cast(expr: Any, dtype: str) -> Any:
    if dtype_of(expr) == dtype:
        return expr
    return (
        constant(expr.value.numpy(), dtype) if is_constant(expr) else relax.op.astype(expr, dtype)
    )


@dataclass(frozen=True)
class Call:
    """One ONNX node, with Relax expressions for its inputs, as a converter is given it.

    `outputs` counts up to the last output that the node names. In `shared`, a converter may keep
    what it has emitted for later nodes of the same import.
    """

    builder: Any
    inputs: list[Any]
    attrs: dict[str, Any]
    opset: int
    outputs: int
    sizes: Sizes
    shared: dict[tuple[Any, ...], Any]

    def __getitem__(self, index: int) -> Any:
        return self.inputs[index] if index < len(self.inputs) else None

    def text(self, name: str, default: str) -> str:
        return str(self.attrs[name].decode()) if name in self.attrs else default

    def shape(self, index: int = 0) -> Ints:
        if (shape := static_shape(self[index].ty)) is None:
            raise UnsupportedError(f"on a size that {self.sizes.varying}")
        return shape

    def dims(self, index: int = 0) -> list[Size]:
        """An input's shape, with a symbol for each size that depends on the data."""
        return list(self[index].ty.shape.values)

    def elements(self, index: int) -> list[Size]:
        """Those of an input that holds sizes, bounds or axes."""
        if varies(self[index]):
            raise UnsupportedError("with a number of axes that depends on the data")
        return self.sizes.elements(self[index])

    def fixed(self, index: int, name: str) -> Array | None:
        """The value of an input that must be constant; None if it is absent or empty."""
        if self[index] is None:
            return None
        if not is_constant(self[index]):
            raise UnsupportedError(f"with run-time {name}")
        value: Array = self[index].value.numpy()
        return value if value.size else None

    def scalar(self, value: Size) -> Any:
        """A size as an int64 tensor without axes."""
        (named,) = self.sizes.named([value])
        if is_fixed(named):
            return constant(int(named), "int64")
        return relax.op.reshape(self.sizes.tensor([named]), ())

    def like(self, value: Any, index: int = 0) -> Any:
        return constant(value, dtype_of(self[index]))


Converter = Callable[[Call], Any]
"""Returns an expression or a list of them; or None, to leave the call, as amended, to TVM."""

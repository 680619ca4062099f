"""What the importer knows of a model with ranges: each size, and each tensor of sizes, exactly."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax

from trimfleet.compiler.graph.converters.base import UnsupportedError, cast, constant, is_constant
from trimfleet.compiler.graph.converters.sizes import Partial, Size, Sizes
from trimfleet.compiler.graph.dimensions import dimensions, extent_of, shape_in
from trimfleet.compiler.graph.reader import dtype_of, identity
from trimfleet.compiler.live.formulas import Extent, Shape, is_live, value_at
from trimfleet.compiler.live.size_tensors import MOST_SIZES, SizeTensor
from trimfleet.runtime.tensors import Array

_BY_DATA = "with a size that depends on the data"


class LiveSizes(Sizes):
    """The sizes of a model with ranges, each as a formula.

    `seen` has the symbols' values in runs of the source.

    Where an operator needs two formulas to agree, those runs say how they do. The plan then
    requires that of every other run.
    """

    varying = "varies"

    def __init__(self, builder: Any, seen: Sequence[Sequence[int]]) -> None:
        super().__init__(builder)
        self._seen = seen
        self._known: dict[int, tuple[Any, Array]] = {}

    def named(self, sizes: Sequence[Size]) -> list[Size]:
        extents = [extent for extent in map(extent_of, sizes) if extent is not None]
        if len(extents) < len(sizes):
            raise UnsupportedError(_BY_DATA)
        return dimensions(tuple(extents))

    def shape_of(self, tensor: Any) -> Shape:
        if (shape := shape_in(tensor.ty)) is None:
            raise UnsupportedError(_BY_DATA)
        return shape

    def with_named_shape(self, tensor: Any) -> Any:
        return self.conformed(tensor, self.shape_of(tensor))

    def conformed(self, tensor: Any, shape: Shape) -> Any:
        """With its own sizes, spelt as these."""
        if not all(map(self.agree, self.shape_of(tensor), shape)):
            raise UnsupportedError("on shapes that do not match throughout the ranges")
        pairs = zip(tensor.ty.shape.values, wanted := dimensions(shape), strict=True)
        if all(a.same_as(b) or isinstance(extent_of(b), int) and a == b for a, b in pairs):
            return tensor
        return self._builder.match_cast(tensor, relax.TensorType(wanted, tensor.ty.dtype))

    def require(self, a: Extent, b: Extent) -> None:
        """The plan then refuses to run at sizes where these differ."""
        if a != b:
            carrier = relax.op.broadcast_to(constant(0, "float32"), dimensions((a,)))
            self.conformed(self._builder.emit(carrier), (b,))

    def agree(self, a: Extent, b: Extent) -> bool:
        return a == b or all(value_at(a - b, values) == 0 for values in self._seen)

    def broadcast(self, sizes: Sequence[Extent]) -> Extent:
        """What these broadcast to, in its shortest spelling."""
        others = [n for n in sizes if not self.agree(n, 1)] or [n for n in sizes if n != 1] or [1]
        return min(others, key=lambda size: len(repr(size)))

    def holding(self, values: Array, dtype: str) -> Any:
        """A tensor of these formulas and numbers."""
        values = np.asarray(values, object)
        if not is_live(*values.flat):
            return constant(values, dtype)
        vector = relax.op.shape_to_tensor(relax.ShapeExpr(dimensions(tuple(values.flat))))
        shaped = self._builder.emit(relax.op.reshape(self._builder.emit(vector), values.shape))
        tensor = shaped if dtype == "int64" else self._builder.emit(cast(shaped, dtype))
        self._known[identity(tensor)] = tensor, values  # Kept alive, so its address stays.
        return tensor

    def is_known(self, tensor: Any) -> bool:
        """Whether this is a tensor of sizes of which some are live."""
        return isinstance(tensor, relax.Var) and identity(tensor) in self._known

    def described(self, tensor: Any) -> Any:
        """As data if it `is_known`, and otherwise as it is."""
        if not self.is_known(tensor):
            return tensor
        return SizeTensor.of(self._known[identity(tensor)][1], dtype_of(tensor))

    def values_of(self, tensor: Any) -> Array | None:
        """As formulas and ints. None unless it is known, or is a few constant whole numbers."""
        if self.is_known(tensor):
            return self._known[identity(tensor)][1]
        if not is_constant(tensor) or np.prod(shape_in(tensor.ty) or ()) > MOST_SIZES:
            return None
        values = tensor.value.numpy()
        if not (
            np.isfinite(values).all() and (values.dtype.kind != "f" or (values % 1 == 0).all())
        ):
            return None
        return np.array(list(map(int, values.flat)), object).reshape(values.shape)

    def extents(self, tensor: Any) -> list[Extent]:
        if (values := self.values_of(tensor)) is None:
            raise UnsupportedError(_BY_DATA)
        return list(values.flat)

    def tensor(self, sizes: Sequence[Size]) -> Any:
        return self.holding(np.array(list(map(extent_of, self.named(sizes))), object), "int64")

    def elements(self, tensor: Any) -> list[Size]:
        return dimensions(tuple(self.extents(tensor)))

    def follow(
        self, operator: str, inputs: Sequence[Any], fold: Callable[[list[Any]], list[Array] | None]
    ) -> list[Partial]:
        """Nothing is known only in part."""
        return []

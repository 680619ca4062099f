"""Live sizes in Relax. Each formula is one variable there, so TVM has no algebra to do."""

import functools
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, tirx

from trimfleet.compiler.live.formulas import Extent, Shape, greatest, is_live, least

_FORMULAS: dict[str, Extent] = {}
"""By their variables' names, which TVM keeps when it copies a variable."""
_OPERATIONS: dict[type, Callable[[Extent, Extent], Extent]] = {
    tirx.Add: lambda a, b: a + b,
    tirx.Sub: lambda a, b: a - b,
    tirx.Mul: lambda a, b: a * b,
    tirx.FloorDiv: lambda a, b: a // b,
    tirx.FloorMod: lambda a, b: a % b,
    tirx.Min: least,
    tirx.Max: greatest,
}


@functools.cache
def dimension(extent: Extent) -> Any:
    if not is_live(extent):
        return tirx.IntImm("int64", extent)
    _FORMULAS[name := f"live{len(_FORMULAS)}"] = extent
    return tirx.Var(name, "int64")


def dimensions(shape: Shape) -> list[Any]:
    return list(map(dimension, shape))


def extent_named(name: str) -> Extent | None:
    return _FORMULAS.get(name)


def extent_of(size: Any) -> Extent | None:
    """None for a size that depends on the data."""
    if isinstance(size, int | tirx.IntImm):
        return int(size)
    if tvm.ir.is_prim_var(size):
        return extent_named(str(size.name))
    if type(size) not in _OPERATIONS:
        return None
    a, b = extent_of(size.a), extent_of(size.b)
    return None if a is None or b is None else _OPERATIONS[type(size)](a, b)


def shape_in(ty: Any) -> Shape | None:
    """Of a tensor's type, if each size is fixed or a formula."""
    if not isinstance(ty, relax.TensorType) or not isinstance(ty.shape, relax.ShapeExpr):
        return None
    shape = [extent for extent in map(extent_of, ty.shape.values) if extent is not None]
    return tuple(shape) if len(shape) == ty.ndim else None

"""The core of an embedding lookup or a resize, for the streaming sketch.

Where the index stays the same along a vector, as it does along an embedding or a pixel's channels,
a vector is one load. Otherwise its lanes are gathered.
"""

from collections.abc import Sequence

from msgspec.structs import replace
from tvm import tirx

from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel import typed_math
from trimfleet.compiler.kernel.base import Kernel
from trimfleet.compiler.kernel.builder import Expr
from trimfleet.compiler.live.formulas import expression
from trimfleet.compiler.workload import Ints, Lookup, Workload

_TABLE, _INDICES, _WEIGHTS = range(3)
_MOST_UNROLLED_TAPS = 4


def along_output(workload: Workload, core: Lookup) -> Workload:
    """The core's arguments as they move with the output, at the first row and the first tap."""
    table, *picking = workload.args[: workload.arity]
    before, after = table.strides[: core.axis], table.strides[core.axis + 1 :]
    shape = workload.out.shape
    picked = len(shape) - len(before) - len(after)
    args = [replace(table, shape=shape, strides=(*before, *[0] * picked, *after))]
    for arg in picking:
        strides = (*[0] * len(before), *arg.strides[:picked], *[0] * len(after))
        args.append(replace(arg, shape=shape, strides=strides))
    return replace(workload, args=(*args, *workload.args[workload.arity :]))


def _picked(k: Kernel, axis: int, at: Sequence[Expr], strides: Ints, lanes: int) -> Expr:
    table = k.workload.args[_TABLE]
    count = lanes if strides[_INDICES] else 1
    index = ir.cast(k.read(_INDICES, at[_INDICES], count, strides[_INDICES]), "int64")
    first, last = (ir.splat(expression(n, "int64"), count) for n in (0, table.shape[axis] - 1))
    row = ir.cast(tirx.max(tirx.min(index, last), first), "int32")
    start = k.register(row * table.strides[axis]).get()
    if count == 1:
        return k.read(_TABLE, at[_TABLE] + start, lanes, strides[_TABLE])
    places = start + tirx.Ramp(at[_TABLE], strides[_TABLE], lanes)
    value = tirx.BufferLoad(k.buffers[_TABLE], [places])
    return typed_math.to_bool(value) if table.dtype == "bool" else value


def looked_up(k: Kernel, core: Lookup, at: Sequence[Expr], strides: Ints, lanes: int) -> Expr:
    """One vector of results. `at` and `strides` are those of `along_output`."""
    if not core.weighted:
        return _picked(k, core.axis, at, strides, lanes)
    indices, weights = k.workload.args[_INDICES], k.workload.args[_WEIGHTS]
    total = k.register(ir.splat(0, lanes))

    def add(tap: Expr) -> None:
        here = (at[_TABLE], at[_INDICES] + tap * indices.strides[1])
        weight = k.read(_WEIGHTS, at[_WEIGHTS] + tap * weights.strides[1], lanes, strides[_WEIGHTS])
        total.set(ir.fma(_picked(k, core.axis, here, strides, lanes), weight, total.get()))

    if indices.shape[1] <= _MOST_UNROLLED_TAPS:
        for tap in range(indices.shape[1]):
            add(tap)
    else:
        with k.loop(indices.shape[1], "tap") as tap:
            add(tap)
    return total.get()

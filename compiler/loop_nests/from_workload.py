"""A workload as an unscheduled TVM loop nest, which is what MetaSchedule's rules start from."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import te, tirx

from trimfleet.compiler import workload as w
from trimfleet.compiler.gpu.scalar_math import OPS
from trimfleet.compiler.kernel.builder import Expr, cast
from trimfleet.compiler.kernel.windows import Windows

Index = Sequence[Expr]
Value = Callable[[Index], Expr]
# Longer sums would drift in float32. A product's limit is higher, since its speed matters more.
_MOST_TERMS, _MOST_PRODUCTS = 256, 8192
_LARGEST_INT32 = 2**31 - 1


def _sum_type(terms: int, most: int) -> str:
    return "float64" if terms > most else "float32"


def _flipped(bits: Expr) -> Expr:
    """Turns a float's bits into an integer of the same order, and back."""
    return bits ^ ((bits >> 31) & _LARGEST_INT32)


def _rank(x: Expr) -> Expr:
    """An integer that sorts as `x` does, with NaN highest. TVM's maximum of floats drops NaN."""
    return tirx.Select(tirx.isnan(x), _LARGEST_INT32, _flipped(tirx.reinterpret("int32", x)))


def _of_rank(rank: Expr) -> Expr:
    return tirx.reinterpret("float32", _flipped(rank))


def _memory_order(arg: w.Arg) -> list[int]:
    """The axes that move through memory, outermost first."""
    moving = (axis for axis, stride in enumerate(arg.strides) if stride)
    return sorted(moving, key=lambda axis: -arg.strides[axis])


def _placeholder(arg: w.Arg, name: str) -> tuple[Any, Value]:
    """With its own dimensions where it has no gaps, since the rules tile by dimension."""
    order = _memory_order(arg)
    shape = tuple(arg.shape[axis] for axis in order)
    if shape and not arg.offset and w.dense_strides(shape) == tuple(arg.strides[a] for a in order):
        tensor = te.placeholder(shape, name=name)
        return tensor, lambda index: tensor(*(index[axis] for axis in order))
    flat = te.placeholder((arg.span,), name=name)
    return flat, lambda index: flat(arg.offset + sum(map(operator.mul, index, arg.strides)))


def _stage(shape: w.Ints, order: Sequence[int], name: str, body: Value) -> tuple[Any, Value]:
    """A computed tensor, stored with the axes of `order`. The others have size one."""

    def at(*stored: Expr) -> Expr:
        given = dict(zip(order, stored, strict=False))
        return body([given.get(axis, 0) for axis in range(len(shape))])

    tensor = te.compute([shape[axis] for axis in order] or [1], at, name)
    return tensor, lambda index: tensor(*([index[axis] for axis in order] or [0]))


def _padded(workload: w.Workload, core: w.Conv | w.Pool, x: Value, fill: float) -> Value:
    arg, before = workload.args[0], core.window.before
    spread = core.spread if isinstance(core, w.Conv) else (1,) * len(before)
    reach = core.window.reach(workload.out.shape[2:])
    if not any(before) and set(spread) == {1} and all(map(operator.le, reach, arg.shape[2:])):
        return x

    def element(index: Index) -> Expr:
        axes = list(zip(map(operator.sub, index[2:], before), spread, arg.shape[2:], strict=True))
        inside = [tirx.all(at >= 0, at <= (n - 1) * s, tirx.EQ(at % s, 0)) for at, s, n in axes]
        value = x([*index[:2], *(at // s for at, s, _ in axes)])
        return tirx.if_then_else(tirx.all(*inside), value, tirx.const(fill, "float32"))

    return _stage((*arg.shape[:2], *reach), w.channels_last(len(arg.shape)), "padded", element)[1]


def _windowed(workload: w.Workload, core: w.Conv | w.Pool, args: Sequence[Value]) -> Value:
    is_max, window = isinstance(core, w.Pool) and core.op == "max", core.window
    x, shape = _padded(workload, core, args[0], -math.inf if is_max else 0), workload.out.shape
    taps = [te.reduce_axis((0, size), "tap") for size in window.size]

    def element(index: Index) -> Expr:
        axes = zip(index[2:], window.stride, taps, window.dilation, strict=True)
        image, channel, places = index[0], index[1], [p * s + t * d for p, s, t, d in axes]
        if isinstance(core, w.Pool):
            value = x([image, channel, *places])
            if is_max:
                return te.max(_rank(value), taps)
            return te.sum(cast(value, _sum_type(math.prod(window.size), _MOST_TERMS)), taps)
        inputs = workload.args[1].shape[1]
        inner = te.reduce_axis((0, inputs), "channel")
        first = channel // (shape[1] // core.groups) * inputs if core.groups > 1 else 0
        term = x([image, first + inner, *places]) * args[1]([channel, inner, *taps])
        dtype = _sum_type(inputs * math.prod(window.size), _MOST_PRODUCTS)
        return te.sum(cast(term, dtype), [*taps, inner])

    total = _stage(shape, _memory_order(workload.out), "core", element)[1]
    if is_max:
        return lambda index: _of_rank(total(index))
    return lambda index: Windows(workload).result(cast(total(index), "float32"), index[2:])


def _folded(arg: w.Arg, axes: w.Ints, fold: Any, x: Value) -> Value:
    steps = {axis: te.reduce_axis((0, arg.shape[axis]), "fold") for axis in axes}
    kept = [axis for axis in range(len(arg.shape)) if axis not in axes]

    def element(index: Index) -> Expr:
        return fold(x([steps.get(a, i) for a, i in enumerate(index)]), list(steps.values()))

    return _stage(arg.shape, kept, "folded", element)[1]


def _sum(arg: w.Arg, axes: w.Ints, x: Value) -> Value:
    dtype = _sum_type(math.prod(arg.shape[axis] for axis in axes), _MOST_TERMS)
    total = _folded(arg, axes, te.sum, lambda i: cast(x(i), dtype))
    return lambda i: cast(total(i), "float32")


def _wide_mean(arg: w.Arg, axes: w.Ints, x: Value) -> Value:
    """In float64, so that the mean of equal values is that value."""
    total = _folded(arg, axes, te.sum, lambda i: cast(x(i), "float64"))
    return lambda i: total(i) / tirx.Cast("float64", math.prod(arg.shape[axis] for axis in axes))


def _reduced(arg: w.Arg, core: w.Reduce, x: Value) -> Value:
    if core.op == "sum":
        return _sum(arg, core.axes, x)
    if core.op == "mean":
        mean = _wide_mean(arg, core.axes, x)
        return lambda i: cast(mean(i), "float32")
    sign = 1.0 if core.op == "max" else -1.0
    top = _folded(arg, core.axes, te.max, lambda i: _rank(x(i) * sign))
    return lambda i: _of_rank(top(i)) * sign


def _normalized(arg: w.Arg, core: w.Normalize, x: Value) -> Value:
    mean, count = _wide_mean(arg, core.axes, x), math.prod(arg.shape[axis] for axis in core.axes)

    def centred(index: Index) -> Expr:
        return cast(cast(x(index), "float64") - mean(index), "float32")

    squares = _sum(arg, core.axes, lambda i: centred(i) * centred(i))
    return lambda i: centred(i) / tirx.sqrt(squares(i) / float(count) + core.epsilon)


def _log_softmax(arg: w.Arg, axes: w.Ints, shifted: Value) -> Value:
    """The largest terms, which are 1, are counted apart, since 1 + tiny would round to 1."""
    tops = _sum(arg, axes, lambda i: tirx.Select(tirx.EQ(shifted(i), 0.0), 1.0, 0.0))
    others = _sum(
        arg, axes, lambda i: tirx.Select(tirx.EQ(shifted(i), 0.0), 0.0, tirx.exp(shifted(i)))
    )
    return lambda i: shifted(i) - OPS["log1p"](tops(i) - 1.0 + others(i))


def _concatenated(workload: w.Workload, axis: int, parts: Sequence[Value]) -> Value:
    def element(index: Index) -> Expr:
        result, end = None, workload.out.shape[axis]
        for arg, part in reversed(list(zip(workload.args, parts, strict=False))):
            start = end - arg.shape[axis]
            value = part([i - start if a == axis else i for a, i in enumerate(index)])
            result = (
                value if result is None else tirx.if_then_else(index[axis] < end, value, result)
            )
            end = start
        return result

    return element


def _core(workload: w.Workload, args: Sequence[Value]) -> Value:
    core, x, first = workload.core, args[0], workload.args[0]
    match core:
        case w.Conv() | w.Pool():
            return _windowed(workload, core, args)
        case w.Matmul():
            k = te.reduce_axis((0, first.shape[-1]), "k")
            dtype = _sum_type(first.shape[-1], _MOST_PRODUCTS)

            def product(i: Index) -> Expr:
                return te.sum(cast(x([*i[:-1], k]) * args[1]([*i[:-2], k, i[-1]]), dtype), k)

            total = _stage(workload.out.shape, _memory_order(workload.out), "core", product)[1]
            return lambda i: cast(total(i), "float32")
        case w.Reduce():
            return _reduced(first, core, x)
        case w.Softmax():
            top = _folded(first, core.axes, te.max, x)
            if core.log:
                return _log_softmax(first, core.axes, lambda i: x(i) - top(i))
            total = _sum(first, core.axes, lambda i: tirx.exp(x(i) - top(i)))
            return lambda i: tirx.exp(x(i) - top(i)) / total(i)
        case w.Normalize():
            return _normalized(first, core, x)
        case w.Concat():
            return _concatenated(workload, core.axis, args[: core.parts])
    return x


def loop_nest(workload: w.Workload) -> Any:
    if isinstance(workload.core, w.Generic):
        return tvm.ir.load_json(workload.core.function)
    made = [_placeholder(arg, f"arg{i}") for i, arg in enumerate(workload.args)]
    tensors, args = zip(*made, strict=True)
    core = _core(workload, args)

    def result(index: Index) -> Expr:
        values: list[Expr] = []
        for step in workload.epilogue:
            if step.op in ("core", "arg"):
                values.append((core if step.op == "core" else args[step.inputs[0]])(index))
            else:
                values.append(OPS[step.op](*(values[i] for i in step.inputs)))
        return values[-1]

    out, _ = _stage(workload.out.shape, _memory_order(workload.out), "out", result)
    return te.create_prim_func([*tensors, out])

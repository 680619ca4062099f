"""A workload's plain implementation, in float64 numpy: it shares no code with the kernels."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm

from trimfleet.compiler import workload as w
from trimfleet.compiler.pointwise import OPS
from trimfleet.runtime.tensors import Array

POISON = np.float32(-7.7e37)
"""Fills outputs before a run, so that an element that the kernel skips cannot pass."""
_TOLERANCE = 1e-4


class MismatchError(Exception):
    pass


def _last_axes(indices: Iterable[slice | int]) -> Any:
    return (..., *indices)


def _padded(x: Array, window: w.Window, positions: w.Ints, fill: float) -> Array:
    """`x` padded, or cut where the padding is negative, to exactly what the windows cover."""
    reach = window.reach(positions)
    pads = [(max(0, before), r) for before, r in zip(window.before, reach, strict=True)]
    pads = [(low, high + abs(b)) for (low, high), b in zip(pads, window.before, strict=True)]
    padded = np.pad(x, [(0, 0), (0, 0), *pads], constant_values=fill)
    cuts = (slice(max(0, -b), max(0, -b) + r) for b, r in zip(window.before, reach, strict=True))
    return np.asarray(padded[_last_axes(cuts)])


def _taps(padded: Array, window: w.Window, positions: w.Ints) -> Iterator[tuple[w.Ints, Array]]:
    for tap in itertools.product(*map(range, window.size)):
        axes = zip(tap, window.dilation, window.stride, positions, strict=True)
        yield (
            tap,
            padded[_last_axes(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes)],
        )


def _conv(core: w.Conv, x: Array, weights: Array, shape: w.Ints) -> Array:
    sizes = ((n - 1) * s + 1 for n, s in zip(x.shape[2:], core.spread, strict=True))
    spread = np.zeros((*x.shape[:2], *sizes))
    spread[_last_axes(slice(None, None, s) for s in core.spread)] = x
    pixels, total = math.prod(shape[2:]), np.zeros(shape)
    for tap, seen in _taps(_padded(spread, core.window, shape[2:], 0), core.window, shape[2:]):
        matrix = np.ascontiguousarray(weights[_last_axes(tap)])
        grouped = matrix.reshape(core.groups, -1, weights.shape[1])
        total += (grouped @ seen.reshape(shape[0], core.groups, -1, pixels)).reshape(shape)
    return total


def _pool(core: w.Pool, x: Array, shape: w.Ints) -> Array:
    def fold(values: Array, window: w.Window, op: np.ufunc, fill: float) -> Array:
        total = np.full(shape, fill)
        for _, seen in _taps(_padded(values, window, shape[2:], fill), window, shape[2:]):
            op(total, seen, out=total)
        return total

    window = core.window
    if core.op == "max":
        return fold(x, window, np.maximum, -np.inf)
    counted, over = np.ones((1, 1, *x.shape[2:])), window
    if core.count_padding:
        pads = [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)]
        counted = np.pad(counted, pads, constant_values=1)
        none = (0,) * len(window.size)
        over = w.Window(window.size, window.stride, window.dilation, none, none)
    return fold(x, window, np.add, 0.0) / np.maximum(fold(counted, over, np.add, 0.0), 1)


def _unscheduled(core: w.Generic, args: Sequence[Array], shape: w.Ints) -> Array:
    """The loop nest as TVM wrote it is the only definition that there is."""
    function = tvm.ir.load_json(core.function).with_attr("global_symbol", "main")
    tensors = [tvm.runtime.tensor(np.asarray(x, np.float32)) for x in (*args, np.zeros(shape))]
    tvm.tirx.build(function, "llvm")["main"](*tensors)
    return np.asarray(tensors[-1].numpy(), float)


def _core(core: w.Core, args: Sequence[Array], shape: w.Ints) -> Array:
    x = args[0]
    match core:
        case w.Conv():
            return _conv(core, x, args[1], shape)
        case w.Matmul():
            return np.asarray(x @ args[1])
        case w.Pool():
            return _pool(core, x, shape)
        case w.Reduce():
            return np.asarray(getattr(np, core.op)(x, core.axes, keepdims=True))
        case w.Softmax():
            shifted = x - x.max(core.axes, keepdims=True)
            logs = shifted - np.log(np.exp(shifted).sum(core.axes, keepdims=True))
            return np.asarray(logs if core.log else np.exp(logs))
        case w.Normalize():
            variance = x.var(core.axes, keepdims=True) + core.epsilon
            return np.asarray((x - x.mean(core.axes, keepdims=True)) / np.sqrt(variance))
        case w.Concat():
            return np.concatenate(args[: core.parts], core.axis)
        case w.Generic():
            return _unscheduled(core, args, shape)
        case w.Map():
            return np.zeros(shape)


def _epilogue(workload: w.Workload, core: Array, args: Sequence[Array]) -> Array:
    values: list[Array] = []
    for step in workload.epilogue:
        if step.op in ("core", "arg"):
            values.append(core if step.op == "core" else args[step.inputs[0]])
        else:
            values.append(OPS[step.op](*(values[i] for i in step.inputs)))
    return values[-1]


@dataclass(frozen=True)
class Reference:
    """Seeded inputs, and the output with the error allowed at each element. All are flat."""

    inputs: list[Array]
    expected: Array
    allowed: Array

    def mismatch(self, got: Array) -> str:
        """Empty if `got` is right."""
        with np.errstate(all="ignore"):
            close = abs(got - self.expected) <= self.allowed
        wrong = (got == POISON) | ~(close | ~np.isfinite(self.allowed))
        if not wrong.any():
            return ""
        at = int(wrong.argmax())
        found = "was never written" if got[at] == POISON else f"is {got[at]:.6g}"
        return (
            f"{wrong.sum()} of {got.size} outputs are wrong: "
            f"element {at} {found}, and should be {self.expected[at]:.6g}"
        )


def reference(workload: w.Workload) -> Reference:
    random = np.random.default_rng(0)
    inputs = [random.random(arg.span, np.float32) * 2 - 1 for arg in workload.args]
    if isinstance(workload.core, w.Conv | w.Matmul):
        # Keeps sums near one, where activations are neither flat nor overflowing.
        inputs[1] *= 3 / math.sqrt(workload.flops / workload.out.size / 2)
    if workload.reduced:  # Kernels that round the operands then give what the others do.
        inputs[:2] = (x.astype(np.float16).astype(np.float32) for x in inputs[:2])
    args = [arg.view(x.astype(float)) for arg, x in zip(workload.args, inputs, strict=True)]
    with np.errstate(all="ignore"):
        core = _core(workload.core, args, workload.out.shape)
        result = _epilogue(workload, core, args)
        # Where the epilogue is steep, as near a division by zero, rounding errors grow with it.
        nudge = _TOLERANCE * abs(core[np.isfinite(core)]).max(initial=0)
        allowed = _TOLERANCE * abs(result) + 1e-6
        for sign in (-1, 1):
            operands = [
                x * (1 + sign * (-1) ** i * 1e-6) if i >= workload.arity else x
                for i, x in enumerate(args)
            ]
            allowed += abs(_epilogue(workload, core + sign * nudge, operands) - result)
        allowed = np.where(abs(result) < np.finfo(np.float32).max, allowed, np.inf)
        flats = [np.empty(workload.out.span, np.float32) for _ in range(2)]
        for flat, values in zip(flats, (result, allowed), strict=True):
            workload.out.view(flat)[...] = values
    return Reference(inputs, *flats)

"""A workload's reference implementation in float64 numpy: it shares no code with the kernels."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import tvm

from trimfleet.compiler import workload as w
from trimfleet.compiler.check.probes import inputs_of
from trimfleet.compiler.narrow_floats import NARROW_FLOATS
from trimfleet.compiler.pointwise import ALL_OPS, CASTS, COMPARISONS, OPS, SATURATE
from trimfleet.core.precision import Precision
from trimfleet.runtime.tensors import Array

POISON = np.float32(-7.7e37)
_POISON_BYTE = 0x5A
_TOLERANCE = 1e-4
# The relative error that one elementwise step may add.
_STEP_ERROR = 2e-6
_HALF_STEP = {Precision.FLOAT16: 2**-11, Precision.TF32: 2**-11, Precision.BFLOAT16: 2**-8}
_FLOAT32 = np.finfo(np.float32)

_Bounded = tuple[Array, Array | float]
"""Values, and how far a kernel's may be from each."""


class MismatchError(Exception):
    """A result that differs from the reference's.

    `output` names the first of a model's outputs that differs.
    """

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


def poisoned(out: w.Arg) -> Array:
    """An output's buffer before a run. An element that the kernel skips then cannot pass."""
    if out.dtype == "float32":
        return np.full(out.span, POISON)
    return np.full(out.span * out.itemsize, _POISON_BYTE, np.uint8).view(out.storage)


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


def _lookup(core: w.Lookup, table: Array, indices: Array, *weights: Array) -> Array:
    picked = _widened(np.take(table, indices, core.axis, mode="clip"))
    if not core.weighted:
        return picked
    spread = weights[0].reshape(*indices.shape, *[1] * (table.ndim - core.axis - 1))
    return np.asarray((picked * spread).sum(core.axis + 1))


def _widened(x: Array) -> Array:
    is_float = x.dtype == np.float32 or x.dtype.name in NARROW_FLOATS
    return np.asarray(x, float) if is_float else np.asarray(x)


def _attention(core: w.Attention, args: Sequence[Array]) -> Array:
    scores, _ = _epilogue(core.scores, (args[0] @ args[1], 0.0), args)
    scores = scores.astype(np.float32).astype(float)  # A huge mask leaves nothing of a score.
    shares = _core(w.Softmax((scores.ndim - 1,)), [scores], scores.shape)
    return np.asarray((np.nan_to_num(shares) if core.clears_nan else shares) @ args[2])


def _core(core: w.Core, args: Sequence[Array], shape: w.Ints) -> Array:
    x = args[0]
    if isinstance(core, w.Conv | w.Matmul):  # float64 holds the sums of bytes exactly.
        x = np.asarray(x, float) - (args[2].flat[0] if core.zero_point else 0)
    elif isinstance(core, w.Pool | w.Reduce):
        x = np.asarray(x, float)
    match core:
        case w.Attention():
            return _attention(core, args)
        case w.Extremes():
            return np.array([x.min(), x.max()])
        case w.Normalize(rms=True):
            return np.asarray(
                x / np.sqrt(np.square(x).mean(core.axes, keepdims=True) + core.epsilon)
            )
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
        case w.Lookup():
            return _lookup(core, *args[: w.core_arity(core)])
        case w.Generic():
            return _unscheduled(core, args, shape)
        case w.Map():
            return np.zeros(shape)


def _core_error(core: w.Core, x: Array, result: Array) -> Array | float:
    """How far a kernel's core may be from `result`, given its first argument `x`."""
    match core:
        case w.Map() | w.Concat() | w.Extremes() | w.Reduce(op="max" | "min") | w.Pool(op="max"):
            return 0.0
        case w.Lookup(weighted=False):
            return 0.0
        case w.Softmax(log=False):
            return np.asarray(_TOLERANCE * result + _FLOAT32.tiny)
        case w.Softmax():
            return np.asarray(_TOLERANCE * (abs(result) + 1))
        case w.Reduce():  # A sum may cancel, and its rounding errors do not.
            terms = np.sqrt(np.square(x, dtype=float).sum(core.axes, keepdims=True))
            share = result.size / x.size if core.op == "mean" else 1
            return np.asarray(_TOLERANCE * (abs(result) + terms * share))
        case _:
            return float(_TOLERANCE * abs(result[np.isfinite(result)]).max(initial=0) + 1e-6)


def _typed_step(op: str, operands: Sequence[_Bounded]) -> _Bounded:
    """The result is exact, except where its operands' errors could tip it: there any will do."""
    values, errors = zip(*operands, strict=True)
    if op == "where":
        return np.where(*values), np.where(errors[0], np.inf, np.where(values[0], *errors[1:]))
    x, error = values[0], sum(errors)
    if op in ("round", SATURATE):  # Near a tie, either neighbour will do.
        low, result, high = (ALL_OPS[op](x + side * error) for side in (-1, 0, 1))
        steps = np.maximum(high - result, result - low)
        return result, np.where(np.isfinite(error), steps, np.inf)
    if op == "to_float32" and x.dtype != float:
        return _widened(x.astype(np.float32)), error
    doubtful = ~np.isfinite(error) if x.dtype == float else np.asarray(error) != 0
    if x.dtype == float and (op in COMPARISONS or op == "to_bool"):
        edge = values[1] if op in COMPARISONS else 0
        doubtful = doubtful | ((error > 0) & (abs(x - edge) <= error))
    elif x.dtype == float and op in CASTS:
        limits = np.iinfo(CASTS[op])
        in_range = (x > limits.min) & (x < limits.max)
        doubtful = doubtful | ~in_range | (np.trunc(x - error) != np.trunc(x + error))
    return _widened(np.asarray(ALL_OPS[op](*values))), np.where(doubtful, np.inf, 0)


def _step(op: str, operands: Sequence[_Bounded]) -> _Bounded:
    """Where a step is steep, as near a division by zero, its operands' errors grow with it."""
    values = [value for value, _ in operands]
    if op not in OPS or values[0].dtype != float:
        return _typed_step(op, operands)
    result = OPS[op](*values)
    error = np.where(abs(result) < _FLOAT32.max, _STEP_ERROR * abs(result) + _FLOAT32.tiny, np.inf)
    for index, (value, spread) in enumerate(operands):
        if np.any(spread):
            low, high = (
                OPS[op](*values[:index], moved, *values[index + 1 :])
                for moved in (value - spread, value + spread)
            )
            error += np.maximum(abs(low - result), abs(high - result))
            error = np.where(np.isfinite(spread), error, np.inf)
    return result, error


def _epilogue(steps: Sequence[w.Step], core: _Bounded, args: Sequence[Array]) -> _Bounded:
    values: list[_Bounded] = []
    for step in steps:
        if step.op in ("core", "arg"):
            values.append(core if step.op == "core" else (args[step.inputs[0]], 0.0))
        else:
            values.append(_step(step.op, [values[i] for i in step.inputs]))
    return values[-1]


@dataclass(frozen=True)
class ReferenceData:
    """Seeded inputs, and the output with the error allowed at each element. All are flat.

    Where the allowed error is not finite, any value will do. In a gap, the poison must stay. The
    arrays are as they are stored, and `dtype` is the output's.
    """

    inputs: list[Array]
    expected: Array
    allowed: Array
    dtype: str = "float32"

    def mismatch(self, got: Array) -> str:
        """Empty if `got` is right."""
        if self.dtype in NARROW_FLOATS:
            expected, got = (x.view(self.dtype).astype(np.float32) for x in (self.expected, got))
            return ReferenceData([], expected, self.allowed).mismatch(got)
        if got.dtype == np.float32:
            with np.errstate(all="ignore"):
                close = abs(got - self.expected) <= self.allowed
            close |= np.isnan(got) & np.isnan(self.expected)
            skipped = (got == POISON) & (self.expected != POISON)
        else:
            steps = np.maximum(got, self.expected) - np.minimum(got, self.expected)
            close = (got == self.expected) | ((steps > 0) & (steps <= self.allowed))
            skipped = np.zeros(got.shape, bool)
        wrong = skipped | ~(close | ~np.isfinite(self.allowed))
        if not wrong.any():
            return ""
        at = int(wrong.argmax())
        found = "was never written" if skipped[at] else f"is {got[at]:.6g}"
        wanted = "left alone" if self.expected[at] == POISON else f"{self.expected[at]:.6g}"
        return (
            f"{wrong.sum()} of {got.size} outputs are wrong: "
            f"element {at} {found}, and should be {wanted}"
        )


def _allowed(workload: w.Workload, result: Array, error: Array, given: Sequence[Array]) -> Array:
    if result.dtype != float:
        return error
    allowed, stored = _TOLERANCE * abs(result) + error, ml_dtypes.finfo(workload.out.dtype)
    if workload.out.dtype in NARROW_FLOATS:  # The two may be rounded to neighbouring values.
        allowed += float(stored.eps) * (abs(result) + allowed) + float(stored.smallest_subnormal)
    allowed = np.where(abs(result) < float(stored.max), allowed, np.inf)
    # A NaN that an input brought must be kept. One that arose on the way may be by rounding.
    chooses = any(step.op == "where" for step in workload.epilogue)
    if not (chooses or isinstance(workload.core, w.Generic)):
        for values in given:
            allowed[np.isnan(values) & np.isnan(result)] = 0
    return allowed


def _bounded(workload: w.Workload, core: Array, x: Array) -> _Bounded:
    """The core's result in its own type. Sums and maxima of integers are exact."""
    if workload.multiplies_integers:
        return core.astype(np.int32), 0.0
    if x.dtype == np.uint8 and isinstance(workload.core, w.Pool) and workload.core.op == "max":
        return core.astype(np.uint8), 0.0
    if x.dtype == np.uint8 and workload.depthwise:  # Its probe weights are whole numbers.
        return core, 0.0
    error = _core_error(workload.core, x, core)
    if isinstance(workload.core, w.Attention):  # Its shares are rounded; its values are below 1.
        error += _HALF_STEP.get(workload.precision, 0)
    return core, error


def _arguments(workload: w.Workload, inputs: Sequence[Array]) -> list[Array]:
    args = []
    for number, (arg, flat) in enumerate(zip(workload.args, inputs, strict=True)):
        is_table = number == 0 and isinstance(workload.core, w.Lookup)  # It may be very large.
        args.append(arg.view(flat.view(arg.dtype) if is_table else _widened(flat.view(arg.dtype))))
    return args


def reference(workload: w.Workload) -> ReferenceData:
    inputs = inputs_of(workload)
    args = _arguments(workload, inputs)
    expected, allowed = poisoned(workload.out), np.zeros(workload.out.span, np.float32)
    with np.errstate(all="ignore"):
        core = _core(workload.core, args, workload.out.shape)
        result, error = _epilogue(workload.epilogue, _bounded(workload, core, args[0]), args)
        given = [core, *args[workload.arity :]]
        is_narrow = workload.out.dtype in NARROW_FLOATS
        workload.out.view(expected.view(workload.out.dtype) if is_narrow else expected)[...] = (
            result
        )
        workload.out.view(allowed)[...] = _allowed(workload, result, np.asarray(error), given)
    return ReferenceData(inputs, expected, allowed, workload.out.dtype)

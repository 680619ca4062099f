"""Elementwise operators and normalisations."""

import functools
import math
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from trimfleet.compiler.graph.converters.base import (
    Call,
    Converter,
    UnsupportedError,
    cast,
    constant,
    dtype_of,
    is_constant,
)
from trimfleet.compiler.graph.reader import static_shape

op = relax.op


def _is_float(expr: Any) -> bool:
    return "float" in dtype_of(expr)


def _clip(call: Call) -> Any:
    x = call[0]
    for apply, bound, name in ((op.maximum, call[1], "min"), (op.minimum, call[2], "max")):
        if name in call.attrs and math.isfinite(call.attrs[name]):  # Before opset 11.
            bound = call.like(call.attrs[name])
        if bound is not None:
            x = apply(x, bound)
    return x


def _chain(apply: Any) -> Converter:
    return lambda call: functools.reduce(apply, call.inputs)


def _pow(call: Call) -> Any:
    """TVM's takes only floats of one type."""
    if _is_float(call[0]):
        return op.power(call[0], cast(call[1], dtype_of(call[0])))
    power = op.power(cast(call[0], "float64"), cast(call[1], "float64"))
    return op.astype(power, dtype_of(call[0]))


def _in_c(call: Call, name: str, *operands: Any) -> Any:
    """A function of C's maths library, for operands of one shape and type."""
    dtype = dtype_of(call[0])
    symbol = f"{name}f" if dtype == "float32" else name

    def compute(*tensors: Any) -> Any:
        def element(*at: Any) -> Any:
            return tirx.call_pure_extern(dtype, symbol, *(tensor(*at) for tensor in tensors))

        return te.compute(tensors[0].shape, element, name)

    operands = tuple(map(call.builder.emit, operands))
    return call.builder.emit_te(compute, *operands, primfunc_name_hint=name)


def _never_by_zero(call: Call) -> Any:
    """That would kill the process, even in a branch that is not taken."""
    if (
        "int" in dtype_of(call[0])
        and isinstance(call[1].ty, relax.TensorType)
        and not is_constant(call[1])
    ):
        safe = op.where(op.equal(call[1], call.like(0, 1)), call.like(1, 1), call[1])
        call.inputs[1] = call.builder.emit(safe)


def _sign(call: Call) -> Any:
    return op.where(op.isnan(call[0]), call[0], op.sign(call[0])) if _is_float(call[0]) else None


def _thresholded_relu(call: Call) -> Any:
    """TVM's multiplies by zero, which makes NaN of an infinity."""
    return op.where(
        op.greater(call[0], call.like(call.attrs.get("alpha", 1))), call[0], call.like(0)
    )


def _mod(call: Call) -> Any:
    """TVM's divides and multiplies back, which loses large quotients and infinite divisors."""
    if not _is_float(call[0]):
        return _never_by_zero(call)
    shape, zero = np.broadcast_shapes(call.shape(0), call.shape(1)), call.like(0)
    rest = _in_c(call, "fmod", *(op.broadcast_to(x, shape) for x in call.inputs))
    if call.attrs.get("fmod"):
        return rest
    differs = op.logical_xor(op.less(rest, zero), op.less(call[1], zero))
    return op.where(op.logical_and(differs, op.not_equal(rest, zero)), rest + call[1], rest)


def _bit_shift(call: Call) -> Any:
    """A processor takes the count modulo the width, where ONNX shifts every bit out."""
    x, count = call.inputs
    zero, most = call.like(0), call.like(8 * np.dtype(dtype_of(x)).itemsize - 1)
    fits = op.logical_and(op.greater_equal(count, zero), op.less_equal(count, most))
    shift = op.left_shift if call.text("direction", "") == "LEFT" else op.right_shift
    return op.where(
        fits, shift(x, op.where(fits, count, zero)), shift(shift(x, most), call.like(1))
    )


def _is_inf(call: Call) -> Any:
    signs = {"detect_negative": -math.inf, "detect_positive": math.inf}
    found = [op.equal(call[0], call.like(v)) for k, v in signs.items() if call.attrs.get(k, 1)]
    return functools.reduce(op.logical_or, found) if found else op.zeros_like(call[0], "bool")


def _dropout(call: Call) -> Any:
    if call.fixed(2, "training_mode") and call.fixed(1, "ratio") != 0:
        raise UnsupportedError("in training mode")
    return [call[0], op.ones_like(call[0], "bool")] if call.outputs > 1 else call[0]


def _lp_normalization(call: Call) -> Any:
    x, axis = call[0], call.attrs.get("axis", -1)
    if call.attrs.get("p", 2) == 1:
        norm = op.sum(op.abs(x), axis, keepdims=True)
    else:
        norm = op.sqrt(op.sum(x * x, axis, keepdims=True))
    return x / op.maximum(norm, call.like(np.finfo(dtype_of(x)).tiny))


def _statistics(call: Call, axes: range) -> tuple[Any, Any, Any]:
    """The mean, the input less that, and the inverse of the standard deviation."""
    emit, epsilon = call.builder.emit, call.like(call.attrs.get("epsilon", 1e-5))
    mean = emit(op.mean(call[0], list(axes), keepdims=True))
    centred = emit(call[0] - mean)
    variance = op.mean(centred * centred, list(axes), keepdims=True)
    return mean, centred, emit(op.rsqrt(variance + epsilon))


def _instance_normalization(call: Call) -> Any:
    """In steps that have sketches. torch exports group norms this way too."""
    axes = range(2, call[0].ty.ndim)
    _, centred, inverse = _statistics(call, axes)
    scale, shift = (op.reshape(x, (-1, *(1 for _ in axes))) for x in call.inputs[1:])
    return centred * (scale * inverse) + shift


def _layer_normalization(call: Call) -> Any:
    """TVM's gives no statistics, and takes the axes from the scale's rank."""
    if (shape := static_shape(call[0].ty)) is None:
        return None
    first = call.attrs.get("axis", -1) % len(shape)
    regular = all(static_shape(x.ty) == shape[first:] for x in call.inputs[1:] if x is not None)
    if regular and call.outputs == 1:
        return None
    mean, centred, inverse = _statistics(call, range(first, len(shape)))
    scaled = centred * inverse * call[1]
    return [scaled if call[2] is None else scaled + call[2], mean, inverse]


def _log_softmax(call: Call) -> Any:
    """Keeps the logarithm of a near-certain class, which the sum 1 + tiny would round to zero."""
    if call.opset < 13:
        return None
    emit, axis, one = call.builder.emit, call.attrs.get("axis", -1), call.like(1)
    shifted = emit(call[0] - op.max(call[0], axis, keepdims=True))
    powers = emit(op.exp(shifted))
    total = emit(op.sum(powers, axis, keepdims=True))
    # Where one class dominates, this sums all the others. Elsewhere the clip makes it harmless.
    others = op.sum(op.minimum(powers, one - powers), axis, keepdims=True)
    most = 8 * float(np.finfo(dtype_of(call[0])).eps)
    lost = op.minimum(op.maximum(others - (total - one), call.like(-most)), call.like(most))
    return shifted - (op.log(total) + lost)


def _lrn(call: Call) -> Any:
    if call.attrs["size"] % 2 == 0:
        raise UnsupportedError("with an even size")


def _where(call: Call) -> Any:
    """Attention guards against masked rows with a condition that is often constant."""
    shapes = [static_shape(x.ty) for x in call.inputs]
    if not is_constant(call[0]) or None in shapes:
        return None
    condition = call[0].value.numpy()
    if condition.any() != condition.all():
        return None
    shape = np.broadcast_shapes(*(each or () for each in shapes))
    return op.broadcast_to(call[1 if condition.all() else 2], shape)


def _quantize(call: Call) -> Any:
    if call.attrs.get("block_size"):
        raise UnsupportedError("in blocks")
    if call[2] is None and static_shape(call[1].ty) == (1,):
        call.inputs[1] = call.builder.normalize(op.reshape(call[1], ()))


CONVERTERS: dict[str, Converter] = {
    "BitShift": _bit_shift,
    "Clip": _clip,
    "DequantizeLinear": _quantize,
    "Div": _never_by_zero,
    "Dropout": _dropout,
    "Expm1": lambda call: _in_c(call, "expm1", call[0]),
    "InstanceNormalization": _instance_normalization,
    "IsInf": _is_inf,
    "LRN": _lrn,
    "LayerNormalization": _layer_normalization,
    "Log1p": lambda call: _in_c(call, "log1p", call[0]),
    "LogSoftmax": _log_softmax,
    "LpNormalization": _lp_normalization,
    "Max": _chain(op.maximum),
    "Mean": lambda call: _chain(op.add)(call) / constant(len(call.inputs), dtype_of(call[0])),
    "Min": _chain(op.minimum),
    "Mod": _mod,
    "Pow": _pow,
    "QuantizeLinear": _quantize,
    "Sign": _sign,
    "Sum": _chain(op.add),
    "ThresholdedRelu": _thresholded_relu,
    "Where": _where,
}

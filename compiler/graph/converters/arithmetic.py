"""Elementwise operators."""

import functools
import math
from typing import Any

import numpy as np
from tvm import relax, te

from trimfleet.compiler.graph.converters import integers
from trimfleet.compiler.graph.converters.base import (
    Call,
    Converter,
    UnsupportedError,
    cast,
    constant,
    is_constant,
)
from trimfleet.compiler.graph.converters.sizes import varies
from trimfleet.compiler.graph.legalising import in_c
from trimfleet.compiler.graph.reader import dtype_of, static_shape

op = relax.op
_SELU_ALPHA, _SELU_GAMMA = 1.6732631921768188, 1.0507010221481323
# TVM lacks these, or its formulas for them lose small values or overflow.
_FROM_C = (
    "Acos",
    "Acosh",
    "Asin",
    "Asinh",
    "Atan",
    "Atanh",
    "Cosh",
    "Expm1",
    "Log1p",
    "Sinh",
    "Tan",
)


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
    return integers.power(call)


def _in_c(call: Call, name: str, *operands: Any) -> Any:
    """A function of C's maths library, for operands of one shape and type."""

    def compute(*tensors: Any) -> Any:
        return te.compute(
            tensors[0].shape, lambda *at: in_c(name, *(x(*at) for x in tensors)), name
        )

    operands = tuple(map(call.builder.emit, operands))
    return call.builder.emit_te(compute, *operands, primfunc_name_hint=name)


def _equal(call: Call) -> Any:
    """TVM compares booleans as if they were floats."""
    return op.logical_not(op.logical_xor(*call.inputs)) if dtype_of(call[0]) == "bool" else None


def _prelu(call: Call) -> Any:
    """TVM's takes only floats of fixed sizes."""
    if _is_float(call[0]) and not any(map(varies, call.inputs)):
        return None
    return op.where(op.less(call[0], call.like(0)), call[0] * call[1], call[0])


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
        integers.make_divisor_safe(call)
        return None
    shape, zero = call.builder.normalize(call[0] + call[1]).ty.shape, call.like(0)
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


def _softplus(call: Call) -> Any:
    """TVM's adds one before the logarithm, which rounds the tail to zero."""
    return op.maximum(call[0], call.like(0)) + _in_c(call, "log1p", op.exp(-op.abs(call[0])))


def _elu(call: Call, alpha: float) -> Any:
    """TVM's subtracts one after the exponential, which loses small values."""
    below = _in_c(call, "expm1", op.minimum(call[0], call.like(0)))
    return op.maximum(call[0], call.like(0)) + call.like(call.attrs.get("alpha", alpha)) * below


def _selu(call: Call) -> Any:
    return call.like(call.attrs.get("gamma", _SELU_GAMMA)) * _elu(call, _SELU_ALPHA)


def _from_c(name: str) -> Converter:
    return lambda call: _in_c(call, name, call[0])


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


CONVERTERS: dict[str, Converter] = {
    **{name: _from_c(name.lower()) for name in _FROM_C},
    "BitShift": _bit_shift,
    "Clip": _clip,
    "Div": integers.make_divisor_safe,
    "Dropout": _dropout,
    "Elu": lambda call: _elu(call, 1.0),
    "Equal": _equal,
    "IsInf": _is_inf,
    "Max": _chain(op.maximum),
    "Mean": lambda call: _chain(op.add)(call) / constant(len(call.inputs), dtype_of(call[0])),
    "Min": _chain(op.minimum),
    "Mish": lambda call: call[0] * op.tanh(_softplus(call)),
    "Mod": _mod,
    "PRelu": _prelu,
    "Pow": _pow,
    "Selu": _selu,
    "Sign": _sign,
    "Softplus": _softplus,
    "Sum": _chain(op.add),
    "ThresholdedRelu": _thresholded_relu,
    "Where": _where,
}

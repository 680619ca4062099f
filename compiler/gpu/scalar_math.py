"""The operators of `pointwise.OPS` on scalars, by the device's own math functions."""

import math
from collections.abc import Callable

from tvm import tirx

from trimfleet.compiler.sketches.builder import Expr


def _sigmoid(x: Expr) -> Expr:
    return 1.0 / (tirx.exp(-x) + 1.0)


def _gelu_tanh(x: Expr) -> Expr:
    return x * _sigmoid(x * (x * x * 0.044715 + 1.0) * (2 * math.sqrt(2 / math.pi)))


OPS: dict[str, Callable[..., Expr]] = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: x - y,
    "multiply": lambda x, y: x * y,
    "divide": lambda x, y: x / y,
    # Not the device's max and min, which would turn a NaN into the bound.
    "maximum": lambda x, y: tirx.Select(x < y, y, x),
    "minimum": lambda x, y: tirx.Select(x > y, y, x),
    "relu": lambda x: tirx.Select(x < 0.0, tirx.const(0, "float32"), x),
    "negative": lambda x: -x,
    "abs": lambda x: tirx.abs(x),
    "sqrt": lambda x: tirx.sqrt(x),
    "exp": lambda x: tirx.exp(x),
    "log": lambda x: tirx.log(x),
    "tanh": lambda x: tirx.tanh(x),
    "prelu": lambda x, slope: tirx.Select(x < 0.0, x * slope, x),
    "without_nan": lambda x: tirx.Select(tirx.abs(x) > 0.0, x, tirx.const(0, "float32")),
    "sigmoid": _sigmoid,
    "erf": lambda x: tirx.erf(x),
    "gelu": lambda x: x * 0.5 * (tirx.erf(x * math.sqrt(0.5)) + 1.0),
    "gelu_tanh": _gelu_tanh,
}

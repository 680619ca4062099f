"""The operators of `pointwise.OPS` as vector code. LLVM would call libm once for each lane."""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from trimfleet.compiler.sketches.builder import Builder, Expr, fma, lanes_of, splat, type_of

# ln 2 in two parts, the first short enough that its product with the exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Below this exp() would be subnormal, which is slow, so it is flushed to zero. Above, infinite.
_EXP_RANGE = (-86.5, 88.9)
_SQRT_HALF_BITS = 0x3F3504F3
# Abramowitz and Stegun, formula 7.1.26: absolute error under 1.5e-7.
_ERF_P = 0.3275911
_ERF_TERMS = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
# Near zero the closed forms cancel, and a few terms of the Taylor series are exact enough.
_NEAR_ZERO = 0.25
_TANH_SERIES = (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835)
_ERF_SERIES = [2 / math.sqrt(math.pi) * term for term in (1, -1 / 3, 1 / 10, -1 / 42, 1 / 216)]


def _like(x: Expr, value: float) -> Expr:
    return splat(value, lanes_of(x))


def _polynomial(x: Expr, terms: Sequence[float]) -> Expr:
    total = _like(x, terms[-1])
    for term in reversed(terms[:-1]):
        total = fma(total, x, term)
    return total


def exp(b: Builder, x: Expr) -> Expr:
    low, high = (_like(x, bound) for bound in _EXP_RANGE)
    # With the constant first, max and min pass a NaN through.
    clamped = b.let(tirx.min(high, tirx.max(low, x)))
    power = b.let(tirx.floor(fma(clamped, 1 / math.log(2), 0.5)))
    rest = b.let(fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, clamped)))
    # 2 * exp(rest) * 2**(power - 1), since 2**128 itself is not a float.
    doubled = _polynomial(rest, [2 / math.factorial(n) for n in range(7)])
    exponent = tirx.Cast(type_of(x).replace("float", "int"), power) + 126
    return tirx.Select(x < low, _like(x, 0), doubled * tirx.reinterpret(type_of(x), exponent << 23))


def _log(b: Builder, x: Expr) -> Expr:
    """x = m * 2**e with m near one, and log(m) = 2 atanh((m - 1) / (m + 1))."""
    ints = type_of(x).replace("float", "int")
    subnormal = x < _like(x, 2.0**-126)
    bits = b.let(tirx.reinterpret(ints, tirx.Select(subnormal, x * 2.0**24, x)))
    power = b.let((bits - _SQRT_HALF_BITS) >> 23)
    m = b.let(tirx.reinterpret(type_of(x), bits - (power << 23)))
    s = b.let((m - 1.0) / (m + 1.0))
    exponent = tirx.Cast(type_of(x), power) - tirx.Select(subnormal, _like(x, 24), _like(x, 0))
    usual = fma(
        exponent, math.log(2), s * _polynomial(b.let(s * s), [2 / n for n in (1, 3, 5, 7, 9)])
    )
    # The square root has the logarithm's value at infinity, and its NaNs.
    special = tirx.Select(tirx.EQ(x, _like(x, 0)), _like(x, -math.inf), tirx.sqrt(x))
    return tirx.Select(tirx.And(x > _like(x, 0), x < _like(x, math.inf)), usual, special)


def _sigmoid(b: Builder, x: Expr) -> Expr:
    return _like(x, 1) / (exp(b, b.let(-x)) + 1.0)


def _odd_series_near_zero(b: Builder, x: Expr, series: Sequence[float], elsewhere: Expr) -> Expr:
    near = x * _polynomial(b.let(x * x), series)
    return tirx.Select(tirx.abs(x) < _like(x, _NEAR_ZERO), near, elsewhere)


def _tanh(b: Builder, x: Expr) -> Expr:
    return _odd_series_near_zero(b, x, _TANH_SERIES, fma(_sigmoid(b, b.let(x + x)), 2.0, -1.0))


def _erfc_of_magnitude(b: Builder, x: Expr) -> Expr:
    t = b.let(_like(x, 1) / fma(tirx.abs(x), _ERF_P, 1.0))
    return b.let(_polynomial(t, _ERF_TERMS) * exp(b, b.let(-x * x)))


def _erf(b: Builder, x: Expr) -> Expr:
    tail = _erfc_of_magnitude(b, x)
    far = tirx.Select(x < _like(x, 0), tail - 1.0, _like(x, 1) - tail)
    return _odd_series_near_zero(b, x, _ERF_SERIES, far)


def _gelu(b: Builder, x: Expr) -> Expr:
    tail = b.let(_erfc_of_magnitude(b, b.let(x * math.sqrt(0.5))) * 0.5)
    return x * tirx.Select(x < _like(x, 0), tail, _like(x, 1) - tail)


def _gelu_tanh(b: Builder, x: Expr) -> Expr:
    scale = 2 * math.sqrt(2 / math.pi)
    return x * _sigmoid(b, b.let(x * fma(x * x, 0.044715 * scale, scale)))


OPS: dict[str, Callable[..., Expr]] = {
    "add": lambda b, x, y: x + y,
    "subtract": lambda b, x, y: x - y,
    "multiply": lambda b, x, y: x * y,
    "divide": lambda b, x, y: x / y,
    "maximum": lambda b, x, y: tirx.max(y, x),
    "minimum": lambda b, x, y: tirx.min(y, x),
    "negative": lambda b, x: -x,
    "abs": lambda b, x: tirx.abs(x),
    "sqrt": lambda b, x: tirx.sqrt(x),
    "exp": exp,
    "log": _log,
    "tanh": _tanh,
    "relu": lambda b, x: tirx.max(_like(x, 0), x),
    "prelu": lambda b, x, slope: tirx.Select(x < _like(x, 0), x * slope, x),
    "without_nan": lambda b, x: tirx.Select(tirx.abs(x) > _like(x, 0), x, _like(x, 0)),
    "sigmoid": _sigmoid,
    "erf": _erf,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
}

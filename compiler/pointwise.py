"""The elementwise operators that fuse, as numpy computes them."""

import math
from collections.abc import Callable

import numpy as np

from trimfleet.runtime.tensors import Array

_erf = np.frompyfunc(math.erf, 1, 1)

OPS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "negative": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "prelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "without_nan": lambda x: np.where(np.isnan(x), 0, x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: np.asarray(_erf(x), x.dtype),
    "gelu": lambda x: x / 2 * (1 + np.asarray(_erf(x / math.sqrt(2)), x.dtype)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}

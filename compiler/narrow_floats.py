"""The float types that are narrower than float32, and rounding to them."""

from typing import Any

import ml_dtypes
import numpy as np

from trimfleet.core.precision import Precision
from trimfleet.runtime.tensors import Array

NARROW_FLOATS: dict[str, Any] = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
"""The types in which a GPU's kernels may pass floats to each other, with numpy's for each."""
TF32_DROPPED_BITS = 13
"""TF32 keeps 10 of the 23 bits of a float32's mantissa."""


def rounded(values: Array, precision: str) -> Array:
    """Each float32 as the nearest value of a narrower float type. They stay float32."""
    if precision in NARROW_FLOATS:
        with np.errstate(over="ignore"):
            return values.astype(NARROW_FLOATS[precision]).astype(np.float32)
    if precision != Precision.TF32:
        return values
    half = 1 << TF32_DROPPED_BITS - 1
    bits = (values.view(np.uint32) + half) >> TF32_DROPPED_BITS << TF32_DROPPED_BITS
    return np.where(np.isnan(values), values, bits.view(np.float32))

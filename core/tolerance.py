"""How near a model's outputs must come to those that it is checked against."""

from trimfleet.core.precision import Precision

# By bytes of the float type: a share of the element, plus a share of the largest.
_SHARES = {2: (2e-2, 1e-2), 4: (1e-3, 1e-4), 8: (1e-3, 1e-4)}
# Simulated in bfloat16, ResNet-50 needs 3.5 times float16's shares, and MiniLM 1.9 times.
_PRODUCT_SHARES = {
    Precision.TF32: _SHARES[2],
    Precision.FLOAT16: _SHARES[2],
    Precision.BFLOAT16: (8e-2, 4e-2),
}


def tolerance(
    float_bytes: int, largest: float, products: Precision = Precision.FLOAT32
) -> tuple[float, float]:
    """The relative and the absolute error allowed. `largest` is the greatest finite magnitude.

    `products` is the type in which a GPU multiplies.
    """
    each, overall = _PRODUCT_SHARES.get(products, _SHARES[float_bytes])
    return each, overall * largest + 1e-6

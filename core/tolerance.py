"""How near a model's outputs must come to those that it is checked against."""

# By bytes of the float type: a share of the element, plus a share of the largest.
_SHARES = {2: (2e-2, 1e-2), 4: (1e-3, 1e-4), 8: (1e-3, 1e-4)}


def tolerance(float_bytes: int, largest: float) -> tuple[float, float]:
    """The relative and the absolute error allowed. `largest` is the greatest finite magnitude."""
    each, overall = _SHARES[float_bytes]
    return each, overall * largest + 1e-6

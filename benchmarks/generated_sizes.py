"""Draws the sizes of generated workloads, apart from those that the benchmarks' models have."""

import math
import random

_IMAGE_SIDES = {7, 14, 28, 56, 112, 224, 13, 27, 55, 111, 16, 32, 64, 5, 10, 20, 40, 80, 160, 140}
_PIXELS = {side * side for side in _IMAGE_SIDES}
_TOKENS = {3, 64, 84, 100, 101, 128, 197, 200, 256, 257, 400, 1344, 1500, 3000}
RESERVED_LENGTHS = frozenset(_IMAGE_SIDES | _PIXELS | _TOKENS)
"""The image sides, pixel counts and token counts of the benchmarks' models."""
RESERVED_WIDTHS = frozenset(
    {32, 64, 80, 128, 192, 256, 320, 384, 512, 768, 1024, 1280, 1536, 2048, 3072, 4096}
)
"""Their channel counts, in the layers that a length cannot set apart."""
FEW_ROWS = 16
"""A product with at most so many rows is set apart by its depth."""

_RAGGED_SHARE, _POWER_OF_TWO_SHARE = 0.08, 0.3


def log_uniform(chance: random.Random, low: float, high: float) -> float:
    return math.exp(chance.uniform(math.log(low), math.log(high)))


def length_near(wanted: float) -> int:
    """An image's side or a count of tokens that is not reserved."""
    length = max(2, round(wanted))
    while length in RESERVED_LENGTHS:
        length += 1
    return length


def image_near(chance: random.Random, pixels: float) -> tuple[int, int]:
    """A height and a width, which are close but never equal."""
    width = length_near(math.sqrt(pixels))
    height = length_near(width * chance.uniform(0.75, 1.25))
    return (length_near(width + 1) if height == width else height), width


def channels(chance: random.Random, low: int, high: int) -> int:
    """Mostly a power of two, or a multiple of 8 to 64, as in real models. Some are ragged."""
    wanted, style = log_uniform(chance, low, high), chance.random()
    if style < _RAGGED_SHARE:
        return round(wanted)
    if style < _RAGGED_SHARE + _POWER_OF_TWO_SHARE:
        return 1 << round(math.log2(wanted))
    step = chance.choice([step for step in (8, 16, 32, 64) if step <= max(8, wanted / 2)])
    return max(1, round(wanted / step)) * step


def unreserved_channels(chance: random.Random, low: int, high: int) -> int:
    while (count := channels(chance, low, high)) in RESERVED_WIDTHS:
        pass
    return count

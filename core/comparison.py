"""How a delivered model compares with ONNX Runtime, and how sure the timing is of that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

from trimfleet.core.cost import Usage
from trimfleet.core.model import Evaluation

_CONFIDENCE = 0.85
# A model is faster or slower by at least the first ratio. To be called even, it must be known to
# within the second.
_DIFFERENT, _EVEN = 1.005, 1.05


class Verdict(StrEnum):
    """How a model compares with ONNX Runtime, once the timing's noise is allowed for."""

    FASTER = auto()
    SLOWER = auto()
    EVEN = auto()
    TOO_NOISY = auto()


@dataclass(frozen=True)
class Comparison:
    """ONNX Runtime's time over the model's, and the range that the noise leaves for that ratio."""

    speedup: float
    low: float
    high: float

    @property
    def verdict(self) -> Verdict:
        if self.low >= _DIFFERENT:
            return Verdict.FASTER
        if self.high <= 1 / _DIFFERENT:
            return Verdict.SLOWER
        if self.low >= 1 / _EVEN and self.high <= _EVEN:
            return Verdict.EVEN
        return Verdict.TOO_NOISY

    def settles(self, required: float) -> bool:
        """Whether the whole range reaches the required speedup, or the whole range misses it."""
        return self.low >= required or self.high < required


def _median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The sign test's confidence interval for the median, which assumes no distribution.

    Of 7 values it spans the middle 5, and of 14 the middle 6. Up to 6 values, it spans them all.
    """
    ordered, count, trimmed = sorted(values), len(values), 0

    def confidence(trim: int) -> float:
        return 1 - 2 * sum(math.comb(count, below) for below in range(trim + 1)) / (1 << count)

    while confidence(trimmed + 1) >= _CONFIDENCE:
        trimmed += 1
    return ordered[trimmed], ordered[-1 - trimmed]


def compare(found: Evaluation) -> Comparison | None:
    """The model's speedup with its noise, or None if ONNX Runtime was not timed."""
    if not (found.reference_ms and found.latency_ms):
        return None
    speedup = found.reference_ms / found.latency_ms
    if found.turn_speedups:
        low, high = _median_interval(found.turn_speedups)
        return Comparison(speedup, min(low, speedup), max(high, speedup))
    # Release 0.1.0 kept no turns, so the model's own spread is all that is known of the noise.
    noise = 1 + found.spread_ms / found.latency_ms
    return Comparison(speedup, speedup / noise, speedup * noise)


def payback(usage: Usage, found: Evaluation, threads: int) -> int | None:
    """The inferences that repay the tuning, if the model is faster beyond the noise."""
    comparison = compare(found)
    if comparison is None or comparison.verdict is not Verdict.FASTER:
        return None
    return usage.payback(found.saved_ms, threads)

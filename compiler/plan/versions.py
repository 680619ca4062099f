"""Cuts an entry's ranges into a few parts by its work, each with kernels of its own."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from trimfleet.compiler.live.formulas import Extent, greatest, least, value_at
from trimfleet.compiler.live.inputs import Point, Values
from trimfleet.compiler.workload import Attention, Conv, Matmul, Workload

_MOST_PARTS = 3
# Sizes that are closer than this in their work want the same kernels.
_APART = 3
# A workload with less of the work, at every size, has one kernel.
_LEAST_SHARE = 0.005
# Of the model's time: what a part without a usual size is tuned as if it took.
_UNUSUAL_SHARE = 0.05


@dataclass(frozen=True)
class RangeVersion:
    """A live workload, tuned for one part of the ranges.

    `unless` is zero at the sizes that it runs at. `scale` is as in `Task`.
    """

    workload: Workload
    unless: Extent
    scale: float


def _cost(workload: Workload) -> int:
    return workload.flops + workload.moved_bytes


class RangeParts:
    """An entry's ranges, cut into a few parts by the work of a run.

    `workloads` are those of one run.
    """

    def __init__(self, workloads: Sequence[Workload], points: Sequence[Point]) -> None:
        self.work, self._points = sum(each.live_flops for each in workloads), points
        self._mean = sum(point.weight * self._work_at(point) for point in points)
        self._timed: list[Point] = []
        for point in sorted(points, key=lambda each: -each.weight * self._work_at(each)):
            ratios = (self._work_at(point) / self._work_at(other) for other in self._timed)
            if len(self._timed) < _MOST_PARTS and not any(1 / _APART < r < _APART for r in ratios):
                self._timed.append(point)
        self._timed.sort(key=self._work_at)
        pairs = itertools.pairwise(map(self._work_at, self._timed))
        self.changes = tuple(math.isqrt(below * above) for below, above in pairs)

    def _work_at(self, point: Point) -> int:
        return max(1, value_at(self.work, point.values))

    @property
    def median(self) -> Values:
        """The sizes below and above which half of the time is spent."""
        points = sorted(self._points, key=self._work_at)
        spent = list(itertools.accumulate(each.weight * self._work_at(each) for each in points))
        return points[bisect.bisect_left(spent, spent[-1] / 2)].values

    def _filled(self, workload: Workload, values: Values) -> Values:
        """These sizes, or the next at which no tensor is empty. Nothing else can be timed."""
        highs = {symbol.number: symbol.high for symbol in workload.symbols}
        for fewest in (0, *(2**power for power in range(31))):
            sizes = tuple(min(max(n, fewest), highs.get(i, n)) for i, n in enumerate(values))
            if all(n > 0 for tensor in workload.tensors for n in tensor.at(sizes).shape):
                return sizes
        return values

    def _version(
        self, workload: Workload, values: Values, points: Sequence[Point]
    ) -> tuple[Workload, float]:
        timed = replace(workload, sizes=self._filled(workload, values))
        costs = (each.weight * _cost(replace(workload, sizes=each.values)) for each in points)
        return timed, sum(costs) / _cost(timed)

    def _has_versions(self, workload: Workload) -> bool:
        works = [value_at(workload.live_flops, point.values) for point in self._timed]
        shares = (work / self._work_at(p) for work, p in zip(works, self._timed, strict=True))
        is_product = isinstance(workload.core, Conv | Matmul | Attention)
        return is_product and max(works) >= _APART * min(works) > 0 and max(shares) >= _LEAST_SHARE

    def versions(self, workload: Workload) -> list[RangeVersion]:
        if not workload.symbols:
            return [RangeVersion(workload, 0, 1.0)]
        if not self._has_versions(workload):
            timed, scale = self._version(workload, self.median, self._points)
            return [RangeVersion(timed, 0, scale)]
        if workload.arity > 1 and workload.args[1].constant:
            used = (point for point in self._points if point.weight)
            typical = (Point(self._filled(workload, each.values), each.weight) for each in used)
            workload = replace(workload, typical=tuple(typical))
        # Each is 1 from that change on, and 0 before it.
        reached = [1, *(least(greatest(self.work - n + 1, 0), 1) for n in self.changes), 0]
        versions = []
        for number, point in enumerate(self._timed):
            own = [
                p for p in self._points if bisect.bisect(self.changes, self._work_at(p)) == number
            ]
            timed, scale = self._version(workload, point.values, own)
            scale = max(scale, _UNUSUAL_SHARE * min(1, self._mean / self._work_at(point)))
            versions.append(RangeVersion(timed, 1 - reached[number] + reached[number + 1], scale))
        return versions

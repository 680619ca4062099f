"""Dense 2-d convolutions of stride one by Winograd's method, such as F(4,3) and F(2,3).

| knob | meaning |
| --- | --- |
| tile_height, tile_width | output pixels computed together: more multiply less, with more weights |
| rows, vectors | the register tile: patches by vectors of output channels |
| block | register tiles that use one panel of weights before the next |
| panels_outer | threads divide the panels and share the transformed inputs (1), or the blocks (0) |
| unroll, prefetch, shares | as in `tiled` |
"""

import itertools
import math

from trimfleet.compiler.cpu import register_tile
from trimfleet.compiler.cpu.winograd_loops import WinogradLoops, patch_grid
from trimfleet.compiler.cpu.winograd_math import MOST_POINTS, WinogradPacking
from trimfleet.compiler.kernel.base import (
    CpuSketch,
    InvalidCandidateError,
    Kernel,
    Knobs,
    Packing,
    likely_shares,
    nearest,
    share_values,
    vector_counts,
)
from trimfleet.compiler.kernel.builder import ceil_div
from trimfleet.compiler.live.formulas import high
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import FLOAT_BYTES, Conv, Ints, Workload

_MAX_STACK_BYTES = 512 * 1024
# Kernels index with 32 bits.
_MAX_ELEMENTS = 2**31
# With fewer channels the transforms cost more than the products save.
_LEAST_CHANNELS = 8
# In multiply-adds: transforming one value, and fetching one weight from memory.
_TRANSFORM, _FETCH = 7, 14


def _points(workload: Workload, tile: Ints) -> int:
    return math.prod(n + k - 1 for n, k in zip(tile, workload.args[1].shape[2:], strict=True))


def _typical(workload: Workload) -> list[tuple[Workload, float]]:
    """At each size by which the packing is chosen, with that one's weight."""
    weighted = [(workload.at(point.values), point.weight) for point in workload.typical]
    return weighted or [(workload.timed, 1.0)]


def _effort(workload: Workload, tile: Ints) -> float:
    """In multiply-adds: good for ranking starts and nothing more."""
    (outputs, inputs, *_), patches = workload.args[1].shape, math.prod(patch_grid(workload, tile))
    products = inputs * outputs * max(patches + _FETCH / 4, _FETCH)
    return _points(workload, tile) * (products + _TRANSFORM * patches * (inputs + outputs))


def _direct_effort(workload: Workload) -> float:
    return max(workload.out.size / workload.out.shape[1], _FETCH) * workload.args[1].size


def _mean_effort(workload: Workload, tile: Ints) -> float:
    return sum(weight * _effort(each, tile) for each, weight in _typical(workload))


def _by_effort(workload: Workload, heights: Ints, widths: Ints) -> list[Ints]:
    return sorted(itertools.product(heights, widths), key=lambda tile: _mean_effort(workload, tile))


class Winograd(CpuSketch):
    """The sketch for convolution by Winograd's minimal filtering."""

    name = "winograd"
    version = 1
    any_workload = any_size = True

    def fits(self, workload: Workload) -> bool:
        core = workload.core
        if not isinstance(core, Conv) or len(core.window.size) != 2 or core.groups > 1:
            return False
        return (
            {*core.window.stride, *core.window.dilation, *core.spread} == {1}
            and 1 < max(core.window.size) < MOST_POINTS
            and workload.args[1].constant
            and workload.args[0].dtype == "float32"
            and not workload.direct
            and min(workload.args[1].shape[:2]) >= _LEAST_CHANNELS
        )

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        outputs, inputs, *taps = workload.args[1].shape
        largest = max((each.out for each, _ in _typical(workload)), key=lambda out: out.size)
        heights, widths = (
            tuple(range(1, 2 if k == 1 else min(MOST_POINTS + 2 - k, 5, n + 1)))
            for k, n in zip(taps, largest.shape[2:], strict=True)
        )
        vectors = vector_counts(outputs, target, (1, 2, 3, 4, 6))
        if workload.typical:  # The packing follows these knobs.
            tile = _by_effort(workload, heights, widths)[0]
            patches = math.prod(patch_grid(workload, tile))
            best, *_ = register_tile.likely_tiles(patches, outputs, vectors, target)
            heights, widths, vectors = tile[:1], tile[1:], best[1:]
        # With the panels outermost, the transformed inputs are all held at once.
        held = _points(workload, (1, 1)) * high(workload.out.size // outputs * inputs)
        return {
            "tile_height": heights,
            "tile_width": widths,
            "rows": tuple(range(1, 13)),
            "vectors": vectors,
            "block": (1, 2, 3, 4, 6, 9, 14, 20, 32),
            "panels_outer": (0,) if workload.sizes and held >= _MAX_ELEMENTS else (0, 1),
            "unroll": tuple(n for n in (1, 2, 4, 8) if n <= inputs),
            "prefetch": (0, 1),
            "shares": share_values(workload, target, stealing=True),
        }

    def _starts_with(self, workload: Workload, target: Target, tile: Ints) -> list[Knobs]:
        values, (outputs, inputs, *_) = self.knobs(workload, target), workload.args[1].shape
        patches, points = math.prod(patch_grid(workload, tile)), _points(workload, tile)
        rows, vectors = register_tile.likely_tiles(patches, outputs, values["vectors"], target)[0]
        patches = max(1, math.prod(patch_grid(workload.timed, tile)))
        # Threads that divide the blocks each read all weights; those that divide the panels each
        # read all transformed inputs.
        by_panels = (
            outputs > max(2 * patches, vectors * target.lanes) and 1 in values["panels_outer"]
        )
        in_l2 = target.cpu.l2_bytes / 2 / (points * rows * inputs * FLOAT_BYTES)
        weights_stay = points * inputs * outputs * FLOAT_BYTES < 2 * target.cpu.l2_bytes
        on_stack = _MAX_STACK_BYTES / 2 / (points * rows * vectors * target.lanes * FLOAT_BYTES)
        block = min(in_l2 if weights_stay else 9, ceil_div(patches, rows), on_stack)
        first = {
            "tile_height": tile[0],
            "tile_width": tile[1],
            "rows": rows,
            "vectors": vectors,
            "block": next((n for n in values["block"] if n >= block), values["block"][-1]),
            "panels_outer": int(by_panels),
            "unroll": nearest(values["unroll"], 4),
            "prefetch": 1,
            "shares": likely_shares(workload, target, stealing=True)[0],
        }
        return [
            first,
            *(first | {"panels_outer": n} for n in values["panels_outer"] if n != by_panels),
        ]

    def _likely_tiles(self, workload: Workload, target: Target) -> list[Ints]:
        values = self.knobs(workload, target)
        return _by_effort(workload, values["tile_height"], values["tile_width"])

    def leads(self, workload: Workload, target: Target) -> bool:
        direct = sum(weight * _direct_effort(each) for each, weight in _typical(workload))
        return _mean_effort(workload, self._likely_tiles(workload, target)[0]) < 0.9 * direct

    def starts(self, workload: Workload, target: Target) -> list[Knobs]:
        best, *others = self._likely_tiles(workload, target)
        rest = (self._starts_with(workload, target, tile)[0] for tile in others[:2])
        return [*self._starts_with(workload, target, best), *rest]

    def prepare(self, workload: Workload, target: Target, knobs: Knobs) -> dict[int, Packing]:
        tile, width = (knobs["tile_height"], knobs["tile_width"]), knobs["vectors"] * target.lanes
        return {1: WinogradPacking(workload.args[1], 0, width, tile=tile)}

    def emit(self, kernel: Kernel, knobs: Knobs) -> None:
        register_tile.require_registers(knobs, kernel.target)
        loops = WinogradLoops(kernel, knobs)
        if knobs["rows"] != loops.rows.tallest:
            raise InvalidCandidateError(
                f"split evenly, the tiles have {loops.rows.tallest} rows, not {knobs['rows']}"
            )
        if loops.points * loops.product_pitch * FLOAT_BYTES > _MAX_STACK_BYTES:
            raise InvalidCandidateError("a block's products do not fit the stack")
        if loops.points * high(loops.pitch) >= _MAX_ELEMENTS:
            raise InvalidCandidateError("the transformed inputs are too large")
        loops.emit()

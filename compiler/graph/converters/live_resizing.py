"""Resize and Upsample along axes of live sizes.

With a fixed ratio, an output's place in the input does not depend on the size, and a lookup clips
it to the last pixel. So the tables are constants for the largest size, of which a run reads the
beginning. With any other ratio, each run computes its own tables.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from tvm import te, tirx

from trimfleet.compiler.graph.converters import data_dependent, resizing
from trimfleet.compiler.graph.converters.base import Call, Converter, UnsupportedError
from trimfleet.compiler.graph.converters.live import part_of, sizes_of
from trimfleet.compiler.graph.converters.resizing import ResizedAxis
from trimfleet.compiler.graph.dimensions import dimensions
from trimfleet.compiler.live.formulas import Extent, high, is_live, low

_MOST_TABLE_ROWS = 2**16
_MOST_DENOMINATOR = 256
_FROM_SIZES = 0.0
"""In the place of a scale that varies."""
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda x: te.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: te.floor(x + 0.5),
    "floor": te.floor,
    "ceil": te.ceil,
}


def _scaled(old: Extent, scale: float) -> Extent:
    """floor(old * scale) in float32, which must be that of a simple fraction at every size."""
    if not is_live(old):
        return int(np.float32(old) * np.float32(scale))
    above, below = Fraction(scale).limit_denominator(_MOST_DENOMINATOR).as_integer_ratio()
    every = np.arange(max(0, low(old)), min(high(old), _MOST_TABLE_ROWS) + 1)
    agrees = (
        np.floor(every.astype(np.float32) * np.float32(scale)) == every * above // below
    ).all()
    if not agrees or (high(old) > _MOST_TABLE_ROWS and above / below != scale):
        raise UnsupportedError(f"by {scale:g}, on a size that varies")
    return old * above // below


def _ratio(old: Extent, new: Extent) -> float:
    above, below = high(new), max(1, high(old))
    return float(np.float32(above / below)) if new * below == old * above else _FROM_SIZES


def _may_be_a_copy(old: Sequence[Extent], scales: Sequence[float]) -> bool:
    """Where the scales change no size, ONNX still interpolates, but ONNX Runtime copies."""
    scaled = [(n, scale) for n, scale in zip(old, scales, strict=True) if scale != 1]

    def keeps(n: Extent, scale: float, at_least: int) -> bool:
        smallest = max(at_least, low(n))
        return smallest <= high(n) and _scaled(smallest, scale) == smallest

    return all(keeps(*each, 1) for each in scaled) and any(keeps(*each, 2) for each in scaled)


def _axes(call: Call) -> list[ResizedAxis]:
    """Only those that change."""
    shape = sizes_of(call).shape_of(call[0])
    indices = [axis % len(shape) for axis in call.attrs.get("axes", range(len(shape)))]
    old = [shape[index] for index in indices]
    if (given := resizing.given_scales(call)) is not None:
        scales = list(map(float, given))
        new = [n if scale == 1 else _scaled(n, scale) for n, scale in zip(old, scales, strict=True)]
        if _may_be_a_copy(old, scales):
            raise UnsupportedError("by a scale that leaves the smallest size of a range unchanged")
    elif call.text("keep_aspect_ratio_policy", "stretch") == "stretch":
        new = sizes_of(call).extents(call[3])
        scales = list(map(_ratio, old, new))
    else:
        raise UnsupportedError("that keeps the aspect ratio, on a size that varies")
    return [axis for axis in map(ResizedAxis, indices, old, new, scales) if axis.scale != 1]


def _has_constant_tables(call: Call, axis: ResizedAxis) -> bool:
    transform = resizing.transform_of(call)
    if transform == "pytorch_half_pixel" and axis.scale < 1 and low(axis.new) <= 1:
        return False  # A single output takes the first pixel.
    is_local = transform not in ("align_corners", "half_pixel_symmetric")
    return is_local and axis.scale != _FROM_SIZES and high(axis.new) <= _MOST_TABLE_ROWS


def _constant_tables(call: Call, axis: ResizedAxis) -> list[Any]:
    largest = replace(axis, old=high(axis.old), new=max(2, high(axis.new)))
    return [part_of(call, table, 0, 0, axis.new) for table in resizing.tables_of(call, largest)]


def _source(transform: str, axis: ResizedAxis, index: Any, sizes: Any) -> Any:
    """Where an output lies in the input, in float32. `sizes` holds the old one and the new."""
    at, old, new = (x.astype("float32") for x in (index, sizes[0], sizes[1]))
    scale = new / old if axis.scale == _FROM_SIZES else tirx.const(axis.scale, "float32")
    centre = (at + 0.5) / scale - 0.5
    match transform:
        case "half_pixel":
            return centre
        case "pytorch_half_pixel":
            return tirx.Select(new > 1, centre, at)
        case "asymmetric":
            return at / scale
        case "align_corners":
            return at * (old - 1) / te.max(new - 1, 1)
    raise UnsupportedError(f"in the mode {transform}, on a size that varies")


def _computed_tables(call: Call, axis: ResizedAxis) -> list[Any]:
    mode, transform = call.text("mode", "nearest"), resizing.transform_of(call)
    if mode == "cubic" or call.attrs.get("antialias"):
        raise UnsupportedError("that is cubic or has antialias, on a size that varies")
    both = sizes_of(call).holding(np.array([axis.old, axis.new], object), "int64")

    def table(entry: Callable[..., Any], *taps: int) -> Any:
        def compute(sizes: Any, shape: Any) -> Any:
            def element(*at: Any) -> Any:
                return entry(_source(transform, axis, at[0], sizes), *at[1:])

            return te.compute(list(shape), element, "table")

        shape = dimensions((axis.new, *taps))
        return call.builder.emit_te(compute, both, shape, primfunc_name_hint="resize_table")

    if mode == "nearest":
        rounded = _ROUNDINGS[resizing.rounding_of(call, axis)]
        return [table(lambda source: rounded(source).astype("int64"))]

    def weight(source: Any, tap: Any) -> Any:
        further = source - te.floor(source)
        return tirx.Select(tap > 0, further, 1 - further).astype(call[0].ty.dtype)

    return [table(lambda source, tap: te.floor(source).astype("int64") + tap, 2), table(weight, 2)]


def _tables(call: Call, axis: ResizedAxis) -> list[Any]:
    if not is_live(axis.old, axis.new):
        return resizing.tables_of(call, axis)
    if call.attrs.get("exclude_outside"):
        raise UnsupportedError("with exclude_outside, on a size that varies")
    return (_constant_tables if _has_constant_tables(call, axis) else _computed_tables)(call, axis)


def _resize(call: Call) -> Any:
    if data_dependent.is_usual(call):
        return None
    if resizing.transform_of(call) == "tf_crop_and_resize":
        raise UnsupportedError("that crops, on a size that varies")
    x = call[0]
    # In the order of those of fixed sizes, and for their reasons.
    for axis in sorted(_axes(call), key=lambda a: (high(a.new) / max(1, high(a.old)), -a.index)):
        x = resizing.looked_up(call, x, axis, *_tables(call, axis))
    return x


CONVERTERS: dict[str, Converter] = {"Resize": _resize, "Upsample": _resize}

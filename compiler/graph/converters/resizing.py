"""Resize and Upsample, an axis at a time, from tables of which pixels each output weighs.

TVM's own takes the scale from the two sizes, which is wrong for a fractional factor, and ignores
`axes`, `antialias` and `keep_aspect_ratio_policy`.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax, te

from trimfleet.compiler.graph.converters.base import (
    Call,
    Converter,
    UnsupportedError,
    constant,
)
from trimfleet.compiler.graph.reader import RESIZED_AXIS, dtype_of
from trimfleet.compiler.live.formulas import is_live
from trimfleet.runtime.tensors import Array

_TRANSFORM = "coordinate_transformation_mode"
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class ResizedAxis:
    """An axis that goes from the size `old` to `new`."""

    index: int
    old: int
    new: int
    scale: float
    region: tuple[float, float] = (0, 1)


def given_scales(call: Call) -> Array | None:
    scales = call.attrs.get("scales") or call.fixed(1 if call.opset < 11 else 2, "scales")
    return None if scales is None else np.asarray(scales, np.float32)


def _axes(call: Call) -> list[ResizedAxis]:
    """Only those that change."""
    shape, scales = call.shape(), given_scales(call)
    indices = [axis % len(shape) for axis in call.attrs.get("axes", range(len(shape)))]
    old = np.array([shape[axis] for axis in indices], np.float32)
    roi = call.fixed(1, "roi") if call.text(_TRANSFORM, "") == "tf_crop_and_resize" else None
    regions = [(0, 1)] * len(old) if roi is None else list(map(tuple, roi.reshape(2, -1).T))
    if scales is not None:
        new = np.floor(old * scales)
    else:
        new = np.asarray(call.fixed(3, "sizes"))
        scales = new.astype(np.float32) / old
        if (policy := call.text("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            new = np.floor(old * scales + 0.5)
    axes = map(ResizedAxis, indices, map(int, old), map(int, new), map(float, scales), regions)
    return [axis for axis in axes if axis.scale != 1 or axis.region != (0, 1)]


def _sources(transform: str, axis: ResizedAxis) -> Array:
    """Where each output lies in the input. In float32, so that ties fall as ONNX Runtime's do."""
    at, last = np.arange(axis.new, dtype=np.float32), axis.old - 1
    centres: Array = (at + 0.5) / axis.scale - 0.5
    match transform:
        case "half_pixel":
            return centres
        case "half_pixel_symmetric":
            return centres + axis.old / 2 * (1 - axis.new / (axis.scale * axis.old))
        case "pytorch_half_pixel":
            return centres if axis.new > 1 else at
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / axis.scale
        case "asymmetric":
            return at / axis.scale
        case "align_corners":
            return at * last / max(1, axis.new - 1)
        case "tf_crop_and_resize":
            start, end = axis.region
            if axis.new == 1:
                return at + (start + end) * last / 2
            return start * last + at * (end - start) * last / (axis.new - 1)
    raise UnsupportedError(f"with {_TRANSFORM} {transform}")


def _taps(call: Call, axis: ResizedAxis, sources: Array) -> tuple[Array, Array]:
    """The pixels that each output weighs, and their weights."""
    cubic = call.text("mode", "") == "cubic"
    squeeze = min(1, axis.scale) if call.attrs.get("antialias") else 1
    reach = math.ceil((2 if cubic else 1) / squeeze)
    pixels = np.floor(sources).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    far = abs(pixels - sources[:, None]) * squeeze
    if cubic:
        a = call.attrs.get("cubic_coeff_a", -0.75)
        inner, outer = ((a + 2) * far - a - 3) * far**2 + 1, a * (far - 1) * (far - 2) ** 2
        weights = np.select([far <= 1, far < 2], [inner, outer])
    else:
        weights = np.maximum(0, 1 - far)
    if call.attrs.get("exclude_outside"):
        weights *= (pixels >= 0) & (pixels < axis.old)
    total = weights.sum(axis=1, keepdims=True)
    return pixels.clip(0, axis.old - 1), weights / np.where(total == 0, 1, total)


def transform_of(call: Call) -> str:
    return call.text(_TRANSFORM, "half_pixel" if call.opset >= 11 else "asymmetric")


def rounding_of(call: Call, axis: ResizedAxis) -> str:
    legacy = "ceil" if axis.scale < 1 else "floor"
    return call.text("nearest_mode", "round_prefer_floor" if call.opset > 10 else legacy)


def tables_of(call: Call, axis: ResizedAxis) -> list[Any]:
    """The pixels that each output reads and, unless that is only the nearest, their weights."""
    sources = _sources(transform_of(call), axis)
    if call.text("mode", "nearest") == "nearest":
        pixels = _ROUNDINGS[rounding_of(call, axis)](sources)
        return [constant(pixels.clip(0, axis.old - 1), "int64")]
    pixels, weights = _taps(call, axis, sources)
    return [constant(pixels), call.like(weights)]


def _resample(x: Any, pixels: Any, weights: Any, axis: int, *, clips: bool) -> Any:
    def pixel(output: Any, tap: int) -> Any:
        given = pixels[output, tap]
        return te.max(te.min(given, x.shape[axis] - 1), 0) if clips else given

    def element(*at: Any) -> Any:
        terms = (
            x(*at[:axis], pixel(at[axis], tap), *at[axis + 1 :]) * weights[at[axis], tap]
            for tap in range(int(pixels.shape[1]))
        )
        return functools.reduce(operator.add, terms)

    shape = [pixels.shape[0] if index == axis else size for index, size in enumerate(x.shape)]
    return te.compute(shape, element, "resample")


def looked_up(call: Call, x: Any, axis: ResizedAxis, pixels: Any, weights: Any = None) -> Any:
    """`x`, resized along one axis. Where its size is live, the pixels may lie outside it."""
    if weights is None:
        return call.builder.emit(relax.op.take(x, pixels, axis.index, "clip"))
    if "float" not in dtype_of(x):
        raise UnsupportedError("that interpolates integers")
    resample = functools.partial(_resample, clips=is_live(axis.old, axis.new))
    marks = {"primfunc_name_hint": "resize", "primfunc_attrs": {RESIZED_AXIS: axis.index}}
    return call.builder.emit_te(resample, x, pixels, weights, axis.index, **marks)


def _resize(call: Call) -> Any:
    x, transform, outside = call[0], transform_of(call), np.zeros((), bool)
    # Shrinking first leaves less work. Of equal axes the last goes first, as it has to gather.
    for axis in sorted(_axes(call), key=lambda axis: (axis.scale, -axis.index)):
        x = looked_up(call, x, axis, *tables_of(call, axis))
        if transform == "tf_crop_and_resize":
            sources = _sources(transform, axis)
            beyond = (sources < 0) | (sources > axis.old - 1)
            outside = outside | beyond.reshape(-1, *(1 for _ in call.shape()[axis.index + 1 :]))
    if outside.any():
        value = call.like(call.attrs.get("extrapolation_value", 0))
        return relax.op.where(constant(outside), value, x)
    return x


CONVERTERS: dict[str, Converter] = {"Resize": _resize, "Upsample": _resize}

"""Spells out padding as numbers. TVM would pad in a pass of its own, and not always rightly."""

from collections.abc import Sequence
from typing import Any

from trimfleet.compiler.graph.converters.base import Call, Converter, UnsupportedError
from trimfleet.compiler.graph.converters.sizes import is_fixed


def _geometry(call: Call, *, transposed: bool = False) -> list[tuple[int, int, int]]:
    """For each spatial axis: the input's extent, the stride and the window's reach."""
    # With a stride of 1, or if it is transposed, every extent gets the same padding.
    is_steady = transposed or set(call.attrs.get("strides", [1])) == {1}
    if not (
        (is_steady and "output_shape" not in call.attrs) or all(map(is_fixed, call.dims()[2:]))
    ):
        raise UnsupportedError(f"with auto_pad, on a size that {call.sizes.varying}")
    extents = [int(n) if is_fixed(n) else 1 for n in call.dims()[2:]]
    sizes = call.attrs.get("kernel_shape") or call.shape(1)[2:]
    strides, dilations = (call.attrs.get(n, [1] * len(sizes)) for n in ("strides", "dilations"))
    reaches = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]
    return list(zip(extents, strides, reaches, strict=True))


def _share(call: Call, totals: Sequence[int]) -> None:
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    upper = call.attrs.pop("auto_pad", None) == b"SAME_UPPER"
    call.attrs["pads"] = less + more if upper else more + less


def _window(call: Call) -> Any:
    if call.text("auto_pad", "").startswith("SAME"):
        _share(call, [max(0, (-(-n // s) - 1) * s + reach - n) for n, s, reach in _geometry(call)])


def _average_pool(call: Call) -> Any:
    dilated = max(call.attrs.get("dilations", [1])) > 1
    if dilated and call.attrs.get("ceil_mode") and call.attrs.get("count_include_pad"):
        # ONNX and ONNX Runtime disagree on whether what overhangs the padding counts.
        raise UnsupportedError("with all of dilations, ceil_mode and count_include_pad")
    _window(call)


def _transposed(call: Call) -> Any:
    wanted = call.attrs.get("output_shape")
    if wanted is None and not call.text("auto_pad", "").startswith("SAME"):
        return
    geometry = _geometry(call, transposed=True)
    extras = call.attrs.get("output_padding", [0] * len(geometry))
    wanted = wanted[-len(geometry) :] if wanted else [n * stride for n, stride, _ in geometry]
    totals = [
        stride * (n - 1) + reach + extra - size
        for (n, stride, reach), extra, size in zip(geometry, extras, wanted, strict=True)
    ]
    _share(call, [max(0, total) for total in totals])
    if "output_shape" in call.attrs:
        call.attrs["output_padding"] = [e - min(0, t) for e, t in zip(extras, totals, strict=True)]


def _max_unpool(call: Call) -> Any:
    if call[2] is not None:
        raise UnsupportedError("with output_shape")


def _roi_align(call: Call) -> Any:
    if call.text("mode", "") == "max":  # TVM's interpolates first, and ONNX does not.
        raise UnsupportedError("in max mode")


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("Conv", "LpPool", "MaxPool"), _window),
    "AveragePool": _average_pool,
    "ConvTranspose": _transposed,
    "MaxUnpool": _max_unpool,
    "RoiAlign": _roi_align,
}

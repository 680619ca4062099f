"""Normalisations. ONNX's definitions, and TVM, take a variance as a difference of large squares."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax

from trimfleet.compiler.graph.converters.base import Call, Converter, UnsupportedError
from trimfleet.compiler.graph.dimensions import shape_in
from trimfleet.compiler.graph.reader import dtype_of, static_shape

op = relax.op


def _has_kernel(x: Any) -> bool:
    return dtype_of(x) == "float32" and shape_in(x.ty) is not None


def _statistics(call: Call, x: Any, axes: Sequence[int], epsilon: float) -> tuple[Any, Any, Any]:
    """The mean, the input less that, and the inverse of the standard deviation."""
    emit = call.builder.emit
    mean = emit(op.mean(x, list(axes), keepdims=True))
    centred = emit(x - mean)
    variance = op.mean(centred * centred, list(axes), keepdims=True)
    return mean, centred, emit(op.rsqrt(variance + call.like(epsilon)))


def _standardised(call: Call, x: Any, axes: Sequence[int], epsilon: float) -> Any:
    """With zero mean and unit variance."""
    if not _has_kernel(x):
        _, centred, inverse = _statistics(call, x, axes, epsilon)
        return centred * inverse
    shape = [x.ty.shape[axis] for axis in axes]
    neutral = op.ones(shape, "float32"), op.zeros(shape, "float32")
    return op.nn.layer_norm(x, *neutral, list(axes), epsilon, center=False, scale=False)


def _epsilon(call: Call) -> float:
    return float(call.attrs.get("epsilon", 1e-5))


def _by_channel(call: Call, x: Any, rank: int) -> Any:
    """Scaled and shifted along axis 1."""
    scale, shift = (op.reshape(each, (-1, *[1] * (rank - 2))) for each in call.inputs[1:])
    return x * scale + shift


def _instance_normalization(call: Call) -> Any:
    """torch exports group norms this way too."""
    rank = len(call.dims())
    return _by_channel(call, _standardised(call, call[0], range(2, rank), _epsilon(call)), rank)


def _group_normalization(call: Call) -> Any:
    shape, groups = call.dims(), call.attrs["num_groups"]
    split = [shape[0], groups, *call.sizes.named([shape[1] // groups]), *shape[2:]]
    grouped = call.builder.emit(op.reshape(call[0], split))
    standard = _standardised(call, grouped, range(2, len(split)), _epsilon(call))
    if call.opset < 21:  # Its scale has a value for each group.
        return op.reshape(_by_channel(call, standard, len(split)), shape)
    return _by_channel(call, op.reshape(standard, shape), len(shape))


def _mean_variance_normalization(call: Call) -> Any:
    """ONNX adds its epsilon to the standard deviation. The usual 1e-9 only guards against 0 / 0."""
    axes = sorted(axis % len(call.dims()) for axis in call.attrs.get("axes", (0, 2, 3)))
    if "epsilon" not in call.attrs:
        return _standardised(call, call[0], axes, 1e-18)
    _, centred, inverse = _statistics(call, call[0], axes, 0)
    return centred / (call.like(1) / inverse + call.like(_epsilon(call)))


def _layer_normalization(call: Call) -> Any:
    """TVM's gives no statistics, and takes the axes from the scale's rank."""
    rank = len(call.dims())
    axes = range(call.attrs.get("axis", -1) % rank, rank)
    given = [static_shape(x.ty) for x in call.inputs[1:] if x is not None]
    if (
        _has_kernel(call[0])
        and call.outputs == 1
        and set(given) == {(shape_in(call[0].ty) or ())[axes[0] :]}
    ):
        return None
    scaled = _standardised(call, call[0], axes, _epsilon(call)) * call[1]
    mean, _, inverse = _statistics(call, call[0], axes, _epsilon(call))
    statistics = (op.astype(each, "float32") for each in (mean, inverse))
    return [scaled if call[2] is None else scaled + call[2], *statistics]


def _lp_normalization(call: Call) -> Any:
    x, axis = call[0], call.attrs.get("axis", -1)
    if call.attrs.get("p", 2) == 1:
        norm = op.sum(op.abs(x), axis, keepdims=True)
    else:
        norm = op.sqrt(op.sum(x * x, axis, keepdims=True))
    return x / op.maximum(norm, call.like(np.finfo(dtype_of(x)).tiny))


def _log_softmax(call: Call) -> Any:
    """Keeps the logarithm of a near-certain class, which the sum 1 + tiny would round to zero."""
    if call.opset < 13:
        return None
    emit, axis, one = call.builder.emit, call.attrs.get("axis", -1), call.like(1)
    shifted = emit(call[0] - op.max(call[0], axis, keepdims=True))
    powers = emit(op.exp(shifted))
    total = emit(op.sum(powers, axis, keepdims=True))
    # Where one class dominates, this sums all the others. Elsewhere the clip makes it harmless.
    others = op.sum(op.minimum(powers, one - powers), axis, keepdims=True)
    most = 8 * float(np.finfo(dtype_of(call[0])).eps)
    lost = op.minimum(op.maximum(others - (total - one), call.like(-most)), call.like(most))
    return shifted - (op.log(total) + lost)


def _lrn(call: Call) -> Any:
    if call.attrs["size"] % 2 == 0:
        raise UnsupportedError("with an even size")


CONVERTERS: dict[str, Converter] = {
    "GroupNormalization": _group_normalization,
    "InstanceNormalization": _instance_normalization,
    "LRN": _lrn,
    "LayerNormalization": _layer_normalization,
    "LogSoftmax": _log_softmax,
    "LpNormalization": _lp_normalization,
    "MeanVarianceNormalization": _mean_variance_normalization,
}

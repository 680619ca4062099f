"""The fused operators that ONNX Runtime's optimisers write, in terms of those they replaced."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from trimfleet.compiler.graph.converters import (
    arithmetic,
    data_dependent,
    indexing,
    normalising,
    windows,
)
from trimfleet.compiler.graph.converters.base import (
    Call,
    Converter,
    UnsupportedError,
    cast,
    constant,
)
from trimfleet.compiler.graph.reader import dtype_of

op = relax.op
# The domain has twins of these standard operators, which mean what those do at `_OPSET`.
_TWINS = (
    *("DequantizeLinear", "GatherND", "GridSample", "MatMulInteger16", "Pad", "QuantizeLinear"),
    *("Range", "Trilu"),
)
_OPSET = 17
_EPSILON = 1e-12
# The activations that a product may carry, with their parameters in FusedConv's order.
_ACTIVATIONS = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _standard(name: str, call: Call) -> Any:
    """Converts the call as the standard operator of that name."""
    inputs = [call.builder.emit(x) if isinstance(x, relax.Call) else x for x in call.inputs]
    call = replace(call, inputs=inputs, attrs=dict(call.attrs), opset=_OPSET)
    for module in (data_dependent, arithmetic, indexing, normalising, windows):
        if name in module.CONVERTERS and (result := module.CONVERTERS[name](call)) is not None:
            return result
    convert = onnx_frontend._get_convert_map()[name].get_converter(_OPSET)
    return convert(call.builder, onnx_frontend.onnx_input(call.inputs), call.attrs, [{}, {}])


def _sum(call: Call, first: Any, *others: Any) -> Any:
    """Of those that are present."""
    for other in others:
        if other is not None:
            first = call.builder.emit(op.add(first, other))
    return first


def _layer_norm(call: Call, *inputs: Any) -> Any:
    """The result, the mean and the inverse of the standard deviation."""
    attrs = {"axis": -1, "epsilon": call.attrs.get("epsilon", _EPSILON)}
    inner = replace(call, inputs=list(inputs), attrs=attrs, outputs=3)
    return _standard("LayerNormalization", inner)


def _rms_norm(call: Call, x: Any, scale: Any, axis: int, epsilon: float) -> list[Any]:
    """The result, and the inverse of the root mean square."""
    rank = len(call.dims())
    square = op.mean(op.multiply(x, x), list(range(axis % rank, rank)), keepdims=True)
    inverse = call.builder.emit(op.rsqrt(op.add(square, call.like(epsilon))))
    normal = call.builder.emit(op.multiply(x, inverse))
    return [op.multiply(cast(normal, dtype_of(scale)), scale), cast(inverse, "float32")]


def _simplified_layer_normalization(call: Call) -> Any:
    axis, epsilon = call.attrs.get("axis", -1), call.attrs.get("epsilon", 1e-5)
    return _rms_norm(call, call[0], call[1], axis, epsilon)


def _skip_layer_normalization(call: Call) -> Any:
    total = _sum(call, call[0], call[1], call[4])
    return [*_layer_norm(call, total, call[2], call[3]), total]


def _skip_simplified_layer_normalization(call: Call) -> Any:
    """It takes no mean, and gives zeros in that place."""
    total = _sum(call, call[0], call[1], call[3])
    result, inverse = _rms_norm(call, total, call[2], -1, call.attrs.get("epsilon", _EPSILON))
    return [result, op.broadcast_to(constant(0, "float32"), inverse.ty.shape), inverse, total]


def _mask_index(call: Call) -> Any:
    """The number of ones in each row, wherever they are. Only sums of floats have a kernel."""
    if call[7] is None:
        return constant(np.zeros(call.shape()[0]), "int32")
    ones = op.astype(op.equal(call[7], call.like(1, 7)), "float32")
    return op.astype(op.sum(ones, 1), "int32")


def _embed_layer_normalization(call: Call) -> Any:
    def rows(table: int, ids: int) -> Any:
        return None if call[ids] is None else op.take(call[table], call[ids], 0, mode="clip")

    positions = rows(3, 8)
    if positions is None:
        positions = op.strided_slice(call[3], [0], [0], [call.shape()[1]])
    total = _sum(call, rows(2, 0), positions, rows(4, 1))
    return [_layer_norm(call, total, call[5], call[6])[0], _mask_index(call), total]


def _transposed(call: Call, index: int, letter: str) -> Any:
    """`transBatch` moves the first axis behind the batch's, and `trans` then swaps the last two."""
    order = list(range(len(call.dims(index))))
    if call.attrs.get(f"transBatch{letter}"):
        order.insert(-1, order.pop(0))
    if call.attrs.get(f"trans{letter}"):
        order[-2:] = reversed(order[-2:])
    return call[index] if order == sorted(order) else op.permute_dims(call[index], order)


def _fused_matmul(call: Call) -> Any:
    product = op.matmul(_transposed(call, 0, "A"), _transposed(call, 1, "B"))
    alpha = call.attrs.get("alpha", 1)
    return product if alpha == 1 else op.multiply(product, call.like(alpha))


def _activated(call: Call, x: Any) -> Any:
    """FusedConv lists its activation's parameters, and FusedGemm has an attribute for each."""
    if not (name := call.text("activation", "")):
        return x
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"with the activation {name}")
    names = _ACTIVATIONS[name]
    values = call.attrs.get("activation_params") or [call.attrs[f"activation_{n}"] for n in names]
    return _standard(name, replace(call, inputs=[x], attrs=dict(zip(names, values, strict=False))))


def _fused_conv(call: Call) -> Any:
    conv = _standard("Conv", replace(call, inputs=call.inputs[:3]))
    return _activated(call, _sum(call, conv, call[3]))


def _quick_gelu(call: Call) -> Any:
    alpha = call.attrs.get("alpha", 1.702)
    return call[0] * op.sigmoid(call[0] if alpha == 1 else call[0] * call.like(alpha))


_IN_THE_DOMAIN: dict[str, Converter] = {
    **{name: functools.partial(_standard, name) for name in _TWINS},
    "BiasGelu": lambda call: op.nn.gelu(_sum(call, *call.inputs)),
    "EmbedLayerNormalization": _embed_layer_normalization,
    "FastGelu": lambda call: op.nn.gelu_tanh(_sum(call, *call.inputs)),
    "FusedConv": _fused_conv,
    "FusedGemm": lambda call: _activated(call, _standard("Gemm", call)),
    "FusedMatMul": _fused_matmul,
    "Gelu": lambda call: op.nn.gelu(call[0]),
    "QuickGelu": _quick_gelu,
    "SkipLayerNormalization": _skip_layer_normalization,
    "SkipSimplifiedLayerNormalization": _skip_simplified_layer_normalization,
}
CONVERTERS: dict[str, Converter] = {
    **{f"com.microsoft.{name}": convert for name, convert in _IN_THE_DOMAIN.items()},
    "SimplifiedLayerNormalization": _simplified_layer_normalization,
}

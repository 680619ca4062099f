"""ONNX Runtime's attention operators, as two products around a softmax.

They mean what its CPU provider computes. A masked key keeps its score, plus `mask_filter_value`,
so a row whose keys are all masked still attends to them.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax

from trimfleet.compiler.graph.converters.base import (
    Call,
    Converter,
    UnsupportedError,
    constant,
    is_constant,
)
from trimfleet.compiler.graph.reader import identity, static_shape

op = relax.op
_LOWEST = np.finfo(np.float32).min


def _part(x: Any, axis: int, start: int, end: int) -> Any:
    return op.strided_slice(x, [axis], [start], [end])


def _parts(x: Any, axis: int, sizes: Sequence[int]) -> list[Any]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_part(x, axis, start, end) for start, end in bounds]


def _by_head(call: Call, x: Any) -> Any:
    """From (batch, place, hidden) to (batch, head, place, channel)."""
    x, heads = call.builder.emit(x), call.attrs["num_heads"]
    batch, length, hidden = map(int, x.ty.shape.values)
    split = op.reshape(x, (batch, length, heads, hidden // heads))
    return call.builder.emit(op.permute_dims(split, (0, 2, 1, 3)))


def _kept(mask: Any, batch: int, keys: int) -> Any:
    """Whether the mask keeps a key, in a shape that broadcasts to the scores'."""
    shape = static_shape(mask.ty) or ()
    if len(shape) in (2, 3) and (shape[0], shape[-1]) == (batch, keys):
        return op.greater(op.reshape(mask, (batch, 1, -1, keys)), constant(0, "int32"))
    # Each form begins with the ends. The longest then has running totals, which the CPU ignores.
    if shape not in ((batch,), (2 * batch,), (3 * batch + 2,)):
        raise UnsupportedError(f"with a mask of shape {list(shape)}")
    places, bounds = constant(np.arange(keys), "int32"), op.reshape(mask, (-1, 1, 1, 1))
    kept = op.less(places, _part(bounds, 0, 0, batch))
    if shape == (2 * batch,):
        return op.logical_and(kept, op.greater_equal(places, _part(bounds, 0, batch, 2 * batch)))
    return kept


def _offsets(call: Call, mask: Any, batch: int, queries: int, keys: int) -> Any:
    """What masking adds to the scores; None if nothing is masked."""
    masked = call.attrs.get("mask_filter_value", -10000.0)
    causal = call.attrs.get("unidirectional") == 1 and queries > 1
    if mask is None and not causal:
        return None
    emitted = call.shared  # Later layers take the first one's.
    key = (None if mask is None else identity(mask), masked, causal, queries, keys)
    if key in emitted:
        return emitted[key][0]
    offsets = None
    if mask is not None:
        offsets = op.where(_kept(mask, batch, keys), call.like(0), call.like(masked))
    if causal:
        later = np.triu(np.ones((queries, keys), bool), 1)
        later[-1] = False  # The last query sees every key, even where keys outnumber queries.
        if offsets is None:
            offsets = call.like(np.where(later, _LOWEST, 0))
        else:
            offsets = op.where(constant(later), call.like(_LOWEST), offsets)
    # Holding the mask keeps its address from being used again.
    emitted[key] = offsets if is_constant(offsets) else call.builder.emit(offsets), mask
    return emitted[key][0]


def _attended(call: Call, query: Any, key: Any, value: Any, *, mask: Any, bias: Any) -> Any:
    """For operands that are split by head."""
    batch, _, queries, channels = map(int, query.ty.shape.values)
    scale = call.like(call.attrs.get("scale") or channels**-0.5)
    scores = op.multiply(op.matmul(query, op.permute_dims(key, (0, 1, 3, 2))), scale)
    # In ONNX Runtime's order, since the rounding shows in a row that is masked throughout.
    for term in (bias, _offsets(call, mask, batch, queries, int(key.ty.shape[2]))):
        if term is not None:
            scores = op.add(scores, term)
    mixed = op.matmul(op.nn.softmax(scores, -1), value)
    by_place = call.builder.emit(op.permute_dims(mixed, (0, 2, 1, 3)))
    return op.reshape(by_place, (batch, queries, -1))


def _require_supported(call: Call, past: Sequence[int]) -> None:
    if any(call[index] is not None for index in past):
        raise UnsupportedError("with past state")
    if call.outputs > 1:
        raise UnsupportedError("with more than its first output")
    if call.attrs.get("do_rotary"):
        raise UnsupportedError("with rotary embeddings")
    for index, given in enumerate(call.inputs):
        if given is not None:
            call.shape(index)  # It refuses a size that depends on the data.


def _attention(call: Call) -> Any:
    _require_supported(call, past=(4, 6))
    packed, mask = op.matmul(call[0], call[1]), call[3]
    packed = call.builder.emit(packed if call[2] is None else op.add(packed, call[2]))
    sizes = call.attrs.get("qkv_hidden_sizes", [call.shape(1)[1] // 3] * 3)
    if mask is not None and call.shape(3)[1:] == (1,):  # One value for all keys masks none.
        mask = None
    operands = (_by_head(call, x) for x in _parts(packed, 2, sizes))
    return _attended(call, *operands, mask=mask, bias=call[5])


def _multi_head_attention(call: Call) -> Any:
    _require_supported(call, past=range(6, len(call.inputs)))
    if call[1] is None or call[2] is None:
        raise UnsupportedError("with packed inputs")
    # Keys and values with four axes are split by head already, and take no bias.
    count = 1 if len(call.shape(1)) == 4 else 3
    operands = call.inputs[:count]
    if call[3] is not None:
        biases = _parts(call[3], 0, [call.shape(index)[2] for index in range(count)])
        operands = list(map(op.add, operands, biases))
    split = (_by_head(call, x) for x in operands)
    return _attended(call, *split, *call.inputs[count:3], mask=call[4], bias=call[5])


CONVERTERS: dict[str, Converter] = {
    "com.microsoft.Attention": _attention,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
}

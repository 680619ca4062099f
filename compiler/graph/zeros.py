"""Finds the convolutions whose exact zeros, or exact ties, the rest of the model depends on.

Over a region of zeros a direct kernel gives zeros, and Winograd's method gives rounding noise. A
comparison, a division or a normalisation after it would turn that noise into whole values.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from enum import Flag, auto

import numpy as np

from trimfleet.compiler import workload as w
from trimfleet.compiler.graph.nodes import Node, Pointwise, Value, nodes_in
from trimfleet.compiler.graph.reader import operator_of
from trimfleet.compiler.pointwise import CASTS, COMPARISONS


class _Need(Flag):
    """What a value must keep exact, for the sake of those that use it."""

    NOTHING = 0
    ZEROS = auto()
    TIES = auto()


# A smaller constant is an epsilon, which noise is not lost beside.
_LEAST_OFFSET = 1e-2
_STEEP_AT_ZERO = {
    *COMPARISONS,
    *CASTS,
    *("sqrt", "rsqrt", "log", "power", "sign", "floor", "ceil", "astype", "nonzero", "unique"),
    *("argmax", "argmin", "topk", "argsort", "divide", "fmod", "layer_norm"),
}
_LEAVING_ZERO = {"exp", "sigmoid"}
_Image = tuple[int, int]
"""The channels and the pixels of the last window that a value came through."""


def _name(node: Node) -> str:
    if isinstance(node.op, w.Generic):
        return node.op.name
    return "layer_norm" if isinstance(node.op, w.Normalize) else operator_of(node)


def _images(nodes: Sequence[Node]) -> dict[Node, _Image]:
    images: dict[Node, _Image] = {}
    for node in nodes:
        if isinstance(node.op, w.Conv | w.Pool) and node.shape is not None:
            images[node] = node.shape[1], math.prod(node.shape[2:])
        elif known := [images[x] for x in nodes_in(tuple(node.inputs)) if x in images]:
            images[node] = known[0]
    return images


def _mixes_all_pixels(node: Node, images: dict[Node, _Image]) -> bool:
    """Noise arises only beside real values, and a sum over the whole image takes those in too."""
    x = node.inputs[0] if node.inputs else None
    if not isinstance(x, Node) or x not in images or x.shape is None:
        return False
    channels, pixels = images[x]
    if isinstance(node.op, w.Pool):
        return images[node][1] == 1
    if isinstance(node.op, w.Matmul):
        count = x.shape[-1]
    elif isinstance(node.op, w.Normalize) or getattr(node.op, "op", "") in ("sum", "mean"):
        count = math.prod(x.shape[axis] for axis in getattr(node.op, "axes", ()))
    else:
        return False
    return bool(pixels) and count % pixels == 0 and count != channels


def _is_offset(value: Value) -> bool:
    """Whether this is a constant, such as a bias, that moves every zero to a real value."""
    if not isinstance(value, np.ndarray):
        return False
    return bool(value.all() and abs(value).max() >= _LEAST_OFFSET)


def _passed_on(node: Node, need: _Need) -> _Need:
    """What the inputs must keep, for the result to keep what is needed of it."""
    moved = _name(node) in ("add", "subtract") and any(map(_is_offset, node.inputs))
    if moved or _name(node) in _LEAVING_ZERO or isinstance(node.op, w.Softmax):
        return need & ~_Need.ZEROS
    return need


def needing_direct_kernels(nodes: Sequence[Node]) -> set[Node]:
    """`nodes` come each after its inputs."""
    needs: dict[Node, _Need] = defaultdict(lambda: _Need.NOTHING)
    images = _images(nodes)
    for node in reversed(nodes):
        if _mixes_all_pixels(node, images):
            continue
        name, variable = _name(node), nodes_in(tuple(node.inputs))
        for x in variable:
            needs[x] |= _passed_on(node, needs[node])
        if name in COMPARISONS and len(variable) == 2:
            for x in variable:
                needs[x] |= _Need.TIES
        elif name in _STEEP_AT_ZERO:
            is_quotient = isinstance(node.op, Pointwise) and name == "divide"
            for x in nodes_in(node.inputs[1]) if is_quotient else variable:
                needs[x] |= _Need.ZEROS
    return {node for node in nodes if isinstance(node.op, w.Conv) and needs[node]}

"""The bundle's networks as lists of nodes, which ONNX and torch are both made from.

Their weights come from a seed, so they need not travel. Batch norms are already folded into the
convolutions, and attention's three projections are one product.
"""

import math
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Op = Literal[
    "conv", "linear", "norm", "attention", "max_pool", "mean", "add", "relu", "gelu", "softmax"
]
EPSILON = 1e-12


class Node(Struct, frozen=True):
    """One operator. Value 0 is the network's input, and value n is the result of its nth node.

    `weights` is a shape: (out, in / groups, size, size), (in, out) or (width,). A node that has
    weights also has a bias. Attention reads queries, keys and values side by side, in `groups`
    heads.
    """

    op: Op
    inputs: tuple[int, ...]
    weights: tuple[int, ...] = ()
    stride: int = 1
    groups: int = 1


class Network(Struct):
    """A model with one float32 input of this `shape`. Its output is its last node's."""

    name: str
    shape: tuple[int, ...]
    nodes: list[Node] = []

    def add(
        self, op: Op, *inputs: int, weights: tuple[int, ...] = (), stride: int = 1, groups: int = 1
    ) -> int:
        """By default the node reads the newest value. Returns the node's own."""
        self.nodes.append(Node(op, inputs or (len(self.nodes),), weights, stride, groups))
        return len(self.nodes)

    def input(self) -> Floats:
        return np.random.default_rng(0).standard_normal(self.shape, np.float32)

    def parameters(self, value: int) -> tuple[Floats, ...]:
        """The weights and the bias of this value's node. They keep activations near one."""
        node, random = self.nodes[value - 1], np.random.default_rng(value)
        if not node.weights:
            return ()
        weights = random.standard_normal(node.weights, np.float32)
        outputs = node.weights[-1 if node.op == "linear" else 0]
        bias = random.standard_normal(outputs, np.float32)
        bias /= 10
        if node.op == "norm":
            weights /= 10
            weights += 1
        else:
            weights /= math.sqrt(weights.size / outputs)
        return weights, bias


def resnet(name: str, side: int, widths: tuple[int, ...], blocks: int, classes: int) -> Network:
    net, before = Network(name, (1, 3, side, side)), widths[0]
    net.add("conv", weights=(before, 3, 7, 7), stride=2)
    net.add("relu")
    x = net.add("max_pool")
    for width in widths:
        for _ in range(blocks):
            stride = 1 if width == before else 2
            net.add("conv", x, weights=(width, before, 3, 3), stride=stride)
            net.add("relu")
            y = net.add("conv", weights=(width, width, 3, 3))
            if stride > 1:
                x = net.add("conv", x, weights=(width, before, 1, 1), stride=stride)
            net.add("add", y, x)
            x, before = net.add("relu"), width
    net.add("mean")
    net.add("linear", weights=(before, classes))
    return net


def encoder_layer(name: str, tokens: int, width: int, heads: int, inner: int) -> Network:
    net = Network(name, (1, tokens, width))
    net.add("linear", weights=(width, 3 * width))
    net.add("attention", groups=heads)
    net.add("add", net.add("linear", weights=(width, width)), 0)
    x = net.add("norm", weights=(width,))
    net.add("linear", weights=(width, inner))
    net.add("gelu")
    net.add("add", net.add("linear", weights=(inner, width)), x)
    net.add("norm", weights=(width,))
    return net


def separable(name: str, side: int, stem: int, width: int, classes: int) -> Network:
    """It has the kernels that the other two lack: depthwise, elementwise and softmax."""
    net = Network(name, (1, 3, side, side))
    x = net.add("conv", weights=(stem, 3, 3, 3), stride=2)
    net.add("add", net.add("max_pool", x), net.add("max_pool", net.add("gelu", x)))
    net.add("conv", weights=(width, stem, 3, 3))
    net.add("relu")
    net.add("conv", weights=(width, 1, 3, 3), groups=width)
    net.add("relu")
    net.add("mean")
    net.add("linear", weights=(width, classes))
    net.add("softmax")
    return net


def deep_sums(name: str, side: int, depth: int, outputs: int) -> Network:
    """Its second convolution has long sums and few outputs, which is what split-K is for."""
    net = Network(name, (1, 3, side, side))
    net.add("conv", weights=(depth, 3, 1, 1))
    net.add("conv", weights=(outputs, depth, 3, 3))
    net.add("mean")
    return net


TUNED = (
    resnet("ResNet-18", 224, (64, 128, 256, 512), 2, 1000),
    encoder_layer("BERT-base layer", 128, 768, 12, 3072),
    separable("separable block", 224, 32, 128, 1000),
)
"""The most telling comes first."""
TUNED_SMALL = (
    resnet("small ResNet", 16, (8, 16), 1, 10),
    encoder_layer("small BERT", 16, 32, 2, 64),
)
CHECKED = (
    separable("ragged convolutions", 49, 64, 136, 37),
    encoder_layer("ragged encoder", 141, 128, 2, 520),
    deep_sums("ragged deep sums", 7, 456, 40),
)
"""Their kernels are only checked. They are small enough for a sanitizer, yet fill the largest
tiles, and leave a part of a tile at their edges.
"""

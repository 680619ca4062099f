"""The blocks of real networks, each drawn at random around one operator.

A block's function writes its graph, and returns its result. Shares follow roughly what takes the
time in real networks.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.generated_layers import Layers
from benchmarks.generated_sizes import (
    FEW_ROWS,
    channels,
    image_near,
    length_near,
    log_uniform,
    unreserved_channels,
)

_FLOPS = 1e6, 1.5e9
_ELEMENTS = 1e4, 2e6
"""The size of a tensor whose operator is bound by memory."""
_MOST_WEIGHTS = 4_000_000 - 1
_MOST_ELEMENTS = 4_000_000
_PIXELS = 16, 200 * 200
_MOST_ROWS = 4000
_CONV_ACTIVATIONS = {"none": 3, "Relu": 6, "Clip": 2, "SiLU": 2, "HardSwish": 1.5, "Gelu": 1}
_MATMUL_ACTIVATIONS = {"none": 6, "Gelu": 2.5, "Relu": 1.5, "SiLU": 1}
_BATCHES = {1: 17, 2: 1, 4: 1, 8: 1}
_RESIDUAL_SHARE = 0.25


@dataclass(frozen=True)
class _Filter:
    """A convolution's weights, and how they slide."""

    inputs: int
    outputs: int
    size: int
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    rank: int = 2
    padded: bool = True

    @property
    def shape(self) -> list[int]:
        return [self.outputs, self.inputs // self.groups, *[self.size] * self.rank]


def _works(layers: Layers) -> Iterator[float]:
    """One amount of work for many tries, so that sizes that are refused hardly bias it."""
    while True:
        yield from [log_uniform(layers.chance, *_FLOPS)] * 30


def _convolution(layers: Layers, how: _Filter, pixels: float, *, first: bool = False) -> str:
    """With about so many output pixels in all."""
    chance, graph = layers.chance, layers.graph
    count = layers.pick(_BATCHES) if pixels > 8 * _PIXELS[0] else 1
    pixels = pixels / count * how.stride**how.rank
    sizes = image_near(chance, pixels) if how.rank == 2 else [length_near(pixels)]
    batch, sides = layers.image_sizes(count, sizes)
    x = (layers.first_image if first else layers.image)(batch, how.inputs, sides)
    bias = [graph.weights([how.outputs])] if chance.random() < 0.9 else []
    padding = how.size // 2 * how.dilation if how.padded else 0
    y = layers.product(
        "Conv",
        x,
        how.shape,
        *bias,
        group=how.groups,
        strides=[how.stride] * how.rank,
        dilations=[how.dilation] * how.rank,
        pads=[padding] * 2 * how.rank,
    )
    activations = _CONV_ACTIVATIONS
    if how.stride == how.groups == 1 and not first and chance.random() < _RESIDUAL_SHARE:
        y = layers.added(y, layers.image(batch, how.outputs, sides), rounded=layers.int8)
        activations = {"none": 1, "Relu": 1}
    return layers.stored(layers.activated(y, layers.pick(activations)))


def _sized(layers: Layers, draw: Callable[[], _Filter], *, first: bool = False) -> str:
    """Draws filters until one does the wanted work on an image of a usual size."""
    works = _works(layers)
    while True:
        how = draw()
        weights = math.prod(how.shape)
        pixels = next(works) / (2 * weights)
        elements = pixels * max(how.outputs, how.inputs * how.stride**how.rank)
        is_small = weights <= _MOST_WEIGHTS and elements <= _MOST_ELEMENTS
        if is_small and _PIXELS[0] <= pixels <= _PIXELS[1]:
            return _convolution(layers, how, pixels, first=first)


def _widths(layers: Layers, low: int, high: int, ratio: int) -> tuple[int, int]:
    """Input and output channels, within about this ratio of each other."""
    inputs = channels(layers.chance, low, high)
    if layers.chance.random() < 1 / ratio:
        return inputs, inputs
    return inputs, channels(layers.chance, max(low, inputs // ratio), min(high, inputs * ratio))


def pointwise(layers: Layers) -> str:
    stride = layers.pick({1: 9, 2: 1})
    return _sized(layers, lambda: _Filter(*_widths(layers, 16, 2048, 6), 1, stride))


def spatial(layers: Layers) -> str:
    size, stride, dilation = layers.pick(
        {(3, 1, 1): 12, (3, 2, 1): 4, (3, 1, 2): 1, (5, 1, 1): 1.5, (5, 2, 1): 0.5, (2, 2, 1): 0.7}
    )

    def draw() -> _Filter:
        inputs, outputs = _widths(layers, 16, 640, 3)
        return _Filter(inputs, outputs, size, stride, dilation=dilation, padded=size > 2)

    return _sized(layers, draw)


def grouped(layers: Layers) -> str:
    def draw() -> _Filter:
        groups = layers.chance.choice([2, 3, 4, 6, 8, 12, 16, 24, 32])
        width = groups * layers.chance.choice([4, 8, 8, 16, 16, 24, 32, 48, 64])
        return _Filter(width, width, layers.pick({3: 5, 1: 1}), layers.pick({1: 3, 2: 1}), groups)

    return _sized(layers, draw)


def stem(layers: Layers) -> str:
    """A first layer. One whose stride is its size embeds patches."""
    size, stride = layers.pick(
        {(3, 2): 4, (3, 1): 1, (5, 2): 1, (7, 2): 3, (4, 4): 1.5, (8, 8): 0.5, (16, 16): 1.5}
    )
    inputs, patches = layers.pick({3: 8, 1: 1, 4: 1}), size == stride

    def draw() -> _Filter:
        outputs = channels(layers.chance, *((32, 768) if patches else (16, 96)))
        return _Filter(inputs, outputs, size, stride, padded=not patches)

    return _sized(layers, draw, first=True)


def one_dimensional(layers: Layers) -> str:
    def draw() -> _Filter:
        inputs = unreserved_channels(layers.chance, 32, 768)
        outputs = layers.chance.choice([inputs, channels(layers.chance, 32, 768)])
        size, stride = layers.pick({3: 4, 5: 1, 7: 1}), layers.pick({1: 2, 2: 1})
        return _Filter(inputs, outputs, size, stride, rank=1)

    return _sized(layers, draw, first=layers.chance.random() < 0.25)


def _feature_map(layers: Layers) -> tuple[int, float]:
    """The channels and the pixels of an image that an operator only streams through."""
    while True:
        width = channels(layers.chance, 16, 1536)
        pixels = log_uniform(layers.chance, *_ELEMENTS) / width
        if _PIXELS[0] <= pixels <= _PIXELS[1]:
            return width, pixels


def depthwise(layers: Layers) -> str:
    width, pixels = _feature_map(layers)
    size, stride = layers.pick({(3, 1): 5, (3, 2): 2, (5, 1): 2, (5, 2): 1, (7, 1): 2})
    return _convolution(layers, _Filter(width, width, size, stride, width), pixels / stride)


def _matrix_sizes(layers: Layers) -> tuple[int, int, int]:
    """Rows, depth and columns."""
    chance = layers.chance
    if not layers.live and chance.random() < 0.18:
        few = 1 if chance.random() < 0.6 else chance.randint(2, FEW_ROWS)
        depth = unreserved_channels(chance, 200, 4096)
        return few, depth, min(channels(chance, 200, 4096), _MOST_WEIGHTS // depth // 8 * 8)
    works = _works(layers)
    while True:
        depth, columns = _widths(layers, 16, 4096, 6)
        if layers.live:  # Its smallest version may have few rows.
            depth = unreserved_channels(chance, max(16, depth // 2), depth + 16)
        rows = next(works) / (2 * depth * columns)
        is_small = depth * columns <= _MOST_WEIGHTS and rows * max(depth, columns) <= _MOST_ELEMENTS
        if is_small and FEW_ROWS + 1 <= rows <= _MOST_ROWS:
            return length_near(rows), depth, columns


def linear(layers: Layers) -> str:
    """A matmul with constant weights. In int8 it is more often dynamic than static."""
    chance, graph = layers.chance, layers.graph
    rows, depth, columns = _matrix_sizes(layers)
    leading = [1, layers.length(rows)] if rows > 1 else [1]
    dynamic = layers.int8 and chance.random() < 0.65
    read = graph.input if dynamic else layers.activation
    x = read([*leading, depth])
    if dynamic:
        y = layers.dynamic_product(x, depth, columns)
    else:
        y = layers.product("MatMul", x, [depth, columns])
    if chance.random() < 0.85:
        y = graph.node("Add", y, graph.weights([columns]))
    if chance.random() < _RESIDUAL_SHARE:
        y = layers.added(y, read([*leading, columns]), rounded=layers.int8 and not dynamic)
    else:
        y = layers.activated(y, layers.pick(_MATMUL_ACTIVATIONS))
    return y if dynamic else layers.stored(y)


def _heads(layers: Layers) -> tuple[int, int, int]:
    """How many heads there are, their tokens, and each one's channels."""
    works = _works(layers)
    while True:
        heads = layers.chance.choice([1, 2, 3, 4, 6, 8, 12, 16])
        depth = layers.pick({16: 1, 24: 0.5, 32: 3, 40: 0.5, 48: 1, 64: 6, 80: 1, 96: 1, 128: 2})
        tokens = math.sqrt(next(works) / (4 * heads * depth))
        if FEW_ROWS + 1 <= tokens <= 1200:
            return heads, length_near(tokens), depth


def batched(layers: Layers) -> str:
    """A product of two variable operands: either of those in attention that is not fused."""
    graph = layers.graph
    heads, most, depth = _heads(layers)
    tokens = layers.length(most, 2)
    right = graph.input([1, heads, tokens, depth])
    if layers.chance.random() < 0.5:
        return graph.node("MatMul", graph.input([1, heads, tokens, tokens]), right)
    keys = graph.node("Transpose", right, perm=[0, 1, 3, 2])
    scores = graph.node("MatMul", graph.input([1, heads, tokens, depth]), keys)
    return graph.node("Mul", scores, graph.constant(depth**-0.5))


def attention(layers: Layers) -> str:
    """Its heads are views of one product's result, or of three. A decoder's has one query."""
    chance, graph = layers.chance, layers.graph
    heads, most, depth = _heads(layers)
    tokens = layers.length(most, 2)
    count = 1 if chance.random() < 0.1 else tokens
    if count is tokens and chance.random() < 0.7:
        joined = graph.input([1, tokens, 3 * heads, depth])
        parts = graph.node_with_results(3, "Split", joined, axis=2, num_outputs=3)
    else:
        parts = [graph.input([1, length, heads, depth]) for length in (count, tokens, tokens)]
    orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    queries, keys, values = (
        graph.node("Transpose", part, perm=order) for part, order in zip(parts, orders, strict=True)
    )
    scores = graph.node("Mul", graph.node("MatMul", queries, keys), graph.constant(depth**-0.5))
    if chance.random() < 0.5:
        scores = graph.node("Add", scores, graph.input([1, 1, chance.choice([1, count]), tokens]))
    return graph.node("MatMul", graph.node("Softmax", scores, axis=-1), values)


def _any_image(layers: Layers) -> tuple[str, int]:
    """An image with its channels last, and how many those are."""
    width, pixels = _feature_map(layers)
    batch, sides = layers.image_sizes(1, image_near(layers.chance, pixels))
    return layers.image(batch, width, sides), width


def _any_tokens(layers: Layers) -> tuple[str, int]:
    """A sequence of float32 tokens, and their channels."""
    width, rows = _feature_map(layers)
    if layers.live:  # Its smallest size may have few tokens.
        width = unreserved_channels(layers.chance, max(16, width // 2), width + 16)
    return layers.graph.input([1, layers.length(length_near(rows), 2), width]), width


def pool(layers: Layers) -> str:
    operator = layers.pick({"MaxPool": 2, "AveragePool": 1})
    size, stride, padding = layers.pick({(3, 2, 1): 3, (3, 2, 0): 1, (2, 2, 0): 3, (3, 1, 1): 1})
    window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [padding] * 4}
    return layers.stored(layers.graph.node(operator, _any_image(layers)[0], **window))


def global_pool(layers: Layers) -> str:
    return layers.stored(layers.graph.node("GlobalAveragePool", _any_image(layers)[0]))


def token_reduction(layers: Layers) -> str:
    graph, operator = layers.graph, layers.pick({"ReduceMean": 2, "ReduceSum": 1, "ReduceMax": 1})
    axes = graph.constant([layers.chance.choice([1, 2])], "int64")
    return graph.node(operator, _any_tokens(layers)[0], axes)


def norm(layers: Layers) -> str:
    """A layer norm, or an RMS norm."""
    graph, (x, width) = layers.graph, _any_tokens(layers)
    if layers.chance.random() < 0.7:
        return graph.node("LayerNormalization", x, graph.scales(width), graph.weights([width]))
    squares = graph.node("Pow", x, graph.constant(2))
    mean = graph.node("ReduceMean", squares, graph.constant([-1], "int64"))
    root = graph.node("Sqrt", graph.node("Add", mean, graph.constant(1e-6)))
    return graph.node("Mul", graph.node("Div", x, root), graph.scales(width))


def softmax(layers: Layers) -> str:
    return layers.graph.node("Softmax", _any_tokens(layers)[0], axis=-1)


def elementwise(layers: Layers) -> str:
    """Scales each channel, as a batch norm or a squeeze-and-excitation gate does."""
    graph, (x, width) = layers.graph, _any_image(layers)
    if layers.chance.random() < 0.5:
        y = graph.node("Mul", x, layers.activation([1, width, 1, 1]))
    else:
        y = graph.node("Mul", x, graph.weights([width, 1, 1]))
        y = graph.node("Add", y, graph.weights([width, 1, 1]))
        y = layers.activated(y, layers.pick(_CONV_ACTIVATIONS))
    return graph.node("Transpose", layers.stored(y), perm=[0, 2, 3, 1])


def transposing_copy(layers: Layers) -> str:
    """A model's output is copied into row-major order."""
    if layers.int8 or layers.chance.random() < 0.5:
        return _any_image(layers)[0]
    return layers.graph.node("Transpose", _any_tokens(layers)[0], perm=[0, 2, 1])


def dynamic_quantisation(layers: Layers) -> str:
    x, width = _any_tokens(layers)
    return layers.dynamic_product(x, width, 16)


@dataclass(frozen=True)
class Block:
    """`write` draws a block, whose workloads of this `kind` are the ones wanted.

    `shares` say how often it is drawn in float32, in bfloat16 and in int8.
    """

    write: Callable[[Layers], str]
    kind: str
    shares: tuple[float, float, float]


BLOCKS = (
    Block(pointwise, "conv", (17, 24, 21)),
    Block(spatial, "conv", (18, 24, 18)),
    Block(grouped, "conv", (4, 4, 3)),
    Block(stem, "conv", (5, 5, 5)),
    Block(one_dimensional, "conv", (3, 3, 1)),
    Block(depthwise, "depthwise", (9, 0, 9)),
    Block(linear, "matmul", (20, 40, 30)),
    Block(batched, "matmul", (3, 0, 0)),
    Block(attention, "attention", (7, 0, 0)),
    Block(pool, "pool", (3, 0, 3)),
    Block(global_pool, "reduce", (1.5, 0, 1.5)),
    Block(token_reduction, "reduce", (1, 0, 0)),
    Block(norm, "normalize", (3.5, 0, 0)),
    Block(softmax, "softmax", (1.5, 0, 0)),
    Block(elementwise, "map", (2, 0, 2)),
    Block(transposing_copy, "map", (1.5, 0, 1)),
    Block(dynamic_quantisation, "extremes", (0, 0, 3)),
    Block(dynamic_quantisation, "map", (0, 0, 2.5)),
)

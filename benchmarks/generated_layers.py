"""Writes a block's inputs, products and fused steps, in one precision."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from benchmarks.generated_graph import Graph
from benchmarks.generated_sizes import length_near
from trimfleet.compiler.live.formulas import Extent
from trimfleet.compiler.workload import SEVEN_BIT_LIMIT
from trimfleet.core.precision import Precision

T = TypeVar("T")
Shape = Sequence[Extent]
_SEVEN_BIT_SHARE = 0.3
_LIVE_BATCH_SHARE = 0.4


@dataclass
class Layers:
    """The parts that a block is made of. If it is `live`, its tokens or its images have a range."""

    chance: random.Random
    precision: Precision
    live: bool
    graph: Graph = field(default_factory=Graph)

    @property
    def int8(self) -> bool:
        return self.precision is Precision.INT8

    def pick(self, shares: Mapping[T, float]) -> T:
        return self.chance.choices(list(shares), list(shares.values()))[0]

    def length(self, most: int, step: float = 4) -> Extent:
        """A count of tokens or an image's side. A live one is also timed at two smaller sizes."""
        if not self.live:
            return most
        return self.graph.live_size([length_near(most / step**2), length_near(most / step), most])

    def image_sizes(self, batch: int, sides: Sequence[int]) -> tuple[Extent, list[Extent]]:
        """The batch and the sides, of which one or the other is live in a live block."""
        if not self.live:
            return batch, list(sides)
        if min(sides) < 24 or self.chance.random() < _LIVE_BATCH_SHARE:
            return self.graph.live_size([1, 3, 8]), list(sides)
        smaller = [length_near(min(sides) / 4), length_near(min(sides) / 2)]
        # Each axis is a little longer than the one before, so that no timed image is square.
        timed = ([side + axis for side in smaller] for axis in range(len(sides)))
        return batch, [self.graph.live_size([*t, n]) for t, n in zip(timed, sides, strict=True)]

    def _grid(self) -> list[str]:
        """The scale and the zero point of a tensor of bytes."""
        zero = self.pick({0: 1, 121: 1})
        return [
            self.graph.constant(self.chance.uniform(0.02, 0.05)),
            self.graph.constant(zero, "uint8"),
        ]

    def _rounded(self, x: str) -> str:
        grid = self._grid()
        return self.graph.node(
            "DequantizeLinear", self.graph.node("QuantizeLinear", x, *grid), *grid
        )

    def activation(self, shape: Shape, order: Sequence[int] = ()) -> str:
        """An earlier layer's result, stored as `shape` and then transposed to `order`."""
        x = self.graph.input(shape, "uint8" if self.int8 else "float32")
        if order:
            x = self.graph.node("Transpose", x, perm=order)
        return self.graph.node("DequantizeLinear", x, *self._grid()) if self.int8 else x

    def image(self, batch: Extent, channels: int, sides: Shape) -> str:
        """An earlier convolution's result, which has its channels last in memory."""
        last = len(sides) + 1
        return self.activation([batch, *sides, channels], [0, last, *range(1, last)])

    def first_image(self, batch: Extent, channels: int, sides: Shape) -> str:
        """A model's own input: float32, with its channels first."""
        x = self.graph.input([batch, channels, *sides])
        return self._rounded(x) if self.int8 else x

    def stored(self, x: str) -> str:
        """A result as the next layer reads it."""
        return self.graph.node("QuantizeLinear", x, *self._grid()) if self.int8 else x

    def integer_weights(self, shape: Sequence[int]) -> str:
        largest = SEVEN_BIT_LIMIT if self.chance.random() < _SEVEN_BIT_SHARE else 127
        return self.graph.weights(shape, largest, "int8")

    def product(
        self, operator: str, x: str, shape: Sequence[int], *bias: str, **attributes: Any
    ) -> str:
        """A Conv or a MatMul with constant weights of this shape."""
        graph, axis = self.graph, 0 if operator == "Conv" else 1
        if self.int8:
            integers, scales = self.integer_weights(shape), graph.scales(shape[axis])
            weights = graph.node("DequantizeLinear", integers, scales, axis=axis)
        else:
            weights = graph.weights(shape)
        result = graph.node(operator, x, weights, *bias, **attributes)
        if self.precision is Precision.BFLOAT16:
            graph.bfloat16.append(result)
        return result

    def dynamic_product(self, x: str, depth: int, columns: int) -> str:
        """A matmul as ONNX Runtime's dynamic quantisation writes it."""
        graph = self.graph
        integers, scale, zero = graph.node_with_results(3, "DynamicQuantizeLinear", x)
        sums = graph.node("MatMulInteger", integers, self.integer_weights([depth, columns]), zero)
        scales = graph.node("Mul", scale, graph.scales(columns))
        return graph.node("Mul", graph.node("Cast", sums, to=1), scales)

    def added(self, x: str, residual: str, *, rounded: bool) -> str:
        """A static int8 file rounds a layer's result before it adds the residual."""
        return self.graph.node("Add", self._rounded(x) if rounded else x, residual)

    def activated(self, x: str, function: str) -> str:
        graph = self.graph
        match function:
            case "none":
                return x
            case "Clip":
                return graph.node("Clip", x, graph.constant(0), graph.constant(6))
            case "SiLU":
                return graph.node("Mul", x, graph.node("Sigmoid", x))
            case _:
                return graph.node(function, x)

"""A product's operands on their way into shared memory. Padding is a predicate, never a copy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import tirx

from trimfleet.compiler.cpu.product import Product
from trimfleet.compiler.cpu.staging import source_of
from trimfleet.compiler.gpu.kernel import WIDE, GpuKernel, is_aligned, load_run
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import Packing
from trimfleet.compiler.kernel.builder import Buffer, Expr, Walk, ceil_div
from trimfleet.compiler.workload import Conv

_WIDE_HALVES = 8


@dataclass(frozen=True)
class ProductOperand:
    """One side of a product, as it lies in global memory.

    `element` maps a row or column, and a depth, to whether that exists and to its offset.

    Memory runs along the depth or across it, and `vector` elements can be loaded at once.
    """

    buffer: Buffer
    element: Callable[[Expr, Expr], tuple[Expr, Expr]]
    along_depth: bool
    vector: int
    dtype: str = "float32"


def _shape(across: Walk, depth: Walk, others: list[int]) -> tuple[bool, int]:
    """The direction in which neighbours are nearest in memory, and the widest load in it."""
    inner = [(ir.merged(walk) or [(1, 0)])[-1] for walk in (across, depth)]
    along_depth = bool(inner[1][1]) and not 0 < abs(inner[0][1]) < abs(inner[1][1])
    walks = [ir.merged(across), ir.merged(depth)]
    extent, stride = (walks[along_depth] or [(1, 0)]).pop()
    rest = [*others, extent, *(stride for walk in walks for _, stride in walk)]
    return along_depth, WIDE if is_aligned(WIDE, 0, stride, rest) else 1


def _strides(walk: Walk) -> list[int]:
    return [stride for extent, stride in walk if extent > 1]


def _convolved(k: GpuKernel, core: Conv, product: Product, group: Expr) -> ProductOperand:
    x, shape, window = k.workload.args[0], k.workload.out.shape, core.window
    inputs = k.workload.args[1].shape[1]

    def element(row: Expr, step: Expr) -> tuple[Expr, Expr]:
        image, *positions = ir.unravel(row, (shape[0], *shape[2:]))
        *taps, channel = ir.unravel(step, (*window.size, inputs))
        sources = [
            source_of(k.let(p * window.stride[a] + tap * window.dilation[a]), a, core, x)
            for a, (p, tap) in enumerate(zip(positions, taps, strict=True))
        ]
        at = x.offset + image * x.strides[0] + (group * inputs + channel) * x.strides[1]
        inside = ir.both(row < product.height, step < product.depth, *(s[0] for s in sources))
        return inside, at + sum(offset for _, offset in sources)

    wide = is_aligned(WIDE, x.offset, x.strides[1], (inputs, x.strides[0], *x.strides[2:]))
    return ProductOperand(k.buffers[0], element, x.strides[1] == 1, WIDE if wide else 1)


def left_operand(k: GpuKernel, product: Product, batch: Expr) -> ProductOperand:
    if isinstance(k.workload.core, Conv):
        return _convolved(k, k.workload.core, product, batch)
    start = k.let(product.left_offset + ir.locate(batch, product.left_batch))

    def element(row: Expr, step: Expr) -> tuple[Expr, Expr]:
        at = start + ir.locate(row, product.left_rows) + ir.locate(step, product.left_depth)
        return ir.both(row < product.height, step < product.depth), at

    others = [product.left_offset, *_strides(product.left_batch)]
    return ProductOperand(
        k.buffers[0], element, *_shape(product.left_rows, product.left_depth, others)
    )


def right_operand(
    k: GpuKernel, product: Product, batch: Expr, packing: Packing | None
) -> ProductOperand:
    columns, depth = product.columns.extent, product.depth
    if packing:
        width, first = packing.width, batch * ceil_div(columns, packing.width)

        def packed(column: Expr, step: Expr) -> tuple[Expr, Expr]:
            at = ((first + ir.div(column, width)) * depth + step) * width + ir.mod(column, width)
            return step < depth, at

        vector = WIDE if packing.dtype == "float32" else _WIDE_HALVES
        return ProductOperand(k.buffers[1], packed, False, vector, packing.dtype)
    right, outer = product.right, product.right_batch_axes
    *walk, across = zip(right.shape, right.strides, strict=True)
    start = k.let(right.offset + ir.locate(batch, walk[:outer]))

    def element(column: Expr, step: Expr) -> tuple[Expr, Expr]:
        at = start + ir.locate(step, walk[outer:]) + column * across[1]
        return ir.both(column < columns, step < depth), at

    others = [right.offset, *_strides(walk[:outer])]
    return ProductOperand(k.buffers[1], element, *_shape([across], walk[outer:], others))


def _vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


class Tile:
    """An operand's tile of `size` rows or columns by `depth`, which a block's threads fetch into
    registers and then commit to shared memory, where it has `strides` (across, depth).
    """

    def __init__(
        self,
        k: GpuKernel,
        operand: ProductOperand,
        thread: Expr,
        shape: tuple[int, int],
        strides: tuple[int, int],
    ) -> None:
        self._k, self._operand, self._thread = k, operand, thread
        self._shape, self._strides = shape, strides
        self._vectors = shape[0] * shape[1] // operand.vector
        self._turns = ceil_div(self._vectors, k.block_threads)
        self._held = k.private("fetched", self._turns * operand.vector, operand.dtype)

    def _mine(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """This thread's vectors: their place in its registers, across the tile, and in depth."""
        k, vector, threads = self._k, self._operand.vector, self._k.block_threads
        with k.unrolled(self._turns, "turn") as turn:
            index = k.let(turn * threads + self._thread)
            with k.when(self._vectors % threads == 0 or index < self._vectors):
                if self._operand.along_depth:
                    across, step = ir.unravel(index * vector, self._shape)
                else:
                    step, across = ir.unravel(index * vector, self._shape[::-1])
                yield turn * vector, k.let(across), k.let(step)

    def fetch(self, first: Expr, first_step: Expr) -> None:
        k, operand = self._k, self._operand
        for slot, across, step in self._mine():
            inside, at = operand.element(k.let(first + across), k.let(first_step + step))
            k.store(self._held, slot, ir.splat(tirx.const(0, operand.dtype), operand.vector))
            with k.when(inside):
                k.store(self._held, slot, load_run(operand.buffer, at, operand.vector))

    def commit(self, shared: Buffer, start: Expr, dtype: str) -> None:
        k, operand = self._k, self._operand
        stride = self._strides[operand.along_depth]
        lanes = operand.vector if stride == 1 else 1
        for slot, across, step in self._mine():
            at = start + across * self._strides[0] + step * self._strides[1]
            for i in range(0, operand.vector, lanes):
                value = load_run(self._held, slot + i, lanes)
                if dtype != operand.dtype:
                    value = tirx.Cast(_vector_type(dtype, lanes), value)
                k.store(shared, at + i * stride, value)

"""A product's operands as they lie in global memory. Padding is a predicate, never a copy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from trimfleet.compiler.cpu.product import Product, as_product
from trimfleet.compiler.cpu.staging import source_of
from trimfleet.compiler.gpu.kernel import WIDE, is_aligned
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import Packing
from trimfleet.compiler.kernel.builder import Expr, Walk, ceil_div
from trimfleet.compiler.narrow_floats import NARROW_FLOATS, rounded
from trimfleet.compiler.workload import Arg, Conv, Workload
from trimfleet.core.gpu.banks import CHUNK_BYTES
from trimfleet.core.precision import Precision
from trimfleet.runtime.tensors import Array


def operand_bytes(precision: Precision) -> int:
    return 2 if precision in NARROW_FLOATS else 4


def chunk_size(precision: Precision) -> int:
    """The operands in one chunk of shared memory."""
    return CHUNK_BYTES // operand_bytes(precision)


def _stored_as(precision: Precision) -> str:
    return str(precision) if precision in NARROW_FLOATS else "float32"


@dataclass(frozen=True)
class Operand:
    """One side of a product: `size` rows or columns by `depth`, in the kernel's argument `arg`.

    `element` maps a row or column, and a depth, to whether that is no padding and to its offset.
    Memory runs `along_depth` or across it, in aligned runs of `vector` elements. `run` is the
    innermost stretch of the depth that has one stride and no edge of padding: (extent, stride).
    """

    arg: int
    dtype: str
    size: int
    depth: int
    element: Callable[[Expr, Expr], tuple[Expr, Expr]]
    along_depth: bool
    vector: int
    run: tuple[int, int]
    rounded: bool = False
    padded: bool = False

    def loads(self, precision: Precision) -> int:
        """Those that it takes to fill a chunk in registers; 0 if it can be copied as it is.

        Tensor cores can read 16-bit tiles in either direction. Others must run along the depth.
        """
        count = chunk_size(precision)
        can_be_read = self.along_depth or precision in NARROW_FLOATS
        if can_be_read and self.dtype == _stored_as(precision) and self.vector >= count:
            return 0
        return count // WIDE if self.along_depth and self.vector >= WIDE else count


@dataclass(frozen=True)
class ColumnPacking(Packing):
    """Weights in `precision`, column by column. Zeros fill each column up to whole chunks."""

    precision: Precision = Precision.FLOAT32

    @staticmethod
    def of(product: Product, precision: Precision) -> "ColumnPacking":
        storage = Arg.dense((), dtype=_stored_as(precision)).storage
        return ColumnPacking(product.right, product.right_batch_axes, 1, storage, precision)

    @property
    def _depth(self) -> int:
        return math.prod(self.source.shape[self.outer : -1])

    @property
    def padded_depth(self) -> int:
        return ceil_div(self._depth, chunk_size(self.precision)) * chunk_size(self.precision)

    @property
    def size(self) -> int:
        return self.source.size // self._depth * self.padded_depth

    def apply(self, flat: Array) -> Array:
        columns = np.moveaxis(self.source.view(flat), -1, self.outer).reshape(-1, self._depth)
        packed = np.zeros((len(columns), self.padded_depth), _stored_as(self.precision))
        packed[:, : self._depth] = rounded(columns, self.precision)
        return packed.reshape(-1).view(self.dtype)


def product_of(workload: Workload) -> Product:
    """A GPU reads an input of any type where it lies."""
    x, *others = workload.args
    return as_product(replace(workload, args=(Arg(x.shape, x.strides, x.offset), *others)))


def _longest_run(stride: int, others: list[int]) -> int:
    return next((n for n in (2 * WIDE, WIDE) if is_aligned(n, 0, stride, others)), 1)


def strided_operand(
    workload: Workload, arg: int, batches: Walk, across: Walk, depth: Walk, batch: Expr
) -> Operand:
    """One of the matrices that `batches` walks through."""
    offset, walks = workload.args[arg].offset, [ir.merged(across), ir.merged(depth)]

    def element(line: Expr, step: Expr) -> tuple[Expr, Expr]:
        at = offset + ir.locate(batch, batches) + ir.locate(line, across) + ir.locate(step, depth)
        return True, at

    run = (walks[1] or [(1, 0)])[-1]
    nearest = [abs(walk[-1][1]) if walk else 0 for walk in walks]
    along_depth = bool(nearest[1]) and not 0 < nearest[0] < nearest[1]
    extent, stride = (walks[along_depth] or [(1, 0)]).pop()
    others = [offset, extent, *(s for walk in (*walks, ir.merged(batches)) for _, s in walk)]
    sizes, dtype = (ir.length(across), ir.length(depth)), workload.args[arg].dtype
    return Operand(arg, dtype, *sizes, element, along_depth, _longest_run(stride, others), run)


def _unravel(index: Expr, extents: Sequence[int]) -> list[Expr]:
    """The mask tells the compiler that the index is not negative, which makes division cheaper."""
    return ir.unravel(index & 2**31 - 1, extents)


def _convolved(workload: Workload, core: Conv, product: Product, group: Expr) -> Operand:
    x, shape, window = workload.args[0], workload.out.shape, core.window
    inputs, spatial = workload.args[1].shape[1], x.strides[2:]
    image, channels = (shape[0], x.strides[0]), (inputs, x.strides[1])
    pixels = [(n, s * by) for n, s, by in zip(shape[2:], spatial, window.stride, strict=True)]
    taps = [(n, s * by) for n, s, by in zip(window.size, spatial, window.dilation, strict=True)]
    groups, is_spread = [(core.groups, inputs * x.strides[1])], set(core.spread) != {1}
    overhangs = any(r > n for r, n in zip(window.reach(shape[2:]), x.shape[2:], strict=True))
    if not (is_spread or overhangs or any(window.before)):
        return strided_operand(workload, 0, groups, [image, *pixels], [*taps, channels], group)
    corner = x.offset - sum(n * stride for n, stride in zip(window.before, spatial, strict=True))

    def element(row: Expr, step: Expr) -> tuple[Expr, Expr]:
        number, *positions = _unravel(row, (shape[0], *shape[2:]))
        *places, channel = _unravel(step, (*window.size, inputs))
        sources = [
            source_of(position * window.stride[a] + place * window.dilation[a], a, core, x)
            for a, (position, place) in enumerate(zip(positions, places, strict=True))
        ]
        exists = ir.both(*(inside for inside, _ in sources))
        at = number * x.strides[0] + (group * inputs + channel) * x.strides[1]
        if is_spread:
            return exists, at + x.offset + sum(offset for _, offset in sources)
        # The row's part apart from the depth's, so that the loop computes only the second.
        of_row, of_step = (
            sum(index * stride for index, (_, stride) in zip(*each, strict=True))
            for each in ((positions, pixels), (places, taps))
        )
        return exists, (corner + of_row) + (at + of_step)

    vector = _longest_run(x.strides[1], [x.offset, inputs, x.strides[0], *spatial])
    sizes = product.height, product.depth
    return Operand(0, x.dtype, *sizes, element, x.strides[1] == 1, vector, channels, padded=True)


def left_operand(workload: Workload, product: Product, batch: Expr) -> Operand:
    if isinstance(workload.core, Conv):
        return _convolved(workload, workload.core, product, batch)
    walks = product.left_batch, product.left_rows, product.left_depth
    return strided_operand(workload, 0, *walks, batch)


def right_operand(
    workload: Workload, product: Product, batch: Expr, precision: Precision
) -> Operand:
    """Constant weights are as `ColumnPacking` leaves them."""
    if not workload.args[1].constant:
        right, outer = product.right, product.right_batch_axes
        *walk, across = zip(right.shape, right.strides, strict=True)
        return strided_operand(workload, 1, walk[:outer], [across], walk[outer:], batch)
    columns, depth = product.columns.extent, ColumnPacking.of(product, precision).padded_depth

    def element(column: Expr, step: Expr) -> tuple[Expr, Expr]:
        return True, (batch * columns + column) * depth + step

    dtype, vector = _stored_as(precision), chunk_size(precision)
    return Operand(
        1,
        dtype,
        columns,
        depth,
        element,
        along_depth=True,
        vector=vector,
        run=(depth, 1),
        rounded=True,
    )

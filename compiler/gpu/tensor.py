"""Convolution and matmul on tensor cores: float16 operands, float32 sums.

Activations are rounded as they are staged, and constant weights are stored as float16. Beside the
knobs of `blocked`:

| knob | meaning |
| --- | --- |
| warp_rows, warp_columns | each warp's tile, in fragments of 16 by 16 |
"""

from tvm import tirx

from trimfleet.compiler.cpu.product import as_product
from trimfleet.compiler.gpu.blocked import Block, Blocked, Needs
from trimfleet.compiler.gpu.kernel import GpuKernel, gpu_of
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import InvalidCandidateError, Knobs, choices_to
from trimfleet.compiler.kernel.builder import Buffer, Expr
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import FLOAT_BYTES, Ints, Workload
from trimfleet.core.device import Gpu
from trimfleet.core.precision import Precision

_SIDE = 16
_SHAPE = (_SIDE, _SIDE, _SIDE)
# Keeps lines 16 bytes aligned, as fragment loads require, and starts them in different banks.
_SKEW = 8
_HALF_BYTES = 2


def _sizes(knobs: Knobs) -> tuple[int, int]:
    """Of the two tiles, in halves."""
    return knobs["rows"] * (knobs["depth"] + _SKEW), knobs["depth"] * (knobs["columns"] + _SKEW)


def _sums_size(knobs: Knobs) -> int:
    return knobs["rows"] * knobs["columns"] * knobs["split"]


class GpuTensor(Blocked):
    """The sketch for products on tensor cores."""

    name = "gpu_tensor"
    version = 1
    dtype = "float16"

    def precision_for(self, workload: Workload) -> Precision:
        return workload.precision

    def fits(self, workload: Workload) -> bool:
        return workload.reduced and super().fits(workload)

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        product, sizes = as_product(workload), (16, 32, 64, 128)
        rows, columns = choices_to(product.height, sizes), choices_to(product.columns.extent, sizes)
        depths = choices_to(product.depth, sizes)
        return {
            "rows": rows,
            "columns": columns,
            "depth": depths,
            "warp_rows": choices_to(rows[-1] // _SIDE, (1, 2, 4)),
            "warp_columns": choices_to(columns[-1] // _SIDE, (1, 2, 4)),
            "split": choices_to(depths[-1] // _SIDE, (1, 2, 4, 8)),
            "double": (0, 1),
        }

    def needs(self, gpu: Gpu, knobs: Knobs) -> Needs:
        rows, columns, split = knobs["warp_rows"], knobs["warp_columns"], knobs["split"]
        down, across = knobs["rows"] // (rows * _SIDE), knobs["columns"] // (columns * _SIDE)
        steps = knobs["depth"] // (split * _SIDE)
        if not down * across * steps:
            raise InvalidCandidateError("a warp's tile or slice exceeds the block's")
        shared_bytes = _HALF_BYTES * sum(_sizes(knobs)) * (1 + knobs["double"])
        shared_bytes += FLOAT_BYTES * _sums_size(knobs)
        values = 8 * (rows * columns + rows + columns)
        work = steps * (16 * rows * columns + 12 * (rows + columns))
        return Needs(down * across * split * gpu.warp, shared_bytes, values, work)

    def emit(self, kernel: GpuKernel, knobs: Knobs) -> None:
        _Block(self, kernel, knobs).emit()


def _address(buffer: Buffer, at: Expr) -> Expr:
    return tirx.address_of(ir.load(buffer, at))


class _Block(Block):
    """A block that multiplies on tensor cores."""

    def layout(self) -> tuple[tuple[int, int], tuple[int, int], int, int]:
        left, right = _sizes(self.knobs)
        return (self.depth + _SKEW, 1), (1, self.columns + _SKEW), left, left + right

    def begin(self) -> Buffer:
        k, knobs = self.k, self.knobs
        self._own = rows, columns = knobs["warp_rows"], knobs["warp_columns"]
        grid = (knobs["split"], self.rows // (rows * _SIDE), self.columns // (columns * _SIDE))
        group, row, column = ir.unravel(ir.div(self.thread, gpu_of(k.target).warp), grid)
        self._group = k.let(group)
        self._row, self._column = k.let(row * rows * _SIDE), k.let(column * columns * _SIDE)
        self._sums = k.fragments("accumulator", rows * columns, "float32")
        with k.unrolled(rows * columns, "i") as i:
            k.call("tvm_fill_fragment", self._sums.data, *_SHAPE, i, ir.splat(0, 1))
        self._shared = k.shared("tiles", self.layout()[-1] * (1 + knobs["double"]), "float16")
        return self._shared

    def _load(self, scope: str, count: int, at: Expr, apart: int, pitch: int) -> Buffer:
        k = self.k
        fragments = k.fragments(scope, count, "float16")
        with k.unrolled(count, "i") as i:
            source = _address(self._shared, at + i * apart)
            k.call("tvm_load_matrix_sync", fragments.data, *_SHAPE, i, source, pitch, "row_major")
        return fragments

    def multiply(self, left: Expr, right: Expr) -> None:
        k, (rows, columns) = self.k, self._own
        steps = self.depth // (self.knobs["split"] * _SIDE)
        (left_pitch, _), (_, right_pitch), *_ = self.layout()
        with k.unrolled(steps, "step") as step:
            depth = (self._group * steps + step) * _SIDE
            left, right = left + self._row * left_pitch + depth, right + depth * right_pitch
            a = self._load("matrix_a", rows, left, _SIDE * left_pitch, left_pitch)
            b = self._load("matrix_b", columns, right + self._column, _SIDE, right_pitch)
            with k.unrolled(rows, "i") as i, k.unrolled(columns, "j") as j:
                total = (self._sums.data, i * columns + j)
                k.call("tvm_mma_sync", *total, a.data, i, b.data, j, *total)

    def end(self) -> None:
        k, (rows, columns) = self.k, self._own
        sums = k.shared("sums", _sums_size(self.knobs))
        with k.unrolled(rows, "i") as i, k.unrolled(columns, "j") as j:
            row = self._group * self.rows + self._row + i * _SIDE
            to = _address(sums, row * self.columns + self._column + j * _SIDE)
            fragment = (self._sums.data, *_SHAPE, i * columns + j)
            k.call("tvm_store_matrix_sync", *fragment, to, self.columns, "row_major")
        self.finish_from(sums)

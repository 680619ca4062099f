"""Convolution and matmul on the GPU's float32 units. Beside the knobs of `blocked`:

| knob | meaning |
| --- | --- |
| thread_rows, thread_columns | each thread's tile, which it keeps in registers |
"""

from trimfleet.compiler.cpu.product import as_product
from trimfleet.compiler.gpu.blocked import Block, Blocked, Needs
from trimfleet.compiler.gpu.kernel import WIDE, GpuKernel, load_run
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import InvalidCandidateError, Knobs, choices_to
from trimfleet.compiler.kernel.builder import Buffer, Expr, Register, ceil_div
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import FLOAT_BYTES, Ints, Workload
from trimfleet.core.device import Gpu


def _pitch(size: int) -> int:
    """Lines stay aligned for wide loads, and begin in different banks."""
    return size + WIDE


def _tiles_size(knobs: Knobs) -> int:
    return knobs["depth"] * (_pitch(knobs["rows"]) + _pitch(knobs["columns"]))


def _shared_size(knobs: Knobs) -> int:
    sums = knobs["rows"] * knobs["columns"] * knobs["split"] if knobs["split"] > 1 else 0
    return max(sums, _tiles_size(knobs) * (1 + knobs["double"]))


class GpuTiled(Blocked):
    """The sketch for products on the float32 units."""

    name = "gpu_tiled"
    version = 1
    dtype = "float32"

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        product = as_product(workload)
        depths = choices_to(product.depth, (8, 16, 32, 64, 128))
        return {
            "rows": choices_to(product.height, (4, 8, 16, 32, 64, 128)),
            "columns": choices_to(product.columns.extent, (8, 16, 32, 64, 128)),
            "depth": depths,
            "thread_rows": choices_to(product.height, (1, 2, 4, 8)),
            "thread_columns": choices_to(product.columns.extent, (1, 2, 4, 8)),
            "split": choices_to(depths[-1] // 2, (1, 2, 4, 8, 16, 32)),
            "double": (0, 1),
        }

    def needs(self, gpu: Gpu, knobs: Knobs) -> Needs:
        rows, columns, split = knobs["thread_rows"], knobs["thread_columns"], knobs["split"]
        if rows > knobs["rows"] or split > knobs["depth"]:
            raise InvalidCandidateError("a thread's tile or slice exceeds the block's")
        threads = knobs["rows"] // rows * (knobs["columns"] // columns) * split
        # A load from shared memory takes as long as several multiply-adds.
        step = rows * columns + 4 * (ceil_div(rows, WIDE) + ceil_div(columns, WIDE))
        values, work = rows * columns + rows + columns, step * knobs["depth"] / split
        return Needs(threads, FLOAT_BYTES * _shared_size(knobs), values, work)

    def emit(self, kernel: GpuKernel, knobs: Knobs) -> None:
        _Block(self, kernel, knobs).emit()


class _Block(Block):
    """A block that multiplies on the float32 units.

    Both tiles are stored depth first. A thread's rows, and its columns, come in runs that
    interleave with its neighbours', so that a warp's wide loads meet no bank twice.
    """

    def layout(self) -> tuple[tuple[int, int], tuple[int, int], int, int]:
        left, right = _pitch(self.rows), _pitch(self.columns)
        return (1, left), (1, right), self.depth * left, _tiles_size(self.knobs)

    def begin(self) -> Buffer:
        k = self.k
        self._own = self.knobs["thread_rows"], self.knobs["thread_columns"]
        self._across = self.rows // self._own[0], self.columns // self._own[1]
        coordinates = ir.unravel(self.thread, (self.knobs["split"], *self._across))
        self._group, *self._in_group = map(k.let, coordinates)
        self._sums = k.private("sums", self._own[0] * self._own[1])
        with k.unrolled(self._own[0] * self._own[1], "i") as i:
            k.store(self._sums, i, ir.splat(0, 1))
        self._shared = k.shared("tiles", _shared_size(self.knobs))
        return self._shared

    def running_sums(self) -> list[Register]:
        return [Register(self.k, self._sums, i) for i in range(self._own[0] * self._own[1])]

    def _place(self, side: int, index: Expr) -> Expr:
        """Where the thread's `index`-th row (side 0) or column (side 1) is in the block's tile."""
        run = min(WIDE, self._own[side])
        runs_before = ir.div(index, run) * self._across[side] + self._in_group[side]
        return runs_before * run + ir.mod(index, run)

    def multiply(self, left: Expr, right: Expr) -> None:
        k, steps, (rows, columns) = self.k, self.depth // self.knobs["split"], self._own
        with k.unrolled(steps, "step") as step:
            held = []
            for side, (start, size) in enumerate(((left, self.rows), (right, self.columns))):
                line = start + (self._group * steps + step) * _pitch(size)
                held.append(k.private("operand", self._own[side]))
                run = min(WIDE, self._own[side])
                for i in range(0, self._own[side], run):
                    k.store(held[-1], i, load_run(self._shared, line + self._place(side, i), run))
            with k.unrolled(rows, "i") as i, k.unrolled(columns, "j") as j:
                term = ir.load(held[0], i) * ir.load(held[1], j)
                k.store(self._sums, i * columns + j, ir.load(self._sums, i * columns + j) + term)

    def end(self) -> None:
        k, (rows, columns), split = self.k, self._own, self.knobs["split"] > 1
        run = min(WIDE, columns) if split else self.run_width(columns)
        with k.unrolled(rows, "i") as i, k.unrolled(columns // run, "j") as j:
            at, row, column = i * columns + j * run, self._place(0, i), self._place(1, j * run)
            if split:
                to = (self._group * self.rows + row) * self.columns + column
                k.store(self._shared, to, load_run(self._sums, at, run))
            else:
                self.finish([ir.load(self._sums, at + n) for n in range(run)], row, column)
        if split:
            self.finish_from(self._shared)

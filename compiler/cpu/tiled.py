"""Convolution and matmul as register-tiled matrix products: the knobs and their starts.

| knob | meaning |
| --- | --- |
| rows, vectors | the register tile: output rows (pixels) by vectors of columns (channels) |
| block | the cache tile: register tiles that use one panel of weights before the next |
| depth | the part of the sum that a block finishes before the next part; 0 for all of it |
| panels_outer | loop order: threads divide the panels (1) or the rows (0) |
| unroll | copies of the innermost step |
| prefetch | whether the next weights are fetched while these are in use |
| shares | the parallel grain; see `Builder.shared_loop` |
"""

from trimfleet.compiler.cpu.microkernels import FMA, WORD_BYTES, Microkernel, fastest
from trimfleet.compiler.cpu.product import Product, as_product
from trimfleet.compiler.cpu.register_tile import likely_tiles, require_registers, row_counts
from trimfleet.compiler.cpu.tiled_loops import MAX_STACK_WORDS, TiledLoops
from trimfleet.compiler.kernel.base import (
    CpuSketch,
    InvalidCandidateError,
    Kernel,
    Knobs,
    Packing,
    choices_to,
    likely_shares,
    nearest,
    share_values,
    vector_counts,
)
from trimfleet.compiler.kernel.builder import ceil_div
from trimfleet.compiler.live.formulas import high, is_live, shape_at
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Conv, Ints, Matmul, Workload
from trimfleet.core.precision import Precision

# The parts of a sum are added in float32, where more of them would drift.
_MAX_PARTS = 1024


class Tiled(CpuSketch):
    """The sketch for convolution and matmul as register-tiled products.

    There is one for each microkernel, so that a trial's sketch says what it ran on.
    """

    name = "tiled"
    version = 1
    any_workload = any_size = True

    def __init__(self, microkernel: Microkernel = FMA) -> None:
        if microkernel is not FMA:
            self.name = f"tiled_{microkernel.name}"
        self.microkernel = microkernel
        self.flags, self.precision = microkernel.flags, microkernel.precision

    def suits(self, target: Target) -> bool:
        best = fastest(self.precision, target, seven_bit=self.microkernel.seven_bit)
        return best is self.microkernel

    def serves(self, workload: Workload, target: Target) -> bool:
        return self.microkernel.builds_for(target) and super().serves(workload, target)

    def fits(self, workload: Workload) -> bool:
        if not isinstance(workload.core, Conv | Matmul) or workload.depthwise:
            return False
        if self.precision is Precision.BFLOAT16:
            return workload.bfloat16
        if self.microkernel.seven_bit:
            return workload.seven_bit
        return workload.multiplies_integers == (self.precision is Precision.INT8)

    def leads(self, workload: Workload, target: Target) -> bool:
        return self.precision is Precision.BFLOAT16

    def _product(self, workload: Workload) -> Product:
        return as_product(workload, self.microkernel, may_skirt=True)

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        product = self._product(workload)
        height, run, columns = map(high, (product.height, product.run[0], product.columns.extent))
        tiles, depth = (
            ceil_div(height, min(4, height)),
            0 if is_live(product.depth) else product.depth,
        )
        least = max(32, ceil_div(depth, _MAX_PARTS))
        depths = [n for n in range(least, 513) if run % n == 0 and n < depth]
        vectors = vector_counts(columns, target, (1, 2, 3, 4, 6, 8))
        if workload.typical:  # The packing follows this knob.
            best, *_ = likely_tiles(product.height, columns, vectors, target, self.microkernel)
            vectors = best[1:]
        return {
            "rows": row_counts(product.height),
            "vectors": vectors,
            "block": choices_to(tiles, (1, 2, 4, 8, 16, 32, 64, 256, 1024)),
            "depth": (0, *reversed(depths[-4:])),
            "panels_outer": (0, 1),
            "unroll": tuple(n for n in (1, 2, 3, 4, 8) if n <= run),
            "prefetch": (0, 1) if workload.args[1].constant else (0,),
            "shares": share_values(workload, target, stealing=True),
        }

    def starts(self, workload: Workload, target: Target) -> list[Knobs]:
        product, values = self._product(workload), self.knobs(workload, target)
        columns, value_bytes = product.columns.extent, WORD_BYTES / self.microkernel.group
        tiles = likely_tiles(product.height, columns, values["vectors"], target, self.microkernel)
        shares = likely_shares(workload, target, stealing=True)
        live = product.batches, product.height, columns, product.depth, product.right.size
        batches, height, columns, steps, weights = (
            max(1, n) for n in shape_at(live, workload.sizes)
        )
        x = workload.timed.args[0]
        weight_bytes, input_bytes = weights * value_bytes, max(1, min(x.size, x.span)) * value_bytes

        def panels_of(vectors: int) -> int:
            return batches * ceil_div(columns, vectors * target.lanes)

        def start(rows: int, vectors: int, panels_outer: bool) -> dict[str, int]:
            count, step_bytes = ceil_div(height, rows), vectors * target.lanes * WORD_BYTES
            # With rows outermost, a block's inputs should stay in L2 while the panels pass.
            fitting = min(16, target.cpu.l2_bytes / 8 / (input_bytes / count))
            block = values["block"][-1] if panels_outer else nearest(values["block"], fitting)
            # Each thread needs an item, and the model may be run on more threads than one.
            if panels_of(vectors) < (threads := max(2, target.threads)):
                block = min(block, ceil_div(count, threads))
            # A panel, the one that is prefetched and the inputs must share L2.
            depth = 0
            if steps * step_bytes > target.cpu.l2_bytes / 3 and len(values["depth"]) > 1:
                depth, block = (
                    values["depth"][1],
                    min(block, MAX_STACK_WORDS * WORD_BYTES // rows // step_bytes),
                )
            cold = panels_outer or weight_bytes > target.cpu.l2_bytes
            # Unrolled, separate integer adds need more registers; see `require_registers`.
            unrolls = high(product.run[0]) >= 32 and not self.microkernel.spare
            return {
                "rows": rows,
                "vectors": vectors,
                "block": max(n for n in values["block"] if n <= block),
                "depth": depth,
                "panels_outer": int(panels_outer),
                "unroll": nearest(values["unroll"], 4 if unrolls else 1),
                "prefetch": int(cold and workload.args[1].constant and height > rows),
                "shares": shares[0],
            }

        # The threads should divide the larger operand, so that each reads only its part of it.
        by_panels = weight_bytes > input_bytes and panels_of(tiles[0][1]) >= target.threads
        first = start(*tiles[0], by_panels)
        starts: list[Knobs] = [first, start(*tiles[0], not by_panels)]
        starts += [start(*tile, by_panels) for tile in tiles[1:3]]
        starts += [first | {"shares": other} for other in shares[1:]]
        if len(values["depth"]) > 1:
            in_l1 = target.cpu.l1_bytes / 2 / (first["vectors"] * target.lanes * WORD_BYTES)
            depth = nearest(values["depth"][1:], in_l1)
            starts.append(first | {"depth": depth, "block": nearest(values["block"], 32)})
        return starts

    def prepare(self, workload: Workload, target: Target, knobs: Knobs) -> dict[int, Packing]:
        if not workload.args[1].constant:
            return {}
        return {1: self._product(workload).packing(knobs["vectors"] * target.lanes)}

    def emit(self, kernel: Kernel, knobs: Knobs) -> None:
        require_registers(knobs, kernel.target, self.microkernel)
        loops = TiledLoops(kernel, self._product(kernel.workload), knobs)
        if loops.partial_size > MAX_STACK_WORDS:
            raise InvalidCandidateError("a block's partial sums do not fit the stack")
        loops.emit()

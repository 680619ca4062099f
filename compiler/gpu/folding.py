"""Reductions, softmax and normalisation: a team of threads folds each row.

Neighbouring threads read neighbouring memory: they are one team if the innermost axis is folded,
and belong to different rows if it is kept. A team's results meet by shuffles within a warp, and in
shared memory between warps.

| knob | meaning |
| --- | --- |
| team | threads that share a row |
| rows | a block's |
| unroll | elements that a thread has on their way at once |
"""

from collections.abc import Callable, Iterator

from tvm import tirx

from trimfleet.compiler.cpu.folding import kept_and_folded
from trimfleet.compiler.gpu.kernel import GpuKernel, GpuSketch, gpu_of
from trimfleet.compiler.gpu.scalar_math import OPS
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel import sums
from trimfleet.compiler.kernel.base import Knobs, advance, choices_to, nearest, total_extent
from trimfleet.compiler.kernel.builder import Expr, Register, ceil_div
from trimfleet.compiler.kernel.rows import SUM, TOP, Fold, Offsets, Row, Term, itself
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Ints, Normalize, Reduce, Softmax, Workload
from trimfleet.core.gpu.multiprocessor import WARP

_POWERS = tuple(2**n for n in range(11))


class GpuFolding(GpuSketch):
    """The sketch for reductions, softmax and normalisation on a GPU."""

    name = "gpu_folding"
    version = 2
    any_workload = True

    def fits(self, workload: Workload) -> bool:
        return isinstance(workload.core, Reduce | Softmax | Normalize)

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        kept, folded, _ = kept_and_folded(workload)
        return {
            "team": choices_to(total_extent(folded), _POWERS),
            "rows": choices_to(total_extent(kept), _POWERS[:9]),
            "unroll": choices_to(total_extent(folded), (1, 2, 4, 8)),
        }

    def starts(self, workload: Workload, target: Target) -> list[Knobs]:
        gpu, values = gpu_of(target), self.knobs(workload, target)
        kept, folded, along = kept_and_folded(workload)
        # Enough threads to fill the GPU, but a few elements for each.
        filling = gpu.multiprocessors * gpu.max_threads / total_extent(kept)
        wanted = min(total_extent(folded) / 4, max(filling, gpu.warp if along else 1))
        starts: list[Knobs] = []
        for scale in (1, 2, 0.5):
            most = gpu.max_threads if along else gpu.max_threads / gpu.warp
            team = nearest(values["team"], min(most, wanted * scale))
            rows = nearest(values["rows"], max(128 / team, 1 if along else gpu.warp))
            starts.append({"team": team, "rows": rows, "unroll": nearest(values["unroll"], 4)})
        return starts

    def emit(self, kernel: GpuKernel, knobs: Knobs) -> None:
        rows = total_extent(kept_and_folded(kernel.workload)[0])
        blocks, threads = ceil_div(rows, knobs["rows"]), knobs["team"] * knobs["rows"]
        with kernel.launch(blocks, threads) as (block, thread):
            _TeamRow(kernel, knobs, block, thread).emit()


class _TeamRow(Row):
    """A row that a team of threads folds together."""

    k: GpuKernel

    def __init__(self, k: GpuKernel, knobs: Knobs, block: Expr, thread: Expr) -> None:
        kept, self.folded, along = kept_and_folded(k.workload)
        self.k, self.team, self.unroll = k, knobs["team"], knobs["unroll"]
        self.size, rows = total_extent(self.folded), knobs["rows"]
        self.apart = 1 if along else rows
        row, member = ir.unravel(thread, (rows, self.team))
        if not along:
            member, row = ir.unravel(thread, (self.team, rows))
        self.member, self.row = k.let(member), k.let(row)
        row = k.let(block * rows + self.row)
        # Threads past the last row still have to reach every barrier, so they redo that row.
        self.real = row < total_extent(kept)
        last = total_extent(kept) - 1
        self.offsets = [k.let(at) for at in advance(k.origin, kept, ir.lesser(row, last))]

    def _elements(
        self, stepped: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[Offsets, Expr]]:
        """This thread's part of one pass: each element's offsets and input value."""
        k, stride = self.k, self.team * self.unroll
        with k.loop(ceil_div(self.size, stride), "step") as step:
            with k.unrolled(self.unroll, "u") as u:
                index = k.let(step * stride + u * self.team + self.member)
                with k.when(self.size % stride == 0 or index < self.size):
                    at = advance(self.offsets, self.folded, index)
                    yield at, self._input(at)
            stepped()

    def _input(self, at: Offsets) -> Expr:
        return self.k.read(self.k.buffers[0], at[0], 1, 1, wide=False)[0]

    def first(self) -> Expr:
        return self._input(self.offsets)

    def apply(self, op: str, *operands: Expr) -> Expr:
        return OPS[op](*operands)

    def exp(self, x: Expr) -> Expr:
        return tirx.exp(x)

    def fold(self, how: Fold, *terms: Term) -> list[Expr]:
        k, steps = self.k, ceil_div(self.size, self.team)
        totals = [k.register(how.start(1)) for _ in terms]
        blocked = totals if how is SUM else []
        with sums.in_blocks(k, blocked, steps, sums.FOLD_BLOCK, per_step=self.unroll) as stepped:
            for at, x in self._elements(stepped):
                for total, term in zip(totals, terms, strict=True):
                    total.set(how.combine(total.get(), ir.cast(term(at, x), how.dtype)))
        if self.team > 1:
            self._across_team(how, totals)
        return [total.get() for total in totals]

    def _across_team(self, how: Fold, totals: list[Register]) -> None:
        k, in_a_warp = self.k, min(self.team, max(1, WARP // self.apart))
        for total in totals:
            k.fold_lanes(total, how.combine, in_a_warp, self.apart)
        if in_a_warp == self.team:
            return
        warps, rows = self.team // in_a_warp, k.block_threads // self.team
        parts = [k.shared("parts", warps * rows, how.dtype) for _ in totals]
        with k.when(ir.equal(self.member % in_a_warp, 0)):
            for part, total in zip(parts, totals, strict=True):
                k.store(part, self.member // in_a_warp * rows + self.row, total.get())
        k.barrier()
        for part, total in zip(parts, totals, strict=True):
            total.set(ir.load(part, self.row))
            with k.unrolled(warps - 1, "warp") as warp:
                total.set(how.combine(total.get(), ir.load(part, (warp + 1) * rows + self.row)))

    def _store(self, value: Expr, at: Offsets) -> None:
        self.k.finish([value], at, (0,) * len(at), [False] * len(at))

    def _finish(self, result: Term) -> None:
        with self.k.when(self.real):
            for at, x in self._elements():
                self._store(self.k.let(result(at, x)), at)

    def emit(self) -> None:
        k, core = self.k, self.k.workload.core
        if isinstance(core, Reduce):
            result = self.reduced(core)
            with k.when(ir.both(self.real, ir.equal(self.member, 0))):
                self._store(result, self.offsets)
        elif isinstance(core, Normalize):
            self._finish(self.normalized(core))
        elif isinstance(core, Softmax):
            self._finish(self.log_softmax() if core.log else self._softmax())

    def _softmax(self) -> Term:
        (top,) = self.fold(TOP, itself)
        (total,) = self.fold(SUM, lambda _, x: self.exp(x - top))
        scale = self.k.let(1.0 / total)
        return lambda _, x: self.exp(x - top) * scale

"""Attention as one kernel. A block takes some queries of one head through all the keys.

The keys come a tile at a time, and their scores never leave shared memory. Each row keeps its
greatest score and its total so far, and rescales what it has mixed when the greatest rises: the
online softmax of Milakov and Gimelshein (2018), as in FlashAttention (Dao et al., 2022).

| knob | meaning |
| --- | --- |
| rows | the block's queries |
| keys | the keys in a tile |
| warps | the warps for every 16 queries |
"""

import itertools
import math
from collections.abc import Sequence

from tvm import tirx

from trimfleet.compiler.gpu.kernel import (
    WIDE,
    GpuKernel,
    GpuSketch,
    aligned_tensors,
    gpu_of,
    over_limits,
)
from trimfleet.compiler.gpu.operands import chunk_size, operand_bytes, strided_operand
from trimfleet.compiler.gpu.product_loops import OutputTile
from trimfleet.compiler.gpu.sums import StoredSums, Sums, values_of
from trimfleet.compiler.gpu.tiles import Stager, Tile
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import (
    InvalidCandidateError,
    Knobs,
    LoopAxis,
    advance,
    axes_of,
    choices_to,
)
from trimfleet.compiler.kernel.builder import Buffer, Expr, ceil_div
from trimfleet.compiler.kernel.rows import SUM, TOP
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Attention, Ints, Workload
from trimfleet.core.gpu.banks import WORD_BYTES
from trimfleet.core.gpu.division import FRAGMENT, Division
from trimfleet.core.gpu.multiprocessor import WARP
from trimfleet.core.precision import Precision

WIDEST_HEAD = 128
"""A wider head's tiles would not fit every GPU's shared memory and registers."""
_QUERIES, _KEYS, _VALUES = range(3)
_THREAD_ROWS = 4
_STARTS = 4
# Beyond so many scores and staged values for each thread, registers get scarce.
_MODEST_VALUES = 96


def _padded(size: int) -> int:
    return max(FRAGMENT, 1 << (size - 1).bit_length())


class _Layout:
    """How a block's threads divide the two products, and where its tiles are in shared memory."""

    def __init__(self, workload: Workload, knobs: Knobs) -> None:
        self.rows, self.keys = rows, keys = knobs["rows"], knobs["keys"]
        self.threads = rows // FRAGMENT * knobs["warps"] * WARP
        self.depth = _padded(workload.args[_KEYS].shape[-2])
        self.channels = _padded(workload.out.shape[-1])
        self._tensor = workload.precision is not Precision.FLOAT32
        self.scores, self.mixed = self._division(keys), self._division(self.channels)
        size = operand_bytes(workload.precision)
        words = {
            "queries": rows * self.depth * size // WORD_BYTES,
            "keys": keys * self.depth * size // WORD_BYTES,
            "values": keys * self.channels * size // WORD_BYTES,
            "shares": rows * keys * size // WORD_BYTES,
            "sums": int(max(self.scores.sums_words, self.mixed.sums_words)),
            "factors": rows,
        }
        *starts, self.words = itertools.accumulate(words.values(), initial=0)
        self.start = dict(zip(words, starts, strict=True))

    def _division(self, columns: int) -> Division:
        """Workers that the columns cannot keep busy split the depth."""
        if self._tensor:
            own_rows, units, workers = 1, columns // FRAGMENT, self.threads // WARP * FRAGMENT
        else:
            own_rows, units, workers = _THREAD_ROWS, columns, self.threads * _THREAD_ROWS
        across = min(workers // self.rows, units)
        split = workers // self.rows // across
        return Division(self._tensor, self.rows, columns, own_rows, units // across, split)

    def problem(self, target: Target) -> str:
        if self.keys * self.rows < self.threads * FRAGMENT // 2:
            return "there are too few keys in a tile for its warps"
        values = self.scores.thread_sums + self.mixed.thread_sums
        return over_limits(gpu_of(target), self.threads, self.words * WORD_BYTES, values)


class GpuAttention(GpuSketch):
    """The sketch for attention on a GPU. It uses tensor cores if the workload may."""

    name = "gpu_attention"
    version = 1
    any_workload = True

    def fits(self, workload: Workload) -> bool:
        return isinstance(workload.core, Attention)

    def precision_for(self, workload: Workload) -> Precision:
        return workload.precision

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        keys = choices_to(workload.args[_KEYS].shape[-1], (16, 32, 64, 128))
        return {
            "rows": choices_to(workload.out.shape[-2], (16, 32, 64, 128)),
            "keys": keys,
            "warps": (1, 2, 4, 8)[: len(keys)],
        }

    def starts(self, workload: Workload, target: Target) -> list[Knobs]:
        """Blocks for every multiprocessor come first, then few tiles of keys, then four warps."""
        *heads, queries, _ = workload.out.shape
        values, ranked = self.knobs(workload, target), []
        for setting in itertools.product(*values.values()):
            layout = _Layout(workload, knobs := dict(zip(values, setting, strict=True)))
            if layout.problem(target):
                continue
            blocks = math.prod(heads) * ceil_div(queries, layout.rows)
            held = layout.keys * (layout.rows + layout.channels) // layout.threads
            drawbacks = (
                held + layout.mixed.thread_sums > _MODEST_VALUES,
                -min(blocks, gpu_of(target).multiprocessors),
                -layout.keys,
                -layout.rows,
                abs(math.log2(layout.threads / (4 * WARP))),
            )
            ranked.append((drawbacks, knobs))
        return [knobs for _, knobs in sorted(ranked, key=lambda each: each[0])[:_STARTS]]

    def emit(self, kernel: GpuKernel, knobs: Knobs) -> None:
        layout = _Layout(kernel.workload, knobs)
        if problem := layout.problem(kernel.target):
            raise InvalidCandidateError(problem)
        *heads, queries, _ = kernel.workload.out.shape
        grid = (math.prod(heads), ceil_div(queries, layout.rows))
        with kernel.launch(math.prod(grid), layout.threads, together=1) as (block, _):
            head, tile = ir.unravel(block, grid)
            _Block(kernel, layout, kernel.let(head), kernel.let(tile * layout.rows)).emit()


class _Block:
    """The loop nest of one block. For the softmax, a team of neighbouring threads has each row."""

    def __init__(self, k: GpuKernel, layout: _Layout, head: Expr, first: Expr) -> None:
        workload, core = k.workload, k.workload.core
        assert isinstance(core, Attention)
        self._k, self._layout, self._core, self._head, self._first = k, layout, core, head, first
        self._precision = workload.precision
        self._heads = axes_of(workload, range(len(workload.out.shape) - 2))
        strides = [tuple(tensor.strides[axis] for tensor in workload.tensors) for axis in (-2, -1)]
        self._queries = LoopAxis(workload.out.shape[-2], strides[0])
        self._keys = LoopAxis(workload.args[_KEYS].shape[-1], strides[1])
        self._channels = LoopAxis(workload.out.shape[-1], strides[1])
        self._memory = k.dynamic_shared(layout.words)
        self._team = layout.threads // layout.rows
        self._row, self._member = k.let(k.thread // self._team), k.let(k.thread % self._team)
        self._top, self._total = k.register(TOP.start(1)), k.register(SUM.start(1))

    def _stager(self, arg: int, depth_axis: int, size: int, depth: int, reach: int) -> Stager:
        workload = self._k.workload
        heads = [(axis.extent, axis.strides[arg]) for axis in self._heads]
        matrix = list(zip(workload.args[arg].shape, workload.args[arg].strides, strict=True))[-2:]
        along = matrix.pop(depth_axis)
        operand = strided_operand(workload, arg, heads, matrix, [along], self._head)
        return Stager(self._k, operand, self._precision, size, depth, reach)

    def _stage(self, stager: Stager, name: str, first: Expr, first_step: Expr) -> Tile:
        tile = stager.tile(self._memory, self._layout.start[name])
        stager.start(tile, first, first_step)
        self._k.device_call("commit_copies")
        stager.finish(tile)
        return tile

    def _factor(self, row: Expr) -> Expr:
        return ir.load(self._memory, self._layout.start["factors"] + row)

    def _set_factor(self, value: Expr) -> None:
        with self._k.when(ir.equal(self._member, 0)):
            self._k.store(self._memory, self._layout.start["factors"] + self._row, value)

    def emit(self) -> None:
        k, layout, size = self._k, self._layout, chunk_size(self._precision)
        count = ceil_div(self._keys.extent, layout.keys)
        of_queries = self._stager(_QUERIES, -1, layout.rows, layout.depth, layout.depth)
        of_keys = self._stager(_KEYS, -2, layout.keys, layout.depth, layout.depth)
        of_values = self._stager(_VALUES, -2, layout.channels, layout.keys, count * layout.keys)
        queries = self._stage(of_queries, "queries", self._first, 0)
        keys = self._stage(of_keys, "keys", 0, 0)
        shares = Tile(self._memory, layout.start["shares"], layout.keys // size)
        mixed = Sums(k, layout.mixed, self._precision, layout.keys // size)
        with k.loop(count, "tile") as tile:
            values = self._stage(of_values, "values", 0, tile * layout.keys)
            k.device_call("wait_for_copies<1>")
            k.barrier()
            scores = Sums(k, layout.scores, self._precision, layout.depth // size)
            scores.add_product(queries, keys)
            stored = scores.store(self._memory, layout.start["sums"])
            k.device_call("wait_for_copies<0>")
            k.barrier()
            with k.when(tile + 1 < count):
                self._stage(of_keys, "keys", (tile + 1) * layout.keys, 0)
            self._softmax(self._scores(stored, tile * layout.keys), shares)
            k.barrier()
            if count > 1:
                mixed.scale_rows(self._factor)
            mixed.add_product(shares, values)
            k.barrier()
        self._set_factor(1.0 / self._total.get())
        self._finish(mixed.store(self._memory, layout.start["sums"]))

    def _column(self, number: Expr) -> Expr:
        """Of this thread's score with that number. The team takes turns at whole chunks."""
        size = chunk_size(self._precision)
        return (number // size * self._team + self._member) * size + number % size

    def _scores(self, stored: StoredSums, first_key: Expr) -> Buffer:
        """This thread's, after their steps. Beyond the last key they are minus infinity."""
        k, keys, count = self._k, self._keys, self._layout.keys // self._team
        scores, width = k.private("scores", count), math.gcd(keys.extent, WIDE)
        wide = aligned_tensors(width, k.origin, [*self._heads, self._queries], keys)
        query = k.let(ir.lesser(self._first + self._row, self._queries.extent - 1))
        line = advance(advance(k.origin, self._heads, self._head), [self._queries], query)
        with k.unrolled(count // WIDE, "run") as run:
            column = k.let(self._column(run * WIDE))
            products = values_of(stored.totals(self._row, column))
            for i in range(WIDE):
                k.store(scores, run * WIDE + i, TOP.start(1))
            for i in range(0, WIDE, width):
                key = k.let(first_key + column + i)
                with k.when(keys.extent % self._layout.keys == 0 or key < keys.extent):
                    at, some = advance(line, [keys], key), products[i : i + width]
                    found = k.applied(self._core.scores, some, at, keys.strides, wide)
                    for j, score in enumerate(found, i):
                        k.store(scores, run * WIDE + j, score)
        return scores

    def _softmax(self, scores: Buffer, shares: Tile) -> None:
        """Writes each score's exponential, and the factor for what the row has mixed so far."""
        k, count, size = self._k, self._layout.keys // self._team, chunk_size(self._precision)
        before = k.register(self._top.get()).get()
        with k.unrolled(count, "i") as i:
            self._top.set(TOP.combine(self._top.get(), ir.load(scores, i)))
        k.fold_lanes(self._top, TOP.combine, self._team)
        # While every key so far is masked, there is no greatest score to take away.
        top = k.let(tirx.Select(self._top.get() > TOP.start(1), self._top.get(), ir.splat(0, 1)))
        factor, total = k.let(tirx.exp(before - top)), k.register(SUM.start(1))
        with k.unrolled(count // size, "chunk") as chunk:
            values = [k.let(tirx.exp(ir.load(scores, chunk * size + i) - top)) for i in range(size)]
            total.set(sum(values, total.get()))
            at = shares.at(self._row, chunk * self._team + self._member)
            shares.put(k, at, values, self._precision)
        k.fold_lanes(total, SUM.combine, self._team)
        self._total.set(self._total.get() * factor + total.get())
        self._set_factor(factor)

    def _scaled(self, values: Sequence[Expr], scale: Expr) -> list[Expr]:
        """The scale is infinite if all keys are masked, and NaN if any score is."""
        if not self._core.clears_nan:
            return [value * scale for value in values]
        is_number = scale < ir.splat(math.inf, 1)
        return [tirx.Select(is_number, value * scale, ir.splat(0, 1)) for value in values]

    def _finish(self, stored: StoredSums) -> None:
        k, layout = self._k, self._layout
        axes = self._heads, [self._queries], self._channels
        output = OutputTile(k, axes, (layout.rows, layout.channels), (self._head, self._first, 0))
        k.barrier()
        for row, column in stored.runs():
            values = self._scaled(values_of(stored.totals(row, column)), k.let(self._factor(row)))
            output.finish([k.let(value) for value in values], row, column)

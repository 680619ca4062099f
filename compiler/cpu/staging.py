"""Copies that a matrix product makes of its operands at run time."""

import math
from collections.abc import Sequence

from tvm import tirx

from trimfleet.compiler.cpu.microkernels import Microkernel
from trimfleet.compiler.cpu.words import as_left, as_words
from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.base import Kernel, Packing
from trimfleet.compiler.kernel.builder import Buffer, Expr, ceil_div, div, load, locate, mod
from trimfleet.compiler.live.formulas import is_live, surely
from trimfleet.compiler.workload import Arg, Conv

# An image with its channels first, and no more than these, is copied a vector of pixels at a time.
_FEW_CHANNELS = 4


def source_of(position: Expr, axis: int, core: Conv, x: Arg) -> tuple[Expr, Expr]:
    """Whether a padded position holds an input pixel, and if so that pixel's offset."""
    at, spread = position - core.window.before[axis], core.spread[axis]
    on_grid = spread == 1 or ir.equal(mod(at, spread), 0)
    inside = ir.both(at >= 0, at <= (x.shape[2 + axis] - 1) * spread, on_grid)
    return inside, div(at, spread) * x.strides[2 + axis]


def padding_word(k: Kernel, microkernel: Microkernel) -> Expr:
    """A word of inputs that stand for zero."""
    zero = ir.splat(k.zero_point(), microkernel.group)
    return k.register(as_words(microkernel, as_left(k, microkernel, zero))).get()


class _Stage:
    """Writes the first argument into scratch memory, as the microkernel's words."""

    def __init__(self, k: Kernel, microkernel: Microkernel, size: int) -> None:
        self.k, self.microkernel = k, microkernel
        self.copy = k.scratch("staged", size, microkernel.word)

    def _values(self, at: Expr, count: int, stride: int) -> Expr:
        return as_left(self.k, self.microkernel, load(self.k.buffers[0], at, count, stride))

    def run(self, to: Expr, start: Expr, count: int, stride: int) -> None:
        """So many inputs along the depth."""
        k, group = self.k, self.microkernel.group
        for first, n in k.vectors(count, k.target.lanes * group):
            values = self._values(start + first * stride, n, stride)
            k.store(self.copy, to + div(first, group), as_words(self.microkernel, values))

    def pixels(self, to: Expr, start: Expr, count: int, channels: int, stride: int) -> None:
        """So many neighbours in a line, whose channels are `stride` apart."""
        k, group = self.k, self.microkernel.group
        words = ceil_div(channels, group)
        for first, n in k.vectors(count, k.target.lanes):
            planes = [
                k.let(self._values(start + first + c * stride, n, 1)) for c in range(channels)
            ]
            planes += [ir.filled(0, planes[0])] * (words * group - channels)
            k.store(self.copy, to + first * words, as_words(self.microkernel, ir.zipped(planes)))

    def fill(self, to: Expr, count: int, word: Expr) -> None:
        for first, n in self.k.vectors(count, self.k.target.lanes):
            self.k.store(self.copy, to + first, ir.splat(word, n))


def stage_rows(k: Kernel, microkernel: Microkernel, staged: Arg, shares: int) -> Buffer:
    """A matmul's left operand."""
    x, stage = k.workload.args[0], _Stage(k, microkernel, staged.size)
    *rows, (depth, stride) = zip(x.shape, x.strides, strict=True)
    with k.shared_loop(ir.length(rows), "row", min(abs(shares), 1)) as row:
        stage.run(row * staged.shape[-1], k.let(x.offset + locate(row, rows)), depth, stride)
    return stage.copy


def stage_image(
    k: Kernel, microkernel: Microkernel, core: Conv, staged: Arg, shares: int
) -> Buffer:
    """Pads a convolution's input and puts its channels last."""
    x, stage = k.workload.args[0], _Stage(k, microkernel, staged.size)
    batch, words, *outer, width = staged.shape
    channels, before = x.shape[1] // core.groups, core.window.before[-1]
    by_planes = x.shape[1] <= _FEW_CHANNELS and x.strides[-1] == core.groups == core.spread[-1] == 1
    with k.shared_loop(batch * math.prod(outer), "line", min(abs(shares), 1)) as line:
        image, *positions = ir.unravel(line, (batch, *outer))
        sources = [source_of(position, axis, core, x) for axis, position in enumerate(positions)]
        has_pixels = ir.both(*(inside for inside, _ in sources))
        start = k.let(x.offset + image * x.strides[0] + sum(offset for _, offset in sources))
        to, padding = k.let(line * width * words), padding_word(k, microkernel)
        if by_planes and before >= 0 and surely(before < width):
            stage.fill(to, width * words, padding)
            with k.when(has_pixels):
                count = ir.lesser(x.shape[-1], width - before)
                stage.pixels(to + before * words, start, count, channels, x.strides[1])
        else:
            with k.loop(width, "x") as column:
                is_pixel, offset = source_of(column, len(outer), core, x)
                inside, pixel = ir.both(has_pixels, is_pixel), k.let(to + column * words)
                with k.when(inside), k.loop(core.groups, "group") as group:
                    at = k.let(start + offset + group * channels * x.strides[1])
                    stage.run(pixel + group * (words // core.groups), at, channels, x.strides[1])
                with k.when(ir.negated(inside)):
                    stage.fill(pixel, words, padding)
    return stage.copy


def _transposed(k: Kernel, rows: Sequence[Expr]) -> Sequence[Expr]:
    """A square of vectors. Zipping its two halves, once for each bit of an index, turns it."""
    size, half = len(rows), len(rows) // 2
    for _ in range(size.bit_length() - 1):
        orders = ([i // 2 + i % 2 * size + at for i in range(size)] for at in (0, half))
        low, high = orders
        rows = [
            k.let(tirx.Shuffle([rows[i], rows[i + half]], order))
            for i in range(half)
            for order in (low, high)
        ]
    return rows


def pack_right(k: Kernel, arg: int, packing: Packing, shares: int, wanted: Expr = True) -> Buffer:
    """What `Packing.apply` does ahead of time, for a right operand that is not constant.

    Past the last of a live number of columns, a panel may repeat that one.
    """
    source, width, lanes = packing.source, packing.width, k.target.lanes
    *walk, (columns, stride) = zip(source.shape, source.strides, strict=True)
    batch, depth = walk[: packing.outer], walk[packing.outer :]
    steps, panels = ir.length(depth), ceil_div(columns, width)
    whole, tail = divmod(columns, width)
    packed = k.scratch("packed", packing.size)
    # A transposed operand is turned a square at a time.
    turned = steps - steps % lanes if ir.merged(depth) == [(steps, 1)] and lanes > 1 else 0

    def squares(to: Expr, start: Expr, count: int, last: Expr) -> None:
        """`last` is the last column that may be read, or None if all may."""
        with k.loop(count // lanes, "columns") as i, k.loop(turned // lanes, "steps") as j:
            at, corner = k.let(start + (i * stride + j) * lanes), to + (j * width + i) * lanes
            own = [c if last is None else ir.lesser(c, last - i * lanes) for c in range(lanes)]
            rows = [k.let(load(k.buffers[arg], at + c * stride, lanes)) for c in own]
            for step, vector in enumerate(_transposed(k, rows)):
                k.store(packed, corner + step * width, vector)

    def live_panel_of(to: Expr, start: Expr, count: Expr) -> None:
        if turned:
            squares(to, start, width, count - 1)
        with k.loop(steps - turned, "step") as step:
            line, at = to + (turned + step) * width, start + locate(turned + step, depth)
            with k.when(count < width):
                for c, n in k.vectors(width, lanes):
                    k.store(packed, line + c, ir.splat(0, n))
            for c, n in k.vectors(count, lanes):
                k.store(packed, line + c, load(k.buffers[arg], at + c * stride, n, stride))

    def panel_of(to: Expr, start: Expr, count: int) -> None:
        if squared := count - count % lanes if turned else 0:
            squares(to, start, squared, None)
        for first, last, done in ((0, turned, squared), (turned, steps, 0)):
            with k.loop(last - first, "step") as step:
                line, at = to + (first + step) * width, start + locate(first + step, depth)
                for c, n in k.vectors(count - done, lanes):
                    value = load(k.buffers[arg], at + (done + c) * stride, n, stride)
                    k.store(packed, line + done + c, value)
                for c, n in k.vectors(width - count, lanes):
                    k.store(packed, line + count + c, ir.splat(0, n))

    items = ir.length(batch) * panels
    with k.when(wanted), k.shared_loop(items, "panel", min(abs(shares), 1)) as item:
        panel = mod(item, panels)
        start = k.let(source.offset + locate(div(item, panels), batch) + panel * width * stride)
        to = k.let(item * steps * width)
        if is_live(columns):
            live_panel_of(to, start, k.let(ir.lesser(columns - panel * width, width)))
            return packed
        variants = [(width, not tail or panel < whole), (tail, panel >= whole)]
        for count, condition in variants[not whole : 1 + bool(tail)]:
            with k.when(condition):
                panel_of(to, start, count)
    return packed

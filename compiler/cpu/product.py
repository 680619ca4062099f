"""Sees a convolution or a matmul as a batch of matrix products, without moving any data."""

import math
from dataclasses import dataclass

from trimfleet.compiler.cpu.microkernels import FMA, Microkernel
from trimfleet.compiler.cpu.words import WordPacking
from trimfleet.compiler.kernel.base import LoopAxis, Packing, axes_of
from trimfleet.compiler.kernel.builder import Walk, ceil_div, length, merged
from trimfleet.compiler.live.formulas import is_live
from trimfleet.compiler.workload import Arg, Conv, Ints, Workload, channels_last

# With fewer words in a pixel, choosing each tap's address costs more than a padded copy.
_LEAST_TAP_WORDS = 16


@dataclass(frozen=True)
class Product:
    """A convolution or a matmul, seen as a batch of matrix products.

    out[batch, row, column] = sum over depth of left[batch, row, depth] * right[..., column].

    The axes carry strides for the epilogue's tensors; the two operands have walks of their own. The
    left one's count the microkernel's words.

    `staged` is the copy that `left` refers to, if the input needs one: in words, padded, and with
    its channels last. If the product `skirts` the padding instead, a tap that falls there must not
    be read from `left`.
    """

    batch: list[LoopAxis]
    rows: list[LoopAxis]
    columns: LoopAxis
    left_offset: int
    left_batch: Walk
    left_rows: Walk
    left_depth: Walk
    right: Arg
    right_batch_axes: int
    staged: Arg | None = None
    skirts: bool = False
    microkernel: Microkernel = FMA

    @property
    def batches(self) -> int:
        return length(self.left_batch)

    @property
    def height(self) -> int:
        return length(self.left_rows)

    @property
    def depth(self) -> int:
        return length(self.left_depth)

    @property
    def run(self) -> tuple[int, int]:
        """The innermost stretch of the depth that has one stride: (extent, stride)."""
        return self.left_depth[-1] if self.skirts else (merged(self.left_depth) or [(1, 0)])[-1]

    def packing(self, width: int) -> Packing:
        microkernel, outer = self.microkernel, self.right_batch_axes
        if microkernel.word == "float32":
            return Packing(self.right, outer, width)
        return WordPacking(self.right, outer, width, microkernel.word, microkernel.right)


def _walk(arg: Arg, axes: Ints) -> Walk:
    return [(arg.shape[axis], arg.strides[axis]) for axis in axes]


def _in_words(x: Arg, axis: int, channels: int, microkernel: Microkernel) -> Arg | None:
    """The input as words, where it lies. None unless each run of `channels` along `axis` fills
    whole words of the microkernel's type.
    """
    group = microkernel.group
    if x.dtype != microkernel.left:
        return None
    if group == 1:
        return x
    others = [stride for each, stride in enumerate(x.strides) if each != axis]
    if x.strides[axis] != 1 or any(n % group for n in (channels, x.offset, *others)):
        return None
    shape = tuple(n // group if each == axis else n for each, n in enumerate(x.shape))
    strides = tuple(1 if each == axis else n // group for each, n in enumerate(x.strides))
    return Arg(shape, strides, x.offset // group)


def _matmul(workload: Workload, microkernel: Microkernel) -> Product:
    x, right = workload.args[:2]
    row, column = len(x.shape) - 2, len(x.shape) - 1
    left, staged = _in_words(x, column, x.shape[column], microkernel), None
    if left is None:
        left = staged = Arg.dense((*x.shape[:-1], ceil_div(x.shape[-1], microkernel.group)))
    # Where the right operand repeats, a batch axis is just more rows.
    batch = tuple(axis for axis in range(row) if right.strides[axis])
    rows = (*(axis for axis in range(row) if axis not in batch), row)
    shape, strides = zip(*_walk(right, (*batch, row, column)), strict=True)
    return Product(
        batch=axes_of(workload, batch),
        rows=axes_of(workload, rows),
        columns=LoopAxis(right.shape[column], tuple(t.strides[column] for t in workload.tensors)),
        left_offset=left.offset,
        left_batch=_walk(left, batch),
        left_rows=_walk(left, rows),
        left_depth=_walk(left, (column,)),
        right=Arg(shape, strides, right.offset),
        right_batch_axes=len(batch),
        staged=staged,
        microkernel=microkernel,
    )


def _conv(workload: Workload, core: Conv, microkernel: Microkernel, *, may_skirt: bool) -> Product:
    (given, weights), out = workload.args[:2], workload.out
    window, spatial = core.window, range(2, len(out.shape))
    inputs, outputs = ceil_div(weights.shape[1], microkernel.group), weights.shape[0] // core.groups
    reach = window.reach(out.shape[2:])
    axes = zip(reach, given.shape[2:], window.after, strict=True)
    overhangs = any(after > 0 if is_live(n) else r > n for r, n, after in axes)
    is_padded = overhangs or any(window.before)
    x, staged = _in_words(given, 1, weights.shape[1], microkernel), None
    skirts = is_padded and may_skirt and inputs >= _LEAST_TAP_WORDS
    if x is None or math.prod(core.spread) > 1 or x.strides[1] not in (0, 1):
        x = None
    if x is None or (is_padded and not (skirts and x.strides[1])):
        shape = (given.shape[0], core.groups * inputs, *reach)
        x = staged = Arg.dense(shape, channels_last(len(shape)))
        skirts = False
    before = sum(window.before[a - 2] * x.strides[a] for a in spatial) if skirts else 0
    channel = tuple(tensor.strides[1] for tensor in workload.tensors)
    pixels = [(out.shape[a], x.strides[a] * window.stride[a - 2]) for a in spatial]
    taps = [(window.size[a - 2], x.strides[a] * window.dilation[a - 2]) for a in spatial]
    right = [
        (core.groups, outputs * weights.strides[0]),
        *_walk(weights, (*spatial, 1)),
        (outputs, weights.strides[0]),
    ]
    shape, strides = zip(*right, strict=True)
    return Product(
        batch=[LoopAxis(core.groups, tuple(outputs * stride for stride in channel))],
        rows=axes_of(workload, (0, *spatial)),
        columns=LoopAxis(outputs, channel),
        left_offset=x.offset - before,
        left_batch=[(core.groups, inputs * x.strides[1])],
        left_rows=[(out.shape[0], x.strides[0]), *pixels],
        left_depth=[*taps, (inputs, x.strides[1])],
        right=Arg(shape, strides, weights.offset),
        right_batch_axes=1,
        staged=staged,
        skirts=skirts,
        microkernel=microkernel,
    )


def as_product(
    workload: Workload, microkernel: Microkernel = FMA, *, may_skirt: bool = False
) -> Product:
    core = workload.core
    if isinstance(core, Conv):
        return _conv(workload, core, microkernel, may_skirt=may_skirt)
    return _matmul(workload, microkernel)

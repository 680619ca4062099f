"""A workload: one core operator and the elementwise steps fused after it.

Every argument is a strided view of a flat buffer, as in numpy. Layout is therefore no more than a
choice of strides, and transposes, slices and broadcasts cost nothing. A size or a stride may be a
formula, whose symbols the kernel gets at run time.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import ClassVar, Literal

import msgspec
import numpy as np
from msgspec import UNSET, Struct, UnsetType

from trimfleet.compiler import pointwise
from trimfleet.compiler.live.formulas import Extent, Shape, Symbol, shape_at, symbols_in, value_at
from trimfleet.compiler.live.inputs import Point
from trimfleet.compiler.narrow_floats import NARROW_FLOATS
from trimfleet.core.precision import Precision
from trimfleet.runtime.tensors import Array

Ints = tuple[int, ...]
FLOAT_BYTES = 4
SEVEN_BIT_LIMIT = 64
"""Two products of such a weight and a uint8 add up within an int16."""
_FLAGS = {Precision.FLOAT16: "reduced", Precision.BFLOAT16: "bfloat16", Precision.TF32: "tf32"}


def dense_strides(shape: Ints, order: Sequence[int] | None = None) -> Ints:
    """Strides without gaps, with the axes stored in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def channels_last(rank: int) -> Ints:
    return (0, *range(2, rank), 1)


class Arg(Struct, frozen=True):
    """A tensor that a kernel reads or writes, as a strided view of flat memory.

    Strides and offset count elements. An axis of size one has stride 0, so digests agree.
    """

    shape: Shape
    strides: Shape
    offset: Extent = 0
    constant: bool = False
    other_dtype: str | UnsetType = UNSET
    """Unset for float32, so that it is left out of the digest. Read `dtype`."""

    @staticmethod
    def of(
        shape: Ints,
        strides: Ints,
        offset: int = 0,
        *,
        constant: bool = False,
        dtype: str = "float32",
    ) -> "Arg":
        strides = tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True))
        return Arg(shape, strides, offset, constant, UNSET if dtype == "float32" else dtype)

    @staticmethod
    def dense(
        shape: Ints,
        order: Sequence[int] | None = None,
        *,
        constant: bool = False,
        dtype: str = "float32",
    ) -> "Arg":
        return Arg.of(shape, dense_strides(shape, order), constant=constant, dtype=dtype)

    def at(self, sizes: Sequence[int]) -> "Arg":
        """With these values for its symbols."""
        shape, strides = shape_at(self.shape, sizes), shape_at(self.strides, sizes)
        offset = value_at(self.offset, sizes)
        return Arg.of(shape, strides, offset, constant=self.constant, dtype=self.dtype)

    @property
    def symbols(self) -> set[Symbol]:
        return symbols_in(*self.shape, *self.strides, self.offset)

    @property
    def dtype(self) -> str:
        return "float32" if self.other_dtype is UNSET else self.other_dtype

    @property
    def storage(self) -> str:
        """The type of its buffer's elements. Narrow floats are stored as their bits."""
        if self.dtype in NARROW_FLOATS:
            return "uint16"
        return "uint8" if self.dtype == "bool" else self.dtype

    @property
    def itemsize(self) -> int:
        return np.dtype(self.storage).itemsize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """How long the buffer must be."""
        reach = (max(0, (n - 1) * s) for n, s in zip(self.shape, self.strides, strict=True))
        return self.offset + sum(reach) + 1

    def view(self, flat: Array) -> Array:
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat[self.offset :], self.shape, strides)


class Window(Struct, frozen=True):
    """A sliding window, an entry for each spatial axis. The output's shape says where it ends."""

    size: Ints
    stride: Ints
    dilation: Ints
    before: Ints
    after: Ints

    def reach(self, positions: Ints) -> Ints:
        """The padded input extent that so many window positions cover."""
        axes = zip(positions, self.size, self.stride, self.dilation, strict=True)
        return tuple((n - 1) * s + (k - 1) * d + 1 for n, k, s, d in axes)


class Step(Struct, frozen=True):
    """An epilogue step. `core` is the core's result, `arg` reads argument `inputs[0]`, and any
    other op is one of `pointwise.ALL_OPS` applied to the earlier steps `inputs`.
    """

    op: str
    inputs: Ints = ()


class _Core(Struct, frozen=True, tag=str.lower):
    """The operator at the heart of a workload.

    `arity` says how many of a workload's arguments are the core's; the rest are fused ones.
    """

    arity: ClassVar[int] = 1


class Map(_Core, frozen=True):
    """No core: the epilogue is all there is."""

    arity: ClassVar[int] = 0


class Conv(_Core, frozen=True, omit_defaults=True):
    """A convolution of the input (n, c, ...) with the weights (out, c / groups, ...)."""

    arity: ClassVar[int] = 2
    window: Window
    groups: int
    spread: Ints
    zero_point: bool = False


class Matmul(_Core, frozen=True, omit_defaults=True):
    """A product of (..., m, k) by (..., k, n), with the leading axes already broadcast."""

    arity: ClassVar[int] = 2
    zero_point: bool = False


class Attention(_Core, frozen=True):
    """softmax(queries @ keys) @ values, along the last axis, with the leading axes broadcast.

    The steps `scores` come between the first product and the softmax. Their arguments follow the
    three operands, and all are counted in `parts`. If it `clears_nan`, a row whose softmax is NaN,
    as when every key is masked, gives zeros.
    """

    scores: tuple[Step, ...]
    parts: int
    clears_nan: bool = False


class Pool(_Core, frozen=True):
    window: Window
    op: Literal["max", "mean"]
    count_padding: bool = False


class Reduce(_Core, frozen=True):
    """A reduction. Reduced axes stay, with size one."""

    axes: Ints
    op: Literal["sum", "mean", "max", "min"]


class Extremes(_Core, frozen=True):
    """Two values: the least and the greatest of the whole input."""


class Softmax(_Core, frozen=True):
    axes: Ints
    log: bool = False


class Normalize(_Core, frozen=True, omit_defaults=True):
    """Normalises to zero mean and unit variance; scale and shift are the epilogue's.

    An `rms` norm takes no mean away, and divides by the root of the mean square.
    """

    axes: Ints
    epsilon: float
    rms: bool = False


class Concat(_Core, frozen=True):
    axis: int
    parts: int


class Lookup(_Core, frozen=True):
    """Picks places along `axis` of a table, as `numpy.take` does in its mode "clip".

    The arguments are the table and the indices. If it is `weighted`, a third holds weights, both
    have the shape (outputs, taps), and each output is the weighted sum of its taps: a resize.
    """

    axis: int
    weighted: bool = False


class Generic(_Core, frozen=True):
    """An operator without a sketch of ours: TVM's loop nest for it, as JSON. Its tensors are
    dense and row-major, and nothing fuses with it.
    """

    name: str
    function: str
    parts: int
    iterations: int


Core = (
    Map
    | Conv
    | Matmul
    | Attention
    | Pool
    | Reduce
    | Extremes
    | Softmax
    | Normalize
    | Concat
    | Lookup
    | Generic
)


class Workload(Struct, frozen=True, omit_defaults=True):
    """One core operator and the elementwise steps fused after it, with shapes and layouts.

    The last step is the result. The epilogue's arguments are broadcast to the output's shape.

    Cores that compute take and give float32, with these exceptions. A product of uint8 inputs and
    constant int8 weights gives exact int32 sums. A depthwise convolution, a pool or a reduction may
    also read uint8, and a max pool then gives uint8. On a GPU, any tensor that is not constant may
    be one of `NARROW_FLOATS`. The output may have gaps, where it is a part of a concatenation; a
    kernel must leave those alone.

    A `reduced` product may round its two operands to float16, and a `bfloat16` or `tf32` one to
    that type. A `direct` convolution must keep zeros and ties exact, so each output has to be
    computed from its own window alone. A `seven_bit` product's weights lie within `SEVEN_BIT_LIMIT`
    of zero.

    A live workload has `sizes`: each symbol's value at which it is timed. Its kernels are right at
    all others too. Workloads that differ only in those are versions. They must pack their weights
    alike, so they all choose how by the same `typical` sizes, which are the whole model's.
    """

    core: Core
    args: tuple[Arg, ...]
    epilogue: tuple[Step, ...]
    out: Arg
    reduced: bool = False
    direct: bool = False
    bfloat16: bool = False
    sizes: Ints = ()
    typical: tuple[Point, ...] = ()
    seven_bit: bool = False
    tf32: bool = False

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @staticmethod
    def decode(definition: bytes) -> "Workload":
        return _DECODER.decode(definition)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.encode()).hexdigest()

    @property
    def digest_at_any_size(self) -> str:
        """The same for all of a live workload's versions."""
        return msgspec.structs.replace(self, sizes=()).digest

    @property
    def arity(self) -> int:
        return core_arity(self.core)

    @property
    def tensors(self) -> tuple[Arg, ...]:
        """The kernel's parameters, in order."""
        return (*self.args, self.out)

    @property
    def symbols(self) -> set[Symbol]:
        return set().union(*(tensor.symbols for tensor in self.tensors))

    def at(self, sizes: Sequence[int]) -> "Workload":
        """As a workload of fixed sizes."""
        if not self.sizes:
            return self
        *args, out = (tensor.at(sizes) for tensor in self.tensors)
        return msgspec.structs.replace(self, args=tuple(args), out=out, sizes=(), typical=())

    @property
    def timed(self) -> "Workload":
        return self.at(self.sizes)

    @property
    def basic(self) -> bool:
        """Whether it is all float32, has fixed sizes and a core that every target takes, and leaves
        no gaps in its output.
        """
        return (
            not self.sizes
            and all(tensor.dtype == "float32" for tensor in self.tensors)
            and not any(step.op in pointwise.TYPED_OPS for step in self.epilogue)
            and not isinstance(self.core, Lookup | Attention | Extremes)
            and not (isinstance(self.core, Normalize) and self.core.rms)
            and self.out.span == self.out.size
        )

    @property
    def precision(self) -> Precision:
        """The narrowest type in which it may multiply."""
        if self.multiplies_integers:
            return Precision.INT8
        marked = (precision for precision, flag in _FLAGS.items() if getattr(self, flag))
        return next(marked, Precision.FLOAT32)

    def rounding_to(self, precision: Precision) -> "Workload":
        """The same float32 workload, but it may round its operands to this float type."""
        if precision is Precision.FLOAT32:
            return self
        return msgspec.structs.replace(self, **{_FLAGS[precision]: True})

    @property
    def multiplies_integers(self) -> bool:
        return isinstance(self.core, Conv | Matmul) and self.args[1].dtype == "int8"

    @property
    def depthwise(self) -> bool:
        core = self.core
        return (
            isinstance(core, Conv)
            and not self.multiplies_integers
            and 1 < core.groups == self.args[0].shape[1] == self.out.shape[1]
            and set(core.spread) == {1}
        )

    @property
    def kind(self) -> str:
        if isinstance(self.core, Generic):
            return self.core.name
        return "depthwise" if self.depthwise else type(self.core).__name__.lower()

    @property
    def flops(self) -> int:
        """This and the bytes are at the sizes that are timed."""
        return value_at(self.live_flops, self.sizes)

    @property
    def live_flops(self) -> Extent:
        match self.core:
            case Conv():
                each = 2 * math.prod(self.args[1].shape[1:])
            case Matmul():
                each = 2 * self.args[0].shape[-1]
            case Pool(window=window):
                each = math.prod(window.size)
            case Attention():
                (depth, keys), channels = self.args[1].shape[-2:], self.out.shape[-1]
                each = keys * (2 * depth + 2 * channels + 5) // channels
            case Reduce() | Extremes():
                each = self.args[0].size // self.out.size
            case Softmax() | Normalize():
                each = 5
            case Lookup(weighted=True):
                each = 2 * self.args[1].shape[-1]
            case Generic(iterations=iterations):
                each = max(1, iterations // self.out.size)
            case _:
                each = 0
        return self.out.size * (each + sum(s.op not in ("core", "arg") for s in self.epilogue))

    def _bytes_touched(self) -> list[int]:
        tensors = self.timed.tensors
        counts = [min(arg.size, arg.span) for arg in tensors]
        if isinstance(self.core, Lookup):  # It reads only the rows that it picks.
            counts[0] = min(counts[0], tensors[-1].size)
        return [count * arg.itemsize for count, arg in zip(counts, self.tensors, strict=True)]

    @property
    def moved_bytes(self) -> int:
        return sum(self._bytes_touched())

    @property
    def weight_bytes(self) -> int:
        touched = zip(self._bytes_touched(), self.tensors, strict=True)
        return sum(size for size, arg in touched if arg.constant)


def operands_of(op: object) -> int:
    """How many of its first arguments a product or attention multiplies; 0 for the rest."""
    if isinstance(op, Attention):
        return 3
    return 2 if isinstance(op, Conv | Matmul) else 0


def core_arity(core: Core) -> int:
    if isinstance(core, Lookup):
        return 3 if core.weighted else 2
    if isinstance(core, Conv | Matmul) and core.zero_point:
        return 3
    return core.parts if isinstance(core, Concat | Attention | Generic) else core.arity


# Made on import, so that forked children do not each analyse the types again.
_DECODER = msgspec.json.Decoder(Workload)

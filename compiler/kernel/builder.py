"""Writes low-level TIR: flat buffers, explicit vectors, loops exactly as they will run.

Going around TVM's schedule language and its lowering passes leaves LLVM as the only real cost of
a build, and lets sketches treat ragged edges without predicates in their inner loops.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from tvm import tirx
from tvm.ir import PointerType, PrimType, StringImm, TensorLoad

from trimfleet.compiler.kernel import settings
from trimfleet.compiler.live.formulas import (
    common_factor,
    expression,
    is_extent,
    is_live,
    least,
    surely,
)

Expr = Any
"""A TIR expression; or a Python number or a formula, where the value follows from the workload."""
Buffer = Any
Walk = Sequence[tuple[int, int]]
"""Nested axes as (extent, stride), outermost first."""
THREADS_FUNCTION = "trimfleet_threads"


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def div(a: Expr, b: Expr) -> Expr:
    """For a >= 0, which spares the sign fix-ups of floor division."""
    return a // b if isinstance(a, int) and is_extent(b) else tirx.truncdiv(a, b)


def mod(a: Expr, b: Expr) -> Expr:
    return a % b if isinstance(a, int) and is_extent(b) else tirx.truncmod(a, b)


def lesser(a: Expr, b: Expr) -> Expr:
    return least(a, b) if is_extent(a) and is_extent(b) else tirx.min(a, b)


def choose(condition: Expr, yes: Expr, no: Expr) -> Expr:
    if isinstance(condition, bool) or (isinstance(yes, int) and yes == no):
        return no if condition is False else yes
    return tirx.Select(condition, yes, no)


def both(*conditions: Expr) -> Expr:
    if any(condition is False for condition in conditions):
        return False
    unknown = [condition for condition in conditions if condition is not True]
    return tirx.all(*unknown) if unknown else True


def negated(condition: Expr) -> Expr:
    return not condition if isinstance(condition, bool) else tirx.Not(condition)


def equal(a: Expr, b: int) -> Expr:
    return a == b if isinstance(a, int) and isinstance(b, int) else tirx.EQ(a, b)


def within(a: Expr, extent: int) -> Expr:
    """0 <= a < extent, in one comparison."""
    if isinstance(a, int):
        return both(a >= 0, a < extent)
    return tirx.reinterpret("uint32", expression(a)) < expression(extent).astype("uint32")


def merged(walk: Walk) -> list[tuple[int, int]]:
    """The same walk with as few axes as possible."""
    axes: list[tuple[int, int]] = []
    for extent, stride in walk:
        if axes and axes[-1][1] == extent * stride:
            axes[-1] = (axes[-1][0] * extent, stride)
        elif extent != 1:
            axes.append((extent, stride))
    return axes


def length(walk: Walk) -> int:
    return math.prod(extent for extent, _ in walk)


def unravel(index: Expr, extents: Sequence[int]) -> list[Expr]:
    digits = []
    for extent in reversed(extents[1:]):
        digits.append(mod(index, extent))
        index = div(index, extent)
    return [index, *reversed(digits)] if extents else []


def locate(index: Expr, walk: Walk) -> Expr:
    """The offset of the walk's `index`-th element."""
    axes = merged(walk)
    digits = unravel(index, [extent for extent, _ in axes])
    return sum(digit * stride for digit, (_, stride) in zip(digits, axes, strict=True) if stride)


def tail_widths(extent: Expr, lanes: int) -> list[int]:
    """Of the vectors in `Builder.tail`. For a live extent, each is a quarter of the one before."""
    if is_extent(extent) and not is_live(extent % lanes):
        return [extent % lanes] if extent % lanes else []
    step, widths = math.gcd(common_factor(extent) if is_extent(extent) else 1, lanes), [lanes]
    while widths[-1] > step:
        widths.append(max(1, widths[-1] // step // 4) * step)
    return widths[1:]


def vector_widths(extent: int, lanes: int) -> list[int]:
    """Of all that `Builder.vectors` yields, rising."""
    return sorted(tail_widths(extent, lanes)) + ([lanes] if extent // lanes else [])


def odd(number: int) -> int:
    """Or the next, if it is even."""
    return number // 2 * 2 + 1


def type_of(value: Expr) -> str:
    return str(value.ty.dtype)


def lanes_of(value: Expr) -> int:
    return int(type_of(value).partition("x")[2] or 1)


def splat(value: Expr, lanes: int) -> Expr:
    if isinstance(value, int | float):
        value = tirx.const(float(value), "float32")
    return value if lanes_of(value) == lanes else tirx.Broadcast(value, lanes)


def cast(value: Expr, dtype: str) -> Expr:
    """Each lane to the scalar type `dtype`."""
    lanes = lanes_of(value)
    wanted = dtype if lanes == 1 else f"{dtype}x{lanes}"
    return value if type_of(value) == wanted else tirx.Cast(wanted, value)


def filled(value: float, like: Expr) -> Expr:
    """A constant of the same type and lanes."""
    return splat(tirx.const(value, type_of(like).partition("x")[0]), lanes_of(like))


def reinterpreted(value: Expr, dtype: str) -> Expr:
    """The same bits, as lanes of the scalar type `dtype`."""
    size = lanes_of(value) * np.dtype(type_of(value).partition("x")[0]).itemsize
    lanes = size // np.dtype(dtype).itemsize
    wanted = dtype if lanes == 1 else f"{dtype}x{lanes}"
    return value if type_of(value) == wanted else tirx.reinterpret(wanted, value)


def joined(vectors: Sequence[Expr]) -> Expr:
    """One after another."""
    return tirx.Shuffle(vectors, list(range(sum(map(lanes_of, vectors)))))


def zipped(vectors: Sequence[Expr]) -> Expr:
    """The first lane of each, then the second of each, and so on."""
    lanes, count = lanes_of(vectors[0]), len(vectors)
    return tirx.Shuffle(vectors, [i * lanes + lane for lane in range(lanes) for i in range(count)])


def address(buffer: Buffer, index: Expr) -> Expr:
    """As an integer."""
    return tirx.reinterpret("uint64", tirx.address_of(tirx.BufferLoad(buffer, [index])))


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    lanes = lanes_of(a)
    return tirx.call_llvm_pure_intrin(
        type_of(a), "llvm.fmuladd", a, splat(b, lanes), splat(c, lanes)
    )


def load(buffer: Buffer, index: Expr, lanes: int = 1, stride: int = 1) -> Expr:
    if lanes == 1 or stride == 0:
        value = tirx.BufferLoad(buffer, [index])
        return value if lanes == 1 else tirx.Broadcast(value, lanes)
    return tirx.BufferLoad(buffer, [tirx.Ramp(index, stride, lanes)])


def declare(
    name: str, size: int, dtype: str = "float32", scope: str = "", *, alignment: int = 64
) -> Buffer:
    return tirx.decl_buffer(
        (expression(size) if is_live(size) else size,),
        dtype,
        name,
        scope=scope,
        data_alignment=alignment,
        layout=None,
    )


class Builder:
    """Collects statements; `with` blocks nest as the generated code does.

    `threads` is the count that the kernel is tuned for. It may be run on any other.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._blocks: list[list[Any]] = [[]]
        self.has_live_sizes = False
        self.llvm = ""
        """Functions in LLVM's language that the code calls. They are inlined."""
        self.settings: list[int] = []

    def body(self) -> Any:
        body = _sequence(self._blocks[0])
        if not self.llvm:
            return body
        return tirx.AttrStmt(0, "pragma_import_llvm", StringImm(self.llvm), body)

    @contextlib.contextmanager
    def _nested(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        self._blocks.append([])
        yield
        inner = self._blocks.pop()
        if inner:
            self._blocks[-1].append(wrap(_sequence(inner)))

    @contextlib.contextmanager
    def loop(self, extent: Expr, name: str, kind: Any = tirx.ForKind.SERIAL) -> Iterator[Expr]:
        if isinstance(extent, int) and extent == 1:
            yield 0
            return
        if isinstance(extent, int) and extent == 0:
            with self.when(False):
                yield 0
            return
        var = tirx.Var(name, "int32")
        with self._nested(lambda body: tirx.For(var, 0, extent, kind, body)):
            yield var

    def running_threads(self) -> Expr:
        """How many tasks a parallel loop is divided into on this call. The runtime says."""
        return self.let(tirx.call_extern("int32", THREADS_FUNCTION))

    def setting(self, value: int) -> Expr:
        """An int32 that is read when the kernel runs, so that the code does not depend on it."""
        self.settings.append(value)
        return self.opaque(settings.read(len(self.settings) - 1))

    def opaque(self, value: Expr) -> Expr:
        """As `let`, but TVM's analyzer does not spend time on where the value came from."""
        return value if isinstance(value, int) else self.let(self.register(expression(value)).get())

    def even_runs(self, total: int, runs: Expr) -> Callable[[Expr], Expr]:
        """Cuts `total` into nearly equal runs: gives where a run begins, by its number."""
        whole = expression(total)
        size, longer = self.let(div(whole, runs)), self.let(mod(whole, runs))
        return lambda run: run * size + lesser(run, longer)

    @contextlib.contextmanager
    def shared_loop(self, extent: int, name: str, shares: int) -> Iterator[Expr]:
        """Each thread takes `shares` runs of the loop, interleaved with others'; 0 is serial."""
        if shares <= 1 or surely(extent <= self.threads * shares):
            kind = tirx.ForKind.PARALLEL if shares else tirx.ForKind.SERIAL
            with self.loop(extent, name, kind) as index:
                yield index
            return
        threads = self.running_threads()
        start_of = self.even_runs(extent, threads * shares)
        with self.loop(threads * shares, "piece", tirx.ForKind.PARALLEL) as dealt:
            piece = self.let(mod(dealt, shares) * threads + div(dealt, shares))
            start = self.let(start_of(piece))
            with self.loop(start_of(piece + 1) - start, name) as index:
                yield start + index

    @contextlib.contextmanager
    def even_part(
        self, part: Expr, parts: int, total: int, name: str
    ) -> Iterator[tuple[Expr, Expr]]:
        """Loops over one of `parts` nearly equal runs of `total`: yields its start and an index."""
        size, longer = divmod(total, parts)
        start = self.let(part * size + (lesser(part, longer) if longer else 0))
        with self.loop(choose(part < longer, size + 1, size) if longer else size, name) as index:
            yield start, index

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        if condition is True:
            yield
        elif condition is False:
            self._blocks.append([])
            yield
            self._blocks.pop()
        else:
            with self._nested(lambda body: tirx.IfThenElse(condition, body, None)):
                yield

    def repeat_while(self, condition: Expr) -> contextlib.AbstractContextManager[None]:
        return self._nested(lambda body: tirx.While(condition, body))

    def vectors(self, extent: Expr, lanes: int) -> Iterator[tuple[Expr, int]]:
        """Covers `extent` with a loop of full vectors, and then its `tail`: (start, lanes)."""
        whole = extent // lanes if is_extent(extent) else self.let(div(extent, lanes))
        if not surely(equal(whole, 0)):
            with self.loop(whole, "vector") as index:
                yield index * lanes, lanes
        yield from self.tail(extent, lanes)

    def tail(self, extent: Expr, lanes: int) -> Iterator[tuple[Expr, int]]:
        """Covers what full vectors leave: with one narrower vector, or with loops of a few."""
        left = extent % lanes if is_extent(extent) else mod(extent, lanes)
        if isinstance(left, int):
            if left:
                yield extent - left, left
            return
        for width in tail_widths(extent, lanes):
            left = self.let(left)
            with self.loop(div(left, width), "tail") as index:
                yield extent - left + index * width, width
            left = mod(left, width)

    def let(self, value: Expr) -> Expr:
        if isinstance(value, int):
            return value
        value = expression(value)
        scalar = value.value if isinstance(value, tirx.Broadcast) else value
        if type_of(value).startswith("float") and not isinstance(scalar, TensorLoad):
            # TVM's analyzer expands each bound variable wherever it is used, which for a chain
            # of polynomials takes exponential time. It does not look through memory.
            return self.register(value).get()
        if self.has_live_sizes and type_of(value) == "int32":  # So does a chain of quotients.
            value = self.register(value).get()
        var = tirx.Var("v", type_of(value))
        self._blocks[-1].append(tirx.Bind(var, value))
        return var

    def store(self, buffer: Buffer, index: Expr, value: Expr, stride: int = 1) -> None:
        lanes = lanes_of(value)
        at = index if lanes == 1 else tirx.Ramp(index, stride, lanes)
        self._blocks[-1].append(tirx.BufferStore(buffer, value, [at]))

    def scratch(self, name: str, size: int, dtype: str = "float32") -> Buffer:
        """From the runtime, which keeps the memory between calls."""
        buffer = declare(name, size, dtype)
        self._blocks[-1].append(tirx.AllocBuffer(buffer))
        return buffer

    def memory_at(self, at: Expr, dtype: str) -> Buffer:
        """The memory from an `address` on, to be read only.

        LLVM takes it to overlap no other buffer. So if this kernel wrote it, `fence` comes between.
        """
        buffer = declare("memory", 2**31 - 1, dtype, alignment=1)
        pointer = tirx.reinterpret(PointerType(PrimType(dtype), "global"), at)
        self.emit(tirx.DeclBuffer(buffer, data=pointer))
        return buffer

    def fence(self, buffer: Buffer) -> None:
        """LLVM moves no access to a buffer whose address has got out across an opaque call."""
        self.store(self.stack("escaped", 1, "uint64", volatile=True), 0, address(buffer, 0))
        self.running_threads()

    def free_registers(self) -> None:
        """No vector register outlasts a call, so LLVM then holds no constant in one across this.

        Otherwise it may keep a long epilogue's constants there, and spill a product's sums.
        """
        self.running_threads()

    def stack(
        self, name: str, size: int, dtype: str = "float32", *, volatile: bool = False
    ) -> Buffer:
        buffer, keys = declare(name, size, dtype, "local"), ["tirx.volatile"] if volatile else []
        notes = dict.fromkeys(["disable_lower_builtin", *keys], tirx.IntImm("int32", 1))
        self._blocks[-1].append(tirx.AllocBuffer(buffer, notes))
        return buffer

    def register(self, initial: Expr) -> "Register":
        register = Register(self, self.stack("register", 1, type_of(initial)))
        register.set(initial)
        return register

    def prefetch(self, buffer: Buffer, index: Expr) -> None:
        """Into the second-level cache. An address past the buffer is harmless."""
        address = tirx.address_of(tirx.BufferLoad(buffer, [index]))
        self.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 2, 1)))

    def emit(self, statement: Any) -> None:
        self._blocks[-1].append(statement)


class Register:
    """A mutable scalar or vector: a stack slot that LLVM keeps in registers."""

    def __init__(self, builder: Builder, slot: Buffer, index: int = 0) -> None:
        self._builder, self._slot, self._index = builder, slot, index

    def get(self) -> Expr:
        return tirx.BufferLoad(self._slot, [self._index])

    def set(self, value: Expr) -> None:
        self._builder.emit(tirx.BufferStore(self._slot, value, [self._index]))


def _sequence(statements: list[Any]) -> Any:
    return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)

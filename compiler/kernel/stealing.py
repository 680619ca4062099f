"""A parallel loop in which a thread that is done helps its neighbour.

Cores differ in speed from moment to moment, by what shares their physical core or their cache.
Each thread goes forward through its own run, and then backward through the next thread's until
the two meet. There are no atomic operations, so both may do the item at which they meet: the body
must only overwrite its outputs, with the same values each time.
"""

import contextlib
from collections.abc import Iterator

from tvm import tirx

from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.builder import Builder, Expr
from trimfleet.compiler.live.formulas import high, surely

STEAL = -1
"""The value of the `shares` knob that asks for this."""
# In integers: each thread's marks have a pair of cache lines to themselves.
_APART = 32
_MOST_THREADS = 256
_REACHED, _STOLEN_FROM = 0, 1


@contextlib.contextmanager
def balanced_loop(b: Builder, extent: int, name: str, shares: int) -> Iterator[Expr]:
    """`Builder.shared_loop`, for a body that also allows `STEAL`."""
    if shares != STEAL or surely(extent <= b.threads):
        with b.shared_loop(extent, name, abs(shares)) as index:
            yield index
        return
    most = ir.lesser(extent, _MOST_THREADS)
    threads = b.let(ir.lesser(b.running_threads(), most))
    start_of = b.even_runs(extent, threads)
    marks = b.stack("marks", _APART * high(most), dtype="int32", volatile=True)
    with b.loop(threads, "thread") as thread:
        b.store(marks, thread * _APART + _REACHED, start_of(thread) - 1)
        b.store(marks, thread * _APART + _STOLEN_FROM, start_of(thread + 1))
    with b.loop(threads, "thread", tirx.ForKind.PARALLEL) as thread:
        own, other = b.let(thread * _APART), b.let(ir.mod(thread + 1, threads) * _APART)
        item, step = b.register(start_of(thread)), b.register(tirx.const(1, "int32"))
        with b.repeat_while(tirx.NE(step.get(), 0)):
            with b.when(ir.both(step.get() > 0, item.get() >= ir.load(marks, own + _STOLEN_FROM))):
                item.set(ir.load(marks, other + _STOLEN_FROM) - 1)
                step.set(tirx.const(-1, "int32"))
            with b.when(ir.both(step.get() < 0, item.get() <= ir.load(marks, other + _REACHED))):
                step.set(tirx.const(0, "int32"))
            with b.when(tirx.NE(step.get(), 0)):
                mark = tirx.Select(step.get() > 0, own + _REACHED, other + _STOLEN_FROM)
                b.store(marks, mark, item.get())
                yield b.let(item.get())
                item.set(item.get() + step.get())

"""A parallel loop in which a thread that is done can help its neighbour.

Cores differ in speed from moment to moment, by what shares their physical core or their cache.
Each thread goes forward through its own run, and then backward through the next thread's until
the two meet. There are no atomic operations, so both may do the item at which they meet: the body
must only overwrite its outputs, with the same values each time.
"""

import contextlib
from collections.abc import Iterator

from tvm import tirx

from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.builder import Buffer, Builder, Expr, Register
from trimfleet.compiler.live.formulas import high, is_live, surely

STEAL = -1
"""The value of the `shares` knob that asks for this."""
# In integers: each thread's marks have a pair of cache lines to themselves.
_APART = 32
_MOST_THREADS = 256
_REACHED, _STOLEN_FROM = 0, 1


@contextlib.contextmanager
def balanced_loop(
    b: Builder, extent: int, name: str, shares: int, *, varies: bool = False
) -> Iterator[Expr]:
    """`Builder.shared_loop`, for a body that also allows `STEAL`.

    All parallel values of `shares` get the same code. If the extent `varies` between candidates,
    so do all fixed extents above 1.
    """
    count = b.setting(extent) if varies and not is_live(extent) and extent > 1 else extent
    if shares == 0 or b.threads == 1 or surely(extent <= (1 if varies else b.threads)):
        with b.loop(count, name, tirx.ForKind.PARALLEL if shares else tirx.ForKind.SERIAL) as index:
            yield index
        return
    if surely(extent <= b.threads * abs(shares)):
        shares = 1
    steals, runs_each = b.setting(int(shares == STEAL)) > 0, b.setting(abs(shares))
    threads = b.let(ir.lesser(b.running_threads(), ir.lesser(count, _MOST_THREADS)))
    # A live extent may be 0, which leaves no thread to divide by.
    start_of = b.even_runs(
        count, (tirx.Max(threads, 1) if is_live(extent) else threads) * runs_each
    )
    most = _MOST_THREADS if varies else min(high(extent), _MOST_THREADS)
    marks = b.stack("marks", _APART * most, dtype="int32", volatile=True)
    with b.when(steals), b.loop(threads, "thread") as thread:
        b.store(marks, thread * _APART + _REACHED, start_of(thread) - 1)
        b.store(marks, thread * _APART + _STOLEN_FROM, start_of(thread + 1))
    with b.loop(threads, "thread", tirx.ForKind.PARALLEL) as thread:
        own, other = b.let(thread * _APART), b.let(ir.mod(thread + 1, threads) * _APART)
        item, step = b.register(start_of(thread)), b.register(tirx.const(1, "int32"))
        run, end = b.register(thread), b.register(start_of(thread + 1))
        with b.repeat_while(tirx.NE(step.get(), 0)):
            with b.when(steals):
                _claim(b, marks, (own, other), item, step)
            with b.when(ir.both(ir.negated(steals), item.get() >= end.get())):
                run.set(run.get() + threads)
                item.set(start_of(run.get()))
                end.set(start_of(run.get() + 1))
                step.set(ir.cast(item.get() < count, "int32"))
            with b.when(tirx.NE(step.get(), 0)):
                yield b.let(item.get())
                item.set(item.get() + step.get())


def _claim(
    b: Builder, marks: Buffer, places: tuple[Expr, Expr], item: Register, step: Register
) -> None:
    """Marks a thread's next item as taken. `places` are those of its marks and its neighbour's.

    `step` is 1 in the thread's own run, -1 in the neighbour's, and 0 once nothing is left.
    """
    own, other = places
    with b.when(ir.both(step.get() > 0, item.get() >= ir.load(marks, own + _STOLEN_FROM))):
        item.set(ir.load(marks, other + _STOLEN_FROM) - 1)
        step.set(tirx.const(-1, "int32"))
    with b.when(ir.both(step.get() < 0, item.get() <= ir.load(marks, other + _REACHED))):
        step.set(tirx.const(0, "int32"))
    with b.when(tirx.NE(step.get(), 0)):
        mark = tirx.Select(step.get() > 0, own + _REACHED, other + _STOLEN_FROM)
        b.store(marks, mark, item.get())

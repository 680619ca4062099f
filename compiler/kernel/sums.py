"""Keeps long float32 sums from drifting.

Once a running sum is much larger than its terms, every addition rounds the same way: a million
equal terms come out 1% off. So long sums are taken in blocks, which each start from zero.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from tvm import tirx

from trimfleet.compiler.kernel import builder as ir
from trimfleet.compiler.kernel.builder import Builder, Register
from trimfleet.compiler.live.formulas import high

FOLD_BLOCK = 128
"""Terms in a block of a norm, a softmax, a reduction or a pool."""
PRODUCT_BLOCK = 512
"""The same for a matmul or a convolution, where a block's end stalls the multiply-adds."""
# More blocks than this would drift in their turn, so they are added in float64.
_MOST_FLOAT32_BLOCKS = 32


def is_long(terms: int, block: int) -> bool:
    return high(terms) > 2 * block


@contextlib.contextmanager
def in_blocks(
    b: Builder, sums: Sequence[Register], terms: int, block: int, *, per_step: int = 1
) -> Iterator[Callable[[], None]]:
    """Wraps a loop that adds up to `terms` values to each of `sums`, `per_step` at a time.

    Yields a function to call after each step. Afterwards `sums` hold the whole sums. Short sums
    get no code at all.
    """
    if not sums or not is_long(terms, block):
        yield lambda: None
        return
    dtype = "float64" if high(terms) > block * _MOST_FLOAT32_BLOCKS else "float32"
    period = tirx.const(max(1, block // per_step), "int32")
    countdown, totals = b.register(period), []
    for each in sums:
        zero = ir.splat(tirx.const(0, dtype), ir.lanes_of(each.get()))
        # Volatile, so that the totals stay in memory and leave the registers to the loop.
        totals.append(Register(b, b.stack("total", 1, ir.type_of(zero), volatile=True)))
        totals[-1].set(zero)

    def stepped() -> None:
        countdown.set(countdown.get() - 1)
        with b.when(ir.equal(countdown.get(), 0)):
            countdown.set(period)
            for each, total in zip(sums, totals, strict=True):
                total.set(total.get() + ir.cast(each.get(), dtype))
                each.set(ir.splat(0, ir.lanes_of(each.get())))

    yield stepped
    for each, total in zip(sums, totals, strict=True):
        each.set(ir.cast(total.get() + ir.cast(each.get(), dtype), "float32"))

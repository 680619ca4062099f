"""Random workloads of every family, some of whose sizes are formulas over small ranges."""

from hypothesis import assume
from hypothesis import strategies as st
from msgspec.structs import replace

from support.live_kernels import is_called
from support.narrow_workloads import WIDE, on_bytes, requantised, with_constant_weights
from support.workloads import CHANNELS, DTYPES, fused, layouts, operands, with_typed_steps
from trimfleet.compiler import workload as w
from trimfleet.compiler.live.formulas import Symbol, formula, is_live
from trimfleet.compiler.live.inputs import Point

MOST_SYMBOLS = 3


class Sizes:
    """Draws extents. It has `drawn` a new symbol for some, and uses earlier ones for others."""

    def __init__(self, draw):
        self.draw, self.drawn = draw, []

    def live(self, least, most):
        """At least `least`. With a new symbol, it is at most `most`."""
        if self.drawn and (len(self.drawn) == MOST_SYMBOLS or self.draw(st.integers(0, 5)) == 5):
            earlier = self.draw(st.sampled_from(self.drawn))
            above = formula(earlier) - earlier.low
            return least + above // -(-(earlier.high - earlier.low) // (most - least))
        low = self.draw(st.sampled_from([least, least, (least + most) // 2]))
        high = self.draw(st.sampled_from([most, most, (low + most) // 2 + 1]))
        self.drawn.append(Symbol(len(self.drawn), low, high))
        return formula(self.drawn[-1])

    def either(self, least, most):
        is_fixed = self.draw(st.booleans())
        return self.draw(st.integers(max(1, least), most)) if is_fixed else self.live(least, most)

    def shape(self, *ranges):
        """At least one of its sizes is live."""
        surely = self.draw(st.integers(0, len(ranges) - 1))
        kinds = (self.live if axis == surely else self.either for axis in range(len(ranges)))
        return tuple(kind(*ends) for kind, ends in zip(kinds, ranges, strict=True))

    def any_shape(self):
        most = self.draw(st.lists(st.sampled_from([3, 9, 20, 70]), min_size=1, max_size=3))
        return self.shape(*((1, n if len(most) < 3 else min(n, 35)) for n in most))


@st.composite
def timed(draw, family):
    """With sizes to be timed at and, perhaps, others to pack its weights for."""
    workload = draw(family)
    ends = {symbol.number: (symbol.low, symbol.high) for symbol in workload.symbols}
    assume(ends)
    points = st.tuples(*(st.integers(*ends.get(n, (1, 1))) for n in range(MOST_SYMBOLS)))
    sizes, typical = draw(points), draw(points)
    workload = replace(workload, sizes=sizes)
    assume(all(tensor.size for tensor in workload.timed.tensors))
    is_product = isinstance(workload.core, w.Conv | w.Matmul) and workload.args[1].constant
    if is_product and is_called(workload.at(typical)) and draw(st.booleans()):
        return replace(workload, typical=(Point(typical, 0.7), Point(sizes, 0.3)))
    return workload


@st.composite
def windows(draw, taps=None):
    """A window, the batch, and the input's and the output's spatial sizes. With `taps` it is dense.

    The input may be smaller than the window, where the padding makes up for that.
    """
    rank, axes, ranges = len(taps) if taps else draw(st.sampled_from([1, 2, 2, 3])), [], []
    for axis in range(rank):
        size = draw(st.sampled_from([1, 2, 3, 5, 13] if rank == 1 else [3, 1, 2]))
        stride, dilation = draw(st.integers(1, 3)), draw(st.integers(1, 2))
        if taps:
            size, stride, dilation = taps[axis], 1, 1
        before, after = draw(st.integers(0, size - 1)), draw(st.integers(0, size - 1))
        reach = (size - 1) * dilation + 1
        least = max(dilation, reach - before - after)  # Each window then holds a pixel.
        axes.append((size, stride, dilation, before, after))
        ranges.append((least, least + (40, 17, 4)[rank - 1]))
    window, (*extents, batch) = (
        w.Window(*zip(*axes, strict=True)),
        Sizes(draw).shape(*ranges, (1, 3)),
    )
    spans = zip(extents, window.reach((1,) * rank), axes, strict=True)
    positions = [(n + b + a - reach) // stride + 1 for n, reach, (_, stride, _, b, a) in spans]
    return window, batch, extents, positions


def images(shape):
    return st.one_of(st.just(w.Arg.dense(shape, w.channels_last(len(shape)))), layouts(shape))


@st.composite
def convolutions(draw, depthwise=False):
    window, batch, extents, positions = draw(windows())
    if depthwise:
        groups, inputs, outputs = draw(CHANNELS.filter(lambda n: n > 1)), 1, 1
    else:
        groups = draw(st.sampled_from([1, 1, 3]))
        inputs, outputs = draw(CHANNELS | WIDE), draw(CHANNELS)
    x = draw(images((batch, groups * inputs, *extents)))
    weights = draw(operands((groups * outputs, inputs, *window.size)))
    out = w.Arg.dense((batch, groups * outputs, *positions), w.channels_last(len(x.shape)))
    return draw(fused(w.Conv(window, groups, (1,) * len(extents)), (x, weights), out))


@st.composite
def transposed_convolutions(draw):
    rank = draw(st.integers(1, 2))
    taps, spread = (draw(st.tuples(*[st.integers(least, 4)] * rank)) for least in (1, 2))
    before = tuple(draw(st.integers(n // 2, n - 1)) for n in taps)
    *extents, batch = Sizes(draw).shape(*[(1, 20 // rank)] * rank, (1, 2))
    axes = zip(extents, spread, before, taps, strict=True)
    positions = [(n - 1) * apart + 2 + 2 * padding - size for n, apart, padding, size in axes]
    inputs, outputs, ones = draw(CHANNELS), draw(CHANNELS), (1,) * rank
    args = draw(images((batch, inputs, *extents))), draw(operands((outputs, inputs, *taps)))
    out = w.Arg.dense((batch, outputs, *positions), w.channels_last(rank + 2))
    return draw(fused(w.Conv(w.Window(taps, ones, ones, before, before), 1, spread), args, out))


@st.composite
def dense_windows(draw):
    """What Winograd's method applies to."""
    taps = draw(st.sampled_from([(3, 3), (3, 3), (5, 5), (1, 3), (3, 5), (2, 4)]))
    window, batch, extents, positions = draw(windows(taps))
    inputs, outputs = (draw(st.sampled_from([8, 11, 16, 21, 40, 64])) for _ in range(2))
    x = draw(images((batch, inputs, *extents)))
    weights = w.Arg.dense((outputs, inputs, *taps), constant=True)
    out = w.Arg.dense((batch, outputs, *positions), w.channels_last(4))
    return draw(fused(w.Conv(window, 1, (1, 1)), (x, weights), out))


@st.composite
def pools(draw):
    window, batch, extents, positions = draw(windows())
    x = draw(images((batch, draw(CHANNELS), *extents)))
    core = w.Pool(window, draw(st.sampled_from(["max", "mean"])), draw(st.booleans()))
    out = w.Arg.dense((*x.shape[:2], *positions), w.channels_last(len(x.shape)))
    return draw(fused(core, (x,), out))


@st.composite
def matmuls(draw, weights=False):
    """With `weights`, the second operand has fixed sizes."""
    sizes, leading = Sizes(draw), [(1, 3)] * draw(st.integers(0, 2))
    if weights:
        rows, *batch = sizes.shape((1, 50), *leading)
        depth, columns = draw(st.sampled_from([7, 1, 33, 64, 192])), draw(st.integers(1, 70))
    else:
        deepest = draw(st.sampled_from([20, 20, 300]))
        rows, columns, depth, *batch = sizes.shape((1, 30), (1, 70), (1, deepest), *leading)
    own = tuple(1 if draw(st.booleans()) or (weights and is_live(n)) else n for n in batch)
    right = replace(draw(operands((*own, depth, columns))), shape=(*batch, depth, columns))
    args = (draw(layouts((*batch, rows, depth))), right)
    return draw(fused(w.Matmul(), args, w.Arg.dense((*batch, rows, columns))))


@st.composite
def attentions(draw):
    """The keys may be those of a past, which may be empty, and of the queries."""
    sizes = Sizes(draw)
    if draw(st.booleans()):
        queries = sizes.either(1, 14)
        keys = sizes.live(0, 40) + queries
    else:
        queries, keys = sizes.shape((1, 30), (1, 70))
    heads = tuple(sizes.either(1, 3) for _ in range(draw(st.integers(0, 2))))
    depth, channels = draw(WIDE), draw(WIDE)  # With live ones, attention is not fused.
    shapes = ((queries, depth), (depth, keys), (keys, channels))
    args, scores = [draw(layouts((*heads, *shape))) for shape in shapes], [w.Step("core")]
    if draw(st.booleans()):
        mask = draw(layouts((*heads, draw(st.sampled_from([1, queries])), keys)))
        args.append(replace(mask, shape=(*heads, queries, keys)))
        scores += [w.Step("arg", (3,)), w.Step("add", (0, 1))]
    core = w.Attention(tuple(scores), len(args), draw(st.booleans()))
    return draw(fused(core, args, w.Arg.dense((*heads, queries, channels))))


FOLDS = (
    w.Softmax,
    lambda axes: w.Softmax(axes, log=True),
    lambda axes: w.Normalize(axes, 1e-3),
    lambda axes: w.Normalize(axes, 1e-3, rms=True),
    *(lambda axes, op=op: w.Reduce(axes, op) for op in ("sum", "mean", "max", "min")),
)


@st.composite
def folds(draw, cores=FOLDS):
    sizes = Sizes(draw)
    is_long = draw(st.integers(0, 4)) == 4  # Such sums are taken in blocks.
    shape = sizes.shape((1, 3), (1, 20_000)) if is_long else sizes.any_shape()
    axes = tuple(sorted(draw(st.sets(st.sampled_from(range(len(shape))), min_size=1))))
    core, order = draw(st.sampled_from(cores))(axes), draw(st.permutations(range(len(shape))))
    out = tuple(1 if isinstance(core, w.Reduce) and i in axes else n for i, n in enumerate(shape))
    return draw(fused(core, (draw(layouts(shape)),), w.Arg.dense(out, order)))


@st.composite
def requantised_softmaxes(draw):
    drawn = draw(folds([w.Softmax]))
    return draw(requantised(drawn.core, drawn.args[:1], drawn.out, "float32"))


@st.composite
def extremes(draw):
    x = draw(layouts(Sizes(draw).any_shape()))
    return w.Workload(w.Extremes(), (x,), (w.Step("core"),), w.Arg.dense((2,)))


@st.composite
def concatenations(draw):
    """Parts may be empty."""
    sizes = Sizes(draw)
    lengths = sizes.shape(*[(0, 20)] * draw(st.integers(1, 3)))
    others = [sizes.either(1, 20) for _ in range(draw(st.integers(0, 2)))]
    axis = draw(st.integers(0, len(others)))
    parts = [draw(operands((*others[:axis], n, *others[axis:]))) for n in lengths]
    order = draw(st.permutations(range(len(others) + 1)))
    out = w.Arg.dense((*others[:axis], sum(lengths), *others[axis:]), order)
    return draw(fused(w.Concat(axis, len(parts)), parts, out))


@st.composite
def typed_maps(draw):
    sizes, dtype = Sizes(draw), draw(DTYPES)
    is_long = draw(st.integers(0, 4)) == 4  # Threads divide such a line.
    shape = sizes.shape((1, 3), (2030, 2070)) if is_long else sizes.any_shape()
    args, out = (draw(layouts(shape, dtype)),), w.Arg.dense(shape, dtype=dtype)
    return draw(with_typed_steps(w.Workload(w.Map(), args, (w.Step("arg", (0,)),), out)))


@st.composite
def lookups(draw):
    sizes, weighted = Sizes(draw), draw(st.booleans())
    count, *shape = sizes.shape(*[(1, 20)] * draw(st.integers(2, 4)))
    axis, dtype = draw(st.integers(0, len(shape) - 1)), "float32" if weighted else draw(DTYPES)
    taps = (draw(st.sampled_from([2, 4, 7])),) if weighted else ()
    indices = draw(layouts((count, *taps), draw(st.sampled_from(["int64", "int32", "uint8"]))))
    args = [draw(layouts(tuple(shape), dtype)), indices]
    if weighted:
        args.append(draw(operands(indices.shape)))
    found = (*shape[:axis], count, *shape[axis + 1 :])
    out = w.Arg.dense(found, draw(st.permutations(range(len(found)))), dtype=dtype)
    return w.Workload(w.Lookup(axis, weighted), tuple(args), (w.Step("core"),), out)


@st.composite
def with_gaps(draw, family):
    """As a part of a concatenation, whose other parts may be live too."""
    workload = draw(family)
    out, axis = workload.out, draw(st.integers(0, len(workload.out.shape) - 1))
    order = w.channels_last(len(out.shape)) if hasattr(workload.core, "window") else None
    gap = draw(st.sampled_from([5, *map(formula, sorted(workload.symbols, key=repr))]))
    whole = tuple(n + gap * (each == axis) for each, n in enumerate(out.shape))
    return replace(workload, out=w.Arg.of(out.shape, w.dense_strides(whole, order)))


_PRODUCTS = st.one_of(matmuls(weights=True), convolutions()).map(with_constant_weights)
_DENSE_PRODUCTS = _PRODUCTS.filter(lambda each: not each.depthwise)
_FAMILIES = {
    "conv": convolutions(),
    "transposed conv": transposed_convolutions(),
    "dense conv": dense_windows(),
    "depthwise": convolutions(depthwise=True),
    "pool": pools(),
    "matmul": matmuls(),
    "layer": matmuls(weights=True),
    "attention": attentions(),
    "fold": folds(),
    "extremes": extremes(),
    "concat": concatenations(),
    "typed": typed_maps(),
    "lookup": lookups(),
    "typed after a product": matmuls().flatmap(with_typed_steps),
    "part": with_gaps(st.one_of(matmuls(), convolutions(), dense_windows(), pools(), folds())),
    "int8 product": on_bytes(_PRODUCTS, weights="int8"),
    "seven-bit product": on_bytes(_PRODUCTS, weights="int8").map(
        lambda each: replace(each, seven_bit=True)
    ),
    "bfloat16 product": _DENSE_PRODUCTS.map(lambda each: replace(each, bfloat16=True)),
    "int8 depthwise": on_bytes(convolutions(depthwise=True)),
    "int8 pool": on_bytes(pools()),
    "int8 mean": on_bytes(folds([lambda axes: w.Reduce(axes, "mean")])),
    "int8 softmax": requantised_softmaxes(),
}
LIVE_FAMILIES = {name: timed(family) for name, family in _FAMILIES.items()}

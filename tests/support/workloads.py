"""Random workloads of every family, with any layout."""

import msgspec
from hypothesis import strategies as st

from trimfleet.compiler import pointwise
from trimfleet.compiler import workload as w
from trimfleet.compiler.live.formulas import is_live
from trimfleet.core.space import Candidate

CHANNELS = st.sampled_from([1, 2, 3, 8, 11, 16, 21, 40, 64])


@st.composite
def layouts(draw, shape, dtype="float32"):
    """Any axis order, perhaps as a slice of something larger."""
    order = draw(st.permutations(range(len(shape))))
    gap = draw(st.sampled_from([0, 0, 3]))
    strides = w.dense_strides(tuple(n + gap for n in shape), order)
    return w.Arg.of(shape, strides, gap, dtype=dtype)


def operands(shape):
    if is_live(*shape):  # No constant has a live size.
        return layouts(shape)
    return st.one_of(st.just(w.Arg.dense(shape, constant=True)), layouts(shape))


@st.composite
def fused(draw, core, args, out):
    steps = [w.Step("core")]
    if draw(st.booleans()):
        kept = tuple(n if draw(st.booleans()) else 1 for n in out.shape)
        extra = draw(operands(kept))
        steps += [w.Step("arg", (len(args),)), w.Step("add", (0, 1)), w.Step("relu", (2,))]
        args = (*args, msgspec.structs.replace(extra, shape=out.shape))
    return w.Workload(core, tuple(args), tuple(steps), out)


@st.composite
def windows(draw):
    """A window, with the input's and the output's spatial sizes."""
    rank, axes = draw(st.sampled_from([1, 2, 2, 3])), []
    for _ in range(rank):
        size = draw(st.sampled_from([1, 2, 3, 5, 13] if rank == 1 else [1, 2, 3]))
        stride, dilation = draw(st.integers(1, 3)), draw(st.integers(1, 2))
        before, after = draw(st.integers(0, size - 1)), draw(st.integers(0, size - 1))
        reach = (size - 1) * dilation + 1
        extent = reach + draw(st.integers(0, (40, 14, 4)[rank - 1]))
        positions = (extent + before + after - reach) // stride + 1
        axes.append((size, stride, dilation, before, after, extent, positions))
    *window, extents, positions = zip(*axes, strict=True)
    return w.Window(*window), extents, positions


@st.composite
def convolutions(draw, depthwise=False):
    window, extents, positions = draw(windows())
    batch = draw(st.integers(1, 2))
    if depthwise:
        groups, inputs, outputs = draw(CHANNELS), 1, 1
    else:
        groups, inputs, outputs = draw(st.sampled_from([1, 1, 3])), draw(CHANNELS), draw(CHANNELS)
    x = draw(layouts((batch, groups * inputs, *extents)))
    weights = draw(operands((groups * outputs, inputs, *window.size)))
    out = w.Arg.dense((batch, groups * outputs, *positions), w.channels_last(len(x.shape)))
    return draw(fused(w.Conv(window, groups, (1,) * len(extents)), (x, weights), out))


@st.composite
def dense_windows(draw):
    """What Winograd's method applies to."""
    taps = draw(st.sampled_from([(3, 3), (3, 3), (5, 5), (1, 3), (3, 5), (2, 4)]))
    before, after = (tuple(draw(st.integers(0, n - 1)) for n in taps) for _ in range(2))
    extents = tuple(n + draw(st.integers(0, 17)) for n in taps)
    positions = (n + b + a - k + 1 for n, b, a, k in zip(extents, before, after, taps, strict=True))
    inputs, outputs = (draw(st.sampled_from([8, 11, 16, 21, 40, 64, 75])) for _ in range(2))
    x = draw(layouts((draw(st.integers(1, 2)), inputs, *extents)))
    weights = w.Arg.dense((outputs, inputs, *taps), constant=True)
    out = w.Arg.dense((x.shape[0], outputs, *positions), w.channels_last(4))
    core = w.Conv(w.Window(taps, (1, 1), (1, 1), before, after), 1, (1, 1))
    return draw(fused(core, (x, weights), out))


@st.composite
def pools(draw):
    window, extents, positions = draw(windows())
    x = draw(layouts((draw(st.integers(1, 2)), draw(CHANNELS), *extents)))
    core = w.Pool(window, draw(st.sampled_from(["max", "mean"])), draw(st.booleans()))
    out = w.Arg.dense((*x.shape[:2], *positions), w.channels_last(len(x.shape)))
    return draw(fused(core, (x,), out))


@st.composite
def matmuls(draw):
    batch = tuple(draw(st.lists(st.integers(1, 3), max_size=2)))
    rows, columns = draw(st.integers(1, 50)), draw(st.integers(1, 70))
    depth = draw(st.sampled_from([1, 7, 33, 64, 192]))
    own = tuple(n if draw(st.booleans()) else 1 for n in batch)
    right = draw(operands((*own, depth, columns)))
    right = msgspec.structs.replace(right, shape=(*batch, depth, columns))
    args = (draw(layouts((*batch, rows, depth))), right)
    return draw(fused(w.Matmul(), args, w.Arg.dense((*batch, rows, columns))))


SHAPES = st.lists(st.sampled_from([1, 2, 5, 8, 19, 70]), min_size=1, max_size=3).map(tuple)


@st.composite
def folds(draw):
    shape = draw(SHAPES)
    axes = tuple(sorted(draw(st.sets(st.sampled_from(range(len(shape))), min_size=1))))
    cores = [w.Softmax(axes), w.Softmax(axes, True), w.Normalize(axes, 1e-3)]
    core = draw(
        st.sampled_from(cores + [w.Reduce(axes, op) for op in ("sum", "mean", "max", "min")])
    )
    out = tuple(1 if isinstance(core, w.Reduce) and i in axes else n for i, n in enumerate(shape))
    order = draw(st.permutations(range(len(shape))))
    return draw(fused(core, (draw(layouts(shape)),), w.Arg.dense(out, order)))


@st.composite
def concatenations(draw):
    shape = draw(SHAPES)
    axis, sizes = (
        draw(st.integers(0, len(shape) - 1)),
        draw(st.lists(CHANNELS, min_size=1, max_size=3)),
    )
    parts = [draw(operands((*shape[:axis], n, *shape[axis + 1 :]))) for n in sizes]
    order = draw(st.permutations(range(len(shape))))
    out = w.Arg.dense((*shape[:axis], sum(sizes), *shape[axis + 1 :]), order)
    return draw(fused(w.Concat(axis, len(parts)), parts, out))


DTYPES = st.sampled_from(pointwise.DTYPES)


@st.composite
def with_typed_steps(draw, workload):
    """A chain of any operators that take the value so far, with new arguments for the rest."""
    args, steps, dtype = list(workload.args), list(workload.epilogue), workload.out.dtype
    for _ in range(draw(st.integers(1, 4))):
        fitting = []
        for op in (*pointwise.INTEGER_OPS, *pointwise.TYPED_OPS):
            unary = op in ("negative", "abs", "logical_not", "isnan", *pointwise.CASTS)
            unary = unary or op in ("round", pointwise.SATURATE)
            types = ["bool", dtype, dtype] if op == "where" else [dtype] * (1 if unary else 2)
            if pointwise.result_type(op, types) and op != f"to_{dtype}":
                fitting.append((op, types))
        (op, types), inputs = draw(st.sampled_from(fitting)), [len(steps) - 1]
        for each in types[:-1]:
            inputs.insert(-1, len(steps))
            steps.append(w.Step("arg", (len(args),)))
            args.append(draw(layouts(workload.out.shape, each)))
        steps.append(w.Step(op, tuple(inputs)))
        dtype = pointwise.result_type(op, types)
    out = w.Arg.of(workload.out.shape, workload.out.strides, dtype=dtype)
    return w.Workload(workload.core, tuple(args), tuple(steps), out)


@st.composite
def typed_maps(draw):
    shape, dtype = draw(SHAPES), draw(DTYPES)
    args, out = (draw(layouts(shape, dtype)),), w.Arg.dense(shape, dtype=dtype)
    return draw(with_typed_steps(w.Workload(w.Map(), args, (w.Step("arg", (0,)),), out)))


@st.composite
def lookups(draw):
    shape, weighted = draw(SHAPES), draw(st.booleans())
    axis, dtype = draw(st.integers(0, len(shape) - 1)), "float32" if weighted else draw(DTYPES)
    picked = (draw(CHANNELS),) if weighted else draw(SHAPES)[:2]
    taps = (draw(st.sampled_from([2, 4, 7])),) if weighted else ()
    indices = draw(layouts((*picked, *taps), draw(st.sampled_from(["int64", "int32", "uint8"]))))
    args = [draw(layouts(shape, dtype)), indices]
    if weighted:
        args.append(w.Arg.dense(indices.shape, constant=True))
    found = (*shape[:axis], *picked, *shape[axis + 1 :])
    out = w.Arg.dense(found, draw(st.permutations(range(len(found)))), dtype=dtype)
    workload = w.Workload(w.Lookup(axis, weighted), tuple(args), (w.Step("core"),), out)
    return draw(with_typed_steps(workload)) if draw(st.booleans()) else workload


@st.composite
def parts_of_concatenations(draw):
    """Any core, writing with gaps."""
    workload = draw(st.one_of(*FAMILIES.values(), dense_windows()))
    out = workload.out
    order = sorted(range(len(out.shape)), key=lambda axis: -out.strides[axis])
    axis = draw(st.integers(0, len(out.shape) - 1))
    whole = tuple(n + 5 * (each == axis) for each, n in enumerate(out.shape))
    return msgspec.structs.replace(workload, out=w.Arg.of(out.shape, w.dense_strides(whole, order)))


FAMILIES = {
    "conv": convolutions(),
    "depthwise": convolutions(depthwise=True),
    "pool": pools(),
    "matmul": matmuls(),
    "fold": folds(),
    "concat": concatenations(),
}
"""Every target and every space takes these."""
CPU_FAMILIES = FAMILIES | {
    "typed": typed_maps(),
    "typed after a product": matmuls().flatmap(with_typed_steps),
    "lookup": lookups(),
    "part": parts_of_concatenations(),
}


def settings_of(workload, sketch):
    """Any candidate of a described sketch."""
    knobs = st.fixed_dictionaries(
        {knob.name: st.sampled_from(knob.values) for knob in sketch.knobs}
    )
    return knobs.map(lambda each: Candidate(workload.digest, sketch.name, sketch.version, each))


@st.composite
def near_a_start(draw, space, sketch=None):
    """A start with up to three knobs set anyhow. Most settings at random would be invalid."""
    starts = [start for start in space.starts if sketch in (None, start.sketch)]
    if not starts:
        return None
    start = draw(st.sampled_from(starts))
    knobs = space.sketch_of(start).knobs
    changed = draw(st.lists(st.sampled_from(knobs), max_size=3)) if knobs else []
    changes = {knob.name: draw(st.sampled_from(knob.values)) for knob in changed}
    return msgspec.structs.replace(start, knobs=start.knobs | changes)

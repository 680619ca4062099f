"""Kernels against float64 where float32 is delicate: tails, NaN, infinities and long sums."""

import contextlib
import functools
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from support import gpu_kernels, gpus
from support.kernels import CPU, TARGET, run_kernel
from support.neon import run_under_qemu
from trimfleet.compiler import pointwise
from trimfleet.compiler import workload as w
from trimfleet.compiler.build import build_kernel, packings_of
from trimfleet.compiler.kernel.base import InvalidCandidateError
from trimfleet.compiler.spaces import space_of
from trimfleet.compiler.target import Target
from trimfleet.core.device import absent_gpu
from trimfleet.core.model import SpaceKind

TARGETS = {
    "cpu": TARGET,
    "plain": TARGET,
    "metaschedule": TARGET,
    "avx2": Target.of(replace(CPU, isa="x86-64-v3"), 2),
    "neon": Target.of(replace(CPU, isa="armv8-a"), 2),
    "gpu": Target.of(CPU, 1, absent_gpu("sm_90")),
}
TINY = float(np.finfo(np.float32).tiny)
ANYWHERE = [
    "cpu",
    *(pytest.param(each, marks=pytest.mark.sweep) for each in TARGETS if each != "cpu"),
]
RUNNING = contextlib.ExitStack()


@functools.cache
def stand_in():
    folder = Path(RUNNING.enter_context(tempfile.TemporaryDirectory()))
    return RUNNING.enter_context(gpus.stand_in_process(folder))


@pytest.fixture(scope="module", autouse=True)
def stand_in_ends():
    with RUNNING:
        yield
    stand_in.cache_clear()


def run(where, workload, *inputs, knobs=None):
    """The output of the first start with `knobs` changed, or of the plain candidate."""
    if where == "avx2" and CPU.isa != "x86-64-v4":
        pytest.skip("only a CPU with AVX-512 has AVX2 as a second choice")
    target, flats = TARGETS[where], [np.asarray(x, np.float32).reshape(-1) for x in inputs]
    kind = SpaceKind.METASCHEDULE if where == "metaschedule" else SpaceKind.OWN
    space = space_of(workload, target, kind)
    candidate = space.fallback if where == "plain" else space.starts[0]
    # MetaSchedule may draw a place at which a row's sum is computed anew for every element.
    whole_stages = {name: -1 for name in candidate.knobs if name.startswith("place")}
    candidate = replace(candidate, knobs=candidate.knobs | whole_stages | (knobs or {}))
    if where == "gpu":
        return workload.out.view(stand_in()(gpu_kernels.output, workload, candidate, flats, target))
    if where != "neon":
        return workload.out.view(run_kernel(workload, candidate, flats, target))
    with tempfile.TemporaryDirectory() as folder:
        build_kernel(workload, candidate, target, kernel := Path(folder, "kernel.o"))
        packings = packings_of(workload, candidate, target)
        return workload.out.view(run_under_qemu(workload, kernel, packings, flats))


def mapped(op, *args):
    steps = [w.Step("arg", (i,)) for i in range(len(args))]
    steps.append(w.Step(op, tuple(range(len(args)))))
    return w.Workload(w.Map(), args, tuple(steps), w.Arg.dense(args[0].shape))


@pytest.mark.parametrize("where", ANYWHERE)
@pytest.mark.parametrize(
    "op", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "gelu", "gelu_tanh", "relu"]
)
def test_functions_have_a_small_relative_error_over_the_whole_range(op, where):
    magnitudes = [*np.geomspace(1e-45, 3e38, 3000), *np.linspace(0, 110, 9000), np.inf, np.nan]
    x = np.float32([*magnitudes, *np.negative(magnitudes)])
    got = run(where, mapped(op, w.Arg.dense(x.shape)), x)
    with np.errstate(all="ignore"):
        want = pointwise.OPS[op](x.astype(float)).astype(np.float32)
    # A GELU's exponent is up to 87, and is itself rounded.
    rtol = np.where(x < -3, 2e-5, 3e-6) if "gelu" in op else 1e-6
    flushed = {"sigmoid": TINY / 2, "gelu": TINY, "gelu_tanh": 4 * TINY}.get(op, 0)
    atol = np.where(abs(want) < flushed, flushed, 3e-45)
    wrong = ~np.isclose(got, want, rtol, atol, equal_nan=True)
    assert not wrong.any(), (x[wrong], got[wrong], want[wrong])


@pytest.mark.parametrize("where", ANYWHERE)
@pytest.mark.parametrize("op", ["maximum", "minimum", "prelu"])
def test_a_nan_in_either_operand_is_kept(op, where):
    x, y = (each.reshape(-1) for each in np.meshgrid(*[[np.nan, -np.inf, -1, 0, 2, np.inf]] * 2))
    vector = w.Arg.dense(x.shape)
    with np.errstate(all="ignore"):
        want = pointwise.OPS[op](x, y)
    np.testing.assert_array_equal(run(where, mapped(op, vector, vector), x, y), want)


@pytest.mark.parametrize("op", ["maximum", "minimum"])
def test_a_constant_bound_on_either_side_keeps_a_nan(op):
    x = np.tile([np.nan, -1, 2], 7)
    vector, bound = w.Arg.dense(x.shape), w.Arg(x.shape, (0,), constant=True)
    want = pointwise.OPS[op](x, 0.5)
    np.testing.assert_array_equal(run("cpu", mapped(op, vector, bound), x, 0.5), want)
    np.testing.assert_array_equal(run("cpu", mapped(op, bound, vector), 0.5, x), want)


def of_core(core, x, shape=None, *others):
    args = tuple(w.Arg.dense(each.shape, constant=each is not x) for each in (x, *others))
    return w.Workload(core, args, (w.Step("core"),), w.Arg.dense(shape or x.shape))


def along_either_axis(test):
    """The test gets `folded(core_of_axes, rows)`, which runs a core over each of `rows`."""

    @pytest.mark.parametrize("where", ANYWHERE)
    @pytest.mark.parametrize("axis", [0, 1])
    def wrapped(where, axis):
        def folded(make, rows):
            x, core = np.moveaxis(rows, 1, axis), make((axis,))
            shape = x.sum(axis, keepdims=True).shape if isinstance(core, w.Reduce) else None
            return np.moveaxis(run(where, of_core(core, x, shape), x), axis, 1)

        with np.errstate(all="ignore"):
            test(folded)

    return wrapped


def hard_rows(size):
    """Constant, nearly constant, a large mean with a small variance, and an outlier first."""
    noise = np.random.default_rng(0).standard_normal(size)
    rows = [np.full(size, 255.1), np.where(noise > 2, 0, 0.7), 1e4 + noise / 100, noise.copy()]
    rows[-1][0] = 1e5
    return np.float32(rows)


def normalized(rows):
    exact = rows.astype(float)
    return (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-12)


@along_either_axis
def test_norms_do_not_drift(folded):
    for size in (77, 300_001):
        rows = np.float32([*hard_rows(size), np.full(size, -3e38)])
        got = folded(lambda axes: w.Normalize(axes, 1e-12), rows)
        np.testing.assert_allclose(got, normalized(rows), rtol=3e-6, atol=3e-6)
        assert not got[[0, -1]].any()


@along_either_axis
def test_sums_do_not_drift_and_the_mean_of_equal_values_is_that_value(folded):
    rows = hard_rows(300_001)
    total, mean = (folded(partial(w.Reduce, op=op), rows)[:, 0] for op in ("sum", "mean"))
    np.testing.assert_allclose(total, rows.sum(1, float), rtol=3e-6)
    np.testing.assert_allclose(mean, rows.mean(1, float), rtol=2e-7)
    assert mean[0] == rows[0, 0]


@pytest.mark.parametrize("axes", [(1, 3), (0, 2), (2, 3)])
def test_a_mean_over_ragged_axes_takes_every_element_once(axes):
    x = np.random.default_rng(0).random((3, 5, 15, 1003))
    want = x.mean(axes, keepdims=True)
    got = run("cpu", of_core(w.Reduce(axes, "mean"), x, want.shape), x)
    np.testing.assert_allclose(got, want, rtol=2e-7)


@along_either_axis
def test_softmax_keeps_its_tail_and_masks_exactly(folded):
    rows = np.full((5, 100_003), -np.inf, np.float32)
    rows[0], rows[0, 7] = -0.3, 0
    rows[1, :7] = 0, -30, -86.8, -87.3, -1e4, -3e38, -200
    rows[2, :3], rows[3, :3] = (1, np.nan, 2), (1, np.inf, 2)
    shifted = rows.astype(float) - rows.max(1, keepdims=True)
    others = np.where(shifted == 0, 0, np.exp(shifted)).sum(1, keepdims=True)
    logs = shifted - np.log1p(others)
    np.testing.assert_allclose(folded(w.Softmax, rows), np.float32(np.exp(logs)), rtol=3e-6)
    np.testing.assert_allclose(folded(partial(w.Softmax, log=True), rows), logs, rtol=3e-6)


@along_either_axis
def test_reductions_keep_a_nan_wherever_it_is(folded):
    rows = np.random.default_rng(0).standard_normal((76, 75), np.float32)
    rows[:, 3], rows[:, 40] = np.inf, -np.inf
    np.fill_diagonal(rows, np.nan)
    for op in ("max", "min"):
        got = folded(partial(w.Reduce, op=op), rows)
        np.testing.assert_array_equal(got, getattr(rows, op)(1, keepdims=True))


def window(*size):
    return w.Window(size, *[(1,) * len(size)] * 2, *[(0,) * len(size)] * 2)


@pytest.mark.parametrize("where", ANYWHERE)
def test_max_pooling_keeps_a_nan_at_any_tap(where):
    x = np.random.default_rng(0).standard_normal((1, 11, 3, 3), np.float32)
    np.fill_diagonal(x.reshape(11, 9), np.nan)
    got = run(where, of_core(w.Pool(window(3, 3), "max"), x, (1, 11, 1, 1)), x)
    np.testing.assert_array_equal(got, x.max((2, 3), keepdims=True))


@pytest.mark.parametrize("where", ANYWHERE)
@pytest.mark.parametrize("size", [(500, 500), (20_000, 5)])
def test_large_pools_do_not_drift(size, where):
    x = np.full((1, 3, *size), 0.7)
    got = run(where, of_core(w.Pool(window(*size), "mean"), x, (1, 3, 1, 1)), x)
    np.testing.assert_allclose(got, 0.7, rtol=3e-6)


@pytest.mark.parametrize("where", ANYWHERE)
@pytest.mark.parametrize(
    ("core", "left", "right", "out"),
    [
        (w.Matmul(), (3, 200_003), (200_003, 5), (3, 5)),
        (w.Conv(window(100, 100), 1, (1, 1)), (1, 8, 100, 101), (3, 8, 100, 100), (1, 3, 1, 2)),
        (w.Conv(window(100_000), 2, (1,)), (1, 2, 100_001), (2, 1, 100_000), (1, 2, 2)),
    ],
    ids=["matmul", "conv", "depthwise"],
)
def test_deep_products_do_not_drift(core, left, right, out, where):
    x, weights = np.full(left, 0.7), np.full(right, 0.3)
    depth = weights.size // out[1]
    got = run(where, of_core(core, x, out, weights), x, weights)
    np.testing.assert_allclose(got, 0.21 * depth, rtol=3e-5 if where == "gpu" else 8e-6)


@pytest.mark.parametrize("where", ANYWHERE)
def test_an_infinity_reaches_only_the_outputs_that_depend_on_it(where):
    """Panels, tiles and depths are all padded here."""
    random = np.random.default_rng(0)
    x, weights = random.random((7, 13)), random.random((13, 11))
    x[6, 12] = weights[12, 10] = np.inf
    got = run(where, of_core(w.Matmul(), x, (7, 11), weights), x, weights)
    np.testing.assert_allclose(got, (x[..., None] * weights).sum(1), rtol=1e-6)


def long_sums(kind):
    """A core, its inputs, and its result by float64."""
    rows = hard_rows(100_003)
    if kind == "matmul":
        x, weights = np.full((2, 98_304), 0.7), np.full((98_304, 3), 0.3)
        return w.Matmul(), (x, weights), x @ weights
    if kind == "pool":
        x = np.full((1, 3, 300, 302), 0.7)
        return w.Pool(window(300, 300), "mean"), (x,), x[..., :1, :3]
    if kind == "norm":
        return w.Normalize((1,), 1e-12), (rows,), normalized(rows)
    return w.Reduce((1,), kind), (rows,), getattr(rows, kind)(1, float, keepdims=True)


@pytest.mark.sweep
@pytest.mark.parametrize("where", ["cpu", "gpu"])
@pytest.mark.parametrize("kind", ["norm", "sum", "mean", "pool", "matmul"])
def test_no_value_of_a_knob_makes_a_sum_drift(kind, where):
    core, (x, *others), want = long_sums(kind)
    workload = of_core(core, x, want.shape, *others)
    (sketch,) = space_of(workload, TARGETS[where]).sketches
    # A GPU's thread adds up to 4,096 terms without blocks, and those come out 3.4e-5 too high.
    rtol, results = {"cpu": 3e-5, "gpu": 4e-5}[where] if kind == "matmul" else 3e-6, []
    for knob in sketch.knobs:
        for value in knob.values:
            with contextlib.suppress(InvalidCandidateError):
                results.append(run(where, workload, x, *others, knobs={knob.name: value}))
                np.testing.assert_allclose(results[-1], want, rtol, 3e-6, err_msg=f"{knob} {value}")
    assert len(results) > len(sketch.knobs)


@pytest.mark.parametrize(
    "dtype",
    [t if t == "int32" else pytest.param(t, marks=pytest.mark.sweep) for t in pointwise.DTYPES],
)
def test_every_typed_step_is_exact_at_the_ends_of_its_type(dtype):
    if dtype == "float32":
        edges = [np.nan, -np.inf, -100.7, -1, -0.0, 0, 0.5, 3.9, np.inf]
    else:
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        edges = [low, low + 1, max(low, -3), 0, 1, high - 1, high]
    # Whole vectors and one scalar, which TVM treats differently.
    pairs = [np.resize(each, 97) for each in np.meshgrid(*[np.array(edges, dtype)] * 2)]
    for op in (*pointwise.INTEGER_OPS, *pointwise.TYPED_OPS):
        unary = op in ("negative", "abs", "logical_not", "isnan", *pointwise.CASTS)
        unary = unary or op in ("round", pointwise.SATURATE)
        inputs = [pairs[0] > pairs[1], *pairs] if op == "where" else pairs[: 1 if unary else 2]
        if dtype == "float32" and "int" in op:  # Values that do not fit have no defined result.
            inputs = [np.where(abs(inputs[0]) < 100, abs(inputs[0]), 7)]
        if result := pointwise.result_type(op, [x.dtype.name for x in inputs]):
            args = [w.Arg.dense(x.shape, dtype=x.dtype.name) for x in inputs]
            workload = replace(mapped(op, *args), out=w.Arg.dense(args[0].shape, dtype=result))
            got = run_kernel(workload, space_of(workload, TARGET).starts[0], inputs)
            np.testing.assert_array_equal(got, pointwise.ALL_OPS[op](*inputs), op)

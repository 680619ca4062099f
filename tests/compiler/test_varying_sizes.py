"""A size that depends on the data is exact for every input, or its operator is refused by name."""

import itertools

import numpy as np
import pytest

from support.cases import ints
from support.judged import assert_right_on, floats, saved
from support.kernels import TARGET, build_model
from trimfleet.compiler.lowering import lower
from trimfleet.core.errors import BadInputError

CONSTANTS = {"zero": ints(0), "one": ints(1), "back": ints(-1), "two": np.int64(2)}


def test_what_follows_non_max_suppression_reads_only_the_real_rows(tmp_path):
    lines = [
        "rows = NonMaxSuppression(boxes, scores, most, overlap, least)",
        "at = Gather <axis=1> (rows, two)",
        "kept = Gather <axis=1> (boxes, at)",
        "doubled = Add(kept, kept)",
        "total = ReduceSum(kept, one)",
        "joined = Concat <axis=1> (kept, doubled)",
        "count = Shape(at)",
    ]
    limits = {"most": ints(5), "overlap": floats(0.5), "least": floats(0.4)}
    path = saved(tmp_path, "float[1,6,4] boxes, float[1,1,6] scores", lines, **limits, **CONSTANTS)
    apart = floats([[3 * n, 0, 3 * n + 1, 1] for n in range(6)])
    feeds = [
        {"boxes": boxes, "scores": floats([[0.9 - n / 20 for n in range(6)]])}
        for boxes in (apart, np.broadcast_to(apart[:, :1], apart.shape).copy())
    ]
    feeds += [
        {"boxes": apart, "scores": floats([[0, 0.5, 0, 0.8, 0, 0]])},
        {"boxes": apart, "scores": floats([[0] * 6])},
    ]
    model = build_model(path, tmp_path)[1]
    assert [len(model.run(feed)[0]) for feed in feeds] == [5, 1, 2, 0]
    assert_right_on(path, model, feeds)


def test_a_run_time_slice_takes_any_bounds(tmp_path):
    lines = [
        "ahead = Slice(x, start, end, one)",
        "behind = Slice(x, start, end, one, back)",
        "twice = Add(ahead, ahead)",
        "total = ReduceSum(behind, one)",
    ]
    path = saved(tmp_path, "float[2,5] x, int64[1] start, int64[1] end", lines, **CONSTANTS)
    x, bounds = np.arange(10, dtype=np.float32).reshape(2, 5), (-(2**63), -9, -5, -1, 0, 3, 5, 9)
    feeds = [
        {"x": x, "start": ints(start), "end": ints(end)}
        for start, end in itertools.product(bounds, bounds)
    ]
    assert_right_on(path, build_model(path, tmp_path)[1], feeds)


def test_a_constant_slice_may_select_nothing(tmp_path):
    lines = [
        "behind = Slice(x, one, three, zero, back)",
        "ahead = Slice(x, three, one)",
        "joined = Concat <axis=0> (behind, x, ahead)",
    ]
    path = saved(tmp_path, "float[4] x", lines, three=ints(3), **CONSTANTS)
    assert_right_on(path, build_model(path, tmp_path)[1], [{"x": floats(1, 2, 3, 4)}])


SELECTIONS = {
    "NonZero": ["at = NonZero(above)", "places = Transpose(at)", "y = GatherND(x, places)"],
    "Compress": ["y = Compress(x, above)"],
    "Unique": ["y = Unique(x)"],
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_of_none_some_or_all(name, tmp_path):
    lines = ["above = Greater(x, least)", *SELECTIONS[name]]
    lines += ["e = Exp(y)", "total = ReduceSum(e)", "both = Concat <axis=0> (y, e)"]
    path = saved(tmp_path, "float[4] x", lines, least=floats(0))
    feeds = [{"x": floats(*x)} for x in ([-1] * 4, [2, -1, 2, 0], [4, 3, 2, 1])]
    assert_right_on(path, build_model(path, tmp_path)[1], feeds)


def test_padding_and_positions_follow_the_size(tmp_path):
    lines = ["some = Slice(x, zero, n)", "last = ArgMax <select_last_index=1> (some)"]
    lines += [f'{mode} = Pad <mode="{mode}"> (some, pads)' for mode in ("edge", "reflect", "wrap")]
    lines += ["filled = Pad(some, crop, value)"]
    widths = {"pads": ints(2, 1), "crop": ints(-1, 2), "value": np.float32(9)}
    path = saved(tmp_path, "float[5] x, int64[1] n", lines, **widths, **CONSTANTS)
    feeds = [{"x": floats(7, 3, 7, 1, 7), "n": ints(n)} for n in (3, 4, 5)]
    np.savez(tmp_path / "given.npz", **feeds[-1])
    assert_right_on(path, build_model(path, tmp_path, sample=tmp_path / "given.npz")[1], feeds)


def test_a_size_of_one_broadcasts_at_run_time(tmp_path):
    lines = ["a = Slice(x, zero, n)", "b = Slice(x, one, m)", "y = Mul(a, b)"]
    path = saved(tmp_path, "float[4] x, int64[1] n, int64[1] m", lines, **CONSTANTS)
    feeds = [
        {"x": floats(2, 3, 5, 7), "n": ints(n), "m": ints(m)} for n, m in [(1, 4), (3, 2), (3, 4)]
    ]
    np.savez(tmp_path / "given.npz", **feeds[-1])
    assert_right_on(path, build_model(path, tmp_path, sample=tmp_path / "given.npz")[1], feeds)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('y = Resize <mode="linear"> (some, , scales)', "Resize"),
        (
            'y = AveragePool <kernel_shape=[3], strides=[2], auto_pad="SAME_UPPER"> (some)',
            "AveragePool",
        ),
    ],
)
def test_an_operator_that_cannot_take_such_a_size_is_named(line, said, tmp_path):
    lines = ["some = Compress <axis=2> (x, keep)", line]
    constants = {
        "scales": floats(1, 1, 2),
    }
    path = saved(tmp_path, "float[1,2,6] x, bool[6] keep", lines, **constants)
    with pytest.raises(BadInputError, match=f"unsupported operators: {said} .*depends on the data"):
        lower(path, (), TARGET, tmp_path)

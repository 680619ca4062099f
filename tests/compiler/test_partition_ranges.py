"""Models with ranges that are cut into regions, and ranges that are refused."""

import functools

import numpy as np
import pytest

from support import partitioned, ranged_models
from support.partitioned import drop_in, operators_in
from support.ranged_models import assert_right, built, normal
from trimfleet.compiler.check.samples import Origin
from trimfleet.compiler.lowered import Lowered
from trimfleet.compiler.partition.verdicts import UNSUPPORTED, VARIES
from trimfleet.core.errors import BadInputError
from trimfleet.runtime import load

STRETCHED = """g (float[length, 64] x) => (float[?, 64] y)
<int64 zero = {0}, int64 one = {1}, int64 two = {2}, float scale = {0.7}> {
    a = MatMul(x, w1)  h = Sigmoid(a)
    means = ReduceMean <keepdims = 0> (h, last)  total = ReduceSum <keepdims = 0> (means)
    scaled = Mul(total, scale)  frames = Cast <to = 7> (scaled)
    steps = Range(zero, frames, one)  rows = Div(steps, two)
    g = Gather(h, rows)  b = MatMul(g, w2)  y = Tanh(b)
}"""
RECURRENT = partitioned.RECURRENT.replace("24", "length")


def left_in(out):
    return Lowered.read(out.parent / "lowered").partition.left


def assert_right_both_ways(out, feeds):
    for run in (load(out).run, functools.partial(drop_in(out).run, None)):
        assert_right(run, out.parent / "m.onnx", feeds)


@pytest.fixture(scope="module")
def filtered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filtered")
    return built(ranged_models.filtered(), folder, partitioned=True, length="1..40")


def test_a_region_after_a_size_that_depends_on_the_data_is_compiled(filtered):
    regions = [name for name in operators_in(filtered) if name.startswith("Region")]
    assert regions == ["Region1", "Region2"]
    assert left_in(filtered) == {VARIES: {"NonZero": 1}}
    assert_right_both_ways(filtered, [{"x": normal(n, 128)} for n in range(1, 41)])


def test_that_size_may_be_zero(filtered):
    feed = {"x": np.zeros((7, 128), np.float32)}
    assert load(filtered).run(feed)[0].shape == (0, 128)
    assert_right_both_ways(filtered, [feed])


def test_a_partitioned_model_names_the_range_that_a_size_is_outside(filtered):
    model = load(filtered)
    model.run({"x": normal(40, 128)})
    for run in (model.run, functools.partial(drop_in(filtered).run, None)):
        with pytest.raises(Exception, match=r"length is 41 .* tuned for 1\.\.40"):
            run({"x": normal(41, 128)})
    with pytest.raises(BadInputError, match="is float64"):
        model.run({"x": np.zeros((40, 128))})


@pytest.mark.sweep
def test_a_range_of_a_computed_length_leaves_the_layers_after_it_compiled(tmp_path):
    model = partitioned.model(STRETCHED, w1=(64, 64), w2=(64, 64), last=partitioned.ints(1))
    out = built(model, tmp_path, partitioned=True, length="1..100")
    assert left_in(out) == {VARIES: {"Range": 1}}
    assert_right_both_ways(out, [{"x": normal(n, 64)} for n in (1, 2, 3, 17, 64, 100)])


@pytest.mark.sweep
def test_an_unsupported_node_has_live_regions_on_both_sides(tmp_path):
    model = partitioned.model(RECURRENT, **partitioned.RECURRENT_WEIGHTS)
    out = built(model, tmp_path, partitioned=True, length="1..50")
    assert left_in(out) == {UNSUPPORTED: {"LSTM": 1}}
    assert_right_both_ways(out, [{"x": normal(n, 1, 64)} for n in (1, 13, 50)])


@pytest.mark.parametrize(
    ("model", "dims", "said"),
    [
        (
            ranged_models.conv_net(pads=0),
            {"n": 1, "height": "4..32", "width": "4..32"},
            r"cannot run the model at height=4,width=\d+: .* Narrow the range of height",
        ),
        (
            ranged_models.decoder(),
            {"new": "1..8", "past": "0..32", "total": "1..40"},
            r"on generated inputs at new=\d.* --dim total=past\+new",
        ),
        (
            ranged_models.mlp(),
            {"batch": "1..100000", "length": "1..64"},
            r"at batch=100000,length=64, the tensor 'h' has 819,200,000 elements.* Narrow",
        ),
    ],
    ids=["an end that fails", "a sum that is not said", "too wide"],
)
def test_a_bad_range_is_refused_with_the_way_out(tmp_path, model, dims, said):
    with pytest.raises(BadInputError, match=said):
        built(model, tmp_path, partitioned=True, **dims)


@pytest.mark.sweep
def test_sizes_that_must_be_equal_reach_their_ends_together(tmp_path):
    text = """g (float[height, width] x) => (float[height, width] y) {
        square = MatMul(x, x)  y = Relu(square)
    }"""
    out = built(partitioned.model(text), tmp_path, partitioned=True, height="2..9", width="2..9")
    assert_right_both_ways(out, [{"x": normal(n, n)} for n in (2, 5, 9)])
    with pytest.raises(BadInputError, match="it needs"):
        load(out).run({"x": normal(3, 4)})


def test_an_empty_batch_is_taken_but_not_tuned_for(tmp_path):
    out = built(ranged_models.mlp(8), tmp_path, batch="0..4", length=3)
    weights = {each.sizes["batch"]: each.weight for each in Origin.read(tmp_path / "lowered").sizes}
    assert weights[0] is None
    assert_right_both_ways(out, [{"x": normal(n, 3, 8)} for n in range(5)])

"""One build of an operator is right at every size in its ranges, or is refused by name."""

import numpy as np
import pytest

from support.live_cases import COMPILED, REFUSED, case
from support.live_models import assert_right_at_many_sizes, build_ranged
from trimfleet.core.errors import BadInputError

QUICK = ("attention with a cache", "slices with live bounds", "old upsampling")


def assert_right(made, folder):
    model, ranges, tolerance = made()
    _, built = build_ranged(model, ranges, folder)
    assert assert_right_at_many_sizes(built, model, ranges, folder, tolerance) > 1


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.sweep) for n in COMPILED]
)
def test_one_build_is_right_at_many_sizes(name, tmp_path):
    assert_right(COMPILED[name], tmp_path)


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_says_why(reason, tmp_path):
    with pytest.raises(BadInputError, match=f"unsupported operators: {reason}"):
        assert_right(REFUSED[reason], tmp_path)


def test_an_operator_that_needs_tvms_runtime_is_refused(tmp_path):
    with pytest.raises(BadInputError, match="a model with ranges"):
        assert_right(case("float[b,H] x", "v, i = TopK(x, i3)"), tmp_path)


def test_a_run_is_refused_where_a_zero_in_a_shape_would_mean_another_size(tmp_path):
    """The remainder is zero at no end of the range, so no sample shows that."""
    body = """k = Shape(x)  r = Mod(k, i9)  a = Slice(x, i0, r)  u = Unsqueeze(a, i0)
    p = Concat <axis=0> (r, i_1)  y = Reshape(u, p)"""
    model, ranges, _ = case("float[n] x", body)()
    _, built = build_ranged(model, ranges, tmp_path)
    assert built.run({"x": np.zeros(12, np.float32)})[0].shape == (3, 1)
    with pytest.raises(BadInputError, match="floor"):
        built.run({"x": np.zeros(18, np.float32)})

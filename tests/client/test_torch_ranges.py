"""torch's dynamic sizes as ranges."""

import numpy as np
import pytest
import torch
from torch.export import Dim

from trimfleet.client import tune, tuning
from trimfleet.core.errors import BadInputError
from trimfleet.core.ranges import Axis, Range, Usual


class Cached(torch.nn.Module):
    def forward(self, x, more):
        return torch.cat([more["past"], x], 1) * more["mask"]


class Branching(torch.nn.Module):
    def forward(self, x):
        return x + 1 if torch.compiler.is_exporting() or x.shape[0] > 1 else x


class PreparedError(Exception):
    """Carries what `tune` would have submitted."""


@pytest.fixture
def prepared(monkeypatch):
    prepare = tuning.prepare

    def stop(*args):
        raise PreparedError(prepare(*args))

    def make(*args, **settings):
        with pytest.raises(PreparedError) as caught:
            tune(*args, **settings)
        return caught.value.args[0]

    monkeypatch.setattr(tuning, "prepare", stop)
    return make


def test_dims_become_ranges_under_their_own_names(prepared):
    batch, past = Dim("batch", max=8), Dim("past")
    examples = torch.ones(1, 1), {"past": torch.ones(1, 0), "mask": torch.ones(1, 1)}
    dynamic = {"more": {"mask": (batch, past + 1), "past": {0: batch, 1: past}}, "x": {0: batch}}
    model = prepared(
        Cached(), examples, dynamic_shapes=dynamic, dims={"past": (0, 64)}, usual="past=9"
    )
    assert model.ranges == (
        Range("batch", 1, 8, (Axis("x", 0), Axis("more.past", 0), Axis("more.mask", 0))),
        Range("past", 0, 64, (Axis("more.past", 1),)),
        Range("past + 1", 1, 65, (Axis("more.mask", 1),), ("past", "1")),
    )
    assert model.usual == (Usual({"batch": 1, "past": 9}),)
    np.testing.assert_array_equal(model.answers.outputs[0], np.ones((1, 1)))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"dynamic_shapes": ({0: Dim.DYNAMIC},)}, "'x.0' has no greatest value.*dims="),
        ({"dynamic_shapes": ({0: Dim("n", max=8)},), "dims": {"n": (1, 9)}}, r"for \d..8"),
        ({"dynamic_shapes": ({0: Dim("n", max=8)},)}, "at n=1, the export to ONNX differs"),
        ({"dynamic_shapes": ([Dim.DYNAMIC(min=1, max=8)],)}, "at x.0=1, the export to ONNX"),
        ({"dynamic_shapes": {"y": None}}, r"keys among \['x'\], and not 'y'"),
        ({"dims": {"n": (1, 9)}}, "name the sizes in dynamic_shapes"),
    ],
)
def test_a_range_that_cannot_be_kept_is_refused(prepared, settings, said):
    with pytest.raises(BadInputError, match=said):
        prepared(Branching(), torch.ones(3), **settings)

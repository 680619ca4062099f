"""torch's dynamic sizes as ranges."""

import numpy as np
import pytest
import torch
from torch.export import Dim

from trimfleet.cli.main import main
from trimfleet.client import Budget, tune, tuning
from trimfleet.core.errors import BadInputError
from trimfleet.core.ranges import Axis, Range, Usual
from trimfleet.runtime import load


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


@pytest.mark.sweep
def test_the_tuned_module_takes_every_size_in_its_ranges(tmp_path):
    module = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    dynamic = ({0: Dim("batch", max=4), 1: Dim("length", max=40)},)
    settings = {"budget": Budget(trials=2), "state": tmp_path, "usual": ["length=9"]}
    fast = tune(module, torch.randn(2, 5, 32), dynamic_shapes=dynamic, **settings)
    for sizes in ((1, 1), (3, 17), (4, 40)):
        torch.testing.assert_close(fast(x := torch.randn(*sizes, 32)), module(x), rtol=0, atol=1e-4)
    with pytest.raises(BadInputError, match=r"length is 41 .* tuned for 1\.\.40"):
        fast(torch.randn(1, 41, 32))


@pytest.mark.sweep
def test_a_saved_program_is_tuned_for_its_example_unless_a_range_is_given(tmp_path, capfd):
    module, wide = torch.nn.Linear(16, 8), ({0: Dim("n", max=2**30)},)
    program = torch.export.export(module, (torch.ones(3, 16),), dynamic_shapes=wide)
    torch.export.save(program, path := tmp_path / "m.pt2")
    command = ["tune", str(path), f"--out={tmp_path}/o", f"--state={tmp_path}/s", "--trials=0"]
    assert main(command) == 0 and not load(tmp_path / "o").manifest.ranges
    assert "add --dim batch=1..1073741824" in capfd.readouterr().err
    assert main([*command, "--dim=batch=1..9"]) == 0
    model, x = load(tmp_path / "o"), torch.randn(7, 16)
    np.testing.assert_allclose(model.run({"input": x.numpy()})[0], module(x).detach(), atol=1e-5)

import contextlib
import gc
import io
import subprocess
import sys

import numpy as np
import pytest
import torch

from trimfleet.cli.main import main
from trimfleet.client import Budget, Entry, Options, tune
from trimfleet.client.delivery.verifying import MismatchError, require_match
from trimfleet.client.onnx_files.model_file import Answers
from trimfleet.client.pytorch.exporting import read_program
from trimfleet.client.pytorch.modules import export
from trimfleet.client.submission.prepared import open_model, prepare
from trimfleet.core.errors import BadInputError
from trimfleet.runtime import load


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = torch.nn.Embedding(50, 8), torch.nn.Linear(8, 4)
        self.dropout = torch.nn.Dropout()

    def forward(self, ids, mask=None, scale=1):
        scores = self.head(self.dropout(self.table(ids))) * mask[..., None] * scale
        return {"scores": scores, "more": (scores.sum(1), None)}


class Applying(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


IDS, MASK = torch.arange(30, 36).view(2, 3), torch.tensor([[1, 1, 0], [1, 0, 0]]).bool()


def test_a_tuned_module_is_called_like_the_module(tmp_path):
    module = Scorer()
    module.head.eval()
    keywords = {"mask": MASK, "scale": 2}
    tuned = tune(module, IDS, example_kwargs=keywords, budget=Budget(trials=0), threads=1)
    assert [each.training for each in module.modules()] == [True, True, False, True]
    assert (tuned.job.name, tuned.job.state) == ("Scorer", "done")
    assert tuned.job.tune.source.sample

    want = module.eval()(IDS - 9, ~MASK, 2)
    for got in (tuned(IDS - 9, ~MASK, 2), tuned(scale=2, mask=~MASK, ids=IDS - 9)):
        assert type(got["more"]) is tuple
        torch.testing.assert_close(got, want)
    for call, said in (
        ((IDS, MASK), "tuned for scale=2, not 1"),
        ((IDS,), r"tensors \['ids', 'mask'\]"),
        ((IDS[:1], MASK, 2), "tuned for 2x3"),
    ):
        with pytest.raises(BadInputError, match=said):
            tuned(*call)

    given = {"ids": IDS.numpy() - 9, "mask": ~MASK.numpy()}
    right = [want["scores"].detach().numpy(), want["more"][0].detach().numpy()]
    require_match(tuned.folder, Answers(given, right), tuned.job)
    with pytest.raises(MismatchError, match="differs from torch in output 1: element 0 is"):
        require_match(tuned.folder, Answers(given, [right[0], right[1] + 1]), tuned.job)

    tuned.save(tmp_path / "saved")
    (tuned.folder / "manifest.json").write_text("another model's")
    with pytest.raises(BadInputError, match="no longer holds"):
        tuned.save(tmp_path / "saved")
    folder, tuned = tuned.folder, None
    gc.collect()
    assert not folder.exists()
    found = load(tmp_path / "saved").run({"ids": IDS.numpy() - 9, "mask": ~MASK.numpy()})
    torch.testing.assert_close(torch.tensor(found[0]), want["scores"])


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda x: x + 1 if x.sum() > 0 else x, "torch.export cannot trace the module"),
        (lambda x: x + torch.compiler.is_exporting(), "differs from torch in output 0"),
        (lambda x: (x, x.sum().item()), "returns a float"),
        (lambda x: x @ torch.ones(7), "fails on the example inputs"),
    ],
)
def test_what_cannot_be_exported_rightly_is_one_error(function, said, tmp_path, capfd):
    module = Applying(function)
    with pytest.raises(BadInputError, match=f"^[^\n]*{said}[^\n]*$"):
        tune(module, torch.ones(3), state=tmp_path / "state")
    assert module.training
    assert not (tmp_path / "state").exists()
    assert capfd.readouterr() == ("", "")


def test_a_saved_program_has_its_exported_ranges_only_if_ranges_are_asked_for(tmp_path):
    batch, path = {0: torch.export.Dim("n", max=8)}, tmp_path / "scorer.pt2"
    dynamic = {"ids": batch, "scale": None, "mask": batch}
    keywords = {"scale": 2, "mask": MASK}
    program = torch.export.export(Scorer().eval(), (IDS,), keywords, dynamic_shapes=dynamic)
    torch.export.save(program, path)
    with contextlib.ExitStack() as stack:
        file = open_model(path, stack)
        with pytest.warns(UserWarning, match=r"add --dim batch=1\.\.8"):
            assert not prepare(Entry(path), file).ranges
        for settings, rows in (
            ({"usual": [{"batch": 2}]}, [0, 1]),
            ({"dims": {"batch": 3}}, [0, 1, 0]),
            ({"shapes": {"mask": (4, 3)}}, [0, 1, 0, 1]),
        ):
            model = prepare(Entry(path, **settings), file)
            assert [shape.sizes for shape in model.shapes] == [(len(rows), 3)] * 2
            ranges = [(each.name, each.low, each.high) for each in model.ranges]
            assert ranges == ([("batch", 1, 8)] if "usual" in settings else [])
            np.testing.assert_array_equal(np.load(io.BytesIO(model.sample))["ids"], IDS[rows])
        with pytest.raises(BadInputError, match="scorer.pt2: the program refuses the inputs"):
            prepare(Entry(path, dims={"batch": 9}), file)
        with pytest.raises(BadInputError, match="range 2..9, but the program was exported for"):
            prepare(Entry(path, dims={"batch": (2, 9)}), file)
        assert not prepare(Entry(path), file, Options("cuda")).ranges
        assert not prepare(Entry(path, inputs={"ids": IDS, "mask": MASK}), file).ranges

        path.write_bytes(path.read_bytes()[:999])
        with pytest.raises(BadInputError, match="cut off"):
            open_model(path, stack)
        torch.save(Scorer().state_dict(), path)
        with pytest.raises(BadInputError, match="torch cannot load.*torch.export.save"):
            open_model(path, stack)


def test_inputs_keep_their_names_and_no_source_line_is_uploaded(tmp_path):
    class Awkward(torch.nn.Module):
        def forward(self, relu, x):
            return x, relu.relu() + x

    inputs = (torch.ones(2), torch.ones(2))
    _, file, _ = export(Awkward(), inputs, {}, tmp_path / "m.onnx")
    assert b"test_torch" not in file.path.read_bytes()
    torch.export.save(torch.export.export(Awkward(), inputs), tmp_path / "m.pt2")
    program = read_program(tmp_path / "m.pt2", tmp_path)
    program.verify(program.examples)
    assert [each.name for each in (*file.inputs, *program.inputs)] == ["relu", "x"] * 2


def test_the_client_loads_no_framework():
    code = "import sys, trimfleet.client; print({'torch', 'onnx', 'tvm'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "set()\n"


def test_a_model_that_differs_from_its_program_is_not_written(tmp_path, monkeypatch, capsys):
    def mistaken(inputs, outputs):
        return Answers(inputs, [output + 1 for output in outputs])

    monkeypatch.setattr("trimfleet.client.pytorch.exporting.Answers", mistaken)
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(Applying(torch.relu), (torch.ones(3),)), "m.pt2")
    assert main(["tune", "m.pt2", "--out", "out", "--state", "state", "--trials", "0"]) == 1
    assert "differs from torch in output 0: element 0 is 1.0, not 2.0" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_calibration_takes_the_forms_of_example_inputs(monkeypatch):
    class SubmittedError(Exception):
        pass

    def submit_group(self, entries, **settings):
        raise SubmittedError(*entries)

    monkeypatch.setattr("trimfleet.client.Client.submit_group", submit_group)
    module, mask = Scorer(), torch.ones(1, 3)
    ids = [torch.full((1, 3), n) for n in range(5)]
    samples = [ids[1], (ids[2],), {"ids": ids[3], "mask": 0 * mask}, [ids[4]]]
    settings = {"example_kwargs": {"mask": mask, "scale": 2}, "scheduler": "unix:unused"}
    with pytest.raises(BadInputError, match="int8 needs real inputs"):
        tune(module, ids[0], precision="int8", **settings)
    with pytest.raises(SubmittedError) as raised:
        tune(module, ids[0], precision="int8", calibration=iter(samples), **settings)
    (model,) = raised.value.args
    data = np.load(io.BytesIO(model.calibration))
    assert data["ids"][:, 0, 0].tolist() == [1, 2, 3, 4]
    assert data["mask"][:, 0, 0].tolist() == [1, 1, 0, 1]
    # The example may be unlike the data, so torch is asked about the first sample.
    assert module.training
    expected = module.eval()(ids[1], mask, 2)["scores"].detach()
    np.testing.assert_allclose(model.answers.outputs[0], expected, rtol=1e-6)

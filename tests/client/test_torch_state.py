"""Modules that write to their inputs or to their own tensors."""

import pytest
import torch

from trimfleet.client.pytorch.exporting import read_program
from trimfleet.client.pytorch.modules import export
from trimfleet.core.errors import BadInputError


class Keeping(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.plain, self.cached = step, torch.ones(3), None
        self.gain = torch.nn.Parameter(torch.ones(3))
        self.register_buffer("kept", torch.ones(3))
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, signal):
        self.calls += 1
        return self.step(self, signal)


# With ones for the example, each of these has the same outputs in every call.
def delays(self, x):
    y = x + self.kept
    self.kept.copy_(x)
    return y


def delays_in_an_attribute(self, x):
    y, self.plain = x + self.plain, x * 1
    return y


def delays_through_data(self, x):
    y, self.kept.data = x + self.kept, x * 1
    return y


def reads_more_than_it_wrote(self, x):
    self.kept[:2] = x[:2]
    self.kept[2:] *= x[2:]
    return self.kept * 2


def reads_what_it_wrote(self, x):
    self.kept[:2] = x[:2]
    return self.kept[:2] * 2 + torch.zeros_like(self.calls)


def caches_once(self, x):
    if self.cached is None:
        self.cached = torch.arange(3.0)
    return x + self.cached


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (delays, "changes 'kept' in each call"),
        (delays_in_an_attribute, "changes 'plain' in each call"),
        (delays_through_data, "changes 'kept' in each call"),
        (reads_more_than_it_wrote, "changes 'kept' in each call"),
        (lambda self, x: self.gain.mul_(x) + 1, "changes 'gain' in each call"),
        (lambda self, x: torch.where(self.calls > 99, x, -x), "changes 'calls' in each call"),
        (lambda self, x: x.relu_() + 1, "changes its input 'signal'"),
    ],
)
def test_state_is_refused_by_name(step, said, tmp_path):
    with pytest.raises(BadInputError, match=said):
        export(Keeping(step), torch.ones(3), {}, tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("step", "output"), [(reads_what_it_wrote, [2, 2]), (caches_once, [1, 2, 3])]
)
def test_writes_that_no_later_output_depends_on_are_accepted(step, output, tmp_path):
    _, _, answers = export(Keeping(step), torch.ones(3), {}, tmp_path / "m.onnx")
    assert [each.tolist() for each in answers.outputs] == [output]


def test_a_saved_program_is_judged_alike(tmp_path):
    def saved(step):
        program = torch.export.export(Keeping(step), (torch.ones(3),))
        torch.export.save(program, tmp_path / "m.pt2")
        return read_program(tmp_path / "m.pt2", tmp_path)

    with pytest.raises(BadInputError, match="m.pt2: the module changes 'kept' in each call"):
        saved(delays)
    file = saved(lambda self, x: x + self.kept)
    assert file.verify(file.examples).outputs[0].tolist() == [2, 2, 2]

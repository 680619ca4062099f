"""Builds for a GPU leave cores to the children that time kernels."""

import pytest

from trimfleet.agent import devices


@pytest.mark.parametrize(
    ("cores", "gpus", "wanted"),
    [
        ((0,), 1, (0,)),
        ((0, 4), 1, (0, 4)),
        ((0, 1), 1, (0,)),
        (tuple(range(8)), 1, (0, 1, 2, 4, 5, 6)),
        (tuple(range(8)), 8, (0, 1, 4, 5)),
    ],
)
def test_each_gpu_keeps_a_physical_core_up_to_half_of_them(cores, gpus, wanted, monkeypatch):
    monkeypatch.setattr(devices, "_physical", lambda core: core % 4)
    assert devices.build_cores(cores, gpus) == wanted

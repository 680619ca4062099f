"""The least time of a task, by its own arithmetic: Winograd's, and that of narrow types."""

import pytest

from trimfleet.core.model import Roofline
from trimfleet.core.space import PLAIN, Candidate, Knob, Sketch, Space, Task
from trimfleet.scheduler.policy.survey.limits import least_us

PLENTY = 1e9
ROOFLINE = Roofline(100, PLENTY, PLENTY, {"int8": 400, "int16": 150, "bfloat16": 200})
# A convolution of 3 by 3 taps, from 64 channels to 32, on 20 by 20 pixels.
FLOPS = 2 * 9 * 64 * 32 * 400
WINOGRAD = Sketch(
    "winograd",
    1,
    (Knob("tile_height", (1, 2, 4)), Knob("tile_width", (1, 2, 4))),
    {"images": 1, "image_height": 20, "image_width": 20, "taps_down": 3, "taps_across": 3}
    | {"depth": 64, "columns": 32},
)


def tiled(group=1, integer=0):
    sizes = {"batches": 1, "height": 400, "columns": 32, "depth": 9 * 64 // group}
    return Sketch("tiled", 1, (), sizes | {"group": group, "integer": integer, "constant": 1})


def least(*sketches, roofline=ROOFLINE):
    space = Space(sketches, (), Candidate("w", PLAIN, 1))
    return least_us(Task("t", "w", b"", "conv", 1, FLOPS, 0, space), roofline)


@pytest.mark.parametrize(
    ("sketches", "gflops"),
    [
        ([tiled()], 100),
        ([tiled(), WINOGRAD], 400),  # F(4,3) multiplies 36 times where the direct way does 144.
        ([tiled(), tiled(group=2)], 200),
        ([tiled(group=4, integer=1)], 400),
        ([tiled(group=2, integer=1)], 150),
    ],
)
def test_the_limit_is_that_of_the_best_way_to_multiply(sketches, gflops):
    assert least(*sketches) == pytest.approx(FLOPS / gflops / 1e3)


def test_winograd_s_larger_weights_count_where_memory_is_the_limit():
    slow_memory = Roofline(PLENTY, 1, PLENTY)
    direct_us = 4 * 9 * 64 * 32 / 1e3
    assert least(tiled(), WINOGRAD, roofline=slow_memory) == pytest.approx(direct_us)
    assert least(tiled(group=2), roofline=slow_memory) == pytest.approx(direct_us / 2)

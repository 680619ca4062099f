"""A MODELLED GPU, for a grid of clock settings that no machine here can measure.

Time follows a roofline with a soft knee. Power is static, plus a dynamic part in frequency times
voltage squared for the cores and the memory. The power limit lowers the core clock until it holds.
"""

import itertools
import math
import random

from trimfleet.core.load import BATCH, GPU_CLOCK, MEMORY_CLOCK, POWER_LIMIT, Control
from trimfleet.core.serving import Point

CONTROLS = (
    Control(GPU_CLOCK, tuple(range(525, 1981, 97))),
    Control(MEMORY_CLOCK, (810, 1215, 1593)),
    Control(POWER_LIMIT, (150, 200, 250, 300, 350, 400)),
    Control(BATCH, (1, 2, 4, 8, 16, 32)),
)


def grid(seed: int) -> list[Point]:
    """Each seed is another model on it, from compute-bound to memory-bound."""
    chance = random.Random(seed)
    compute_ms, fixed_ms = chance.uniform(0.5, 2), chance.uniform(0.3, 1.5)
    weights_ms, activations_ms = chance.uniform(0.3, 3), compute_ms * chance.uniform(0.1, 0.9)

    def run(core: float, memory: float, batch: int) -> tuple[float, float]:
        """Milliseconds and watts, with the clocks as shares of their highest."""
        computing = compute_ms * (batch + 0.5) / core
        moving = (weights_ms + activations_ms * batch) / memory
        time_ms = fixed_ms + (computing**4 + moving**4) ** 0.25
        volts = max(0.68, 0.3 + 0.7 * core)
        cores_w = 270 * core * volts**2 * (0.25 + 0.75 * computing / time_ms)
        return time_ms, 55 + cores_w + 80 * memory**1.6 * (0.4 + 0.6 * moving / time_ms)

    points, names = [], [control.name for control in CONTROLS]
    for values in itertools.product(*(control.values for control in CONTROLS)):
        core, memory = (values[n] / CONTROLS[n].values[-1] for n in (0, 1))
        while (found := run(core, memory, values[3]))[1] > values[2]:
            core -= 0.005
        (time_ms, watts), batch = found, values[3]
        setting = dict(zip(names, values, strict=True))
        points.append(
            Point(
                setting,
                time_ms,
                1.05 * time_ms,
                1e3 * batch / time_ms,
                watts * time_ms / batch,
                math.ceil(2e3 / time_ms),
            )
        )
    return points

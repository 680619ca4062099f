"""The least time that a task could take, by any of its sketches."""

import itertools
import math
from collections.abc import Iterator

from trimfleet.core.model import Roofline
from trimfleet.core.space import Sketch, Task

_WORD_BYTES = 4
_Work = tuple[int, int, str]
"""Operations, bytes of weights, and the type that is multiplied in."""


def _direct(traits: dict[str, int]) -> _Work:
    """Whole words are multiplied and stored, even where a few channels leave them part empty."""
    words = traits["batches"] * traits["columns"] * traits["depth"]
    bits = 32 // traits["group"]
    floats = "bfloat16" if bits == 16 else "float32"
    operations = 2 * traits["group"] * traits["height"] * words
    return (
        operations,
        _WORD_BYTES * words * traits["constant"],
        f"int{bits}" if traits["integer"] else floats,
    )


def _winograd(sketch: Sketch) -> Iterator[_Work]:
    """For each output tile. Larger ones multiply less, and have more weights."""
    t, values = sketch.traits, {knob.name: knob.values for knob in sketch.knobs}
    for down, across in itertools.product(values["tile_height"], values["tile_width"]):
        points = (down + t["taps_down"] - 1) * (across + t["taps_across"] - 1)
        patches = math.ceil(t["image_height"] / down) * math.ceil(t["image_width"] / across)
        words = points * t["depth"] * t["columns"]
        yield 2 * t["images"] * patches * words, _WORD_BYTES * words, "float32"


def _ways(task: Task) -> Iterator[_Work]:
    for sketch in task.space.sketches:
        if "group" in sketch.traits:
            yield _direct(sketch.traits)
        elif sketch.name == "winograd" and sketch.traits:
            yield from _winograd(sketch)
        else:
            yield task.flops, task.weight_bytes, task.precision


def least_us(task: Task, roofline: Roofline) -> float:
    activations = task.moved_bytes - task.weight_bytes
    limits = (roofline.limit(ops, weights, activations, kind) for ops, weights, kind in _ways(task))
    return min((microseconds for microseconds, _ in limits), default=0.0)

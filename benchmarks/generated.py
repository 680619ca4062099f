"""A broad, seeded set of workloads, on which the shipped ranking network is trained.

Each comes from a small ONNX block, lowered by the real importer, so its layouts, fused steps and
integer patterns are a real model's. By construction none has the shape of a workload in a
benchmark's model. No image is square; image sides and token counts avoid `RESERVED_LENGTHS`; and a
product with few rows, or a 1-d convolution, has a depth outside `RESERVED_WIDTHS`. A new benchmark
model adds its sizes to those sets, in `generated_sizes`.
"""

import itertools
import random
from collections.abc import Hashable, Iterator

from benchmarks.generated_blocks import BLOCKS
from benchmarks.generated_layers import Layers
from trimfleet.compiler.spaces import task_of
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Workload
from trimfleet.core.model import SpaceKind
from trimfleet.core.precision import Precision
from trimfleet.core.space import Task

_PRECISIONS = Precision.FLOAT32, Precision.BFLOAT16, Precision.INT8
_SHARES = {"float32": (1, 0, 0), "bfloat16": (0, 1, 0), "int8": (0, 0, 1), "live": (2, 0, 1)}
FAMILIES = tuple(_SHARES)
_MOST_FLOPS = 3e9


def shape_of(task: Task) -> Hashable:
    """Two workloads have the same shape if this key is the same.

    It is the kind, and the sizes of the core's operands and of the result, as they are timed.
    Types, layouts, fused steps and axes of size one make no difference.
    """
    workload = Workload.decode(task.definition).timed
    tensors = (*workload.args[: min(workload.arity, 2)], workload.out)
    return task.kind, *(tuple(size for size in each.shape if size != 1) for each in tensors)


def _tasks_of_a_block(
    family: str, target: Target, chance: random.Random, numbers: Iterator[int]
) -> list[Task]:
    """One task, or the versions of a live one."""
    (column,) = chance.choices(range(len(_PRECISIONS)), _SHARES[family])
    (block,) = chance.choices(BLOCKS, [each.shares[column] for each in BLOCKS])
    layers = Layers(chance, _PRECISIONS[column], live=family == "live")
    compiled = layers.graph.lowered(block.write(layers), target)
    wanted = [call for call in compiled.program.calls if call.kind == block.kind]
    if block.kind == "map":  # The others work out a scale or a zero point.
        wanted = [max(wanted, key=lambda call: call.moved_bytes)]
    scales, versions = compiled.scales, len(wanted)
    return [
        task_of(next(numbers), call, 1, target, SpaceKind.OWN, scales.get(call.digest), versions)
        for call in wanted
        if call.flops <= _MOST_FLOPS
    ]


def workloads(family: str, target: Target, seed: int) -> Iterator[Task]:
    """Endless tasks of one of the `FAMILIES`, no two with the same shape.

    A seed gives the same workloads for every target. The versions of a live one follow each other.
    """
    if family not in FAMILIES:
        raise ValueError(f"no family {family!r}; the families are {', '.join(FAMILIES)}")
    chance, numbers = random.Random(f"{family} {seed}"), itertools.count(1)
    seen: set[Hashable] = set()
    while True:
        for task in _tasks_of_a_block(family, target, chance, numbers):
            if (shape := shape_of(task)) not in seen:
                seen.add(shape)
                yield task

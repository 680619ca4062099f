"""What trials are about: a workload on a device class, in numbers that compare across both."""

import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from trimfleet.core.device import Device
from trimfleet.core.space import Candidate, Task

History = Sequence[tuple[Candidate, float | None]]
"""A task's candidates in the order of their trials, each with its cost, or None if it failed."""


class Subject(Struct, frozen=True):
    """A workload on a device class, as features that compare across both.

    `isa` is an instruction set or a GPU's architecture. `starts` has each sketch's first, and
    `traits` each sketch's, by its name.
    """

    workload: str
    device_class: str
    kind: str
    isa: str
    arguments: dict[str, int]
    device: dict[str, int]
    starts: tuple[Candidate, ...] = ()
    traits: dict[str, dict[str, int]] = {}

    @property
    def numbers(self) -> dict[str, float]:
        sizes = self.arguments | self.device
        return {name: scaled(size) for name, size in sizes.items() if name != "footprint_bytes"}

    def inside(self, footprint_bytes: int) -> "Subject":
        """As a part of a model with so many bytes of weights, which decides how cold they are."""
        return replace(self, device=self.device | {"footprint_bytes": footprint_bytes})


def scaled(value: int) -> float:
    """A size as its logarithm, since sizes matter by their ratios.

    Values from zero down name modes, and are kept apart from the sizes.
    """
    return 1 + math.log2(value) if value > 0 else max(value, -4)


def subject_of(task: Task, device: Device, threads: int) -> Subject:
    cpu, gpu = device.cpu, device.gpu
    host = {"l1_bytes": cpu.l1_bytes, "l2_bytes": cpu.l2_bytes, "l3_bytes": cpu.l3_bytes}
    host |= {"threads": threads, "smt": int(cpu.smt)}
    if gpu:
        host |= {"multiprocessors": gpu.multiprocessors, "power_limit_w": gpu.power_limit_w}
    first = {start.sketch: start for start in reversed(task.space.starts)}
    return Subject(
        workload=task.workload,
        device_class=device.device_class(threads),
        kind=task.kind,
        isa=gpu.arch if gpu else cpu.isa,
        arguments=task.arguments | {"flops": task.flops, "moved_bytes": task.moved_bytes},
        device=host,
        starts=tuple(first.values()),
        traits={sketch.name: sketch.traits for sketch in task.space.sketches if sketch.traits},
    )

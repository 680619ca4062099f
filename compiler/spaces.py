"""Describes workloads to the scheduler as tasks: names, numbers and knobs."""

import itertools
import math
from collections.abc import Sequence

from trimfleet.compiler.cpu.microkernels import INT32
from trimfleet.compiler.cpu.tiled import Tiled
from trimfleet.compiler.gpu import GPU_BUILT_IN, GPU_SKETCHES
from trimfleet.compiler.kernel.base import BaseSketch
from trimfleet.compiler.loop_nests.default_schedule import Parallel
from trimfleet.compiler.metaschedule.sketch import META_SKETCHES
from trimfleet.compiler.sketches import BUILT_IN, SKETCHES
from trimfleet.compiler.target import Target
from trimfleet.compiler.traits import traits_of
from trimfleet.compiler.workload import Conv, Generic, Matmul, Pool, Workload
from trimfleet.core.errors import brief
from trimfleet.core.model import SpaceKind
from trimfleet.core.space import PLAIN, Candidate, Knob, Sketch, Space, Task
from trimfleet.core.text.units import format_shape

PLAIN_VERSION = 1
PLAIN_SKETCHES = (Tiled(INT32), *BUILT_IN, *GPU_BUILT_IN, Parallel())
"""The first of these that serves a workload, with its first values, is the fallback."""


def all_sketches() -> list[BaseSketch]:
    return [*SKETCHES, *GPU_SKETCHES, *PLAIN_SKETCHES, *META_SKETCHES]


def _offered(workload: Workload, kind: SpaceKind) -> Sequence[BaseSketch]:
    if isinstance(workload.core, Generic):
        return (Parallel(), *META_SKETCHES)
    if not workload.basic:
        return [sketch for sketch in (*SKETCHES, *GPU_SKETCHES) if sketch.takes(workload)]
    return (*SKETCHES, *GPU_SKETCHES) if kind is SpaceKind.OWN else META_SKETCHES


def _offer(
    sketch: BaseSketch, workload: Workload, target: Target
) -> tuple[Sketch, list[Candidate]]:
    knobs = tuple(Knob(*knob) for knob in sketch.knobs(workload, target).items())
    starts = [
        Candidate(workload.digest, sketch.name, sketch.version, dict(start))
        for start in sketch.starts(workload, target)
    ]
    return Sketch(sketch.name, sketch.version, knobs, traits_of(sketch, workload, target)), starts


def space_of(workload: Workload, target: Target, kind: SpaceKind = SpaceKind.OWN) -> Space:
    """The sketches' starts take turns, so that each sketch's best is tried early."""
    sketches: list[Sketch] = []
    offers: list[list[Candidate]] = []
    errors: dict[str, str] = {}
    for sketch in _offered(workload, kind):
        try:
            if not (sketch.suits(target) and sketch.serves(workload, target)):
                continue
            described, offered = _offer(sketch, workload, target)
            leads = sketch.leads(workload, target)
        except Exception as error:  # A broken sketch costs its own candidates, and no others.
            errors[sketch.name] = f"{type(error).__name__}: {brief(error)}"
            continue
        sketches.append(described)
        offers.insert(0 if leads else len(offers), offered)
    turns = itertools.chain.from_iterable(itertools.zip_longest(*offers))
    starts = {start.key: start for start in turns if start}
    fallback = Candidate(workload.digest, PLAIN, PLAIN_VERSION)
    one_sketch = bool(workload.typical)
    return Space(tuple(sketches), tuple(starts.values()), fallback, errors, one_sketch)


def _arguments(workload: Workload) -> dict[str, int]:
    core, out = workload.core, workload.out.shape
    arguments = {"outputs": workload.out.size, "epilogue_steps": len(workload.epilogue)}
    if isinstance(core, Matmul):
        depth = workload.args[0].shape[-1]
        arguments.update(batch=math.prod(out[:-2]), rows=out[-2], columns=out[-1], depth=depth)
    if isinstance(core, Conv | Pool):
        window = core.window
        arguments.update(batch=out[0], in_channels=workload.args[0].shape[1], out_channels=out[1])
        arguments.update(width=out[-1], kernel=window.size[-1], stride=window.stride[-1])
        arguments.update(dilation=window.dilation[-1], padding=window.before[-1])
    if isinstance(core, Conv):
        arguments["groups"] = core.groups
    return arguments


def task_name(number: int, workload: Workload) -> str:
    return f"{workload.kind}{number}_{format_shape(workload.timed.out.shape)}"


def task_of(
    number: int,
    workload: Workload,
    weight: int,
    target: Target,
    kind: SpaceKind,
    scale: float | None = None,
    versions: int = 1,
) -> Task:
    return Task(
        name=task_name(number, workload),
        workload=workload.digest,
        definition=workload.encode(),
        kind=workload.kind,
        weight=weight,
        flops=workload.flops,
        moved_bytes=workload.moved_bytes,
        space=space_of(workload, target, kind),
        arguments=_arguments(workload.timed),
        weight_bytes=workload.weight_bytes,
        precision=workload.precision,
        scale=scale,
        versions=versions,
    )

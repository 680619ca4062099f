"""A valid parallel schedule for any of TVM's loop nests."""

import math
from typing import Any

from tvm import s_tir, tirx

from trimfleet.compiler.kernel.base import BaseSketch, Knobs
from trimfleet.compiler.loop_nests.from_workload import loop_nest
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Generic, Ints, Workload

# Below this many iterations, waking other threads costs more than it saves.
_MIN_PARALLEL_WORK = 16_384
_ENOUGH_PIECES = _BLOCK_THREADS = 256


def _extents(schedule: Any, block: Any) -> list[int] | None:
    extents = [schedule.get(loop).extent for loop in schedule.get_loops(block)]
    return list(map(int, extents)) if all(isinstance(n, tirx.IntImm) for n in extents) else None


def _blocks(schedule: Any) -> Any:
    return schedule.get_child_blocks(schedule.get_sblock("root"))


def iterations_of(function: Any) -> int:
    """0 for anything but regular loop nests of known size."""
    try:
        schedule = s_tir.Schedule(function)
        nests = [_extents(schedule, block) for block in _blocks(schedule)]
    except (RuntimeError, ValueError):
        return 0
    return sum(math.prod(nest or ()) for nest in nests) if all(nests) else 0


def _start_apart(schedule: Any, block: Any) -> None:
    """A reduction sets its result in its first iteration, and an empty tensor has none."""
    loops, axes = schedule.get_loops(block), schedule.get(block).iter_vars
    if schedule.get(block).init is not None and not all(_extents(schedule, block) or [0]):
        reducing = [axis.iter_type == tirx.IterVar.CommReduce for axis in axes]
        schedule.decompose_reduction(block, loops[reducing.index(True)])


def _parallelise(schedule: Any, block: Any) -> None:
    loops, axes = schedule.get_loops(block), schedule.get(block).iter_vars
    extents = _extents(schedule, block)
    if len(loops) != len(axes) or extents is None or math.prod(extents) < _MIN_PARALLEL_WORK:
        return
    # Inner loops stay whole where they can, for LLVM to vectorise.
    outer: list[Any] = []
    pieces = 1
    for loop, axis, extent in zip(loops, axes, extents, strict=True):
        innermost = len(outer) == len(loops) - 1 and pieces > 1
        if axis.iter_type != tirx.IterVar.DataPar or pieces >= _ENOUGH_PIECES or innermost:
            break
        outer.append(loop)
        pieces *= extent
    if pieces > 1:
        schedule.parallel(schedule.fuse(*outer))


def _bind(schedule: Any, block: Any) -> None:
    """A kernel with a thread for each output. A block that has no such loops gets one thread."""
    loops, axes = schedule.get_loops(block), schedule.get(block).iter_vars
    pairs = zip(loops, axes, strict=False) if len(loops) == len(axes) else ()
    parallel = [loop for loop, axis in pairs if axis.iter_type == tirx.IterVar.DataPar]
    if parallel:
        schedule.reorder(*parallel, *(loop for loop in loops if loop not in parallel))
    whole = schedule.fuse(*parallel) if parallel else schedule.add_unit_loop((*loops, block)[0])
    blocks, threads = schedule.split(whole, [None, _BLOCK_THREADS if parallel else 1])
    schedule.bind(blocks, "blockIdx.x")
    schedule.bind(threads, "threadIdx.x")


def _for_gpu(function: Any) -> Any:
    """Never left as it is: host code would be handed the GPU's memory."""
    if function.attrs.get("tirx.is_scheduled"):
        return function
    schedule = s_tir.Schedule(function)
    # A function of one hand-written stage has that in the root's place.
    outermost = schedule.get_sblock(function.body.block.name_hint)
    for block in schedule.get_child_blocks(outermost) or [outermost]:
        # TVM writes some stages for GPUs itself, such as those of sorts and scatters.
        if "threadIdx" not in schedule.get(block).script():
            _bind(schedule, block)
    return schedule.mod["main"]


def scheduled(function: Any, target: Target) -> Any:
    if target.gpu:
        return _for_gpu(function)
    try:
        schedule = s_tir.Schedule(function)
        for block in _blocks(schedule):
            _parallelise(schedule, block)
            _start_apart(schedule, block)
    except (RuntimeError, ValueError):  # Not a regular loop nest: it runs as written.
        return function
    return schedule.mod["main"]


class Parallel(BaseSketch):
    """The default schedule as a sketch, for an operator that has no other and became a task."""

    name = "parallel"
    version = 1
    low_level = False

    def serves(self, workload: Workload, target: Target) -> bool:
        return isinstance(workload.core, Generic)

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        return {}

    def starts(self, workload: Workload, target: Target) -> list[Knobs]:
        return [{}]

    def function(self, workload: Workload, target: Target, knobs: Knobs) -> Any:
        return scheduled(loop_nest(workload), target)

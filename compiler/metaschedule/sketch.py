"""One of MetaSchedule's design spaces as a sketch. Its sampling decisions are the knobs.

| knob | meaning |
| --- | --- |
| tileN_L | the extent of level L of the N-th decision's tiling; level 0 takes the rest |
| choiceN | one of its listed values, such as a vector width or an unrolling limit |
| placeN | the loop at which a stage is computed; -2 inlines it and -1 leaves it whole |

The rules are those for generic LLVM and CUDA, which use no tensor intrinsics.
"""

import functools
import math
import sys
import types
from typing import Any

from tvm import s_tir, tirx
from tvm.s_tir import meta_schedule

from trimfleet.compiler.kernel.base import BaseSketch, InvalidCandidateError, Knobs
from trimfleet.compiler.loop_nests.from_workload import loop_nest
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Ints, Workload

_STARTS, _DRAWS = 4, 60
_PLACES = tuple(range(-2, 14))
_INTRINSICS = "tvm.s_tir.tensor_intrin"


@functools.lru_cache(maxsize=1)
def _design(workload: Workload, target: Target) -> tuple[Any, list[Any]]:
    """MetaSchedule's context, and a trace for each design space."""
    # The context imports every tensor intrinsic, which takes a minute.
    s_tir.tensor_intrin = sys.modules.setdefault(_INTRINSICS, types.ModuleType(_INTRINSICS))
    kind = "cuda" if target.gpu else "llvm"
    context = meta_schedule.TuneContext(
        loop_nest(workload),
        target=target.for_tvm(),
        space_generator=meta_schedule.space_generator.PostOrderApply(None, kind, kind, kind),
        num_threads=1,
        rand_state=1,
    )
    return context, [each.trace for each in context.generate_design_space()]


def _decisions(trace: Any) -> list[tuple[Any, Any]]:
    """The sampling instructions, each with what it decided."""
    sampling = (each for each in trace.insts if each.kind.name.startswith("Sample"))
    return [(each, trace.get_decision(each)) for each in sampling]


def _as_knobs(trace: Any) -> dict[str, tuple[int, Ints]]:
    """Each knob's value in the trace, and all its values."""
    knobs: dict[str, tuple[int, Ints]] = {}
    for number, (instruction, decided) in enumerate(_decisions(trace)):
        if instruction.kind.name == "SampleCategorical":
            values = tuple(map(int, instruction.attrs[0]))
            knobs[f"choice{number}"] = values[int(decided)], values
        elif instruction.kind.name == "SampleComputeLocation":
            knobs[f"place{number}"] = int(decided), _PLACES
        elif (extent := math.prod(map(int, decided))) > 1:
            small = [n for n in range(1, math.isqrt(extent) + 1) if extent % n == 0]
            divisors = tuple(sorted({*small, *(extent // n for n in small)}))
            for level, factor in list(enumerate(decided))[1:]:
                knobs[f"tile{number}_{level}"] = int(factor), divisors
    return knobs


def _decided(trace: Any, knobs: Knobs) -> Any:
    decisions = {}
    for number, (instruction, decided) in enumerate(_decisions(trace)):
        if instruction.kind.name == "SampleCategorical":
            decided = list(map(int, instruction.attrs[0])).index(knobs[f"choice{number}"])
        elif instruction.kind.name == "SampleComputeLocation":
            decided = knobs[f"place{number}"]
        elif (extent := math.prod(map(int, decided))) > 1:
            inner = [knobs[f"tile{number}_{level}"] for level in range(1, len(decided))]
            if extent % math.prod(inner):
                raise InvalidCandidateError(f"the tiles {inner} do not divide {extent}")
            decided = [extent // math.prod(inner), *inner]
        decisions[instruction] = decided
    return s_tir.schedule.Trace(trace.insts, decisions)


def _applied(context: Any, trace: Any, seed: int = 1) -> Any:
    schedule = s_tir.Schedule(context.mod, seed=seed, error_render_level="none")
    try:
        trace.apply_to_schedule(schedule, remove_postproc=True)
    except (RuntimeError, ValueError, IndexError) as error:
        raise InvalidCandidateError(f"the decisions do not fit together: {error}") from None
    return schedule


def _finished(context: Any, schedule: Any) -> Any:
    schedule.enter_postproc()
    for step in context.space_generator.postprocs:
        if not step.apply(schedule):
            raise InvalidCandidateError(f"MetaSchedule's {type(step).__name__} rejects it")
    return schedule.mod["main"]


class MetaSketch(BaseSketch):
    """One of MetaSchedule's design spaces, as a sketch."""

    version = 1
    low_level = False

    def __init__(self, number: int) -> None:
        self.name, self._number = f"metaschedule{number}", number

    def _trace(self, workload: Workload, target: Target) -> Any:
        return _design(workload, target)[1][self._number]

    def serves(self, workload: Workload, target: Target) -> bool:
        return self._number < len(_design(workload, target)[1])

    def knobs(self, workload: Workload, target: Target) -> dict[str, Ints]:
        return {name: each[1] for name, each in _as_knobs(self._trace(workload, target)).items()}

    def starts(self, workload: Workload, target: Target) -> list[Knobs]:
        """Seeded draws, as MetaSchedule itself begins with."""
        context, offered = _design(workload, target)[0], self.knobs(workload, target)
        undecided = s_tir.schedule.Trace(self._trace(workload, target).insts, {})
        starts: list[Knobs] = []
        for seed in range(1, 1 + (_DRAWS if offered else 1)):
            try:
                schedule = _applied(context, undecided, seed)
                knobs = {name: each[0] for name, each in _as_knobs(schedule.trace).items()}
                function = _finished(context, schedule)
                if target.gpu:  # Its own checks pass some that TVM then fails to lower.
                    tirx.build(function, target.for_tvm())
            except (InvalidCandidateError, RuntimeError):
                continue
            if knobs.keys() == offered.keys() and all(knobs[n] in offered[n] for n in knobs):
                starts.append(knobs)
            if len(starts) == _STARTS:
                break
        return starts

    def function(self, workload: Workload, target: Target, knobs: Knobs) -> Any:
        context, trace = (
            _design(workload, target)[0],
            _decided(self._trace(workload, target), knobs),
        )
        return _finished(context, _applied(context, trace))


META_SKETCHES = tuple(map(MetaSketch, range(6)))

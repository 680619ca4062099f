"""Starts for a new task, from the winners of the subjects that are most like its own. Pure."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from trimfleet.core.device import hardware_of
from trimfleet.core.space import Candidate, Task
from trimfleet.core.subject import Subject
from trimfleet.scheduler.tuners.lattice import Lattice

_NEAREST, _HINTS = 3, 3
# The distance that doubling a number adds. A window's shape decides the most, and sizes that
# follow from the others the least.
_WEIGHTS = {"kernel": 3, "stride": 3, "dilation": 3, "width": 0.4, "rows": 0.4, "batch": 0.4}
_WEIGHTS |= dict.fromkeys(("flops", "moved_bytes", "outputs", "epilogue_steps", "l3_bytes"), 0.1)
_OTHER_COMPILER, _OTHER_HARDWARE, _OTHER_ISA = 0.1, 0.5, 3.0


def _apart(ours: Subject, theirs: Subject) -> float:
    if ours.device_class == theirs.device_class:
        return 0.0
    if hardware_of(ours.device_class) == hardware_of(theirs.device_class):
        return _OTHER_COMPILER
    return _OTHER_HARDWARE if ours.isa == theirs.isa else _OTHER_ISA


def nearest(subjects: Sequence[Subject], known: Sequence[Subject]) -> list[list[Subject]]:
    """For each subject, the closest of the known that are of its kind and share a sketch."""
    numbers = [subject.numbers for subject in (*subjects, *known)]
    names = sorted({name for each in numbers for name in each})
    table = np.array([[each.get(name, 0) for name in names] for each in numbers])
    table = table * [_WEIGHTS.get(name, 1) for name in names]
    sketches = [{start.sketch for start in other.starts} for other in known]
    found = []
    for row, subject in zip(table, subjects, strict=False):
        ours = {start.sketch for start in subject.starts}
        distances = abs(table[len(subjects) :] - row).sum(1).tolist()
        ranked = sorted(
            (distances[at] + _apart(subject, other), other.workload != subject.workload, at)
            for at, other in enumerate(known)
            if other.kind == subject.kind and ours & sketches[at]
        )
        found.append([known[at] for *_, at in ranked[:_NEAREST]])
    return found


def _carried_over(task: Task, source: Subject, winner: Candidate) -> Iterator[Candidate]:
    """The winner itself, and the task's own start with what tuning changed in the source's."""
    ours = next((s for s in task.space.starts if s.sketch == winner.sketch), None)
    theirs = next((s.knobs for s in source.starts if s.sketch == winner.sketch), {})
    if ours:
        lattice = Lattice(task.space)
        changed = {name: value for name, value in winner.knobs.items() if theirs.get(name) != value}
        for knobs in (winner.knobs, changed):
            yield lattice.candidate(lattice.point(replace(ours, knobs=ours.knobs | knobs)))


def with_hints(task: Task, winners: Iterable[tuple[Subject, Candidate]]) -> Task:
    """The task, with the winners of similar subjects among its starts.

    The first start stays first: unlike a hint it is sure to build, so it can go in untried.
    """
    if not task.space.starts:
        return task
    first, *others = task.space.starts
    hints = {c.key: c for each in winners for c in _carried_over(task, *each) if c != first}
    starts = {start.key: start for start in (first, *list(hints.values())[:_HINTS], *others)}
    return replace(task, space=replace(task.space, starts=tuple(starts.values())))

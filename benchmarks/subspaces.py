"""Recorded trials for tuners to replay and the filter to learn from, and how they are chosen."""

import itertools
import lzma
import math
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from benchmarks.paths import RECORDED_DIR
from trimfleet.compiler.sketches import BUILT_IN
from trimfleet.compiler.target import Target
from trimfleet.compiler.traits import traits_of
from trimfleet.compiler.workload import Workload
from trimfleet.core.device import Device
from trimfleet.core.space import Candidate, Knob, Sketch, Space, Task
from trimfleet.core.trial import Trial
from trimfleet.scheduler.tuners.standings import Standings

CANDIDATES = 300


class Recorded(msgspec.Struct):
    """A task's first trial is its first start, and the rival of all the others.

    `repeats` are later trials of those that seemed fastest, some of which were only lucky.
    """

    task: Task
    trials: list[Trial]
    repeats: list[Trial] = []

    def timings(self) -> dict[str, list[float]]:
        """By candidate, in microseconds on the scale of the first trial."""
        timings = defaultdict(list)
        for candidate, cost_us in Standings.of([*self.trials, *self.repeats]).history:
            if cost_us:
                timings[candidate.key].append(cost_us)
        return timings


class Recordings(msgspec.Struct):
    device: Device
    tasks: list[Recorded]
    version: int = 1


def path_of(name: str) -> Path:
    return RECORDED_DIR / f"{name}.json.xz"


def _with_traits(task: Task, target: Target) -> Task:
    """They follow from the workload, so a recording need not be made again when they change."""
    workload, known = Workload.decode(task.definition), {each.name: each for each in BUILT_IN}
    sketches = tuple(
        replace(each, traits=traits_of(known[each.name], workload, target))
        for each in task.space.sketches
    )
    return replace(task, space=replace(task.space, sketches=sketches))


def read(name: str) -> Recordings:
    found = msgspec.json.decode(lzma.decompress(path_of(name).read_bytes()), type=Recordings)
    target = Target.of(found.device.cpu, found.device.threads)
    for each in found.tasks:
        each.task = _with_traits(each.task, target)
    return found


def write(name: str, recordings: Recordings) -> None:
    path_of(name).write_bytes(lzma.compress(msgspec.json.encode(recordings), preset=3))


def size_of(sketch: Sketch) -> int:
    return math.prod(len(knob.values) for knob in sketch.knobs)


def _narrowed(sketch: Sketch, start: Candidate, size: float, chance: random.Random) -> Sketch:
    """From the start's values, adds values drawn blindly for as long as the size allows."""
    kept = {knob.name: {start.knobs[knob.name]} for knob in sketch.knobs}
    others = [(k.name, v) for k in sketch.knobs for v in k.values if v not in kept[k.name]]
    for name, value in chance.sample(others, len(others)):
        if math.prod(map(len, kept.values())) * (1 + 1 / len(kept[name])) <= 1.1 * size:
            kept[name].add(value)
    knobs = (Knob(k.name, tuple(v for v in k.values if v in kept[k.name])) for k in sketch.knobs)
    return replace(sketch, knobs=tuple(knobs))


def subspace(task: Task) -> Space:
    """A space like any other, of about CANDIDATES. Later starts move to its nearest values."""
    space, chance = task.space, random.Random(task.workload)
    first = {start.sketch: start for start in reversed(space.starts)}
    size = CANDIDATES / len(space.sketches)
    sketches = {s.name: _narrowed(s, first[s.name], size, chance) for s in space.sketches}

    def moved(start: Candidate) -> Candidate:
        def nearest(knob: Knob) -> int:
            return min(knob.values, key=lambda value: abs(value - start.knobs[knob.name]))

        return replace(start, knobs={k.name: nearest(k) for k in sketches[start.sketch].knobs})

    starts = {each.key: each for each in map(moved, space.starts)}
    return Space(tuple(sketches.values()), tuple(starts.values()), space.fallback)


def everything(space: Space) -> Iterator[Candidate]:
    for sketch in space.sketches:
        names = [knob.name for knob in sketch.knobs]
        for values in itertools.product(*(knob.values for knob in sketch.knobs)):
            knobs = dict(zip(names, values, strict=True))
            yield Candidate(space.fallback.workload, sketch.name, sketch.version, knobs)

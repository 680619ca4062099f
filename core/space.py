"""What can be tuned: tasks, their spaces, and the candidates in them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec import Struct

from trimfleet.core.precision import Precision
from trimfleet.core.text.user_text import listed

PLAIN = "plain"
"""The sketch that every workload has: scalar code, no knobs, the fallback when all else fails."""
_MAX_TASKS_NAMED = 4


class Candidate(Struct, frozen=True):
    """One way to compute a workload: a sketch, and a value for each of its knobs."""

    workload: str
    sketch: str
    version: int
    knobs: dict[str, int] = {}

    @property
    def key(self) -> str:
        """Identifies the candidate among those of its workload."""
        knobs = ",".join(f"{name}={value}" for name, value in sorted(self.knobs.items()))
        return f"{self.sketch}.v{self.version}({knobs})"

    @staticmethod
    def of_key(workload: str, key: str) -> "Candidate":
        name, _, rest = key.partition("(")
        sketch, _, version = name.rpartition(".v")
        knobs = {knob: int(value) for knob, value in re.findall(r"([^,=]+)=(-?[0-9]+)", rest)}
        return Candidate(workload, sketch, int(version), knobs)


class Knob(Struct, frozen=True):
    """A named choice among a finite list of values.

    Neighbours in `values` behave alike, which is what local search relies on.
    """

    name: str
    values: tuple[int, ...]


class Sketch(Struct, frozen=True):
    """A schedule template as the search sees it: a name, a version and the knobs.

    `traits` are the workload's sizes and types as this sketch sees them. Only built-in sketches
    have any.
    """

    name: str
    version: int
    knobs: tuple[Knob, ...] = ()
    traits: dict[str, int] = {}


class Space(Struct, frozen=True):
    """A task's search space: its sketches, its likeliest candidates, and a fallback.

    A sketch that raised an error is left out, and `errors` has its message. With `one_sketch`, a
    job searches only the sketch of the first start that it does not exclude. The task shares packed
    weights with others, and each sketch packs them in its own way.
    """

    sketches: tuple[Sketch, ...]
    starts: tuple[Candidate, ...]
    fallback: Candidate
    errors: dict[str, str] = {}
    one_sketch: bool = False

    @property
    def first(self) -> Candidate:
        """The first start, or the fallback if there is none."""
        return self.starts[0] if self.starts else self.fallback

    def without(self, names: Collection[str]) -> "Space":
        """What a job searches if it excludes the named sketches."""
        kept = [sketch.name for sketch in self.sketches if sketch.name not in names]
        if self.one_sketch:
            kept = [start.sketch for start in self.starts if start.sketch in kept][:1]
        return Space(
            tuple(sketch for sketch in self.sketches if sketch.name in kept),
            tuple(start for start in self.starts if start.sketch in kept),
            self.fallback,
            {name: error for name, error in self.errors.items() if name not in names},
        )

    def sketch_of(self, candidate: Candidate) -> Sketch | None:
        """The candidate's sketch, or None if this space lacks that sketch or version."""
        wanted = (candidate.sketch, candidate.version)
        return next((s for s in self.sketches if (s.name, s.version) == wanted), None)

    def holds(self, candidate: Candidate) -> bool:
        if (sketch := self.sketch_of(candidate)) is None:
            return False
        knobs, same = candidate.knobs, len(candidate.knobs) == len(sketch.knobs)
        inside = same and all(knobs.get(knob.name) in knob.values for knob in sketch.knobs)
        return inside or candidate in self.starts


class Task(Struct, frozen=True):
    """One workload of a model to tune. Its `weight` is how often the model calls it.

    `definition` is the workload itself, which only workers read; `workload` is its digest.
    `weight_bytes` is the part of `moved_bytes` that is constant. `precision` is the narrowest type
    that it may multiply in.

    A task of a model with ranges is timed at one size. Its time there, times `weight` and `scale`,
    is its part of the model's mean time. Without ranges `scale` is None. So many `versions`, this
    one among them, are the same operator at different sizes.
    """

    name: str
    workload: str
    definition: bytes
    kind: str
    weight: int
    flops: int
    moved_bytes: int
    space: Space
    arguments: dict[str, int] = {}
    weight_bytes: int = 0
    precision: Precision = Precision.FLOAT32
    scale: float | None = None
    versions: int = 1

    @property
    def scaled_weight(self) -> float:
        """What its measured time is multiplied by, to give its part of the model's."""
        return self.weight if self.scale is None else self.weight * self.scale


class SketchFailure(Struct, frozen=True):
    """A sketch that raised `error` when asked for its candidates, so `tasks` went without it."""

    sketch: str
    tasks: tuple[str, ...]
    error: str

    def __str__(self) -> str:
        tasks = listed(self.tasks, _MAX_TASKS_NAMED)
        return f"{self.sketch} was left out of {tasks}, because it raised {self.error}"


def sketch_failures(tasks: Iterable[Task]) -> tuple[SketchFailure, ...]:
    """One failure for each sketch and error, with all the tasks that it struck."""
    struck = defaultdict(list)
    for task in tasks:
        for sketch, error in sorted(task.space.errors.items()):
            struck[sketch, error].append(task.name)
    return tuple(
        SketchFailure(sketch, tuple(names), error) for (sketch, error), names in struck.items()
    )

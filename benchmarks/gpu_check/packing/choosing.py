"""Which candidates to build. It knows no sketch, knob or value by name."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from trimfleet.compiler.build import resolve
from trimfleet.compiler.kernel.base import InvalidCandidateError
from trimfleet.compiler.spaces import space_of
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Workload
from trimfleet.core.space import Candidate, Knob, Space


def _is_valid(workload: Workload, candidate: Candidate, target: Target) -> bool:
    try:
        sketch, target, knobs = resolve(workload, candidate, target)
        sketch.function(workload, target, knobs)
    except InvalidCandidateError:
        return False
    return True


def _knobs(space: Space, candidate: Candidate) -> tuple[Knob, ...]:
    sketch = space.sketch_of(candidate)
    return sketch.knobs if sketch else ()


def _with(candidate: Candidate, knob: Knob, value: int) -> Candidate:
    return replace(candidate, knobs=candidate.knobs | {knob.name: value})


def _in_turns(*lists: Iterable[Candidate]) -> Iterator[Candidate]:
    """One of each list at a time, and no candidate twice."""
    turns = itertools.chain.from_iterable(itertools.zip_longest(*lists))
    return iter({each.key: each for each in turns if each}.values())


def _neighbours(space: Space, start: Candidate) -> Iterator[Candidate]:
    """Every knob one step up, then every knob one step down."""
    for step, knob in itertools.product((1, -1), _knobs(space, start)):
        place = knob.values.index(start.knobs[knob.name]) + step
        if 0 <= place < len(knob.values):
            yield _with(start, knob, knob.values[place])


def to_tune(workload: Workload, target: Target, count: int) -> list[Candidate]:
    """Each sketch's first start, and the leading sketch's next ones up to two thirds of `count`.

    The rest are the first start's neighbours, in turns with that sketch's further starts.
    """
    space = space_of(workload, target)
    own = [start for start in space.starts if start.sketch == space.first.sketch]
    firsts = {start.sketch: start for start in reversed(space.starts)}.values()
    starts = [start for start in space.starts if start in own or start in firsts]
    leading = starts[: count - count // 3] or [space.fallback]
    others = _in_turns(_neighbours(space, space.first), own)
    valid = (x for x in others if x not in leading and _is_valid(workload, x, target))
    return list(itertools.islice(itertools.chain(leading, valid), count))


class _Start:
    """A sketch's first start on one workload, and the variants that lie around it."""

    def __init__(self, workload: Workload, candidate: Candidate, space: Space, target: Target):
        self.workload, self.candidate, self._target = workload, candidate, target
        self.knobs = {knob.name: knob for knob in _knobs(space, candidate)}

    def _first_valid(self, candidates: Iterable[Candidate]) -> Candidate:
        return next(x for x in candidates if _is_valid(self.workload, x, self._target))

    def all_up(self, names: Iterable[str]) -> Candidate:
        """With one knob after another as high as is valid."""
        found = self.candidate
        for knob in (self.knobs[name] for name in names):
            values = sorted(knob.values, reverse=True)
            found = self._first_valid([_with(found, knob, value) for value in values])
        return found

    def _around(self, knob: Knob, value: int) -> Iterator[Candidate]:
        yield (moved := _with(self.candidate, knob, value))
        for other in self.knobs.values():
            if other is not knob:
                yield from (_with(moved, other, each) for each in other.values)

    def pushed(self, name: str, *, up: bool) -> Candidate:
        """With the knob as near to that end of its values as is valid, if one other gives way."""
        knob = self.knobs[name]
        values = sorted(knob.values, reverse=up)
        return self._first_valid(x for value in values for x in self._around(knob, value))


def _extremes(starts: Sequence[_Start]) -> Iterator[Candidate]:
    """All knobs up at once, which takes the most shared memory. Then each knob at each of its ends,
    on the workload where it gets furthest. Where several tie, they take turns.
    """
    largest = max(starts, key=lambda start: start.workload.flops)
    yield largest.all_up(largest.knobs)
    yield largest.all_up(reversed(largest.knobs))
    names = dict.fromkeys(name for start in starts for name in start.knobs)
    for turn, (up, name) in enumerate(itertools.product((True, False), names)):
        first = turn % len(starts)
        having = [start for start in (*starts[first:], *starts[:first]) if name in start.knobs]
        pushed = [start.pushed(name, up=up) for start in having]
        values = [candidate.knobs[name] for candidate in pushed]
        yield pushed[values.index(max(values) if up else min(values))]


def to_check(workloads: Iterable[Workload], target: Target, most: int | None) -> list[Candidate]:
    """For each sketch, at most `most` of its first start on each workload and of its extremes."""
    by_sketch: dict[str, list[_Start]] = {}
    for workload in workloads:
        space = space_of(workload, target)
        if space.errors:
            raise RuntimeError(f"sketches fail on a {workload.kind}: {space.errors}")
        for name, start in {start.sketch: start for start in reversed(space.starts)}.items():
            by_sketch.setdefault(name, []).append(_Start(workload, start, space, target))
    found: list[Candidate] = []
    for starts in by_sketch.values():
        variants = (*(start.candidate for start in starts), *_extremes(starts))
        found += list({(each.workload, each.key): each for each in variants}.values())[:most]
    return found

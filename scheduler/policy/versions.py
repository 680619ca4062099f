"""Chooses the candidates that are worth timing as versions of a model's kernels. Pure."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from trimfleet.core.model import Selection
from trimfleet.core.space import Candidate, Task
from trimfleet.core.subject import History, Subject
from trimfleet.core.versions import VersionOffer
from trimfleet.filter.mechanics import mechanics_of

_LEAST_SHARE = 0.005
_OFFERED_FOR_EACH_KEPT = 2
# A good candidate costs at most so much of the delivered one: by its trial, or else by estimate.
_GOOD_IF_TIMED, _GOOD_IF_ESTIMATED = 1.3, 1.15
_FLOPS_A_BYTE = 10
_PACKING_KNOBS = ("vectors", "tile_height", "tile_width")
"""Those that the built-in sketches' packings follow. The agent compares the packings themselves."""
_DIVIDING_KNOBS = ("block", "panels_outer", "channels_outer", "shares")
"""Those that divide and order a kernel's work, and leave its register tile alone."""
_LOCALITY = ("block_inputs_in_l2", "far_bytes_a_cycle", "panels_outer", "channels_outer")
_PARALLELISM = ("items_a_thread", "serial", "stealing", "interleaved")


def _packs_alike(task: Task, other: Candidate, own: Candidate) -> bool:
    knobs = _PACKING_KNOBS if task.weight_bytes else ()
    same_sketch = (other.sketch, other.version) == (own.sketch, own.version)
    return same_sketch and all(other.knobs.get(name) == own.knobs.get(name) for name in knobs)


def _good_trials(task: Task, own: Candidate, history: History) -> list[Candidate]:
    """The cheapest first."""
    failed = {each.key for each, cost in history if cost is None}
    timed = {each.key: (cost, each) for each, cost in history if cost and each.key not in failed}
    if not timed:
        return []
    ranked = sorted(timed.values(), key=lambda pair: pair[0])
    bound = _GOOD_IF_TIMED * timed.get(own.key, ranked[0])[0]
    good = (each for cost, each in ranked if cost <= bound and each != own)
    return [each for each in good if _packs_alike(task, each, own)]


def _divided_otherwise(task: Task, own: Candidate, history: History) -> list[Candidate]:
    """The delivered kernel with every other division of its work that has had no trial."""
    sketch = task.space.sketch_of(own)
    knobs = [knob for knob in (sketch.knobs if sketch else ()) if knob.name in _DIVIDING_KNOBS]
    known = {own.key, *(each.key for each, _ in history)}
    choices = itertools.product(*([(knob.name, value) for value in knob.values] for knob in knobs))
    others = (replace(own, knobs=own.knobs | dict(choice)) for choice in choices)
    return [each for each in others if each.key not in known]


def candidates_for(
    task: Task, subject: Subject, own: Candidate, history: History, count: int
) -> list[Candidate]:
    """At most `count` good candidates, spread over locality and parallelism.

    Each is the furthest from `own` and from those before it. Candidates with a trial come first,
    and get at least half of the places if they are that many.
    """
    if task.space.sketch_of(own) is None:
        return []
    tried = _good_trials(task, own, history)
    pool = [own, *tried, *_divided_otherwise(task, own, history)]
    columns = {name: np.array([each.knobs[name] for each in pool]) for name in own.knobs}
    mechanics = mechanics_of(subject, own.sketch, columns)
    if not mechanics.features:  # A plug-in's knobs, or MetaSchedule's, are not modelled.
        return tried[:count]

    def column(values: object) -> np.ndarray:
        return np.broadcast_to(np.asarray(values, float), len(pool))

    places = np.stack([column(mechanics.features.get(n, 0)) for n in _LOCALITY + _PARALLELISM], 1)
    cycles, index = column(mechanics.cycles), np.arange(len(pool))
    has_trial = (index > 0) & (index <= len(tried))
    is_likely = (cycles <= _GOOD_IF_ESTIMATED * cycles[0]) & (column(mechanics.declined) == 0)
    distances, chosen = np.linalg.norm(places - places[0], axis=1), list[int]()
    while len(chosen) < count:
        left = has_trial & ~np.isin(index, chosen)
        if not left.any() or 2 * len(chosen) >= count:
            left |= is_likely & (distances > 0)
        if not left.any():
            break
        chosen.append(int(np.where(left, distances, -1).argmax()))
        distances = np.minimum(distances, np.linalg.norm(places - places[chosen[-1]], axis=1))
    return [pool[number] for number in chosen]


def _mattering(tasks: Sequence[Task], histories: Mapping[str, History]) -> list[Task]:
    """By their trials. Unless every task has one, by their arithmetic and their bytes."""
    costs = [min((c for _, c in histories[task.workload] if c), default=0.0) for task in tasks]
    if not all(costs):
        costs = [task.flops + _FLOPS_A_BYTE * task.moved_bytes for task in tasks]
    times = [task.scaled_weight * cost for task, cost in zip(tasks, costs, strict=True)]
    least = _LEAST_SHARE * sum(times)
    return [task for task, time in zip(tasks, times, strict=True) if time >= least]


def offer_for(
    selection: Selection,
    tasks: Sequence[Task],
    subjects: Mapping[str, Subject],
    histories: Mapping[str, History],
    most: int,
) -> VersionOffer:
    """For a model that keeps at most `most` kernels for a workload. Mappings are by workload."""
    own = {each.workload: each for each in selection.candidates}
    candidates = []
    for task in _mattering(tasks, histories):
        name, count = task.workload, _OFFERED_FOR_EACH_KEPT * most
        candidates += candidates_for(task, subjects[name], own[name], histories[name], count)
    return VersionOffer(most, tuple(candidates))

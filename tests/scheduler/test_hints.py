from msgspec.structs import replace

from support import landscape
from trimfleet.core.space import Candidate
from trimfleet.scheduler.policy.survey.hints import nearest, with_hints
from trimfleet.scheduler.policy.survey.search import TaskSearch
from trimfleet.scheduler.tuners import tuner_named


def subject(name, width, **device):
    return landscape.subject(landscape.task(name, width), replace(landscape.DEVICE, **device))


def test_the_nearest_is_the_same_hardware_then_the_same_workload_then_a_like_one():
    arm = replace(landscape.DEVICE.cpu, isa="neon")
    known = [
        subject("t", 8, cpu=arm),
        subject("wider", 16),
        replace(subject("pool", 8), kind="pool"),
        replace(subject("other sketch", 8), starts=(Candidate("x", "gpu_tiled", 1),)),
        subject("t", 8, compiler="older"),
    ]
    assert nearest([subject("t", 8)], known) == [[known[4], known[1], known[0]]]
    assert nearest([subject("t", 8)], []) == [[]]


def test_a_winner_is_moved_into_the_new_space_and_tried_second():
    task = landscape.task("new", rows=(2, 5, 7), version=2)
    winner = Candidate("old", "tiled", 1, {"rows": 8, "vectors": 1, "unroll": 4, "gone": 1})
    first, hint, *rest = with_hints(task, [(subject("old", 8), winner)]).space.starts
    assert hint == Candidate("new", "tiled", 2, {"rows": 7, "vectors": 1, "unroll": 4})
    assert (first, *rest) == task.space.starts


def test_a_stranger_s_trial_counts_only_inside_the_space_and_beside_a_known_rival():
    task = landscape.task()
    search = TaskSearch(task, tuner_named("auto"), 0, None)
    first, second = task.space.starts
    outside = replace(first, knobs=first.knobs | {"rows": 5})
    for trial in (landscape.trial(task, outside), landscape.trial(task, second, rival=first)):
        search.record(trial, own=False)
    assert not search.standings.tried

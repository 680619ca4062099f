"""Which candidates are offered as versions."""

import pytest
from msgspec.structs import replace

from support.kernels import CPU, TARGET
from support.versioned import wide_source, with_knobs
from trimfleet.compiler.kernel_versions import can_stand_in
from trimfleet.compiler.lowered import Lowered
from trimfleet.compiler.lowering import lower
from trimfleet.compiler.workload import Workload
from trimfleet.core.device import Device
from trimfleet.core.model import Selection, SpaceKind
from trimfleet.core.subject import subject_of
from trimfleet.scheduler.policy.versions import candidates_for, offer_for

DEVICE = Device("cpu0", CPU, (0, 1), 2, "test")


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("offers")
    (folder / "lowered").mkdir()
    lower(wide_source(folder), (), TARGET, folder / "lowered")
    found = Lowered.read(folder / "lowered").analysis(TARGET, SpaceKind.OWN).tasks
    return [task for task in found if "block" in task.space.first.knobs]


def offered(task, history=(), count=6, subject=None):
    subject = subject or subject_of(task, DEVICE, 2)
    return candidates_for(task, subject, task.space.first, history, count)


def test_without_trials_the_delivered_kernel_is_divided_in_other_ways(tasks):
    for task in tasks:
        own, found = task.space.first, offered(task)
        assert 2 < len({own.key, *(each.key for each in found)}) == 1 + len(found) <= 7
        workload = Workload.decode(task.definition)
        assert all(task.space.holds(e) and can_stand_in(workload, e, own, TARGET) for e in found)
        assert len({each.knobs["block"] for each in (own, *found)}) > 1
        assert len({each.knobs["shares"] for each in (own, *found)}) > 1


def test_good_trials_come_first_and_bad_ones_never(tasks):
    task, own = tasks[-1], tasks[-1].space.first
    slow, failed, *_ = offered(task)
    good = with_knobs(own, unroll=1 + (own.knobs["unroll"] == 1))
    repacked = with_knobs(own, vectors=1 + (own.knobs["vectors"] == 1))
    history = [(own, 100.0), (slow, 140.0), (failed, None), (repacked, 101.0), (good, 120.0)]
    found = offered(task, history, count=64)
    assert found[0] == good
    assert not any(each in found for each in (own, slow, failed, repacked))
    unmodelled = replace(subject_of(task, DEVICE, 2), traits={})
    assert offered(task, history, subject=unmodelled) == [good]


def test_a_plain_kernel_gets_none(tasks):
    task = tasks[0]
    assert candidates_for(task, subject_of(task, DEVICE, 2), task.space.fallback, (), 6) == []


def test_a_task_that_takes_next_to_no_time_gets_none(tasks):
    heavy, light = tasks
    selection = Selection(tuple(task.space.first for task in tasks))
    subjects = {task.workload: subject_of(task, DEVICE, 2) for task in tasks}
    histories = {t.workload: [(t.space.first, us)] for t, us in ((heavy, 1e3), (light, 1.0))}
    offer = offer_for(selection, tasks, subjects, histories, 1)
    assert [each.workload for each in offer.candidates] == [heavy.workload] * 2

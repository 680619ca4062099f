"""How the scheduler weighs the tasks of a model with ranges, and tells such jobs apart."""

import msgspec
import pytest
from msgspec.structs import replace

from trimfleet.core.job import Job, Selector
from trimfleet.core.model import Analysis, InputShape, Source
from trimfleet.core.ranges import Axis, Range, Usual
from trimfleet.core.space import Candidate, Space, Task
from trimfleet.core.trial import Conditions, Limits, Measurement, Outcome, Purpose, Trial
from trimfleet.core.tune_spec import TuneSpec
from trimfleet.scheduler.data.timing import Size
from trimfleet.scheduler.jobs.submissions import Wanted
from trimfleet.scheduler.pages.operators import operators_of
from trimfleet.scheduler.policy.survey.prospects import prospects
from trimfleet.scheduler.policy.survey.search import TaskSearch
from trimfleet.scheduler.tuners import tuner_named


def task(name, scale):
    space = Space((), (), Candidate(name, "plain", 1))
    return Task(name, name, b"", "conv", 2, 100, 10, space, scale=scale)


def test_a_tasks_part_of_the_model_is_scaled():
    tasks = task("rare", 0.25), task("plain", None)
    searches = [TaskSearch(each, tuner_named("auto"), 0, None) for each in tasks]
    assert [p.share for p in prospects(searches, None, 1000)] == pytest.approx([0.2, 0.8])
    timed = (Measurement(Purpose.CONFIRM, 10, 1),)
    trials = [
        Trial(each.space.fallback, Outcome.OK, Conditions(1), Limits(), measurements=timed)
        for each in tasks
    ]
    for search, trial in zip(searches, trials, strict=True):
        search.standings.add(trial)
    assert [each.time_us for each in searches] == [5, 20]
    assert Size.of_model(Analysis(tasks, 0)).flops == 250
    operators = operators_of({each.workload: each for each in tasks}, trials, {})
    assert [(each.name, each.calls) for each in operators] == [("plain", 2), ("rare", 2)]


def test_versions_divide_the_worth_of_their_operator():
    def worths(*tasks):
        searches = [TaskSearch(each, tuner_named("auto"), 0, None) for each in tasks]
        return [each.worth for each in prospects(searches, None, 1000)]

    whole, _ = worths(task("whole", 1.0), task("other", 1.0))
    halves = (replace(task(name, 0.5), versions=2) for name in ("small", "large"))
    assert worths(*halves, task("other", 1.0)) == pytest.approx([whole / 2, whole / 2, whole])


def test_other_ranges_or_usual_sizes_make_another_job():
    fixed = Source("d", (InputShape("x", (4,)),))
    ranged = [replace(fixed, ranges=(Range("n", 1, high, (Axis("x", 0),)),)) for high in (8, 9)]
    usual = [Usual({"n": 2}), Usual({"n": 3}), Usual({"n": 3}, 2)]
    sources = [fixed, *ranged, *(replace(ranged[0], usual=(each,)) for each in usual)]
    wanted = [Wanted("m", TuneSpec(source), Selector()) for source in sources]
    stored = [msgspec.to_builtins(each.job("id", 0, "", "")) for each in wanted]
    del stored[0]["tune"]["source"]["ranges"], stored[0]["tune"]["source"]["usual"]
    jobs = [msgspec.convert(each, Job) for each in stored]
    for number, each in enumerate(wanted):
        assert [n for n, job in enumerate(jobs) if each.describes(job)] == [number]

"""Reports of jobs in every condition."""

import asyncio
import random
import re
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from msgspec.structs import replace

from trimfleet.core.cost import Cost
from trimfleet.core.job import Event, Failure, Job, JobState, Result, StopReason
from trimfleet.core.manifest import MANIFEST
from trimfleet.core.model import Analysis, Evaluation, Source
from trimfleet.core.space import Candidate, Space, Task
from trimfleet.core.system.blobs import Blobs
from trimfleet.core.trial import Conditions, Limits, Measurement, Outcome, Purpose, Trial
from trimfleet.core.tune_spec import TuneSpec
from trimfleet.scheduler.data.teams import NO_TEAMS
from trimfleet.scheduler.jobs.tuning.delivery import Delivery
from trimfleet.scheduler.pages import report_of
from trimfleet.scheduler.pages.operators import operators_of
from trimfleet.scheduler.pages.report import report
from trimfleet.scheduler.services.history import kernels

STOPPED = [Event(1, 0, "stopped", "stopped (time): it is spent")]
NOISY = Evaluation(latency_ms=4, reference_ms=3, turn_speedups=(0.5, 0.75, 1.3))


def job(state=JobState.DONE, evaluation=None, **more):
    result = evaluation and Result(evaluation, StopReason.TIME, 2, notes=("a note",))
    return Job("id", "m", TuneSpec(Source("")), 0, state=state, result=result, **more)


def trial(workload, number, latency_us, rival=None, ratio=None):
    timed = (Measurement(Purpose.CONFIRM, latency_us, 1, ratio),) if latency_us else ()
    made = Candidate(workload, "s", 1, {"n": number}), Outcome.OK if timed else Outcome.TIMEOUT
    return Trial(*made, Conditions(1), Limits(), measurements=timed, rival=rival, cost=Cost(1.0))


def task(name):
    return Task(name, name, b"", "conv", 1, 1, 1, Space((), (), Candidate(name, "plain", 1)))


@pytest.mark.parametrize(
    ("made", "shown", "not_shown"),
    [
        (job(JobState.FAILED, failure=Failure("bad", "no ONNX")), "no ONNX", "Matches"),
        (job(evaluation=Evaluation(unchecked=True)), "never run", "Matches"),
        (job(evaluation=Evaluation(latency_ms=2, reference_ms=4)), "2.00× faster", "0 J"),
        (job(evaluation=Evaluation(latency_ms=4, reference_ms=2)), "2.00× slower", "× faster"),
        (job(evaluation=NOISY), "too noisy to tell", "× slower"),
        (job(evaluation=NOISY), "0.77 to 2.00 times", "never"),
        (job(JobState.PAUSED, Evaluation(latency_ms=2)), "a note", "never"),
        (job(JobState.RUNNING, Evaluation(latency_ms=2)), "of the last build", "key third"),
        (job(JobState.CANCELLED, racing=True), "(this job)", "Matches"),
    ],
)
def test_a_job_without_trials_says_only_what_is_known(made, shown, not_shown):
    page = report(made, {}, [], STOPPED, [made] * made.racing).decode()
    assert shown in page and not_shown not in page


def test_a_sketch_s_error_is_shown_as_text():
    space = Space((), (), Candidate("w", "plain", 1), {"mine": "KeyError: <b>"})
    page = report(job(), {"w": replace(task("w"), space=space)}, [], STOPPED).decode()
    assert "mine was left out of w, because it raised KeyError: &lt;b&gt;" in page


def test_a_history_that_is_cut_short_says_so():
    assert "the last" not in report(job(), {}, [], STOPPED * 100).decode()
    assert "the last 100 of 101 events" in report(job(), {}, [], STOPPED * 101).decode()


def test_the_gain_is_over_an_earlier_job_s_winner_whatever_the_drift():
    winner = Candidate("w", "s", 1, {"n": 0})
    trials = [trial("w", 1, 30, winner, 3.0), trial("w", 2, 50, winner, 0.5), trial("w", 3, None)]
    (operator,) = operators_of({"w": task("w")}, trials, {"w": 7})
    assert (operator.speedup, operator.best_us, operator.dropped) == (2.0, 50, 7)
    assert [heat for heat, _ in operator.marks] == ["cold", "hot", "failed"]


@pytest.mark.parametrize("count", [1, 200])
def test_ten_thousand_trials_make_a_small_page_with_escaped_charts(count):
    names, dice = [f"<b>{n}" for n in range(count)], random.Random(0)
    trials = [trial(names[n % count], n, dice.randrange(10)) for n in range(10_000)]
    page = report(job(), {name: task(name) for name in names}, trials, STOPPED).decode()
    assert len(page) < 300_000
    assert "<b>" not in page and re.search(r"&lt;b&gt;\d+</text>", page)


def test_a_report_that_fails_does_not_lose_the_model(tmp_path):
    store = SimpleNamespace(
        trials=SimpleNamespace(by=AsyncMock(return_value=[])),
        events=AsyncMock(side_effect=OSError("no disk")),
    )
    result = job(evaluation=Evaluation(files={"model.so": "digest"})).result
    delivery = Delivery(job(), None, store, Blobs(tmp_path), report_of)
    kept = asyncio.run(delivery.describe(result, Analysis((), 0)))
    assert kept.evaluation.files.keys() == {"model.so", "trials.jsonl"}
    assert "no disk" in kept.notes[-1]


def test_a_task_is_explained_after_its_model_was_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "_code", AsyncMock(return_value=None))
    store = SimpleNamespace(trials=SimpleNamespace(of=AsyncMock(return_value=[])), teams=NO_TEAMS)
    done = job(evaluation=Evaluation(files={MANIFEST: "0" * 64}))
    fleet = SimpleNamespace(blobs=Blobs(tmp_path))
    found = asyncio.run(kernels.explain(fleet, store, done, task("w"), payer=None))
    assert (found.winner.sketch, found.problem) == ("plain", "")

"""A job's report, from what the store has of it."""

from collections import Counter
from collections.abc import Mapping, Sequence

from markupsafe import Markup

from trimfleet.core.comparison import compare
from trimfleet.core.job import Event, Job, JobState, StopReason
from trimfleet.core.space import Task, sketch_failures
from trimfleet.core.trial import Outcome, Trial
from trimfleet.core.wording.layers import accuracy_in_words, layers_in_words
from trimfleet.scheduler.pages import charts
from trimfleet.scheduler.pages.operators import HEATS, Operator, operators_of
from trimfleet.scheduler.pages.rendering import render
from trimfleet.scheduler.store.analyses import numbered

_CHARTED_OPERATORS, _MOST_OPERATORS, _MOST_FAILURES, _MOST_CHANGES = 6, 500, 50, 100
_MOST_POINTS, _REFRESH_S = 400, 15
_MEASURED = ("checked", "epoch", "batch", "compared")
_CHANGES = ("task_suspended", "task_woken")


def _is_final(job: Job) -> bool:
    """Whether the job's result is its last.

    A job that was resumed, or built its best so far, has a result that it has gone beyond.
    """
    ended = job.state in (JobState.DONE, JobState.PAUSED)
    return ended and job.result is not None and job.result.stop_reason != StopReason.UNFINISHED


def _stop_of(events: Sequence[Event]) -> Event | None:
    last = next((e for e in reversed(events) if e.kind in ("stopped", "resumed")), None)
    return last if last and last.kind == "stopped" else None


def _latency_chart(job: Job, events: Sequence[Event], *, final: bool) -> Markup | None:
    points = [
        (event.figures["cpu_s"], event.figures["latency_ms"])
        for event in events
        if event.kind in _MEASURED and {"cpu_s", "latency_ms"} <= event.figures.keys()
    ]
    points = points[:-1][:: len(points) // _MOST_POINTS + 1] + points[-1:]
    found = job.result and job.result.evaluation
    if not found or found.unchecked:
        return charts.latency_against_cost(points, None, None)
    delivered = (job.usage.cpu_s, found.latency_ms) if final else None
    return charts.latency_against_cost(points, delivered, found.reference_ms)


def _phases(job: Job, operators: Sequence[Operator]) -> dict[str, float]:
    """The job's CPU seconds by phase, which add up to its total."""
    usage, progress = job.usage, job.progress
    trials_s = sum(operator.cost.cpu_s for operator in operators)
    filter_s = min(progress.filtering.cpu_s, usage.search_s)
    return {
        "trials": trials_s,
        "measuring the model": progress.measuring_s,
        "import, checks, delivery": max(usage.agents.cpu_s - trials_s - progress.measuring_s, 0),
        "search and scheduling": usage.search_s - filter_s,
        "filter": filter_s,
    }


def _operator_chart(operators: Sequence[Operator]) -> Markup | None:
    tried = [operator for operator in operators if operator.marks]
    dearest = sorted(tried, key=lambda each: -each.cost.cpu_s)[:_CHARTED_OPERATORS]
    series = {heat: [each.cpu_s[heat] for each in dearest] for heat in HEATS}
    names = [each.name for each in dearest]
    return charts.bars(names, series, "CPU seconds", "The CPU time of trials, by operator")


def _precision(job: Job) -> dict[str, str]:
    """The lines on precision and accuracy, by label. A float32 model has none."""
    if job.result is None:
        return {}
    found, max_error = job.result.evaluation, job.tuning.options.max_error
    lines = {
        "Precision": layers_in_words(found.layers),
        "Accuracy": accuracy_in_words(found.accuracy, max_error) if found.accuracy else "",
    }
    return {label: text for label, text in lines.items() if text}


def report(
    job: Job,
    tasks: Mapping[str, Task],
    trials: Sequence[Trial],
    events: Sequence[Event],
    rivals: Sequence[Job] = (),
    *,
    live: bool = False,
) -> bytes:
    """A tuning job's report.

    `rivals` are the jobs of its race. A `live` report links to the live page, and refreshes.
    """
    operators = operators_of(tasks, trials, job.progress.dropped)
    phases, stop = _phases(job, operators), _stop_of(events)
    final = _is_final(job) and stop is not None
    failures = [x for x in numbered(trials, tasks.values()) if x.trial.outcome is not Outcome.OK]
    # A sketch that declines a candidate is the least interesting kind.
    failures.sort(key=lambda each: each.trial.outcome is Outcome.INVALID)
    changes = [event for event in events if event.kind in _CHANGES]
    routine = (*_MEASURED[1:], *_CHANGES)
    history = [event for event in events if event.kind not in routine]
    return render(
        "report",
        refresh_s=_REFRESH_S if live and job.state is JobState.RUNNING else None,
        live=live,
        job=job,
        final=final,
        stop=stop,
        comparison=compare(job.result.evaluation) if job.result else None,
        sketch_failures=sketch_failures(tasks.values()),
        precision=_precision(job),
        rivals=rivals,
        latency_chart=_latency_chart(job, events, final=final),
        phase_chart=charts.bars(
            list(phases), {"time": list(phases.values())}, "CPU seconds", "CPU time by phase"
        ),
        operator_chart=_operator_chart(operators),
        operators=operators[:_MOST_OPERATORS],
        operator_count=len(operators),
        heats=Counter(heat for operator in operators for heat, _ in operator.marks),
        pruned=max(job.progress.trials - len(trials), 0),
        failures=failures[:_MOST_FAILURES],
        changes=changes[-_MOST_CHANGES:],
        change_count=len(changes),
        history=history[-_MOST_CHANGES:],
        history_count=len(history),
    )

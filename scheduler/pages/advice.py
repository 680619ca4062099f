"""The report of a throttling or a colocating job."""

from collections.abc import Sequence

from trimfleet.core.job import Event, Job, JobState
from trimfleet.scheduler.pages import charts
from trimfleet.scheduler.pages.rendering import render
from trimfleet.scheduler.policy.throttling.verdict import latest

_REFRESH_S, _MOST_EVENTS = 5, 300


def advice(job: Job, events: Sequence[Event], *, live: bool = False) -> bytes:
    points, chart = latest(job.throttled.points) if job.throttled else [], None
    if job.throttle and job.throttled and job.throttled.best:
        chart = charts.energy_against_latency(
            points, job.throttled.front, job.throttled.best, job.throttle.model.slo_ms
        )
    return render(
        "throttled" if job.throttle else "colocated",
        refresh_s=_REFRESH_S if live and job.state is JobState.RUNNING else None,
        live=live,
        job=job,
        points=points,
        chart=chart,
        history=events[-_MOST_EVENTS:],
        history_count=len(events),
    )

"""Progress on standard error: a line for each event and, on a terminal, a live line a job."""

import functools
import math
import time
from collections.abc import Sequence
from typing import Self

from rich import progress
from rich.console import Console

from trimfleet.core.forecast import time_left
from trimfleet.core.job import Event, Job
from trimfleet.core.text.units import counted
from trimfleet.core.text.user_text import printable

_NOTABLE_WAIT_S = 4
_SAID = (
    *("resumed", "upgraded", "sketch_failed", "left_out", "precision", "checked", "epoch"),
    *("compared", "stopped", "sampled", "arranged", "confirmed"),
)
_WITH_FORECAST = ("checked", "epoch", "arranged")


@functools.cache
def console(*, stderr: bool) -> Console:
    """Names and messages are users' text, so nothing in them is markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(text: str) -> None:
    console(stderr=True).print(printable(text), soft_wrap=True)


def _status(job: Job) -> str:
    made = job.progress
    parts = [printable(job.activity) or job.state.value]
    if made.latency_ms is not None:
        parts += [f"{made.latency_ms:.3g} ms", counted(made.trials, "trial")]
        parts.append(f"{made.active_tasks}/{made.tasks} tasks active")
    return " · ".join(parts + ([time_left(job.forecast)] if job.forecast else []))


def _share_done(job: Job) -> float:
    """How near the first of its ends the job is."""
    budget, made = job.spec.budget, job.progress
    pairs = (
        (job.usage.wall_s, budget.time_s),
        (made.trials, budget.trials),
        (job.usage.energy_j or 0, budget.energy_j),
        (job.usage.agents.money or 0, budget.money),
        (made.tasks - made.active_tasks, made.tasks),
    )
    return max((used / limit for used, limit in pairs if limit), default=0.0)


class Display:
    """Shows the jobs that a command follows: their events, and a progress bar each."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._bars = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(12),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[status]}", markup=False),
            console=console(stderr=True),
            transient=True,
            refresh_per_second=2,  # Drawing takes time from the cores that are being timed.
            redirect_stdout=False,
            disable=not console(stderr=True).is_terminal,
        )
        self._waiting_since: dict[str, float] = {}
        self._rows = {
            job.id: self._bars.add_task(printable(job.title), total=1.01, status=_status(job))
            for job in jobs
        }

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.stop()

    def show(self, job: Job, events: Sequence[Event]) -> None:
        # A resumed job's history was shown the first time.
        resumed = max((i for i, event in enumerate(events) if event.kind == "resumed"), default=0)
        for event in events[resumed:]:
            if event.kind in _SAID:
                said = f"{job.title}: {event.message}"
                if job.forecast and event is events[-1] and event.kind in _WITH_FORECAST:
                    said += f"; {time_left(job.forecast)}"
                say(said)
        # On a terminal the live line says it. A wait as short as an agent's start is not news.
        waiting = job.activity.startswith("waiting") and not console(stderr=True).is_terminal
        since = self._waiting_since[job.id] = self._waiting_since.get(job.id, time.monotonic())
        if not waiting:
            del self._waiting_since[job.id]
        elif time.monotonic() - since > _NOTABLE_WAIT_S:
            self._waiting_since[job.id] = math.inf
            say(f"{job.title}: {job.activity}")
        done = min(1.0, _share_done(job))
        self._bars.update(self._rows[job.id], completed=done, status=_status(job))

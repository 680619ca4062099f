"""Whether a tuned model is as much faster than ONNX Runtime as its user requires."""

import math
import statistics
from collections.abc import Sequence

from msgspec.structs import replace

from trimfleet.cli import exit_status
from trimfleet.cli.output.progress import say
from trimfleet.client import Client
from trimfleet.core.comparison import Comparison, compare, payback
from trimfleet.core.errors import TrimfleetError
from trimfleet.core.job import Job, JobState
from trimfleet.core.model import Evaluation, SizeTiming
from trimfleet.core.text.units import counted

_MAX_TIMINGS = 3


def _comparison(job: Job) -> Comparison | None:
    return compare(job.result.evaluation) if job.result else None


def _pooled_at(size: SizeTiming, timings: Sequence[Evaluation]) -> SizeTiming:
    own = [at for each in timings for at in each.by_size if at.sizes == size.sizes] or [size]
    return replace(
        size,
        latency_ms=statistics.median(each.latency_ms for each in own),
        reference_ms=statistics.median(each.reference_ms or 0.0 for each in own) or None,
    )


def _pooled(delivered: Evaluation, timings: Sequence[Evaluation]) -> Evaluation:
    """The delivered model, with the medians and all the turns of these timings."""
    return replace(
        delivered,
        latency_ms=statistics.median(each.latency_ms for each in timings),
        spread_ms=statistics.median(each.spread_ms for each in timings),
        reference_ms=statistics.median(each.reference_ms or 0.0 for each in timings),
        turn_speedups=tuple(turn for each in timings for turn in each.turn_speedups),
        by_size=tuple(_pooled_at(size, timings) for size in delivered.by_size),
    )


def _timings(client: Client, job: Job, required: float) -> tuple[list[Evaluation], str]:
    """New timings, until together they settle the matter; and what cut them short, if anything."""
    timings: list[Evaluation] = []
    while len(timings) < _MAX_TIMINGS:
        try:
            timing = client.retime(job.id)
        except TrimfleetError as error:
            return timings, str(error)
        if compare(timing) is None:
            return (
                timings,
                timing.reference_note or "the agent cannot run the model in ONNX Runtime",
            )
        timings.append(timing)
        if (so_far := compare(_pooled(timing, timings))) and so_far.settles(required):
            break
    return timings, ""


def measured_again(client: Client, job: Job, required: float | None) -> Job:
    """The job with the timing that a requirement is judged on, and a note of how it was taken.

    The delivery's timing may be old, or from a busy moment. It stands if there can be no other.
    """
    result, before = job.result, _comparison(job)
    if required is None or result is None or before is None or job.state is JobState.RUNNING:
        return job
    say(f"{job.title}: measuring again beside ONNX Runtime, to judge the required speedup")
    timings, problem = _timings(client, job, required)
    if not timings:
        note = f"the speedup is the job's own figure, as it could not be measured again: {problem}"
        return replace(job, result=replace(result, notes=(*result.notes, note)))
    found = _pooled(result.evaluation, timings)
    note = (
        f"measured again for the required speedup: these figures are from "
        f"{counted(len(timings), 'new timing')}. The report has the job's own timing, in which "
        f"the model was {before.speedup:.2f} times as fast as ONNX Runtime"
    )
    result = replace(
        result,
        evaluation=found,
        payback=payback(job.usage, found, result.threads),
        notes=(*result.notes, note),
    )
    return replace(job, result=result)


def judge(job: Job, required: float | None) -> int:
    """Says so if the model misses the requirement or noise leaves a doubt. Returns the status."""
    if required is None or job.result is None:
        return exit_status.DONE
    misses = f"{job.title} misses the required speedup of {required:g}"
    if (found := _comparison(job)) is None:
        say(f"{misses}: ONNX Runtime was not timed, so the speedup is unknown")
        return exit_status.TOO_SLOW
    # Rounded down, so that a near miss does not read as a hit.
    figure = f"{math.floor(found.speedup * 100) / 100:.2f}"
    met = found.speedup >= required
    if not found.settles(required):
        say(
            f"{job.title}: the timing was too noisy to be sure of the required speedup of "
            f"{required:g}: it is between {found.low:.2f} and {found.high:.2f}. By the median of "
            f"{figure}, it counts as {'met' if met else 'missed'}. A quieter host would settle it."
        )
    elif not met:
        say(f"{misses}: it is {figure} times as fast as ONNX Runtime")
    return exit_status.DONE if met else exit_status.TOO_SLOW

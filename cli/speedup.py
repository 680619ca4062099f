"""Whether a tuned model is as much faster than ONNX Runtime as its user requires."""

import math

from trimfleet.cli import exit_status
from trimfleet.cli.progress import say
from trimfleet.core.job import Job


def _speedup(job: Job) -> float | None:
    found = job.result.evaluation if job.result else None
    if found and found.reference_ms and found.latency_ms:
        return found.reference_ms / found.latency_ms
    return None


def figures(job: Job, required: float | None) -> dict[str, object]:
    speedup = _speedup(job)
    met = None if required is None else speedup is not None and speedup >= required
    return {"speedup": speedup, "speedup_met": met}


def judge(job: Job, required: float | None) -> int:
    """Says so if it is not, and returns the exit status for that."""
    if not job.result or figures(job, required)["speedup_met"] is not False:
        return exit_status.DONE
    found = "ONNX Runtime was not timed, so none is known"
    if (speedup := _speedup(job)) is not None:
        # Rounded down, so that a near miss does not read as a hit.
        found = f"it is {math.floor(speedup * 100) / 100:.2f} times as fast as ONNX Runtime"
    say(f"{job.title} misses the required speedup of {required:g}: {found}")
    return exit_status.TOO_SLOW

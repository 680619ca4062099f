"""Jobs as a table, a row each."""

import argparse
import datetime
from collections.abc import Sequence

from trimfleet.cli.output.listing import listing
from trimfleet.cli.output.progress import console, say
from trimfleet.core.forecast import remaining, time_left
from trimfleet.core.job import Job
from trimfleet.core.text.user_text import printable


def _job_row(job: Job, *, with_team: bool) -> list[str]:
    latency_ms = job.result.evaluation.latency_ms if job.result else job.progress.latency_ms
    stopped = job.result.stop_reason if job.result else ""
    doing = (time_left(job.forecast) if job.forecast else "", job.activity, job.pause_reason)
    return [
        job.id,
        job.title,
        job.owner,
        *([job.team or "-"] if with_team else []),
        "pausing" if job.pausing else job.state,
        datetime.datetime.fromtimestamp(job.created_at).strftime("%Y-%m-%d %H:%M"),
        str(job.progress.trials),
        f"{latency_ms:.3g} ms" if latency_ms else "",
        job.device_class or job.selector.device_class,
        job.failure.message if job.failure else "; ".join(filter(None, doing)) or stopped,
    ]


def list_jobs(args: argparse.Namespace, found: Sequence[Job]) -> int:
    with_team = any(job.team for job in found)
    whose = "OWNER TEAM" if with_team else "OWNER"
    head = f"ID NAME {whose} STATE SUBMITTED TRIALS LATENCY CLASS DETAIL"
    return listing(args, found, head, (_job_row(job, with_team=with_team) for job in found))


def add_forecasts(args: argparse.Namespace, found: Sequence[Job]) -> None:
    """Follows the table with each whole forecast, or says how to ask for it if a job is slow."""
    if args.json:
        return
    if args.forecast:
        for job in found:
            if job.forecast:
                said = printable(f"{job.id} {job.title}: {remaining(job.forecast, job.currency)}")
                console(stderr=False).print(f"\n{said}", soft_wrap=True)
    elif any(job.forecast and job.forecast.shortfall for job in found):
        say("--forecast says why a job is slower than expected")

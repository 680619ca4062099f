"""`trimfleet tune`: submit, watch, download."""

import argparse
import contextlib
import functools
import re
import time
from pathlib import Path

import psutil

from trimfleet.cli import exit_status
from trimfleet.cli.commands.tuning.submission import PreparedSubmission, read_submission
from trimfleet.cli.output import summary
from trimfleet.cli.output.progress import say
from trimfleet.cli.output.streams import print_error
from trimfleet.cli.session import speedup
from trimfleet.cli.session.connecting import connect_or_embed
from trimfleet.cli.session.following import follow, interruption
from trimfleet.client import Client, winners
from trimfleet.client.delivery.destination import check_destination
from trimfleet.client.delivery.verifying import MismatchError
from trimfleet.client.submission.prepared import Prepared
from trimfleet.core.errors import BadInputError
from trimfleet.core.job import Job, JobState
from trimfleet.core.manifest import MANIFEST

# The longest that Python's own start is taken to be, in case the wall clock was set meanwhile.
_START_UP_S = 5.0


def _fans_out(args: argparse.Namespace) -> bool:
    return bool(args.every_class or len(set(args.device_class)) > 1)


def _check_folder(args: argparse.Namespace, out: Path, source: Path) -> None:
    """`load` would go on taking an old model over the new ones in the folders below it."""
    check_destination(out, source)
    parents = [args.out] if out != args.out else []
    if _fans_out(args):
        parents.append(out)
    for parent in parents:
        if (parent / MANIFEST).exists():
            raise BadInputError(
                f"{parent} holds a tuned model itself, which would hide those below it. Remove "
                "it, or give another --out."
            )


def _folder_of(job: Job, args: argparse.Namespace, submission: PreparedSubmission) -> Path:
    out: Path = args.out / submission.folders[job.name]
    if _fans_out(args):
        return out / re.sub(r"[^\w.-]|^\.", "_", job.selector.device_class)
    return out


def _downloaded(client: Client, job: Job, model: Prepared, out: Path) -> bool:
    """A model that differs from its torch source does not cost the others theirs."""
    try:
        client.download(job.id, out, check=functools.partial(model.check_delivered, job))
    except MismatchError as error:
        print_error(error)
        return False
    return True


def run(args: argparse.Namespace) -> int:
    age_s = time.time() - psutil.Process().create_time()
    began = time.monotonic() - min(_START_UP_S, max(0.0, age_s))
    with contextlib.ExitStack() as stack:
        submission = read_submission(args, stack)
        models = {model.entry.title: model for model in submission.models}
        for name, model in models.items():
            _check_folder(args, args.out / submission.folders[name], model.origin)
        client, fleet = connect_or_embed(args, stack)
        began += fleet.waited_s if fleet else 0
        jobs = client.submit_group(
            submission.models, resume=True, began=began, **submission.settings
        )
        # Until the last file is written, one Ctrl-C asks for the model rather than losing it.
        caught = stack.enter_context(interruption())
        ended = list(follow(client, jobs, caught, fleet.check if fleet else None).values())
        followed, chosen = time.monotonic(), winners(ended)
        statuses = list(map(exit_status.status_of_job, chosen))
        for job in chosen:
            model, out = models[job.name], _folder_of(job, args, submission)
            if job.failure:
                print_error(f"{model.origin}: {job.failure.message}")
            elif job.state is JobState.CANCELLED:
                say(f"{job.name}: job {job.id} was cancelled")
            elif job.result:
                if not _downloaded(client, job, model, out):
                    statuses.append(exit_status.FAILED)
                    continue
                # The job's cost includes this command's own part in it.
                job.usage.wall_s += time.monotonic() - followed
                job.usage.add(search_s=time.process_time() / len(chosen))
                required = submission.required_speedups[job.name]
                timed = job if caught else speedup.measured_again(client, job, required)
                summary.report(timed, model.origin, out, required, as_json=args.json)
                statuses.append(speedup.judge(timed, required))
            if job.state is JobState.PAUSED:
                built = "" if job.result else " before a model was built"
                if job.pause_reason:
                    why = job.pause_reason
                    say(f"{job.name}: paused{built}: {why}. The same command then resumes.")
                else:
                    say(f"{job.name}: interrupted{built}. The same command resumes.")
    return exit_status.worst(statuses)

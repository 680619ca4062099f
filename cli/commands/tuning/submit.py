"""`trimfleet submit`."""

import argparse
import contextlib

from trimfleet.cli.commands.tuning.submission import read_submission
from trimfleet.cli.output.job_table import list_jobs
from trimfleet.cli.output.progress import say
from trimfleet.cli.session.connecting import connect


def run(args: argparse.Namespace) -> int:
    with contextlib.ExitStack() as stack:
        submission = read_submission(args, stack)
        if any(submission.required_speedups.values()):
            say(
                "submit does not wait for the result, so it ignores `require_speedup`. Give "
                "--require-speedup to `download` or `watch`."
            )
        client = stack.enter_context(connect(args))
        jobs = client.submit_group(
            submission.models, request_id=args.request_id, **submission.settings
        )
        return list_jobs(args, jobs)

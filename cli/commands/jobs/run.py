"""`trimfleet jobs`, `watch`, `pause`, `resume`, `cancel`, `delete`, `download` and `rank`."""

import argparse
import itertools
import sys
import time

import msgspec

from trimfleet.cli import exit_status
from trimfleet.cli.output import advice, summary
from trimfleet.cli.output.job_table import add_forecasts, list_jobs
from trimfleet.cli.output.json_lines import print_json
from trimfleet.cli.output.listing import listing
from trimfleet.cli.output.progress import console, say
from trimfleet.cli.session import speedup
from trimfleet.cli.session.connecting import connect
from trimfleet.cli.session.following import follow
from trimfleet.client.delivery.destination import check_destination
from trimfleet.core.job import JobState
from trimfleet.core.ranking import Place

_RANK_EVERY_S = 1.0


def _place_row(place: Place) -> list[str]:
    form, ranked = place.form, place.score is not None
    return [
        str(place.position),
        place.job,
        place.name,
        place.stage,
        f"{place.score:.2g}" if ranked else "warm-up",
        f"{form.gain:.1%} in {form.cost_s:.3g} s" if form.intervals else "",
        f"{place.weight:.3g}",
        str(form.plateaus),
        f"{place.latency_ms:.3g} ms" if place.latency_ms else "",
        place.device_class,
        *([place.team] if place.team else []),
    ]


def rank(args: argparse.Namespace) -> int:
    head, shown = "RANK ID NAME STATE SCORE GAIN WEIGHT PLATEAUS LATENCY CLASS", None
    with connect(args) as client:
        while True:
            if (places := client.ranking(args.device_class)) != shown:
                if args.follow and places and not args.json:
                    console(stderr=False).clear()
                team = " TEAM" if any(place.team for place in places) else ""
                listing(args, shown := places, head + team, map(_place_row, places))
                sys.stdout.flush()
            if not (args.follow and places):
                return exit_status.DONE
            time.sleep(_RANK_EVERY_S)


def jobs(args: argparse.Namespace) -> int:
    with connect(args) as client:
        if args.jobs:
            shown, older = list(map(client.get, args.jobs)), None
        else:
            found = client.jobs(
                owner=args.owner, state=args.state and JobState(args.state), team=args.team
            )
            shown, older = list(itertools.islice(found, args.limit or None)), next(found, None)
        status = list_jobs(args, shown)
        add_forecasts(args, shown)
        if older:
            say(f"these are only the newest {args.limit} jobs; --limit 0 lists all")
        return status


def change(args: argparse.Namespace) -> int:
    with connect(args) as client:
        return list_jobs(args, list(map(getattr(client, args.verb), args.jobs)))


def delete(args: argparse.Namespace) -> int:
    with connect(args) as client:
        # A mistyped id is refused before any job is deleted.
        for job in [client.get(job_id) for job_id in dict.fromkeys(args.jobs)]:
            deleted = client.delete(job.id)
            if args.json:
                print_json(deleted)
            else:
                say(f"deleted job {job.id} ({job.title})")
    return exit_status.DONE


def watch(args: argparse.Namespace) -> int:
    with connect(args) as client:
        followed = follow(client, list(map(client.get, args.jobs))).values()
        ended = [speedup.measured_again(client, job, args.require_speedup) for job in followed]
    statuses = list(map(exit_status.status_of_job, ended))
    for job in ended:
        if args.json:
            figures = summary.speedup_figures(job, args.require_speedup)
            print_json(msgspec.to_builtins(job) | figures)
        elif job.result:
            console(stderr=False).print(summary.as_text(job, None), soft_wrap=True)
        else:
            advice.show(job)
        if job.state is not JobState.DONE:
            why = job.failure.message if job.failure else job.pause_reason
            say(f"{job.title} is {job.state}{why and f': {why}'}")
        statuses.append(speedup.judge(job, args.require_speedup))
    return exit_status.worst(statuses)


def download(args: argparse.Namespace) -> int:
    check_destination(args.out)
    with connect(args) as client:
        client.download(args.job, args.out)
        job = speedup.measured_again(client, client.get(args.job), args.require_speedup)
    summary.report(job, None, args.out, args.require_speedup, as_json=args.json)
    return speedup.judge(job, args.require_speedup)

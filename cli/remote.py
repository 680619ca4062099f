"""The commands that speak to a running scheduler."""

import argparse
import contextlib
import datetime
import itertools
import sys
import time
from collections.abc import Iterable, Sequence

import msgspec

from trimfleet.cli import advice, exit_status, speedup, summary
from trimfleet.cli.following import follow
from trimfleet.cli.json_lines import print_json
from trimfleet.cli.lineup import make_lineup
from trimfleet.cli.listing import listing
from trimfleet.cli.progress import console, say
from trimfleet.cli.submission import connect, submit
from trimfleet.client.delivery.destination import check_destination
from trimfleet.core.fleet import AgentStatus
from trimfleet.core.forecast import remaining
from trimfleet.core.job import Job, JobState
from trimfleet.core.ranking import Place

_RANK_EVERY_S = 1.0


def _job_row(job: Job) -> list[str]:
    latency_ms = job.result.evaluation.latency_ms if job.result else job.progress.latency_ms
    stopped = job.result.stop_reason if job.result else ""
    doing = (job.activity, remaining(job.forecast) if job.forecast else "")
    return [
        job.id,
        job.title,
        job.owner,
        "pausing" if job.pausing else job.state,
        datetime.datetime.fromtimestamp(job.created_at).strftime("%Y-%m-%d %H:%M"),
        str(job.progress.trials),
        f"{latency_ms:.3g} ms" if latency_ms else "",
        job.device_class or job.selector.device_class,
        job.failure.message if job.failure else "; ".join(filter(None, doing)) or stopped,
    ]


def _list_jobs(args: argparse.Namespace, found: Sequence[Job]) -> int:
    head = "ID NAME OWNER STATE SUBMITTED TRIALS LATENCY CLASS DETAIL"
    return listing(args, found, head, map(_job_row, found))


def _agent_rows(agent: AgentStatus) -> Iterable[list[str]]:
    labels = agent.description.labels if agent.description else {}
    known = [agent.name, agent.address, ",".join(f"{k}={v}" for k, v in labels.items())]
    for d in agent.devices:
        yield [*known, d.id, d.state, d.device_class, str(d.queued), str(d.trials), d.reason]
    if not agent.devices:
        yield [*known, "", agent.state, "", "", "", agent.reason]


def _list_agents(args: argparse.Namespace, found: Sequence[AgentStatus]) -> int:
    head = "NAME ADDRESS LABELS DEVICE STATE CLASS QUEUED TRIALS REASON"
    return listing(args, found, head, itertools.chain(*map(_agent_rows, found)))


def submit_jobs(args: argparse.Namespace) -> int:
    with contextlib.ExitStack() as stack:
        lineup = make_lineup(args, stack)
        if any(each.require_speedup for each in lineup.models.values()):
            say("submit does not judge `require_speedup`: give --require-speedup to download")
        client = stack.enter_context(connect(args))
        return _list_jobs(args, submit(client, args, lineup, request_id=args.request_id))


def _place_row(place: Place) -> list[str]:
    form, ranked = place.form, place.score is not None
    return [
        str(place.position),
        place.job,
        place.name,
        place.stage,
        f"{place.score:.2g}" if ranked else "on trial",
        f"{form.gain:.1%} in {form.cost_s:.3g} s" if form.intervals else "",
        f"{place.weight:.3g}",
        str(form.plateaus),
        f"{place.latency_ms:.3g} ms" if place.latency_ms else "",
        place.device_class,
    ]


def rank(args: argparse.Namespace) -> int:
    head, shown = "RANK ID NAME STATE SCORE GAIN WEIGHT PLATEAUS LATENCY CLASS", None
    with connect(args) as client:
        while True:
            if (places := client.ranking(args.device_class)) != shown:
                if args.follow and places and not args.json:
                    console(stderr=False).clear()
                listing(args, shown := places, head, map(_place_row, places))
                sys.stdout.flush()
            if not (args.follow and places):
                return exit_status.DONE
            time.sleep(_RANK_EVERY_S)


def jobs(args: argparse.Namespace) -> int:
    with connect(args) as client:
        if args.jobs:
            return _list_jobs(args, list(map(client.get, args.jobs)))
        found = client.jobs(owner=args.owner, state=args.state and JobState(args.state))
        status = _list_jobs(args, list(itertools.islice(found, args.limit or None)))
        if next(found, None):
            say(f"these are only the newest {args.limit} jobs; --limit 0 lists all")
        return status


def change(args: argparse.Namespace) -> int:
    with connect(args) as client:
        return _list_jobs(args, list(map(getattr(client, args.verb), args.jobs)))


def watch(args: argparse.Namespace) -> int:
    with connect(args) as client:
        followed = follow(client, list(map(client.get, args.jobs))).values()
        ended = [speedup.measured_again(client, job, args.require_speedup) for job in followed]
    statuses = list(map(exit_status.status_of_job, ended))
    for job in ended:
        if args.json:
            figures = speedup.figures(job, args.require_speedup)
            print_json(msgspec.to_builtins(job) | figures)
        elif job.result:
            console(stderr=False).print(summary.as_text(job, None), soft_wrap=True)
        else:
            advice.show(job)
        if job.state is not JobState.DONE:
            say(f"{job.title} is {job.state}{job.failure and f': {job.failure.message}' or ''}")
        statuses.append(speedup.judge(job, args.require_speedup))
    return exit_status.worst(statuses)


def download(args: argparse.Namespace) -> int:
    check_destination(args.out)
    with connect(args) as client:
        client.download(args.job, args.out)
        job = speedup.measured_again(client, client.get(args.job), args.require_speedup)
    summary.report(job, None, args.out, args.require_speedup, as_json=args.json)
    return speedup.judge(job, args.require_speedup)


def agents(args: argparse.Namespace) -> int:
    with connect(args) as client:
        return _list_agents(args, client.agents())


def drain(args: argparse.Namespace) -> int:
    with connect(args) as client:
        return _list_agents(args, [client.drain(name, undo=args.undo) for name in args.agents])

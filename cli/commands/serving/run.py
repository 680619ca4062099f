"""`trimfleet throttle` and `trimfleet colocate`."""

import argparse
import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any

from trimfleet.cli import exit_status
from trimfleet.cli.output import advice
from trimfleet.cli.output.json_lines import print_json
from trimfleet.cli.output.progress import say
from trimfleet.cli.output.streams import print_error
from trimfleet.cli.session.connecting import connect_or_embed
from trimfleet.cli.session.following import follow, interruption
from trimfleet.client import Budget, Client, Job, JobState, Sampling, Traffic
from trimfleet.client.api.serving import name_of, trace_of
from trimfleet.client.delivery.variants import colocated_variants, manifests_in, throttled_variants
from trimfleet.core.errors import BadInputError


def _advise(
    args: argparse.Namespace, submit: Callable[..., Job], samples: int | None = None
) -> int:
    (sampling := Sampling(args.percentile, args.sample_time, args.seed)).validate()
    if args.report and (
        os.path.isdir(args.report) or not os.access(args.report.absolute().parent, os.W_OK)
    ):
        raise BadInputError(
            f"cannot write {args.report}. Give --report a file in an existing folder."
        )
    money, sign = args.money or (None, "")
    budget = Budget(args.time, samples, energy_j=args.energy, money=money, currency=sign)
    with contextlib.ExitStack() as stack:
        client, fleet = connect_or_embed(args, stack)
        job = submit(
            client,
            budget=budget,
            sampling=sampling,
            labels=dict(args.label),
            tags=dict(args.tag),
            resume=True,
        )
        caught = stack.enter_context(interruption())
        job = follow(client, [job], caught, fleet.check if fleet else None)[job.id]
        if job.failure:
            advice.show(job, stderr=args.json)
            print_error(job.failure.message)
            return exit_status.status_of_job(job)
        if args.json:
            print_json(job)
        advice.show(job, stderr=args.json)
        if args.report:
            client.report(job.id, args.report)
    if job.state is not JobState.DONE:
        hint = " The same command resumes." if job.state is JobState.PAUSED else ""
        why = job.pause_reason and f": {job.pause_reason}"
        say(f"{job.name} is {job.state}{why}.{hint}")
    return exit_status.status_of_job(job)


def throttle(args: argparse.Namespace) -> int:
    throttled_variants(args.folders, args.sizes, args.batch)

    def submit(client: Client, **settings: Any) -> Job:
        return client.throttle(
            args.folders,
            slo_ms=1e3 * args.slo,
            device_class=args.device_class,
            sizes=args.sizes,
            batch=args.batch,
            **settings,
        )

    return _advise(args, submit, args.samples)


def _by_model(args: argparse.Namespace, flag: str, names: list[str]) -> dict[str, Any]:
    given = dict(pairs := getattr(args, flag.replace("-", "_")))
    if unknown := given.keys() - {"", *names}:
        raise BadInputError(
            f"--{flag} names {min(unknown)!r}, but the models are {', '.join(names)}"
        )
    if len(given) < len(pairs):
        raise BadInputError(
            f"--{flag} is given twice for the same models. Name one, as in --{flag} {names[0]}=..."
        )
    return {name: given.get(name, given.get("")) for name in names}


def _sizes_by_model(args: argparse.Namespace, names: list[str]) -> dict[str, dict[str, int]]:
    """A size that is given for all models is meant for those with such a range."""
    given, shared = _by_model(args, "sizes", names), dict(args.sizes).get("", {})
    found, ranges = {}, set()
    for name, folder in zip(names, args.folders, strict=True):
        manifest = next(iter(manifests_in([folder], batches=False).values()))
        ranges |= (own := {each.name for each in manifest.ranges})
        found[name] = {key: size for key, size in shared.items() if key in own}
        if given[name] and given[name] is not shared:
            found[name] |= given[name]
    if unknown := shared.keys() - ranges:
        known = f"The ranges are {', '.join(map(repr, sorted(ranges)))}."
        raise BadInputError(
            f"--sizes names {min(unknown)!r}, but no model has such a range. "
            + (known if ranges else "All were tuned for fixed sizes.")
        )
    return found


def colocate(args: argparse.Namespace) -> int:
    names, traffic = list(map(name_of, args.folders)), []
    flags = ("slo", "rate", "trace", "trace-column", "trace-unit")
    slos, rates, traces, columns, units = (_by_model(args, flag, names) for flag in flags)
    sizes = _sizes_by_model(args, names)
    for name, folder in zip(names, args.folders, strict=True):
        colocated_variants(folder, sizes[name])
        if not slos[name] or not (rates[name] or traces[name]):
            raise BadInputError(f"{name} needs {'--rate or --trace' if slos[name] else '--slo'}")
        each = Traffic(
            folder, slo_ms=1e3 * slos[name], rate=rates[name], trace=traces[name], sizes=sizes[name]
        )
        # A column or a unit that is given for all models is meant for those with a trace.
        named = name in dict(args.trace_column + args.trace_unit)
        if traces[name] or named or not args.trace:
            each = dataclasses.replace(each, trace_column=columns[name], trace_unit=units[name])
        if trace := trace_of(each):
            say(f"{name}: {each.trace} has {trace.reading}")
        traffic.append(each)

    def submit(client: Client, **settings: Any) -> Job:
        return client.colocate(traffic, device_classes=args.device_class, **settings)

    return _advise(args, submit)

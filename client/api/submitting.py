"""The client's calls that take a submission: to start it, or to forecast it."""

import contextlib
import dataclasses
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from msgspec.structs import asdict, replace

from trimfleet.client.api.connection import SchedulerConnection
from trimfleet.client.api.older_schedulers import (
    require_features_kept,
    require_tags_kept,
    too_old_for_ranges,
)
from trimfleet.client.embedded import embedded_fleet
from trimfleet.client.submission.entry import Entry, options_for
from trimfleet.client.submission.prepared import Prepared, open_model, prepare
from trimfleet.client.upload import Upload
from trimfleet.core.budget import Budget
from trimfleet.core.cost import Objective
from trimfleet.core.errors import BadInputError, UnsuitableHostError
from trimfleet.core.fleet import PoolStatus
from trimfleet.core.forecast import Plan
from trimfleet.core.job import Job, Member
from trimfleet.core.job_tags import validate_tags
from trimfleet.core.model import Options, Source
from trimfleet.core.quota import Quota
from trimfleet.core.trial import Limits
from trimfleet.core.tune_spec import Search, TuneSpec
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import scheduler_pb2 as pb
from trimfleet.proto.v1 import scheduler_pb2_grpc, site_pb2, site_pb2_grpc


class Settings(TypedDict, total=False):
    """The keywords that hold for every model of a submission."""

    budget: Budget | None
    objective: Objective
    options: Options | None
    search: Search | None
    threads: int
    seed: int
    limits: Limits | None
    device_classes: Sequence[str]
    every_class: bool


def class_names(device_classes: Sequence[str]) -> tuple[str, ...]:
    if isinstance(device_classes, str):
        raise BadInputError("device_classes takes a list of names")
    return tuple(device_classes)


def _opened(
    entries: Sequence[Entry | Prepared], options: Options | None, stack: contextlib.ExitStack
) -> list[Prepared]:
    if not entries:
        raise BadInputError("give at least one model")
    return [
        prepare(each, open_model(Path(each.model), stack), options)
        if isinstance(each, Entry)
        else each
        for each in entries
    ]


def _member(model: Prepared, spec: TuneSpec, send: Callable[[Upload], str]) -> Member:
    entry, budget = model.entry, spec.budget
    spec = replace(
        spec,
        options=options_for(entry, spec.options),
        source=model.uploaded(send),
        budget=replace(
            budget,
            goal_ms=budget.goal_ms if entry.goal_ms is None else entry.goal_ms,
            inferences=budget.inferences if entry.inferences is None else entry.inferences,
        ),
        search=replace(
            spec.search.excluding(entry.exclude_sketches),
            versions=spec.search.versions if entry.versions is None else entry.versions,
        ),
        priority=entry.priority,
    )
    spec.validate()
    validate_tags(entry.tags or {})
    return Member(entry.title, spec, dict(entry.labels or {}), dict(entry.tags or {}))


def _request(
    models: Sequence[Prepared], send: Callable[[Upload], str], settings: Settings
) -> pb.SubmitJobRequest:
    if unknown := settings.keys() - Settings.__optional_keys__:
        known = ", ".join(Settings.__annotations__)
        raise TypeError(f"there is no setting {min(unknown)!r}. The settings are {known}.")
    where = {
        "device_classes": class_names(settings.get("device_classes", ())),
        "every_class": settings.get("every_class", False),
    }
    spec = TuneSpec(
        Source(""),
        settings.get("budget") or Budget(),
        settings.get("threads", 0),
        settings.get("seed", 0),
        settings.get("limits") or Limits(),
        Objective(settings.get("objective", Objective.LATENCY)),
        settings.get("options") or Options(),
        settings.get("search") or Search(),
    )
    first, *others = (_member(model, spec, send) for model in models)
    return message(pb.SubmitJobRequest, **asdict(first), others=others, **where)


class SubmittingCalls(SchedulerConnection):
    """The part of `Client` that starts or forecasts tuning jobs."""

    @property
    def _jobs(self) -> Any:
        return scheduler_pb2_grpc.SchedulerServiceStub(self._channel)

    @property
    def _site(self) -> Any:
        return site_pb2_grpc.SiteServiceStub(self._channel)

    def submit_group(
        self,
        entries: Sequence[Entry | Prepared],
        *,
        resume: bool = False,
        request_id: str | None = None,
        began: float | None = None,
        **settings: Unpack[Settings],
    ) -> list[Job]:
        """Starts a job for each model, device class and tuner. They share the budget's limits.

        `resume` continues the caller's equal submission, if it is unfinished. The time budget runs
        from `began` on `time.monotonic`'s clock, by default from this call.
        """
        began = began or time.monotonic()
        with contextlib.ExitStack() as stack:
            models = _opened(entries, settings.get("options"), stack)
            request = _request(models, self._send, settings)
        request.request_id, request.resume = request_id or str(uuid.uuid4()), resume
        request.spent_s = time.monotonic() - began
        jobs = [parse(job, Job) for job in self._call(self._jobs.SubmitJob, request).jobs]
        specs = (request.tune, *(member.tune for member in request.others))
        require_features_kept([parse(spec, TuneSpec) for spec in specs], jobs)
        require_tags_kept(any(model.entry.tags for model in models), jobs)
        return jobs

    def submit(self, model: str | os.PathLike[str], **settings: Any) -> list[Job]:
        """One model, with the keywords of `Entry` and those of `submit_group`."""
        own = {each.name for each in dataclasses.fields(Entry)} & settings.keys()
        entry = Entry(model, **{name: settings.pop(name) for name in own})
        return self.submit_group([entry], **settings)

    def _analysis(self, model: Prepared, options: Options, limits: Limits) -> Any:
        request = message(
            site_pb2.AnalyzeModelRequest,
            source=model.uploaded(self._send),
            options=options_for(model.entry, options),
            limits=limits,
        )
        return self._patiently(lambda: self._site.AnalyzeModel(request)).analysis

    def plan(self, entries: Sequence[Entry | Prepared], **settings: Unpack[Settings]) -> list[Plan]:
        """Forecasts what `submit_group` would start, on mixes of the scheduler's pools.

        An agent imports the models for it: one of the scheduler's, or else an embedded one.
        """
        options, limits = settings.get("options") or Options(), settings.get("limits") or Limits()
        with contextlib.ExitStack() as stack:
            models = _opened(entries, options, stack)
            submission = _request(models, lambda upload: upload.digest, settings)
            try:
                analyses = [self._analysis(model, options, limits) for model in models]
            except UnsuitableHostError:
                self._say("the scheduler has no agent now, so the models are imported here")
                fleet = stack.enter_context(
                    embedded_fleet(stack.enter_context(tempfile.TemporaryDirectory()))
                )
                local = stack.enter_context(SubmittingCalls(fleet.address, patience_s=0))
                analyses = [local._analysis(model, options, limits) for model in models]
        for model, analysis in zip(models, analyses, strict=True):
            if model.ranges and not analysis.ranged:
                raise too_old_for_ranges("the scheduler or its agent")
        request = site_pb2.PlanJobsRequest(submission=submission, analyses=analyses)
        return [
            parse(plan, Plan)
            for plan in self._patiently(lambda: self._site.PlanJobs(request)).plans
        ]

    def quotas(self) -> list[Quota]:
        """The caller's own team's, or for an admin those of all configured or active teams."""
        pages = self._pages(self._site.ListQuotas, site_pb2.ListQuotasRequest())
        return [parse(quota, Quota) for page in pages for quota in page.quotas]

    def pools(self) -> list[PoolStatus]:
        pages = self._pages(self._site.ListPools, site_pb2.ListPoolsRequest())
        return [parse(pool, PoolStatus) for page in pages for pool in page.pools]

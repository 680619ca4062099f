"""The gRPC service for what jobs have done."""

import contextlib
import math
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from msgspec.structs import replace

from trimfleet.core.errors import BadInputError, NotFoundError
from trimfleet.core.history import Grouping, JobTrial
from trimfleet.core.job import Job, JobState
from trimfleet.core.text.units import counted
from trimfleet.core.trial import Limits
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import history_pb2 as pb
from trimfleet.proto.v1 import history_pb2_grpc
from trimfleet.scheduler.data.paging import page_of
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.pages import report_of
from trimfleet.scheduler.services.history import kernels
from trimfleet.scheduler.services.history.retiming import retime
from trimfleet.scheduler.store import Store
from trimfleet.scheduler.store.analyses import numbered, tasks_of
from trimfleet.transport.credentials import Guard

_TRIALS_AT_ONCE, _CHUNK_BYTES = 100, 2**20


class _Period(msgspec.Struct):
    """The fields of a `ListUsage` request."""

    since: float
    until: float = math.inf
    by: Grouping = Grouping.OWNER


class HistoryService(history_pb2_grpc.HistoryServiceServicer):
    def __init__(self, store: Store, fleet: Fleet, guard: Guard) -> None:
        self._caller = guard.caller
        self._store, self._fleet, self._blobs = store, fleet, fleet.blobs

    async def _job(self, wanted: str, context: Any) -> Job:
        """The job with that id or name.

        A name is one of the caller's own, and must leave no doubt which job it means.
        """
        with contextlib.suppress(NotFoundError):
            return await self._store.job(wanted)
        if job := await self._store.newest_named(self._caller(context).name, wanted):
            group = await self._store.group(job.group)
            alike = [
                j for j in group if wanted in (j.name, j.title) and j.state is not JobState.FAILED
            ]
            if len(alike) > 1:
                listed = ", ".join(f"{j.id} ({j.title} on {j.device_class})" for j in alike)
                raise BadInputError(f"{wanted!r} has several jobs. Give one's id: {listed}")
            return job
        newest = ", ".join(f"{j.id} ({j.title})" for j in (await self._store.page(5, None))[0])
        hint = f"The newest: {newest}" if newest else "Check --scheduler or --state."
        raise NotFoundError(f"no job has the id or name {wanted!r}. {hint}")

    async def _trials(self, job: Job) -> list[JobTrial]:
        return numbered(await self._store.trials.by(job.id), tasks_of(self._blobs, job).values())

    async def ListUsage(self, request: pb.ListUsageRequest, context: Any) -> pb.ListUsageResponse:
        period = parse(request, _Period)
        by_key = await self._store.usage.totals(
            period.by, period.since, period.until, currency=self._fleet.currency
        )
        page, token = page_of(by_key, request.page_token, request.page_size)
        return message(pb.ListUsageResponse, totals=page, next_page_token=token)

    async def ExportTrials(
        self, request: pb.ExportTrialsRequest, context: Any
    ) -> AsyncIterator[pb.ExportTrialsResponse]:
        trials = await self._trials(await self._job(request.job, context))
        for at in range(0, len(trials), _TRIALS_AT_ONCE):
            yield message(pb.ExportTrialsResponse, trials=trials[at : at + _TRIALS_AT_ONCE])

    async def ExplainTask(
        self, request: pb.ExplainTaskRequest, context: Any
    ) -> pb.ExplainTaskResponse:
        job = await self._job(request.job, context)
        task = kernels.task_named(tasks_of(self._blobs, job).values(), request.task)
        explanation = await kernels.explain(self._fleet, self._store, job, task)
        return message(pb.ExplainTaskResponse, explanation=explanation)

    async def RepeatTrial(
        self, request: pb.RepeatTrialRequest, context: Any
    ) -> pb.RepeatTrialResponse:
        job = await self._job(request.job, context)
        if not 1 <= request.number <= len(trials := await self._trials(job)):
            raise NotFoundError(
                f"job {job.id} has {counted(len(trials), 'trial')}, and none numbered "
                f"{request.number}. `trimfleet trials` lists them."
            )
        before, had = trials[request.number - 1], trials[request.number - 1].trial.limits
        limits = Limits(
            request.timeout_s or had.timeout_s, request.memory_bytes or had.memory_bytes
        )
        replace(job.tuning, limits=limits).validate()
        if (task := tasks_of(self._blobs, job).get(before.trial.candidate.workload)) is None:
            raise BadInputError("that trial is from before an upgrade, and its workload is gone")
        now = await kernels.repeat(self._fleet, job, task, before.trial, limits)
        return message(pb.RepeatTrialResponse, before=before, now=now)

    async def RetimeModel(
        self, request: pb.RetimeModelRequest, context: Any
    ) -> pb.RetimeModelResponse:
        found = await retime(self._fleet, await self._job(request.job, context))
        return message(pb.RetimeModelResponse, evaluation=found)

    async def ExportReport(
        self, request: pb.ExportReportRequest, context: Any
    ) -> AsyncIterator[pb.ExportReportResponse]:
        job = await self._job(request.job, context)
        job.currency = job.currency or self._fleet.currency
        page = await report_of(job, self._store, self._blobs)
        for at in range(0, len(page), _CHUNK_BYTES):
            yield pb.ExportReportResponse(chunk=page[at : at + _CHUNK_BYTES])

"""The gRPC service for what jobs have done."""

import math
import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from msgspec.structs import replace

from trimfleet.core.cost import Payer
from trimfleet.core.errors import BadInputError, NotFoundError
from trimfleet.core.history import BY_KEY, Grouping, JobTrial, UsageTotal
from trimfleet.core.job import Job
from trimfleet.core.text.units import counted
from trimfleet.core.trial import Limits
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import history_pb2 as pb
from trimfleet.proto.v1 import history_pb2_grpc
from trimfleet.scheduler.data.paging import offset_of, page_of, page_size
from trimfleet.scheduler.data.teams import teams_of
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.pages import report_of
from trimfleet.scheduler.services.history import kernels
from trimfleet.scheduler.services.history.retiming import retime
from trimfleet.scheduler.store import Store
from trimfleet.scheduler.store.analyses import numbered, tasks_of
from trimfleet.scheduler.store.audit import AuditFilter
from trimfleet.transport.credentials import Guard
from trimfleet.transport.identity import Role

_TRIALS_AT_ONCE, _CHUNK_BYTES = 100, 2**20
_PAGING_S = 30


class _UsageRequest(msgspec.Struct):
    """The fields of a `ListUsage` request."""

    since: float
    until: float = math.inf
    by: Grouping = Grouping.OWNER
    only_key: str = ""


class HistoryService(history_pb2_grpc.HistoryServiceServicer):
    """A request's `job` is an id by the time it is here: its access rule has looked it up."""

    def __init__(self, store: Store, fleet: Fleet, guard: Guard) -> None:
        self._caller = guard.caller
        self._store, self._fleet, self._blobs = store, fleet, fleet.blobs
        self._last_usage: tuple[object, float, list[UsageTotal]] = (None, 0.0, [])
        """The last query of usage, its time and its totals, from which its later pages come."""

    def _payer(self, context: Any, command: str) -> Payer:
        return self._fleet.bills.of_caller(self._caller(context), command)

    async def _trials(self, job: Job) -> list[JobTrial]:
        return numbered(await self._store.trials.by(job.id), tasks_of(self._blobs, job).values())

    async def ListUsage(self, request: pb.ListUsageRequest, context: Any) -> pb.ListUsageResponse:
        asked = parse(request, _UsageRequest)
        if asked.only_key and asked.by not in BY_KEY:
            raise BadInputError("`only_key` is for totals by tag or by label")
        if asked.only_key and not asked.only_key.isprintable():
            raise BadInputError(f"the key {asked.only_key!r} has a character that is not printable")
        teams = self._store.teams.visible_to(self._caller(context))
        query = (asked.by, asked.since, asked.until, teams, asked.only_key, self._fleet.currency)
        last_query, at, by_key = self._last_usage
        if not request.page_token or query != last_query or time.monotonic() > at + _PAGING_S:
            by_key = await self._store.usage.totals(*query)
            self._last_usage = (query, time.monotonic(), by_key)
        page, token = page_of(by_key, request.page_token, request.page_size)
        return message(
            pb.ListUsageResponse, totals=page, next_page_token=token, only_key=asked.only_key
        )

    async def ExportTrials(
        self, request: pb.ExportTrialsRequest, context: Any
    ) -> AsyncIterator[pb.ExportTrialsResponse]:
        trials = await self._trials(await self._store.job(request.job))
        for at in range(0, len(trials), _TRIALS_AT_ONCE):
            yield message(pb.ExportTrialsResponse, trials=trials[at : at + _TRIALS_AT_ONCE])

    async def ExplainTask(
        self, request: pb.ExplainTaskRequest, context: Any
    ) -> pb.ExplainTaskResponse:
        job = await self._store.job(request.job)
        task = kernels.task_named(tasks_of(self._blobs, job).values(), request.task)
        explanation = await kernels.explain(
            self._fleet, self._store, job, task, self._payer(context, "explain")
        )
        return message(pb.ExplainTaskResponse, explanation=explanation)

    async def RepeatTrial(
        self, request: pb.RepeatTrialRequest, context: Any
    ) -> pb.RepeatTrialResponse:
        job = await self._store.job(request.job)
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
            raise BadInputError(
                "that trial cannot be repeated: after an upgrade, the job no longer has its task"
            )
        now = await kernels.repeat(
            self._fleet, job, task, before.trial, limits, self._payer(context, "reproduce")
        )
        return message(pb.RepeatTrialResponse, before=before, now=now)

    async def RetimeModel(
        self, request: pb.RetimeModelRequest, context: Any
    ) -> pb.RetimeModelResponse:
        job = await self._store.job(request.job)
        found = await retime(self._fleet, job, self._payer(context, "retime"))
        return message(pb.RetimeModelResponse, evaluation=found)

    async def ExportReport(
        self, request: pb.ExportReportRequest, context: Any
    ) -> AsyncIterator[pb.ExportReportResponse]:
        job = await self._store.job(request.job)
        job.currency = job.currency or self._fleet.currency
        page = await report_of(job, self._store, self._blobs)
        for at in range(0, len(page), _CHUNK_BYTES):
            yield pb.ExportReportResponse(chunk=page[at : at + _CHUNK_BYTES])

    async def ListAudit(self, request: pb.ListAuditRequest, context: Any) -> pb.ListAuditResponse:
        caller, wanted = self._caller(context), parse(request, AuditFilter)
        teams = None if caller.role is Role.ADMIN else teams_of(caller)  # Even with teams off.
        size, after = page_size(request.page_size), offset_of(request.page_token)
        entries, last = await self._store.audit.page(size, after, wanted, teams)
        return message(pb.ListAuditResponse, entries=entries, next_page_token=str(last or ""))

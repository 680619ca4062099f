"""The scheduler's gRPC service."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import msgspec

from trimfleet.core.errors import DeniedError, NotFoundError, WrongStateError
from trimfleet.core.job import JobState, Submission
from trimfleet.core.manifest import MANIFEST
from trimfleet.core.tune_spec import TuneSpec
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import scheduler_pb2 as pb
from trimfleet.proto.v1 import scheduler_pb2_grpc
from trimfleet.scheduler.data.paging import offset_of, page_of, page_size
from trimfleet.scheduler.dispatch.exercise import MeasureCall, measure_model
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.jobs.manager import Jobs, asked_blobs
from trimfleet.scheduler.maintenance.retention import Retention
from trimfleet.scheduler.pools.autoscaler import Autoscaler
from trimfleet.scheduler.services.blobs import GuardedBlobService
from trimfleet.scheduler.store import Store
from trimfleet.transport.credentials import Guard
from trimfleet.transport.identity import Identity, Role
from trimfleet.transport.transfer import chunks


class _JobFilter(msgspec.Struct):
    owner: str
    team: str
    state: JobState | None = None


class SchedulerService(scheduler_pb2_grpc.SchedulerServiceServicer):
    def __init__(
        self,
        jobs: Jobs,
        fleet: Fleet,
        autoscaler: Autoscaler,
        store: Store,
        guard: Guard,
        blobs: GuardedBlobService,
        retention: Retention,
    ) -> None:
        self._retention, self._release = retention, blobs.release
        self._autoscaler, self._require_access = autoscaler, blobs.require_access
        self._jobs, self._fleet, self._store, self._caller = jobs, fleet, store, guard.caller

    async def SubmitJob(self, request: pb.SubmitJobRequest, context: Any) -> pb.SubmitJobResponse:
        asked, caller = parse(request, Submission), self._caller(context)
        if not isinstance(spec := asked.spec, TuneSpec):
            await self._require_trusted([v.files for m in spec.models for v in m.variants], caller)
        await self._require_access(asked_blobs(asked), context)
        jobs = await self._jobs.submit(asked, caller)
        self._release(asked_blobs(asked), caller)
        return message(pb.SubmitJobResponse, jobs=jobs)

    async def GetJob(self, request: pb.GetJobRequest, context: Any) -> pb.GetJobResponse:
        return message(pb.GetJobResponse, job=await self._jobs.get(request.id))

    async def ListJobs(self, request: pb.ListJobsRequest, context: Any) -> pb.ListJobsResponse:
        wanted = parse(request, _JobFilter)
        size, after = page_size(request.page_size), offset_of(request.page_token)
        teams = self._store.teams.visible_to(self._caller(context))
        if wanted.team:
            teams = frozenset({wanted.team}) if teams is None else teams & {wanted.team}
        jobs, last = await self._store.page(size, after, wanted.owner, wanted.state, teams)
        jobs = list(map(self._jobs.shown, jobs))
        return message(pb.ListJobsResponse, jobs=jobs, next_page_token=str(last or ""))

    async def WatchJob(
        self, request: pb.WatchJobRequest, context: Any
    ) -> AsyncIterator[pb.WatchJobResponse]:
        async for job, events in self._jobs.watch(request.id, request.after_event):
            yield message(pb.WatchJobResponse, job=job, events=events)

    async def PauseJob(self, request: pb.PauseJobRequest, context: Any) -> pb.PauseJobResponse:
        job = await self._jobs.pause(request.id, self._caller(context))
        return message(pb.PauseJobResponse, job=job)

    async def ResumeJob(self, request: pb.ResumeJobRequest, context: Any) -> pb.ResumeJobResponse:
        job = await self._jobs.resume(request.id, self._caller(context))
        return message(pb.ResumeJobResponse, job=job)

    async def CancelJob(self, request: pb.CancelJobRequest, context: Any) -> pb.CancelJobResponse:
        job = await self._jobs.cancel(request.id, self._caller(context))
        return message(pb.CancelJobResponse, job=job)

    async def DeleteJob(self, request: pb.DeleteJobRequest, context: Any) -> pb.DeleteJobResponse:
        job = await self._retention.delete(request.id, self._caller(context))
        return message(pb.DeleteJobResponse, job=self._jobs.shown(job))

    async def DownloadResult(
        self, request: pb.DownloadResultRequest, context: Any
    ) -> AsyncIterator[pb.DownloadResultResponse]:
        job = await self._jobs.best_so_far(request.id, self._caller(context))
        if not job.tune:
            raise WrongStateError(
                f"job {job.id} gives advice on serving, and builds no model. "
                "See `trimfleet watch` or `report`."
            )
        if job.result is None:
            said = f"job {job.id} is {job.state} and has no model."
            if job.state is JobState.RUNNING:
                said += " Its owner can download one after its first build."
            raise WrongStateError(said)
        files = job.result.evaluation.files
        blobs = self._fleet.blobs
        for name, digest in files.items():
            if not await asyncio.to_thread(blobs.has, digest):
                how = "was deleted, as by `trimfleet store gc`"
                if blobs.path(digest).exists():
                    how = f"is damaged on the scheduler's disk ({name})"
                raise NotFoundError(
                    f"the model of job {job.id} {how}. Its trials are kept, so tuning it again is "
                    "quick."
                )
        for name in sorted(files, key=lambda name: name == MANIFEST):
            yield pb.DownloadResultResponse(name=name, digest=files[name])
            for chunk in chunks(blobs.path(files[name])):
                yield pb.DownloadResultResponse(name=name, digest=files[name], chunk=chunk)

    async def ListRanking(
        self, request: pb.ListRankingRequest, context: Any
    ) -> pb.ListRankingResponse:
        ranked = self._jobs.places(self._store.teams.visible_to(self._caller(context)))
        places = [p for p in ranked if request.device_class in ("", p.device_class)]
        page, token = page_of(places, request.page_token, request.page_size)
        return message(pb.ListRankingResponse, places=page, next_page_token=token)

    async def MeasureModel(
        self, request: pb.MeasureModelRequest, context: Any
    ) -> pb.MeasureModelResponse:
        call = parse(request, MeasureCall)
        await self._require_trusted([call.files], self._caller(context))
        payer = self._fleet.bills.of_caller(self._caller(context), "measure")
        performance = await measure_model(self._fleet, call, payer)
        self._release(call.files.values(), self._caller(context))
        return message(pb.MeasureModelResponse, performance=performance)

    async def _require_trusted(self, models: Sequence[Mapping[str, str]], caller: Identity) -> None:
        if caller.role is Role.ADMIN:
            return
        visible = self._store.teams.visible_to(caller)
        whose = "" if visible is None else " for a job that your team still has"
        for files in models:
            jobs = await self._store.job_blobs.delivering(files.values(), visible)
            results = (job.result.evaluation.files for job in jobs if job.result)
            if files and not any(files.items() <= delivered.items() for delivered in results):
                raise DeniedError(
                    f"this scheduler did not build that model{whose}, so only an admin may run "
                    "its code"
                )

    async def ListAgents(
        self, request: pb.ListAgentsRequest, context: Any
    ) -> pb.ListAgentsResponse:
        size = page_size(request.page_size)
        rest = [agent for agent in self._fleet.statuses() if agent.address > request.page_token]
        token = rest[size - 1].address if len(rest) > size else ""
        return message(pb.ListAgentsResponse, agents=rest[:size], next_page_token=token)

    async def DrainAgent(
        self, request: pb.DrainAgentRequest, context: Any
    ) -> pb.DrainAgentResponse:
        agent = self._fleet.find(request.agent)
        await self._store.set_drained(agent.address, drained=not request.undo)
        self._fleet.set_drained(agent, drained=not request.undo)
        return message(pb.DrainAgentResponse, agent=self._fleet.status_of(agent))

    async def RegisterAgent(
        self, request: pb.RegisterAgentRequest, context: Any
    ) -> pb.RegisterAgentResponse:
        stay = self._autoscaler.register(request.address, request.allocation, self._caller(context))
        return pb.RegisterAgentResponse(stay=stay)

"""The gRPC service for pools, plans and quotas."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from trimfleet.core.cost import Cost
from trimfleet.core.errors import BadInputError, UnsuitableHostError
from trimfleet.core.forecast import Plan
from trimfleet.core.job import Job, Submission
from trimfleet.core.model import Analysis, Options, Source
from trimfleet.core.precision_rules import require_precision_heeded, why_gpu_lacks
from trimfleet.core.range_rules import require_heeded
from trimfleet.core.trial import Limits
from trimfleet.core.tune_spec import TuneSpec
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2, site_pb2_grpc
from trimfleet.proto.v1 import site_pb2 as pb
from trimfleet.scheduler.data.paging import page_of
from trimfleet.scheduler.data.timing import CHECKING, IMPORTING
from trimfleet.scheduler.dispatch.calling import Caller, DeviceQuery
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.dispatch.links import Link
from trimfleet.scheduler.jobs import submissions
from trimfleet.scheduler.jobs.forecasting.forecaster import Forecaster
from trimfleet.scheduler.jobs.manager import asked_blobs
from trimfleet.scheduler.policy.autoscaling.market import Choice, Want, mixes_for
from trimfleet.scheduler.policy.autoscaling.planner import ranked
from trimfleet.scheduler.policy.forecast.estimate import Estimate
from trimfleet.scheduler.policy.forecast.work import Work, around
from trimfleet.scheduler.pools.autoscaler import Autoscaler
from trimfleet.scheduler.services.blobs import GuardedBlobService
from trimfleet.scheduler.services.quotas import QuotaList
from trimfleet.transport.credentials import Guard

_REMEMBERED = 1000


class _AnalyzeRequest(Struct):
    """The fields of an `AnalyzeModel` request."""

    source: Source
    options: Options = Options()
    limits: Limits = Limits()


class _PlanRequest(Struct):
    """The fields of a `PlanJobs` request."""

    submission: Submission
    analyses: tuple[Analysis, ...]


class SiteService(site_pb2_grpc.SiteServiceServicer):
    def __init__(
        self,
        fleet: Fleet,
        autoscaler: Autoscaler,
        forecaster: Forecaster,
        blobs: GuardedBlobService,
        guard: Guard,
        quotas: QuotaList,
    ) -> None:
        self._quotas = quotas
        self._caller = guard.caller
        self._require_access = blobs.require_access
        self._fleet, self._autoscaler, self._forecaster = fleet, autoscaler, forecaster
        self._imported: deque[tuple[Source, str]] = deque(maxlen=_REMEMBERED)

    async def ListPools(self, request: pb.ListPoolsRequest, context: Any) -> pb.ListPoolsResponse:
        page, token = page_of(self._autoscaler.statuses(), request.page_token, request.page_size)
        return message(pb.ListPoolsResponse, pools=page, next_page_token=token)

    async def ListQuotas(
        self, request: pb.ListQuotasRequest, context: Any
    ) -> pb.ListQuotasResponse:
        teams = await self._quotas.teams_for(self._caller(context))
        page, token = page_of(teams, request.page_token, request.page_size)
        quotas = [await self._quotas.of(team) for team in page]
        return message(pb.ListQuotasResponse, quotas=quotas, next_page_token=token)

    async def _importer(self, options: Options) -> tuple[Link, Options]:
        """The least busy device for the target; failing that a CPU, with options for a CPU."""
        fleet, for_cpu = self._fleet, Options(space=options.space)

        def able(target: str) -> list[Link]:
            if fleet.closed and fleet.connecting:  # Its GPU may come up after its CPU.
                return []
            links = (link for link in fleet.usable() if target in link.device.targets)
            return [link for link in links if not why_gpu_lacks(link.device.gpu, options)]

        def require_hope(_: float) -> None:
            if not (fleet.closed and fleet.connecting):
                raise UnsuitableHostError(
                    f"no agent is ready to import the model ({fleet.summary()})"
                )

        query = DeviceQuery(lambda _: able(options.target) or able(for_cpu.target), require_hope)
        link = min(await Caller(fleet).wait(query), key=fleet.load_of)
        return link, options if options.target in link.device.targets else for_cpu

    async def AnalyzeModel(
        self, request: pb.AnalyzeModelRequest, context: Any
    ) -> pb.AnalyzeModelResponse:
        asked, fleet = parse(request, _AnalyzeRequest), self._fleet
        TuneSpec(asked.source, options=asked.options, limits=asked.limits).validate()
        await self._require_access(asked.source.blobs, context)
        link, options = await self._importer(asked.options.canonical())
        where = {"device": link.device.id, "source": asked.source, "options": options}
        payer = fleet.bills.of_caller(self._caller(context), "plan")
        call, digests = (
            message(agent_pb2.AnalyzeRequest, **where, limits=asked.limits, payer=payer),
            asked.source.blobs,
        )
        async with fleet.calling_for(payer, link):
            answer = await link.with_blobs(fleet.blobs, digests, lambda: link.stub.Analyze(call))
        fleet.bills.add(payer, parse(answer.cost, Cost))
        analysis = parse(answer.analysis, Analysis)
        require_heeded(asked.source, analysis, link.agent.name)
        require_precision_heeded(options, analysis, link.agent.name)
        self._imported.append((asked.source, link.device_class))
        return pb.AnalyzeModelResponse(analysis=answer.analysis)

    async def _plan(
        self, jobs: Sequence[tuple[Job, Analysis]], choices: Sequence[Choice], members: int
    ) -> Plan:
        budget, forecaster = jobs[0][0].tuning.budget, self._forecaster
        deadline_s = float(budget.deadline_s or self._fleet.config.usual_deadline)
        mixes, estimates, work = [], dict[str, list[Estimate]](), dict[str, list[Work]]()
        for choice in choices:
            name = choice.device_class
            estimates[name] = [
                await forecaster.estimate(job, name, analysis, members) for job, analysis in jobs
            ]
            # An agent that has imported a model for this plan keeps that for the job.
            cached = (
                choice.fixed and (job.tuning.source, name) in self._imported for job, _ in jobs
            )
            works = work[name] = [
                estimate.work([CHECKING] if ready else [IMPORTING, CHECKING])
                for estimate, ready in zip(estimates[name], cached, strict=True)
            ]
            mixes += await asyncio.to_thread(
                mixes_for, choice, works, deadline_s, forecaster.backlog_s(name)
            )
        if not (mixes := ranked(mixes)):
            raise UnsuitableHostError(
                f"no agent or pool could tune {jobs[0][0].name} ({self._fleet.summary()}). Check "
                "--target, --threads, --label and --device-class against `trimfleet agents` and "
                "`pools`."
            )
        chosen = estimates[mixes[0].device_class]
        works, costs = work[mixes[0].device_class], chosen[0].costs
        device_s = around(sum(work.device_s for work in works), max(work.spread for work in works))
        return Plan(
            models=tuple(dict.fromkeys(job.name for job, _ in jobs)),
            deadline_s=deadline_s,
            trials=round(sum(estimate.trials for estimate in chosen)),
            device_s=device_s,
            mixes=tuple(mixes),
            energy_j=device_s.times(costs.watts) if costs.watts else None,
            history=costs.history,
            currency=self._fleet.currency,
        )

    async def PlanJobs(self, request: pb.PlanJobsRequest, context: Any) -> pb.PlanJobsResponse:
        planned = parse(request, _PlanRequest)
        asked = replace(planned.submission, request_id="plan")
        await submissions.validate(asked)
        if not asked.tune or len(planned.analyses) != len(asked.members):
            raise BadInputError(
                "give a submission that tunes, and one analysis for each of its models"
            )
        if self._fleet.config.use_teams:  # Or the plan's times would show who has a model.
            await self._require_access(asked_blobs(asked), context)
        caller = self._caller(context)
        analyses = {m.name: each for m, each in zip(asked.members, planned.analyses, strict=True)}
        market, wanted = self._autoscaler.market(), submissions.wanted_jobs(asked, self._fleet)
        sharing = defaultdict(list)
        for job in (each.job("", 0, caller.name, "") for each in wanted):
            job.team = caller.team
            sharing[market.choices(Want.of(job.tuning, job.selector))].append(
                (job, analyses[job.name])
            )
        plans = [await self._plan(jobs, choices, len(wanted)) for choices, jobs in sharing.items()]
        return message(pb.PlanJobsResponse, plans=plans)

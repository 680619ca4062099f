"""The agent's gRPC service."""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

from trimfleet.agent.clocks.clocks import Clocks
from trimfleet.agent.description import Describer
from trimfleet.agent.executors import analysis, builds, candidates, evaluation, serving
from trimfleet.agent.executors.executor import Bill, Executor, StepFailedError
from trimfleet.agent.executors.exercise import exercise
from trimfleet.agent.streams import Streams
from trimfleet.core.cost import Payer
from trimfleet.core.device import Cpu, Gpu
from trimfleet.core.errors import NotFoundError
from trimfleet.core.load import Load
from trimfleet.core.trial import Attempt, Outcome
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.proto.v1 import agent_pb2_grpc


def _purpose(request: pb.EvaluateRequest) -> evaluation.Purpose:
    if request.deliver:
        return evaluation.Evaluator.deliver
    return evaluation.Evaluator.assess if request.assess else evaluation.Evaluator.time


class AgentService(agent_pb2_grpc.AgentServiceServicer):
    def __init__(
        self,
        describer: Describer,
        executors: Sequence[Executor],
        streams: Streams,
        clocks: Mapping[str, Clocks],
    ) -> None:
        self._describer, self._streams, self._clocks = describer, streams, clocks
        self._executors = {executor.device.id: executor for executor in executors}
        for executor in executors:
            executor.on_unanswered = streams.charge

    def _executor(self, device: str) -> Executor:
        if device not in self._executors:
            raise NotFoundError(f"there is no device {device!r}, only {list(self._executors)}")
        return self._executors[device]

    @contextlib.contextmanager
    def _billing(self, executor: Executor, paid: Any) -> Iterator[Bill]:
        """Around a call's work, up to its `settle`. `paid` is a message with a `payer`."""
        payer = parse(paid.payer, Payer) if paid.HasField("payer") else None
        with self._streams.other_call(), executor.billing(payer) as bill:
            yield bill

    async def Describe(self, request: pb.DescribeRequest, context: Any) -> pb.DescribeResponse:
        description = await self._describer.describe()
        return message(
            pb.DescribeResponse, description=description, joules=self._describer.joules()
        )

    async def Analyze(self, request: pb.AnalyzeRequest, context: Any) -> pb.AnalyzeResponse:
        executor = self._executor(request.device)
        analyze = analysis.offer_narrowings if request.offers else analysis.find_tasks
        with self._billing(executor, request) as bill:
            found = await analyze(executor, parse(request, analysis.ModelCall), bill)
            cost = await executor.settle(bill) + self._describer.take_start_up()
        return message(pb.AnalyzeResponse, analysis=found, cost=cost)

    async def Build(self, request: pb.BuildRequest, context: Any) -> pb.BuildResponse:
        executor, attempt = self._executor(request.device), parse(request.attempt, Attempt)
        cpu = parse(request.cpu, Cpu) if request.HasField("cpu") else executor.device.cpu
        gpu = parse(request.gpu, Gpu) if request.HasField("gpu") else None
        try:
            with self._streams.other_call():
                kernel = await builds.build_blob(executor, attempt, cpu, gpu)
        except StepFailedError as failure:
            return message(pb.BuildResponse, outcome=failure.outcome, error=str(failure))
        return message(pb.BuildResponse, outcome=Outcome.OK, kernel=kernel)

    async def ShowCode(self, request: pb.ShowCodeRequest, context: Any) -> pb.ShowCodeResponse:
        executor, attempt = self._executor(request.device), parse(request.attempt, Attempt)
        gpu = parse(request.gpu, Gpu) if request.HasField("gpu") else None
        with self._billing(executor, request.attempt) as bill:
            code = await builds.code(executor, attempt, gpu, bill)
            cost = await executor.settle(bill)
        return message(pb.ShowCodeResponse, code=code, cost=cost)

    async def Run(self, request: pb.RunRequest, context: Any) -> pb.RunResponse:
        executor, attempt = self._executor(request.device), parse(request.attempt, Attempt)
        with self._streams.other_call():
            trial = await candidates.measure(executor, attempt, request.kernel)
        return message(pb.RunResponse, trial=trial)

    def Measure(
        self, requests: AsyncIterator[pb.MeasureRequest], context: Any
    ) -> AsyncIterator[pb.MeasureResponse]:
        return self._streams.serve(
            requests, lambda device: functools.partial(candidates.measure, self._executor(device))
        )

    async def Evaluate(self, request: pb.EvaluateRequest, context: Any) -> pb.EvaluateResponse:
        executor = self._executor(request.device)
        with self._billing(executor, request) as bill:
            call = parse(request, evaluation.EvaluateCall)
            found = await evaluation.evaluate(executor, call, _purpose(request), bill)
            cost = await executor.settle(bill)
        run_s = sum(reply.wall_s for reply, timed in bill if timed)
        return message(pb.EvaluateResponse, evaluation=found, cost=cost, run_s=run_s)

    async def MeasureRoofline(
        self, request: pb.MeasureRooflineRequest, context: Any
    ) -> pb.MeasureRooflineResponse:
        executor = self._executor(request.device)
        with self._billing(executor, request) as bill:
            roofline = await executor.roofline(request.threads, request.weight_bytes, bill)
            cost = await executor.settle(bill)
        return message(pb.MeasureRooflineResponse, roofline=roofline, cost=cost)

    async def Exercise(self, request: pb.ExerciseRequest, context: Any) -> pb.ExerciseResponse:
        executor = self._executor(request.device)
        with self._billing(executor, request) as bill:
            performance = await exercise(
                executor,
                request.files,
                request.threads,
                dict(request.sizes),
                bill,
                profile=request.profile,
            )
            cost = await executor.settle(bill)
        return message(pb.ExerciseResponse, performance=performance, cost=cost)

    async def ListControls(
        self, request: pb.ListControlsRequest, context: Any
    ) -> pb.ListControlsResponse:
        accountant = self._executor(request.device).accountant
        with self._streams.other_call():
            controls, left_out = await self._clocks[request.device].controls()
        energy = {"energy_source": accountant.source, "energy_note": accountant.note}
        return message(pb.ListControlsResponse, controls=controls, left_out=left_out, **energy)

    async def Serve(self, request: pb.ServeRequest, context: Any) -> pb.ServeResponse:
        executor, load = self._executor(request.device), parse(request.load, Load)
        with self._billing(executor, request) as bill:
            loaded = await serving.serve(executor, self._clocks[request.device], load, bill)
            cost = await executor.settle(bill)
        return message(pb.ServeResponse, loaded=loaded, cost=cost)

    async def Calibrate(self, request: pb.CalibrateRequest, context: Any) -> pb.CalibrateResponse:
        # Not an `other_call`: a routine check is no reason for an idle agent to stay.
        calibration = await self._executor(request.device).calibrate()
        return message(pb.CalibrateResponse, calibration=calibration)

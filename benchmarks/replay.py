"""An agent that answers from recorded trials instead of measuring, over the real protocol."""

import asyncio
import statistics
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

import grpc
import msgspec
from msgspec.structs import replace

from trimfleet.agent.streams import Streams
from trimfleet.core.cost import Cost
from trimfleet.core.device import Cpu, Device
from trimfleet.core.fleet import PROTOCOL, Description, Versions
from trimfleet.core.model import Analysis, Evaluation, Selection
from trimfleet.core.space import Candidate, Task
from trimfleet.core.system.blobs import Blobs
from trimfleet.core.trial import Attempt, Calibration, Measurement, Outcome, Purpose, Trial
from trimfleet.proto.convert import message, parse
from trimfleet.proto.status import Gate
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.proto.v1 import agent_pb2_grpc, blobs_pb2_grpc
from trimfleet.transport import channels
from trimfleet.transport.credentials import Credentials
from trimfleet.transport.transfer import BlobService

DEVICE = Device("cpu0", Cpu("replay", "x86-64", 0, 0, 0), (0,), 1, "none")


class Recording(msgspec.Struct):
    """Latencies by workload and candidate. An unrecorded candidate gets its task's median."""

    analysis: Analysis
    latency_us: dict[str, dict[str, float]]

    @staticmethod
    def of(analysis: Analysis, trials: Iterable[Trial]) -> "Recording":
        table: dict[str, dict[str, float]] = {}
        for trial in trials:
            if trial.latency_us:
                table.setdefault(trial.candidate.workload, {})[trial.candidate.key] = (
                    trial.latency_us
                )
        return Recording(analysis, table)

    def look_up(self, candidate: Candidate) -> float:
        known: Mapping[str, float] = self.latency_us.get(candidate.workload.partition("/")[0], {})
        return known.get(candidate.key) or statistics.median(known.values() or [1.0])


def _renamed(task: Task, model: str) -> Task:
    """Each model gets workloads of its own, or the store would answer for all but the first."""
    workload, space = f"{task.workload}/{model[:12]}", task.space
    starts = tuple(replace(start, workload=workload) for start in space.starts)
    space = replace(space, starts=starts, fallback=replace(space.fallback, workload=workload))
    return replace(task, workload=workload, space=space)


class ReplayAgent(agent_pb2_grpc.AgentServiceServicer):
    """A trial takes `trial_s`, one at a time. Analyzing and evaluating take no time."""

    def __init__(self, name: str, recording: Recording, trial_s: float) -> None:
        versions = Versions(PROTOCOL, sketches={"tiled": 1})
        self.description = Description(name, uuid.uuid4().hex, (DEVICE,), versions=versions)
        self.calibration = Calibration(100.0, 0.01)
        self.recording, self.trial_s = recording, trial_s
        self.streams = Streams(max_batch=1024)
        self._device = asyncio.Lock()

    async def start(
        self, address: str, blobs: Blobs, credentials: Credentials | None = None
    ) -> grpc.aio.Server:
        server = channels.server(address, Gate(lambda *_: None), credentials)
        agent_pb2_grpc.add_AgentServiceServicer_to_server(self, server)
        blobs_pb2_grpc.add_BlobServiceServicer_to_server(BlobService(blobs, 2**31), server)
        await server.start()
        return server

    async def measure(self, attempt: Attempt) -> Trial:
        async with self._device:
            await asyncio.sleep(self.trial_s)
        latency_us = self.recording.look_up(attempt.candidate)
        ratio = latency_us / self.recording.look_up(attempt.rival) if attempt.rival else None
        return Trial(
            candidate=attempt.candidate,
            outcome=Outcome.OK,
            conditions=attempt.conditions,
            limits=attempt.limits,
            agent=self.description.name,
            measurements=(Measurement(Purpose.CONFIRM, latency_us, 1, ratio),),
            rival=attempt.rival,
            cost=Cost(wall_s=self.trial_s, device_s=self.trial_s, build_s=self.trial_s / 2),
        )

    async def Describe(self, request: pb.DescribeRequest, context: Any) -> pb.DescribeResponse:
        return message(pb.DescribeResponse, description=self.description)

    async def Analyze(self, request: pb.AnalyzeRequest, context: Any) -> pb.AnalyzeResponse:
        analysis = self.recording.analysis
        tasks = tuple(_renamed(task, request.source.blob) for task in analysis.tasks)
        return message(pb.AnalyzeResponse, analysis=replace(analysis, tasks=tasks))

    def Measure(
        self, requests: AsyncIterator[pb.MeasureRequest], context: Any
    ) -> AsyncIterator[pb.MeasureResponse]:
        return self.streams.serve(requests, lambda _: self.measure)

    async def Evaluate(self, request: pb.EvaluateRequest, context: Any) -> pb.EvaluateResponse:
        chosen = parse(request.selections[0], Selection).candidates
        latency_ms = sum(map(self.recording.look_up, chosen)) / 1e3
        return message(pb.EvaluateResponse, evaluation=Evaluation(latency_ms=latency_ms))

    async def MeasureRoofline(
        self, request: pb.MeasureRooflineRequest, context: Any
    ) -> pb.MeasureRooflineResponse:
        return pb.MeasureRooflineResponse()

    async def Calibrate(self, request: pb.CalibrateRequest, context: Any) -> pb.CalibrateResponse:
        return message(pb.CalibrateResponse, calibration=self.calibration)

"""A tuning job's calls on its whole model. Only agents ever open the model."""

import statistics
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import grpc
from msgspec.structs import replace

from trimfleet.core.cost import Cost
from trimfleet.core.errors import HOST_FAULTS, NotFoundError
from trimfleet.core.forecast import Bottleneck
from trimfleet.core.model import Analysis, Evaluation, LeftOut, Roofline, Selection
from trimfleet.core.precision import Narrowing
from trimfleet.core.precision_rules import require_precision_heeded
from trimfleet.core.range_rules import require_heeded
from trimfleet.core.versions import VersionOffer
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.dispatch.links import Link
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.jobs.tuning.devices import JobDevices

T = TypeVar("T")
# Assessing a partitioned model takes as long as this many timings.
_ASSESSMENT = 2.5


class _SourceLostError(NotFoundError):
    """An agent needs a blob of the model, and the scheduler has no sound copy."""


class RemoteModel:
    """The model as agents see it: its source, its narrow layers, and the nodes that stay ONNX."""

    def __init__(self, fleet: Fleet, journal: Journal, devices: JobDevices) -> None:
        self._fleet, self._journal, self._devices = fleet, journal, devices
        self._job, self._spec = journal.job, journal.job.tuning
        self._narrowing, self._left_out = Narrowing(), LeftOut()
        self._uploaded = False
        self._timings_s: list[float] = []
        self.latency_s = 0.0  # When it was last timed.

    @property
    def narrowing(self) -> Narrowing:
        return self._narrowing

    @property
    def left_out(self) -> LeftOut:
        return self._left_out

    @property
    def uploaded(self) -> bool:
        """Whether an agent had to be sent the model."""
        return self._uploaded

    @property
    def threads(self) -> int:
        return self._devices.threads

    @property
    def timing_s(self) -> float:
        """What linking and timing the model takes of a device, without builds or waiting."""
        return statistics.median_low(self._timings_s or [0.0])

    def narrow(self, narrowing: Narrowing) -> None:
        """Another narrowing makes another graph, so what was left out of this one is forgotten."""
        if narrowing != self._narrowing:
            self._narrowing, self._left_out = narrowing, LeftOut()

    def leave_out_wrong(self, nodes: Sequence[str]) -> None:
        self._left_out = replace(self._left_out, wrong_nodes=(*self._left_out.wrong_nodes, *nodes))

    def leave_out_slow(self, assessed: Evaluation) -> tuple[str, ...]:
        """Returns the operators that stay ONNX from now on. Only the first such finding counts."""
        if self._left_out.slow_operators:
            return ()
        slow = assessed.left_out.slow_operators
        self._left_out = replace(self._left_out, slow_operators=slow)
        return slow

    async def _upload(self, link: Link) -> None:
        try:
            with self._journal.timing(Bottleneck.TRANSFER):
                self._uploaded |= await link.push(self._fleet.blobs, self._spec.source.blobs)
        except NotFoundError:
            raise _SourceLostError(
                "the scheduler's copy of the model is damaged or missing. Submit it again, which "
                "uploads it; its trials are kept."
            ) from None

    async def _call(self, call: Callable[[Link], Awaitable[T]]) -> T:
        """On a device that has been sent the model."""

        async def work(link: Link) -> T:
            await self._upload(link)
            return await call(link)

        # Another agent may still have a copy of a lost source. Any other blob that an agent has
        # lost is sent or made again by the next try.
        faults, transient = (_SourceLostError, *HOST_FAULTS), (NotFoundError,)
        return await self._devices.call(work, faults=faults, transient=transient)

    def _fields(self, link: Link, *, exposed: bool) -> dict[str, Any]:
        """Those that `AnalyzeRequest` and `EvaluateRequest` share."""
        return {
            "device": link.device.id,
            "threads": self.threads,
            "source": replace(self._spec.source, exposed=exposed),
            "options": self._spec.options,
            "limits": self._spec.limits,
            "left_out": self._left_out,
            "narrowing": self._narrowing,
            "payer": self._devices.payer,
        }

    async def _analyze(self, *, exposed: bool = False, offers: bool = False) -> Analysis:
        async def call(link: Link) -> Analysis:
            fields = self._fields(link, exposed=exposed)
            response = await link.stub.Analyze(message(pb.AnalyzeRequest, **fields, offers=offers))
            self._job.usage.add(parse(response.cost, Cost))
            self._timings_s.clear()  # They may be of another partition.
            analysis = parse(response.analysis, Analysis)
            if not offers:
                require_heeded(self._spec.source, analysis, "the agent")
                require_precision_heeded(self._spec.options, analysis, "the agent")
            return analysis

        return await self._call(call)

    async def _evaluate(
        self, selections: Sequence[Selection], *, exposed: bool = False, **purpose: object
    ) -> tuple[Evaluation, float]:
        """Also returns the seconds that linking, checking and timing took."""

        async def call(link: Link) -> tuple[Evaluation, float]:
            fields = self._fields(link, exposed=exposed) | purpose
            request = message(
                pb.EvaluateRequest, **fields, selections=selections, objective=self._spec.objective
            )
            response = await link.stub.Evaluate(request)
            self._job.usage.add(parse(response.cost, Cost))
            for digest in response.evaluation.files.values():
                self._fleet.blobs.holds.add(self._job.id, digest)
                await link.blobs.pull(self._fleet.blobs, digest)
            return parse(response.evaluation, Evaluation), response.run_s

        return await self._call(call)

    async def analyze(self) -> Analysis:
        """Imports the model, and finds its tasks."""
        return await self._analyze()

    async def calibrate(self) -> Analysis:
        """Its `offers` are the lists of layers that could be narrow within the error bound."""
        return await self._analyze(offers=True)

    async def compare(self, challenger: Selection, incumbent: Selection) -> Evaluation:
        """Builds the model from each one's kernels, checks both and times them in turns."""
        evaluation, run_s = await self._evaluate([challenger, incumbent])
        self._timings_s.append(run_s)
        self.latency_s = evaluation.latency_ms / 1e3 or self.latency_s
        return evaluation

    async def assess(self, selection: Selection) -> Evaluation:
        """Builds, checks and times it. Also finds slow operators, and what tuning could gain."""
        evaluation, run_s = await self._evaluate([selection], assess=True)
        self._timings_s.append(run_s if evaluation.attainable is None else run_s / _ASSESSMENT)
        self.latency_s = evaluation.latency_ms / 1e3 or self.latency_s
        return evaluation

    async def check_each_node(self) -> Evaluation:
        """With every node's result as an output, so that the problem names the first wrong one."""
        tasks = (await self._analyze(exposed=True)).tasks
        fallbacks = Selection(tuple(task.space.fallback for task in tasks))
        return (await self._evaluate([fallbacks], exposed=True, assess=True))[0]

    async def deliver(self, finalists: Sequence[Selection]) -> Evaluation:
        """Writes the best of them as blobs, and times it beside ONNX Runtime."""
        return (await self._evaluate(finalists, deliver=True))[0]

    async def deliver_versions(self, selection: Selection, offer: VersionOffer) -> Evaluation:
        """As `deliver`, with those of the offered versions that win. Without any, no files."""
        return (await self._evaluate([selection], deliver=True, versions=offer))[0]

    async def roofline(self, weight_bytes: int) -> Roofline | None:
        async def call(link: Link) -> Roofline | None:
            request = message(
                pb.MeasureRooflineRequest,
                device=link.device.id,
                threads=self.threads,
                weight_bytes=weight_bytes,
                payer=self._devices.payer,
            )
            try:
                response = await link.stub.MeasureRoofline(request)
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.UNIMPLEMENTED:  # An older agent.
                    return None
                raise
            self._job.usage.add(parse(response.cost, Cost))
            return parse(response.roofline, Roofline) if response.HasField("roofline") else None

        return await self._call(call)

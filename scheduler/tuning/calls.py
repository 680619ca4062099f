"""What a tuning job asks of its crew. A call outlasts the loss of the agent that had it."""

import asyncio
import statistics
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any, TypeVar

import grpc
from msgspec.structs import replace

from trimfleet.core.cost import Cost
from trimfleet.core.errors import HOST_FAULTS, NotFoundError, TrimfleetError, UnavailableError
from trimfleet.core.forecast import Bottleneck
from trimfleet.core.model import Analysis, Evaluation, LeftOut, Roofline, Selection
from trimfleet.core.precision import Narrowing
from trimfleet.core.range_rules import require_heeded
from trimfleet.core.trial import Attempt, Trial
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.dispatch.links import Link
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.tuning.crew import Crew

T = TypeVar("T")
_LOOK_EVERY_S, _RETRY_PAUSE_S = 1.0, 0.3
# A call that fails on this many hosts, or loses this many agents, is itself the cause.
_MAX_HOST_FAULTS, _MAX_LOSSES = 3, 20
# Assessing a partitioned model takes as long as this many evaluations.
_ASSESSMENT = 2.5


class _SourceLostError(Exception):
    """An agent needs a blob of the model, and the scheduler has no sound copy."""


class Calls:
    """`uploaded` says that an agent had to be sent the model.

    `narrowing` and `left_out` go with every call.
    """

    def __init__(self, fleet: Fleet, journal: Journal, crew: Crew) -> None:
        self._fleet, self._journal, self._job = fleet, journal, journal.job
        self.crew, self.uploaded = crew, False
        self.narrowing, self.left_out = Narrowing(), LeftOut()
        self._evaluations_s: list[float] = []

    @property
    def evaluation_s(self) -> float:
        """What linking and timing the model takes of a device, without builds or waiting."""
        return statistics.median_low(self._evaluations_s or [0.0])

    def narrow(self, narrowing: Narrowing) -> None:
        """Another narrowing makes another graph, so what was left out of this one is forgotten."""
        if narrowing != self.narrowing:
            self.narrowing, self.left_out = narrowing, LeftOut()

    async def _unless_lost(self, link: Link, work: Awaitable[T]) -> T:
        with link.calling():
            task = asyncio.ensure_future(work)
            try:
                while not task.done() and self.crew.keeps(link):
                    await asyncio.wait([task], timeout=_LOOK_EVERY_S)
                if not task.done() or task.cancelled():
                    raise UnavailableError(f"{link.agent.name} was lost or backed off")
                return task.result()
            finally:
                task.cancel()

    async def _call(
        self, call: Callable[[Link, dict[str, Any]], Awaitable[T]], *, exposed: bool = False
    ) -> T:
        source = replace(self._job.tuning.source, exposed=exposed)
        model = {
            "source": source,
            "options": self._job.tuning.options,
            "left_out": self.left_out,
            "narrowing": self.narrowing,
        }

        async def on(link: Link) -> T:
            try:
                with self._journal.gauge.timing(Bottleneck.TRANSFER):
                    self.uploaded |= await link.push(self._fleet.blobs, source.blobs)
            except NotFoundError:
                raise _SourceLostError from None
            where = {"device": link.device.id, "threads": self.crew.threads}
            return await call(link, where | model)

        faulty: list[Link] = []
        losses = 0
        while True:
            link = await self.crew.choose(faulty)
            try:
                result = await self._unless_lost(link, on(link))
            except UnavailableError:
                losses += not (link.backed_off or link.stopping)
                if losses >= _MAX_LOSSES:
                    raise TrimfleetError(
                        f"agents were lost {losses} times while they held this model"
                    ) from None
            except _SourceLostError:
                faulty.append(link)  # Another agent may still have its copy.
                if len(faulty) >= _MAX_HOST_FAULTS:
                    raise NotFoundError(
                        "the scheduler's copy of the model is damaged or missing. Submit it again, "
                        "which uploads it; its trials are kept."
                    ) from None
            except NotFoundError:  # The agent lost a blob, which the next try sends or makes again.
                if (losses := losses + 1) >= _MAX_LOSSES:
                    raise
            except HOST_FAULTS as error:
                faulty.append(link)
                if len(faulty) >= _MAX_HOST_FAULTS:
                    where = "" if self._fleet.closed else f"on {link.agent.name}: "
                    raise type(error)(f"{where}{error}") from None
            else:
                self.crew.renew_patience()
                return result
            await asyncio.sleep(_RETRY_PAUSE_S)

    async def analyze(self, *, exposed: bool = False, offers: bool = False) -> Analysis:
        limits = self._job.tuning.limits

        async def call(link: Link, where: dict[str, Any]) -> Analysis:
            request = message(pb.AnalyzeRequest, **where, limits=limits, offers=offers)
            response = await link.stub.Analyze(request)
            self._job.usage.add(parse(response.cost, Cost))
            self._evaluations_s.clear()  # They may be of another partition.
            analysis = parse(response.analysis, Analysis)
            if not offers:
                require_heeded(self._job.tuning.source, analysis, "the agent")
            return analysis

        return await self._call(call, exposed=exposed)

    async def roofline(self, weight_bytes: int) -> Roofline | None:
        async def call(link: Link, where: dict[str, Any]) -> Roofline | None:
            request = pb.MeasureRooflineRequest(
                device=link.device.id, threads=self.crew.threads, weight_bytes=weight_bytes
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

    async def evaluate(
        self,
        selections: Sequence[Selection],
        *,
        deliver: bool = False,
        exposed: bool = False,
        assess: bool = False,
    ) -> Evaluation:
        spec = self._job.tuning

        async def call(link: Link, where: dict[str, Any]) -> Evaluation:
            what = {
                "selections": selections,
                "deliver": deliver,
                "assess": assess,
                "limits": spec.limits,
                "objective": spec.objective,
            }
            response = await link.stub.Evaluate(message(pb.EvaluateRequest, **where, **what))
            self._job.usage.add(parse(response.cost, Cost))
            if not deliver:
                assessed = response.evaluation.HasField("attainable")
                self._evaluations_s.append(response.run_s / (_ASSESSMENT if assessed else 1))
            for digest in response.evaluation.files.values():
                await link.blobs.pull(self._fleet.blobs, digest)
            return parse(response.evaluation, Evaluation)

        return await self._call(call, exposed=exposed)

    async def measure(self, attempts: Sequence[Attempt]) -> AsyncGenerator[list[tuple[str, Trial]]]:
        """Yields trials by attempt id as they come. Closing it withdraws the rest."""
        courier, gauge = self._fleet.courier, self._journal.gauge
        with courier.measuring(self._job.id, self.crew.needs, attempts, gauge) as arrivals:
            left = len(attempts)
            while left:
                try:
                    async with asyncio.timeout(_LOOK_EVERY_S):
                        trials = [await arrivals.get()]
                except TimeoutError:
                    # A draining device may still bring results, which must not wait for the next.
                    if not self.crew.devices:
                        await self.crew.links(enough=lambda: not arrivals.empty())
                    continue
                trials += [arrivals.get_nowait() for _ in range(arrivals.qsize())]
                left -= len(trials)
                self.crew.renew_patience()
                yield trials

"""A job's share of the fleet: the devices of one class that agree on the sketches."""

import asyncio
import statistics
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any, TypeVar

import grpc
from msgspec.structs import replace

from trimfleet.core.cost import Cost
from trimfleet.core.device import Device, absent_gpu, gpu_class, hardware_of
from trimfleet.core.errors import (
    HOST_FAULTS,
    BadInputError,
    NotFoundError,
    TrimfleetError,
    UnavailableError,
    UnsuitableHostError,
)
from trimfleet.core.fleet import DeviceState
from trimfleet.core.forecast import Bottleneck
from trimfleet.core.job import Selector
from trimfleet.core.model import Analysis, Evaluation, Roofline, Selection
from trimfleet.core.trial import Attempt, Trial
from trimfleet.proto.convert import message, parse
from trimfleet.proto.status import translated
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.scheduler.dispatch.fleet import Fleet, no_meter
from trimfleet.scheduler.dispatch.links import METER_TAG, Link, asked_tags, class_tag, target_tag
from trimfleet.scheduler.dispatch.machine import Mode
from trimfleet.scheduler.jobs.journal import Journal

T = TypeVar("T")
_LOOK_EVERY_S, _RETRY_PAUSE_S = 1.0, 0.3
# An agent that restarts should be back before a job gives up on its versions.
_UPGRADE_PATIENCE_S = 10
# How long a fleet that can get no other GPU waits for one that is faulty or in use.
_GPU_PATIENCE_S = 15
# A call that fails on this many hosts, or loses this many agents, is itself the cause.
_MAX_HOST_FAULTS, _MAX_LOSSES = 3, 20


class UpgradedError(Exception):
    """The job's hardware is there, but only with other versions. It must begin again on those."""


class PausedWaitingError(Exception):
    """A pause came while no device could deliver."""


def _same_hardware(link: Link, device_class: str) -> str:
    """The link's own class that differs from this one in the compiler alone, else this one."""
    classes = map(link.device.device_class, range(1, link.device.threads + 1))
    return next((c for c in classes if hardware_of(c) == hardware_of(device_class)), device_class)


class Placement:
    def __init__(self, fleet: Fleet, journal: Journal) -> None:
        self._fleet, self._journal, self._job = fleet, journal, journal.job
        self._tags, self._class = self._asked(self._job.tuning.options.target), ""
        self.gpu_absent = self.uploaded = False
        self._waited_s = 0.0
        self._home: Link | None = None
        self.threads = 0
        self.device: Device
        """One of the class, once that is settled."""
        self._evaluations_s: list[float] = []

    @property
    def evaluation_s(self) -> float:
        """What linking and timing the model takes of a device, without builds or waiting."""
        return statistics.median_low(self._evaluations_s or [0.0])

    @property
    def devices(self) -> int:
        """Those that can work for it now."""
        needs = self._fleet.needs.get(self._job.id)
        return 0 if needs is None else len(self._usable(lambda link: needs <= link.tags))

    def _has_device(self) -> bool:
        needs, links = self._fleet.needs[self._job.id], self._fleet.links.values()
        return not self._fleet.stopping and any(needs <= x.tags and x.usable for x in links)

    def leave(self) -> None:
        self._fleet.needs.pop(self._job.id, None)

    def _asked(self, target: str) -> frozenset[str]:
        return asked_tags(self._job.selector.labels, self._job.tuning.objective, target)

    def _choose_target(self) -> None:
        """A job that only builds, for a GPU that no agent has, is done by a CPU."""
        spec, labels = self._job.tuning, asked_tags(self._job.selector.labels)
        agents = (x.description for x in self._fleet.links.values() if labels <= x.tags)
        present = any(spec.options.target in d.targets for each in agents for d in each.devices)
        self.gpu_absent = bool(spec.options.arch) and spec.budget.trials == 0 and not present
        self._tags = (
            labels | {target_tag("cpu")} if self.gpu_absent else self._asked(spec.options.target)
        )

    def _threads_on(self, link: Link, device_class: str) -> int:
        """How many threads the job would have there, as that class; 0 if it does not fit."""
        asked, device = self._job.tuning.threads, link.device
        if not self._tags <= link.tags or asked > device.threads:
            return 0
        if not device_class:
            return asked or device.threads
        counts = [asked] if asked else range(1, device.threads + 1)
        return next((n for n in counts if device.device_class(n) == device_class), 0)

    def _usable(self, fits: Callable[[Link], object]) -> list[Link]:
        links = () if self._fleet.stopping else self._fleet.links.values()
        return [link for link in links if link.usable and fits(link)]

    def _why_waiting(self) -> str:
        job = self._job
        wanted = Selector(job.device_class or job.selector.device_class, job.selector.labels)
        threads = f"{job.tuning.threads} threads" if job.tuning.threads else ""
        meter, target = "an energy meter" * (METER_TAG in self._tags), job.tuning.options.target
        gpu = f"a GPU for {target}" * (target_tag("cpu") not in self._tags)
        kind = " and ".join(filter(None, (gpu, str(wanted), threads, meter)))
        return f"waiting for an agent{kind and f' with {kind}'} ({self._fleet.summary()})"

    def _misfit(self, link: Link, waited_s: float) -> TrimfleetError | None:
        asked, selector = self._job.tuning.threads, self._job.selector
        if asked > link.device.threads:
            return BadInputError(
                f"--threads is {asked}, but the device has only {link.device.threads}"
            )
        if METER_TAG in self._tags - link.tags:
            return no_meter(link.why_unmetered)
        if not self._threads_on(link, selector.device_class):
            return BadInputError(f"this host is {link.device_class}, and does not have {selector}")
        if link.device.gpu and link.backed_off and waited_s > _GPU_PATIENCE_S:
            return UnsuitableHostError(f"{link.device.id}: {link.backed_off}")
        return None

    def _give_up_if_closed(self, waited_s: float) -> None:
        target = "cpu" if self.gpu_absent else self._job.tuning.options.target
        for agent in self._fleet.agents.values() if self._fleet.closed else ():
            if not agent.links and agent.state is DeviceState.UNFIT:
                raise UnsuitableHostError(agent.reason)
            if not agent.description or len(agent.links) < len(agent.description.devices):
                continue
            misfits = [self._misfit(x, waited_s) for x in agent.links if target in x.device.targets]
            if not misfits:
                raise BadInputError(
                    f"this host has no GPU for --target {target}; `trimfleet doctor` says why. To "
                    "build for an absent one, give --target cuda:sm_90 or the like, and --trials 0."
                )
            if misfits[0] and all(misfits):
                raise misfits[0]

    async def _wait(
        self, found: Callable[[float], list[Link]], enough: Callable[[], bool] = bool
    ) -> list[Link]:
        """Waiting is told to the owner, spends none of the job's time, and has a deadline."""
        began, activity = time.monotonic(), self._job.activity
        limit_s = self._fleet.config.wait_for_agent
        while not (links := found(time.monotonic() - began)) and not enough():
            self._give_up_if_closed(time.monotonic() - began)
            if self._job.pausing:
                raise PausedWaitingError
            if self._waited_s > limit_s:
                raise TrimfleetError(f"gave up after {limit_s:g} s of {self._why_waiting()}")
            await self._journal.doing(self._why_waiting())
            before = time.monotonic()
            # An embedded agent's start-up is part of the job.
            with self._journal.clock_stopped(stopped=not self._fleet.closed):
                await self._fleet.change(_LOOK_EVERY_S)
            self._waited_s += time.monotonic() - before
        await self._journal.doing(activity)
        return links

    async def settle(self) -> None:
        """Chooses the class and the sketches. A job keeps its class unless it was upgraded."""
        job, fleet = self._job, self._fleet

        def wanted(link: Link, waited_s: float) -> str:
            own = (
                "" if self.gpu_absent or job.device_class.startswith("absent") else job.device_class
            )
            if own and waited_s > _UPGRADE_PATIENCE_S:
                return _same_hardware(link, own)
            return own or job.selector.device_class

        chosen: dict[Link, int] = {}

        def found(waited_s: float) -> list[Link]:
            self._choose_target()
            chosen.update(
                {x: self._threads_on(x, wanted(x, waited_s)) for x in fleet.links.values()}
            )
            return self._usable(chosen.get)

        links = await self._wait(found)
        # Where there is a choice: the most threads, then the most devices that agree.
        kinds = {x: (x.device.device_class(chosen[x]), x.sketches_tag) for x in links}
        counts = Counter(kinds.values())
        link = max(links, key=lambda x: (chosen[x], counts[kinds[x]]))
        self.threads, self.device, self._home = chosen[link], link.device, None
        job.device_class = self._class = link.device.device_class(self.threads)
        fleet.needs[job.id] = self._tags | {class_tag(self._class), link.sketches_tag}
        if self.gpu_absent:
            job.device_class = gpu_class(absent_gpu(job.tuning.options.arch), link.device.compiler)
            self.threads = 1

    async def _links(self, enough: Callable[[], bool] = bool) -> list[Link]:
        needs = self._fleet.needs[self._job.id]

        def upgraded(link: Link) -> int:
            return self._threads_on(link, _same_hardware(link, self._class))

        def found(waited_s: float) -> list[Link]:
            links = self._usable(lambda link: needs <= link.tags)
            gone = not any(needs <= link.tags for link in self._fleet.links.values())
            if gone and waited_s > _UPGRADE_PATIENCE_S and self._usable(upgraded):
                raise UpgradedError
            return links

        return await self._wait(found, enough)

    async def _choose(self, avoided: Sequence[Link]) -> Link:
        """The device that has the model lowered already, unless another is clearly better."""

        def burden(link: Link) -> tuple[bool, bool, bool, int]:
            reserve = link.mode is not Mode.ACTIVE
            return link in avoided, reserve, link is not self._home, self._fleet.load_of(link)

        links = await self._links()
        self._home = min(
            (x for x in links if x.name in self._fleet.links), key=burden, default=links[0]
        )
        return self._home

    async def _while_usable(self, link: Link, work: Awaitable[T]) -> T:
        """Gives the call up if its device is lost, backs off, or is set aside for a better one."""
        needs = self._fleet.needs[self._job.id]

        def holds() -> bool:
            links = self._fleet.links
            outdone = link.mode is Mode.RESERVE and any(
                other.mode is Mode.ACTIVE and needs <= other.tags for other in links.values()
            )
            return links.get(link.name) is link and not link.backed_off and not outdone

        task = asyncio.ensure_future(work)
        link.calls += 1
        try:
            while not task.done() and holds():
                await asyncio.wait([task], timeout=_LOOK_EVERY_S)
            if not task.done() or task.cancelled():
                raise UnavailableError(f"{link.agent.name} was lost or backed off")
            return task.result()
        finally:
            link.calls -= 1
            task.cancel()

    async def _call(
        self, call: Callable[[Link, dict[str, Any]], Awaitable[T]], *, exposed: bool = False
    ) -> T:
        source = replace(self._job.tuning.source, exposed=exposed)
        options = self._job.tuning.options

        async def on(link: Link) -> T:
            with translated(f"the agent at {link.agent.address}"):
                with self._journal.gauge.timing(Bottleneck.TRANSFER):
                    for digest in source.blobs:
                        self.uploaded |= await link.blobs.push(self._fleet.blobs, digest)
                where = {"device": link.device.id, "threads": self.threads}
                return await call(link, where | {"source": source, "options": options})

        faulty: list[Link] = []
        losses = 0
        while True:
            link = await self._choose(faulty)
            try:
                result = await self._while_usable(link, on(link))
            except UnavailableError:
                losses += not (link.backed_off or link.stopping)
                if losses >= _MAX_LOSSES:
                    raise TrimfleetError(
                        f"agents were lost {losses} times while they held this model"
                    ) from None
            except (*HOST_FAULTS, NotFoundError) as error:
                faulty.append(link)
                if len(faulty) >= _MAX_HOST_FAULTS:
                    where = "" if self._fleet.closed else f"on {link.agent.name}: "
                    raise type(error)(f"{where}{error}") from None
            else:
                self._waited_s = 0.0
                return result
            await asyncio.sleep(_RETRY_PAUSE_S)

    async def analyze(self, *, exposed: bool = False) -> Analysis:
        async def call(link: Link, where: dict[str, Any]) -> Analysis:
            response = await link.stub.Analyze(message(pb.AnalyzeRequest, **where))
            self._job.usage.add(parse(response.cost, Cost))
            return parse(response.analysis, Analysis)

        return await self._call(call, exposed=exposed)

    async def roofline(self, weight_bytes: int) -> Roofline | None:
        async def call(link: Link, where: dict[str, Any]) -> Roofline | None:
            request = pb.MeasureRooflineRequest(
                device=link.device.id, threads=self.threads, weight_bytes=weight_bytes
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
        self, selections: Sequence[Selection], *, deliver: bool = False, exposed: bool = False
    ) -> Evaluation:
        spec = self._job.tuning

        async def call(link: Link, where: dict[str, Any]) -> Evaluation:
            what = {
                "selections": selections,
                "deliver": deliver,
                "limits": spec.limits,
                "objective": spec.objective,
            }
            response = await link.stub.Evaluate(message(pb.EvaluateRequest, **where, **what))
            self._job.usage.add(parse(response.cost, Cost))
            self._evaluations_s += [] if deliver else [response.run_s]
            for digest in response.evaluation.files.values():
                await link.blobs.pull(self._fleet.blobs, digest)
            return parse(response.evaluation, Evaluation)

        return await self._call(call, exposed=exposed)

    async def measure(self, attempts: Sequence[Attempt]) -> AsyncGenerator[list[tuple[str, Trial]]]:
        """Yields trials by attempt id as they come. Closing it withdraws the rest."""
        with self._fleet.measuring(self._job.id, attempts, self._journal.gauge) as arrivals:
            left = len(attempts)
            while left:
                try:
                    async with asyncio.timeout(_LOOK_EVERY_S):
                        trials = [await arrivals.get()]
                except TimeoutError:
                    # A draining device may still bring results, which must not wait for the next.
                    if not self._has_device():
                        await self._links(enough=lambda: not arrivals.empty())
                    continue
                trials += [arrivals.get_nowait() for _ in range(arrivals.qsize())]
                left, self._waited_s = left - len(trials), 0.0
                yield trials

"""Keeps one agent connected: dials, checks that it fits, and runs a stream for each device."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, Protocol

import grpc
import structlog
import tenacity

from trimfleet.core.cost import Charge
from trimfleet.core.errors import HOST_FAULTS, TrimfleetError, UnavailableError, UnsuitableHostError
from trimfleet.core.fleet import PROTOCOL, Description, DeviceState
from trimfleet.core.text.currencies import stands_for
from trimfleet.core.trial import Calibration, Trial
from trimfleet.proto.convert import parse
from trimfleet.proto.status import explained, translated
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.proto.v1 import agent_pb2_grpc
from trimfleet.scheduler.dispatch.bills import Bills
from trimfleet.scheduler.dispatch.links import Agent, Link
from trimfleet.transport import channels
from trimfleet.transport.credentials import Credentials
from trimfleet.transport.dialling import verified_peer
from trimfleet.transport.identity import Role
from trimfleet.transport.transfer import RemoteBlobs

_DESCRIBE_TIMEOUT_S, _CALIBRATE_TIMEOUT_S = 120, 120
_SILENCE_S = 10
_LONGEST_PAUSE_S, _UNFIT_PAUSE_S = 3, 2
_DOUBT_DIVISOR = 5

log = structlog.get_logger()


class Listener(Protocol):
    """What a connection asks of the fleet, and reports to it."""

    currency: str
    bills: Bills

    def twin_of(self, agent: Agent) -> Agent | None: ...
    def peers_of(self, link: Link) -> list[Link]: ...
    def link_up(self, link: Link) -> None: ...
    def link_changed(self, link: Link) -> None: ...
    def link_down(self, link: Link, *, orderly: bool) -> None: ...
    def finished(self, link: Link, attempt: str, trial: Trial) -> None: ...
    def wake_waiters(self) -> None: ...


class AgentConnection:
    """The scheduler's connection to one agent. It dials again after every failure."""

    def __init__(
        self,
        agent: Agent,
        fleet: Listener,
        credentials: Credentials | None,
        calibrate_every_s: float,
    ) -> None:
        self._agent, self._fleet, self._credentials = agent, fleet, credentials
        self._calibrate_every_s = calibrate_every_s
        self._peer = f"the agent at {agent.address}"
        self._crashed = False

    async def keep(self) -> None:
        async for attempt in tenacity.AsyncRetrying(
            wait=tenacity.wait_random_exponential(0.05, _LONGEST_PAUSE_S), sleep=self._pause
        ):
            with attempt:
                await self._session()
        raise AssertionError("a session always ends with an error")

    async def _pause(self, seconds: float) -> None:
        """Cut short when the agent registers."""
        self._agent.wake.clear()
        if self._agent.state is DeviceState.UNFIT:
            await asyncio.sleep(_UNFIT_PAUSE_S)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._agent.wake.wait(), seconds)

    async def _session(self) -> None:
        agent = self._agent
        try:
            await self._connect()
        except Exception as raised:
            error = explained(
                raised.exceptions[0] if isinstance(raised, ExceptionGroup) else raised
            )
            state = (
                DeviceState.UNREACHABLE
                if isinstance(error, UnavailableError)
                else DeviceState.UNFIT
            )
            if (agent.state, agent.reason) != (state, str(error)):
                log.warning(f"agent {state}", agent=agent.name, reason=str(error))
            agent.state, agent.reason = state, str(error)
            self._fleet.wake_waiters()
            raise
        except asyncio.CancelledError:
            # gRPC raises this too, for a call on a channel that has closed.
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise UnavailableError(f"the call to {self._peer} was cancelled") from None
        finally:
            agent.instance = ""

    async def _connect(self) -> None:
        agent, credentials = self._agent, self._credentials
        if credentials:
            agent.identity = await asyncio.to_thread(
                verified_peer, agent.address, credentials, Role.AGENT, agent.host
            )
        async with channels.async_channel(agent.address, credentials, agent.host) as channel:
            stub: Any = agent_pb2_grpc.AgentServiceStub(channel)
            with translated(self._peer):
                answer = await stub.Describe(pb.DescribeRequest(), timeout=_DESCRIBE_TIMEOUT_S)
            agent.description = described = parse(answer.description, Description)
            self._require_fit(described)
            agent.instance = described.instance
            log.info("agent connected", agent=agent.name, devices=len(described.devices))
            blobs, self._crashed = RemoteBlobs(channel), False
            async with asyncio.TaskGroup() as group:
                for device in described.devices:
                    group.create_task(self._stream(Link(agent, described, device, stub, blobs)))

    def _require_fit(self, described: Description) -> None:
        protocol = described.versions.protocol
        if protocol != PROTOCOL:
            older = "the agent" if protocol < PROTOCOL else "the scheduler"
            raise UnsuitableHostError(
                f"it speaks protocol {protocol}, not {PROTOCOL}. Upgrade {older}."
            )
        if described.problem or not described.devices:
            raise UnsuitableHostError(described.problem or "it has no devices")
        if not stands_for(described.currency, self._fleet.currency):
            raise UnsuitableHostError(
                f"its prices are in {described.currency}, but the scheduler's `currency` is "
                f"{self._fleet.currency}, and nothing is converted. Change one of the two configs."
            )
        if twin := self._fleet.twin_of(self._agent):
            raise UnsuitableHostError(f"it is already connected as {twin.address}")

    async def _stream(self, link: Link) -> None:
        async def requests() -> AsyncIterator[pb.MeasureRequest]:
            yield pb.MeasureRequest(device=link.device.id, site=self._fleet.bills.site)
            while True:
                yield await link.outbox.get()

        call, calibrating = link.stub.Measure(requests()), None
        try:
            await self._hear(link, call)
            self._fleet.link_up(link)
            calibrating = asyncio.create_task(self._keep_calibrated(link))
            while True:
                if await self._hear(link, call):
                    self._fleet.link_changed(link)
        except TrimfleetError as error:
            # For the agent's other devices too, which are cancelled now.
            self._crashed = not isinstance(error, HOST_FAULTS)
            raise
        finally:
            call.cancel()
            if calibrating:
                calibrating.cancel()
                self._fleet.link_down(link, orderly=link.stopping or not self._crashed)

    async def _hear(self, link: Link, call: Any) -> bool:
        """Takes one response, and says whether the device's state has changed."""
        try:
            async with asyncio.timeout(_SILENCE_S):
                with translated(self._peer):
                    response = await call.read()
        except TimeoutError:
            raise UnavailableError(f"{self._peer} has not answered for {_SILENCE_S} s") from None
        if response is grpc.aio.EOF:
            raise UnavailableError(f"{self._peer} has ended its stream")
        if self._credentials and self._agent.identity:
            self._credentials.require(self._agent.identity, [Role.AGENT])
        for charge in (parse(each, Charge) for each in response.charges):
            self._fleet.bills.add(charge.payer, charge.cost)
        if response.HasField("trial"):
            link.trials += 1
            self._fleet.finished(link, response.attempt_id, parse(response.trial, Trial))
            return False
        before = (link.backed_off, link.stopping)
        link.backed_off, link.stopping = response.backed_off, response.draining
        return before != (link.backed_off, link.stopping)

    async def _keep_calibrated(self, link: Link) -> None:
        """Only where another device could take over, and not while there is no work."""
        trials = -1
        while True:
            peers, health = self._fleet.peers_of(link), link.health
            if peers and link.usable and (link.trials != trials or health.in_doubt):
                trials, before = link.trials, health.complaint
                usual = [peer.health.usual_us for peer in peers if not peer.health.complaint]
                health.see(await self._calibration(link), [each for each in usual if each])
                if bool(before) != bool(health.complaint):
                    what = "device set aside" if health.complaint else "device recovered"
                    log.warning(what, agent=self._agent.name, reason=health.complaint)
                    self._fleet.link_changed(link)
            urgent = health.in_doubt or trials < 0
            await asyncio.sleep(self._calibrate_every_s / (_DOUBT_DIVISOR if urgent else 1))

    async def _calibration(self, link: Link) -> Calibration | None:
        request = pb.CalibrateRequest(device=link.device.id)
        try:
            with translated(self._peer):
                answer = await link.stub.Calibrate(request, timeout=_CALIBRATE_TIMEOUT_S)
        except TrimfleetError:
            return None
        calibration = parse(answer.calibration, Calibration)
        return calibration if calibration.latency_us > 0 else None

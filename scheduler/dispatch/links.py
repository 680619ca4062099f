"""What the scheduler knows of an agent, and of each connected device."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc

from trimfleet.core.cost import Payer
from trimfleet.core.device import Device
from trimfleet.core.fleet import Description, DeviceState
from trimfleet.core.system.blobs import Blobs
from trimfleet.proto.status import translated
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.scheduler.data.tags import tags_of
from trimfleet.scheduler.dispatch.health import Health
from trimfleet.scheduler.dispatch.machine import Mode
from trimfleet.transport.identity import Identity
from trimfleet.transport.transfer import RemoteBlobs

T = TypeVar("T")
_MOST_RESENDS = 3
_MODES = {
    DeviceState.READY: Mode.ACTIVE,
    DeviceState.SET_ASIDE: Mode.RESERVE,
    DeviceState.DRAINING: Mode.FINISHING,
    DeviceState.BACKED_OFF: Mode.OFF,
}


@dataclass(eq=False)
class Agent:
    """An agent's address, and what the scheduler has heard from there.

    `state` and `reason` hold while it has no links. One from the config lacks `registered_at`.
    `host` is the name in its certificate, where that is not its address's.
    """

    address: str
    drained: bool
    host: str = ""
    registered_at: float | None = None
    connected_at: float | None = None
    description: Description | None = None
    identity: Identity | None = None
    state: DeviceState = DeviceState.UNREACHABLE
    reason: str = "not connected yet"
    instance: str = ""
    """Of the agent's start that it is connected to, from before the first link is up."""
    links: list["Link"] = field(default_factory=list)
    wake: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def connecting(self) -> bool:
        """Whether a device of it may yet come up. An agent's devices connect one by one."""
        if self.links and self.description:
            return len(self.links) < len(self.description.devices)
        return self.state is DeviceState.UNREACHABLE

    @property
    def name(self) -> str:
        return self.description.name if self.description else self.address


@dataclass(eq=False)
class Link:
    """One device of a connected agent, with the stream that carries its attempts."""

    agent: Agent
    description: Description
    device: Device
    stub: Any
    blobs: RemoteBlobs
    outbox: asyncio.Queue[pb.MeasureRequest] = field(default_factory=asyncio.Queue)
    health: Health = field(default_factory=Health)
    backed_off: str = ""
    stopping: bool = False
    trials: int = 0
    calls: int = 0
    busy_since: float = 0.0
    withdrawn: dict[str, Payer | None] = field(default_factory=dict)
    """The latest attempts that were taken back from it, since their trials may still come."""

    @property
    def name(self) -> str:
        return f"{self.agent.address}/{self.device.id}"

    @functools.cached_property
    def device_class(self) -> str:
        return self.device.device_class()

    @functools.cached_property
    def sketches_tag(self) -> str:
        versions = sorted(self.description.versions.sketches.items())
        return "sketches " + " ".join(f"{name}.v{version}" for name, version in versions)

    @functools.cached_property
    def tags(self) -> frozenset[str]:
        return tags_of(self.description, self.device) | {self.sketches_tag}

    @property
    def why_unmetered(self) -> str:
        if self.device.gpu:
            return "NVML reports no energy for the GPU"
        return self.description.energy_note

    @property
    def condition(self) -> tuple[DeviceState, str]:
        if self.backed_off:
            return DeviceState.BACKED_OFF, self.backed_off
        if self.stopping or self.agent.drained:
            return DeviceState.DRAINING, "it is stopping" if self.stopping else "it was drained"
        if self.health.complaint:
            return DeviceState.SET_ASIDE, self.health.complaint
        return DeviceState.READY, ""

    @property
    def mode(self) -> Mode:
        return _MODES[self.condition[0]]

    @property
    def usable(self) -> bool:
        return not (self.backed_off or self.stopping or self.agent.drained)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Around a call for work: it counts as load, and a scheduler that stops waits for it."""
        self.calls += 1
        try:
            with translated(f"the agent at {self.agent.address}"):
                yield
        finally:
            self.calls -= 1

    async def push(self, blobs: Blobs, digests: Iterable[str]) -> bool:
        """Returns whether the agent lacked any."""
        sent = [await self.blobs.push(blobs, digest) for digest in digests]
        return any(sent)

    async def with_blobs(
        self, blobs: Blobs, digests: Collection[str], call: Callable[[], Awaitable[T]]
    ) -> T:
        """Makes a call that needs the blobs. If the agent loses one meanwhile, it is sent again."""
        for _ in range(_MOST_RESENDS):
            await self.push(blobs, digests)
            try:
                return await call()
            except grpc.aio.AioRpcError as error:
                if error.code() is not grpc.StatusCode.NOT_FOUND:
                    raise
        await self.push(blobs, digests)
        return await call()

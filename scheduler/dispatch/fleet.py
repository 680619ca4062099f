"""The scheduler's agents: which there are, and in what state their devices are."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping

from trimfleet.core.cost import Objective, Payer
from trimfleet.core.errors import BadInputError, LimitError, NotFoundError, WrongStateError
from trimfleet.core.fleet import AgentStatus, DeviceState, DeviceStatus
from trimfleet.core.system.blobs import Blobs
from trimfleet.core.trial import Trial
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.data.tags import asked_tags
from trimfleet.scheduler.dispatch.bills import Bills
from trimfleet.scheduler.dispatch.changes import Changes
from trimfleet.scheduler.dispatch.connection import AgentConnection
from trimfleet.scheduler.dispatch.dispatcher import Dispatcher
from trimfleet.scheduler.dispatch.links import Agent, Link
from trimfleet.scheduler.dispatch.machine import Mode
from trimfleet.transport import channels
from trimfleet.transport.credentials import Credentials

_TICK_S, _DRAIN_LOOK_S = 0.5, 0.1
_FORGET_AFTER_S = 600
_NAMED_AGENTS, _MOST_PEERS = 3, 16
_MAX_AGENTS, _MAX_ADDRESS = 10_000, 300
_USER_WAITS = (-math.inf,)  # As a rank, it goes before the calls of the team's jobs.
STARTING = "starting the agent"


def no_meter(why: str) -> BadInputError:
    return BadInputError(f"this --objective needs a real energy meter, and there is none ({why})")


class Fleet:
    """The agents and their devices. A `closed` fleet gets no others, so no job waits for one."""

    def __init__(
        self,
        config: SchedulerConfig,
        credentials: Credentials | None,
        blobs: Blobs,
        drained: Collection[str],
        *,
        closed: bool = False,
    ) -> None:
        self.config, self.blobs, self.closed = config, blobs, closed
        self.currency = str(config.currency)
        self.links: dict[str, Link] = {}
        self.agents: dict[str, Agent] = {}
        self._needs: dict[str, frozenset[str]] = {}
        self.bills = Bills(config.site_name())
        self.dispatcher = Dispatcher(self.links, config.site_teams(), self.bills)
        self.stopping = False
        self.pools_summary: Callable[[], list[str]] = list
        self.require_quota: Callable[[str], Awaitable[None]] | None = None
        self._credentials, self._drained = credentials, set(drained)
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._changes = Changes()
        for address in dict.fromkeys(config.agents):
            self._add(address)

    def _add(self, address: str, host: str = "") -> Agent:
        agent = self.agents[address] = Agent(address, address in self._drained, host)
        connection = AgentConnection(agent, self, self._credentials, self.config.calibrate_every)
        self._keepers[address] = asyncio.create_task(connection.keep())
        return agent

    def register(self, address: str, host: str = "") -> None:
        channels.socket_path(address)
        if (
            (known := self.agents.get(address))
            and known.host != host
            and known.registered_at is not None
        ):
            if known.links:
                raise WrongStateError(f"another agent is connected at {address}")
            self.forget(address, known.host)
        if address not in self.agents:
            if len(self.agents) >= _MAX_AGENTS or len(address) > _MAX_ADDRESS:
                raise LimitError(
                    f"the address is too long, or there are {_MAX_AGENTS} agents already"
                )
            self._add(address, host).registered_at = 0.0
        agent = self.agents[address]
        if agent.registered_at is not None:
            agent.registered_at = time.monotonic()
        agent.wake.set()

    def forget(self, address: str, host: str = "") -> None:
        """Unless an agent with another certificate has the address by now."""
        if (agent := self.agents.get(address)) and agent.host == host:
            del self.agents[address]
            self._keepers.pop(address).cancel()

    async def keep_time(self) -> None:
        while True:
            now = time.monotonic()
            self.dispatcher.tick(now)
            for address, agent in list(self.agents.items()):
                if not agent.links and now - (agent.registered_at or now) > _FORGET_AFTER_S:
                    self.forget(address, agent.host)
            await asyncio.sleep(_TICK_S)

    async def drain(self) -> None:
        """Sends no more, and returns when what is out has come back."""
        self.stopping = True
        for link in self.links.values():
            self.link_changed(link)
        while True:
            await asyncio.sleep(_DRAIN_LOOK_S)
            if self.dispatcher.all_taken and not any(map(self.load_of, self.links.values())):
                return

    async def close(self) -> None:
        for keeper in self._keepers.values():
            keeper.cancel()
        await asyncio.gather(*self._keepers.values(), return_exceptions=True)

    # What connections report.

    def twin_of(self, agent: Agent) -> Agent | None:
        instance = agent.description and agent.description.instance
        twins = (x for x in self.agents.values() if x is not agent and x.instance == instance)
        return next(twins, None) if instance else None

    def peers_of(self, link: Link) -> list[Link]:
        alike = (
            x for x in self.links.values() if x is not link and x.device_class == link.device_class
        )
        return list(itertools.islice(alike, _MOST_PEERS))

    def _mode(self, link: Link) -> Mode:
        return Mode.FINISHING if self.stopping and link.usable else link.mode

    def link_up(self, link: Link) -> None:
        self.links[link.name] = link
        link.agent.links.append(link)
        link.agent.connected_at = link.agent.connected_at or time.time()
        link.agent.state, link.agent.reason = DeviceState.UNREACHABLE, "connecting"
        self.dispatcher.device_up(link, self._mode(link))
        self.wake_waiters()

    def link_changed(self, link: Link) -> None:
        if link.name in self.links:
            self.dispatcher.set_mode(link, self._mode(link))
        self.wake_waiters()

    def link_down(self, link: Link, *, orderly: bool) -> None:
        """An agent's devices go together, or one would be dealt what another has just lost."""
        names = [each.name for each in link.agent.links]
        link.agent.links.clear()
        for name in names:
            del self.links[name]
        self.dispatcher.device_down(*names, orderly=orderly, revocable=link.description.revocable)
        self.wake_waiters()

    def finished(self, link: Link, attempt: str, trial: Trial) -> None:
        self.dispatcher.finished(link, attempt, trial)

    def wake_waiters(self) -> None:
        self._changes.announce()

    # What jobs ask.

    @property
    def needs(self) -> Mapping[str, frozenset[str]]:
        """By job, the tags that a device must have to work for it."""
        return self._needs

    def assign(self, job: str, needs: frozenset[str]) -> None:
        self._needs[job] = needs

    def release(self, job: str) -> None:
        self._needs.pop(job, None)

    @property
    def starting(self) -> bool:
        """Whether an embedded agent is still on its way, which is no cause for alarm."""
        return self.closed and any(
            agent.connecting and not agent.connected_at for agent in self.agents.values()
        )

    @property
    def connecting(self) -> bool:
        return any(agent.connecting for agent in self.agents.values())

    async def change(self, within_s: float) -> None:
        """Returns when a device comes, goes or changes its state, or after `within_s`."""
        await self._changes.wait(within_s)

    def usable(self, needs: frozenset[str] = frozenset()) -> list[Link]:
        return [link for link in self.links.values() if link.usable and needs <= link.tags]

    def load_of(self, link: Link) -> int:
        return link.calls + self.dispatcher.held_by(link)

    # What users ask.

    @contextlib.asynccontextmanager
    async def calling_for(self, payer: Payer, link: Link) -> AsyncIterator[None]:
        """Around a call outside any job. The payer's team needs quota, and waits for its turn."""
        if self.require_quota:
            await self.require_quota(payer.team)
        async with self.dispatcher.turn(link, payer.team, _USER_WAITS):
            if self.require_quota:  # Calls that were ahead of this one may have used it up.
                await self.require_quota(payer.team)
            with link.calling():
                yield

    def require_meter(self, labels: Mapping[str, str], objective: Objective, target: str) -> None:
        """Refuses an objective that none of the connected agents with these labels can serve."""
        fitting = [x for x in self.links.values() if asked_tags(labels, target=target) <= x.tags]
        if fitting and not any(asked_tags(labels, objective) <= x.tags for x in fitting):
            raise no_meter(f"on {fitting[0].agent.name}, {fitting[0].why_unmetered}")

    def classes(self, tags: frozenset[str], threads: int) -> list[str]:
        fitting = (x.device for x in self.links.values() if tags <= x.tags)
        return sorted(
            {device.device_class(threads) for device in fitting if device.threads >= threads}
        )

    def find(self, wanted: str) -> Agent:
        named = [agent for agent in self.agents.values() if wanted in (agent.name, agent.address)]
        named = [agent for agent in named if agent.links] or named  # Not its other addresses.
        if len(named) > 1:
            raise BadInputError(f"several agents are named {wanted!r}. Give the address.")
        if not named:
            raise NotFoundError(f"there is no agent {wanted!r}. `trimfleet agents` lists them.")
        return named[0]

    def set_drained(self, agent: Agent, *, drained: bool) -> None:
        agent.drained = drained
        (self._drained.add if drained else self._drained.discard)(agent.address)
        for link in agent.links:
            self.link_changed(link)

    def _device_status(self, link: Link) -> DeviceStatus:
        state, reason = link.condition
        missed = {job: needs - link.tags for job, needs in self.needs.items()}
        stale = [
            job
            for job, tags in missed.items()
            if tags and all(t.startswith("sketches") for t in tags)
        ]
        if stale and not reason:
            # Users of every team read this, so with teams it names no job.
            jobs = "a running job" if self.config.use_teams else f"job {', '.join(stale[:3])}"
            reason = f"its {link.sketches_tag} do not fit {jobs}, which began with other versions"
        queued = self.load_of(link)
        return DeviceStatus(link.device.id, link.device_class, state, reason, queued, link.trials)

    def status_of(self, agent: Agent) -> AgentStatus:
        devices = tuple(sorted(map(self._device_status, agent.links), key=lambda device: device.id))
        best = min(devices, key=lambda device: list(DeviceState).index(device.state), default=agent)
        return AgentStatus(
            agent.name, agent.address, best.state, best.reason, devices, agent.description
        )

    def statuses(self) -> list[AgentStatus]:
        return [self.status_of(self.agents[address]) for address in sorted(self.agents)]

    def summary(self) -> str:
        """A few agents and their states, for someone who finds none that fits."""
        seen = [
            f"{a.name} is {a.state.replace('_', ' ')}"
            + (f": {a.reason}" if a.reason else f" as {a.devices[0].device_class}")
            for a in map(self.status_of, list(self.agents.values())[:_NAMED_AGENTS])
        ]
        if len(self.agents) > _NAMED_AGENTS:
            seen.append("...")
        return "; ".join(self.pools_summary() + seen) or "no agent is known"

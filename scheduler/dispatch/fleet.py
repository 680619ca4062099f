"""The scheduler's agents, and the attempts on their way to them."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from trimfleet.core.blobs import Blobs
from trimfleet.core.cost import Objective
from trimfleet.core.errors import BadInputError, LimitError, NotFoundError, WrongStateError
from trimfleet.core.fleet import AgentStatus, DeviceState, DeviceStatus
from trimfleet.core.trial import Attempt, Outcome, Trial
from trimfleet.proto import channels
from trimfleet.proto.convert import message
from trimfleet.proto.credentials import Credentials
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.scheduler.changes import Changes
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.dispatch import machine
from trimfleet.scheduler.dispatch.connection import Connection
from trimfleet.scheduler.dispatch.links import Agent, Link, asked_tags
from trimfleet.scheduler.forecast.gauge import Gauge

Arrivals = asyncio.Queue[tuple[str, Trial]]
_TICK_S, _DRAIN_LOOK_S = 0.5, 0.1
_FORGET_AFTER_S = 600
_NAMED_AGENTS, _MOST_PEERS = 3, 16
_MAX_AGENTS, _MAX_ADDRESS = 10_000, 300


def no_meter(why: str) -> BadInputError:
    return BadInputError(f"this --objective needs a real energy meter, and there is none ({why})")


class Fleet:
    """A `closed` fleet will get no other agents, so a job does not wait for one."""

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
        self.links: dict[str, Link] = {}
        self.agents: dict[str, Agent] = {}
        self.needs: dict[str, frozenset[str]] = {}
        self.stopping = False
        self.pools_summary: Callable[[], list[str]] = list
        self._credentials, self._drained = credentials, set(drained)
        self._dispatch = machine.Dispatch()
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._attempts: dict[str, Attempt] = {}
        self._arrivals: dict[str, Arrivals] = {}
        self._gauges: dict[str, Gauge] = {}
        self._changes = Changes()
        for address in dict.fromkeys(config.agents):
            self._add(address)

    def _add(self, address: str, host: str = "") -> Agent:
        agent = self.agents[address] = Agent(address, address in self._drained, host)
        connection = Connection(agent, self, self._credentials, self.config.calibrate_every)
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
            self._obey(self._dispatch.tick(now))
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
            out = any(
                link.calls or self._dispatch.held_by(name) for name, link in self.links.items()
            )
            if not out and all(arrivals.empty() for arrivals in self._arrivals.values()):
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

    def _mode(self, link: Link) -> machine.Mode:
        return machine.Mode.FINISHING if self.stopping and link.usable else link.mode

    def link_up(self, link: Link) -> None:
        self.links[link.name] = link
        link.agent.links.append(link)
        link.agent.connected_at = link.agent.connected_at or time.time()
        link.agent.state, link.agent.reason = DeviceState.UNREACHABLE, "connecting"
        # Enough to keep every core building while earlier candidates wait to be timed.
        window = 2 * (len(link.device.cores) if link.device.gpu else link.device.threads) + 2
        self._obey(self._dispatch.device_up(link.name, link.tags, window, self._mode(link)))
        self.wake_waiters()

    def link_changed(self, link: Link) -> None:
        if link.name in self.links:
            self._obey(self._dispatch.set_mode(link.name, self._mode(link)))
        self.wake_waiters()

    def link_down(self, link: Link, *, orderly: bool) -> None:
        """An agent's devices go together, or one would be dealt what another has just lost."""
        names = [each.name for each in link.agent.links]
        link.agent.links.clear()
        for name in names:
            del self.links[name]
        self._obey(
            self._dispatch.device_down(
                *names, orderly=orderly, revocable=link.description.revocable
            )
        )
        self.wake_waiters()

    def finished(self, link: Link, attempt: str, trial: Trial) -> None:
        if attempt in self._attempts and trial.candidate != self._attempts[attempt].candidate:
            raise BadInputError("it answered an attempt with another candidate's trial")
        if link.name in self.links:
            self._charge(link, attempt, trial)
            self._obey(self._dispatch.finished(link.name, attempt), trial)

    def wake_waiters(self) -> None:
        self._changes.announce()

    async def change(self, within_s: float) -> None:
        """Returns when a device comes, goes or changes its state, or after `within_s`."""
        await self._changes.wait(within_s)

    # Attempts.

    def _charge(self, link: Link, attempt: str, trial: Trial | None) -> None:
        """The device's time since its last answer goes to the job of this attempt."""
        since, link.busy_since = link.busy_since, time.monotonic()
        if gauge := self._gauges.get(attempt):
            gauge.held(link.agent.name, link.busy_since - since, trial)

    def _obey(self, commands: Sequence[machine.Command], trial: Trial | None = None) -> None:
        for command in commands:
            match command:
                case machine.Send(device, ids):
                    if len(self._dispatch.held_by(device)) <= len(ids):
                        self.links[device].busy_since = time.monotonic()
                    batch = [self._attempts[attempt] for attempt in ids]
                    self.links[device].outbox.put_nowait(message(pb.MeasureRequest, batch=batch))
                case machine.Withdraw(device, ids):
                    self.links[device].outbox.put_nowait(pb.MeasureRequest(withdrawn=ids))
                    if not self._dispatch.held_by(device):
                        self._charge(self.links[device], ids[0], None)
                case machine.Accept(job, attempt):
                    assert trial is not None
                    self._arrivals[job].put_nowait((attempt, trial))
                case machine.GiveUp(job, attempt, devices):
                    sent = self._attempts[attempt]
                    times = "twice" if len(devices) == 2 else f"{len(devices)} times"
                    error = f"agents were lost {times} while they held it: {', '.join(devices)}"
                    failed = Trial(
                        sent.candidate,
                        Outcome.RUNTIME_ERROR,
                        sent.conditions,
                        sent.limits,
                        error=error,
                    )
                    self._arrivals[job].put_nowait((attempt, failed))

    @contextlib.contextmanager
    def measuring(self, job: str, attempts: Sequence[Attempt], gauge: Gauge) -> Iterator[Arrivals]:
        """Yields a queue that gets one trial for each attempt. Leaving withdraws the rest."""
        self._arrivals[job] = Arrivals()
        self._attempts.update({attempt.id: attempt for attempt in attempts})
        self._gauges.update({attempt.id: gauge for attempt in attempts})
        try:
            self._obey(self._dispatch.submit(job, self.needs[job], [a.id for a in attempts]))
            yield self._arrivals[job]
        finally:
            self._obey(self._dispatch.drop(job))
            del self._arrivals[job]
            for attempt in attempts:
                del self._attempts[attempt.id], self._gauges[attempt.id]

    def load_of(self, link: Link) -> int:
        return link.calls + len(self._dispatch.held_by(link.name))

    # What users ask.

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
            reason = f"its {link.sketches_tag} do not fit job {', '.join(stale[:3])}"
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
        seen += ["..."] * (len(self.agents) > _NAMED_AGENTS)
        return "; ".join(self.pools_summary() + seen) or "no agent is known"

"""Does as `machine` decides: sends attempts to devices, and hands each trial to its job."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence

from trimfleet.core.cost import Payer
from trimfleet.core.errors import BadInputError
from trimfleet.core.trial import Attempt, Conditions, Limits, Outcome, Trial
from trimfleet.proto.convert import message
from trimfleet.proto.v1 import agent_pb2 as pb
from trimfleet.scheduler.data.teams import Teams
from trimfleet.scheduler.data.timeline import DeviceBusy
from trimfleet.scheduler.dispatch import machine
from trimfleet.scheduler.dispatch.bills import Bills
from trimfleet.scheduler.dispatch.fair_machine import FairDispatch
from trimfleet.scheduler.dispatch.links import Link
from trimfleet.scheduler.dispatch.turns import Turn, Turns
from trimfleet.scheduler.policy.survey import Proposal

_REMEMBERED = 1024

Arrivals = asyncio.Queue[tuple[str, Trial]]
"""A job's trials, each with its attempt's id."""


def attempts_for(
    proposals: Sequence[Proposal], conditions: Conditions, limits: Limits, payer: Payer
) -> list[Attempt]:
    """Each gets a new id, by which a late or repeated result is recognised."""
    return [
        Attempt(
            uuid.uuid4().hex, p.candidate, p.task.definition, conditions, limits, p.rival, payer
        )
        for p in proposals
    ]


def _given_up(attempt: Attempt, devices: Sequence[str]) -> Trial:
    times = "twice" if len(devices) == 2 else f"{len(devices)} times"
    error = f"agents were lost {times} with this candidate queued or running: {', '.join(devices)}"
    return Trial(
        attempt.candidate, Outcome.RUNTIME_ERROR, attempt.conditions, attempt.limits, error=error
    )


class Dispatcher:
    """Carries out the commands of a `Dispatch`, on the fleet's `links`, which are by name."""

    def __init__(self, links: Mapping[str, Link], teams: Teams, bills: Bills) -> None:
        self._links, self._dispatch, self._bills = links, machine.Dispatch(), bills
        self._turns: Turns | None = None
        if teams.in_use:
            self._dispatch = FairDispatch(lambda team: teams.named(team).weight)
            self._turns = Turns(self._dispatch, self._obey)
        self._team_of: dict[str, str] = {}
        self._attempts: dict[str, Attempt] = {}
        self._on_busy: dict[str, Callable[[DeviceBusy], None]] = {}
        self._arrivals: dict[str, Arrivals] = {}

    @contextlib.contextmanager
    def measuring(
        self,
        job: str,
        team: str,
        needs: frozenset[str],
        attempts: Sequence[Attempt],
        on_busy: Callable[[DeviceBusy], None],
    ) -> Iterator[Arrivals]:
        """Yields a queue that gets one trial for each attempt. Leaving withdraws the rest.

        The job pays for the trials that it takes from the queue. All others go to the bills.
        """
        self._arrivals[job] = Arrivals()
        self._attempts.update({attempt.id: attempt for attempt in attempts})
        self._on_busy.update({attempt.id: on_busy for attempt in attempts})
        self._team_of.update({attempt.id: team for attempt in attempts})
        try:
            workloads = {attempt.id: attempt.candidate.workload for attempt in attempts}
            self._obey(self._dispatch.submit(job, needs, list(workloads), workloads, team))
            yield self._arrivals[job]
        finally:
            self._obey(self._dispatch.drop(job))
            untaken = self._arrivals.pop(job)
            while not untaken.empty():
                self._bills.add(self._bills.of_job(job), untaken.get_nowait()[1].cost)
            for attempt in attempts:
                del self._team_of[attempt.id]
                del self._attempts[attempt.id], self._on_busy[attempt.id]

    def turn(
        self, link: Link, team: str, rank: tuple[float, ...] = ()
    ) -> contextlib.AbstractAsyncContextManager[Turn]:
        """Around a call on the device. With teams in use, it first waits for the team's turn."""
        return self._turns.turn(link, team, rank) if self._turns else contextlib.nullcontext(Turn())

    def finished(self, link: Link, attempt: str, trial: Trial) -> None:
        if attempt in self._attempts and trial.candidate != self._attempts[attempt].candidate:
            raise BadInputError("it answered an attempt with another candidate's trial")
        commands: Sequence[machine.Command] = ()
        if link.name in self._links:
            self._charge(link, attempt, trial)
            commands = self._dispatch.finished(link.name, attempt)
            self._obey(commands, trial)
        if not any(isinstance(command, machine.Accept) for command in commands):
            known = self._attempts.get(attempt)
            self._bills.add(known.payer if known else link.withdrawn.get(attempt), trial.cost)

    def held_by(self, link: Link) -> int:
        return len(self._dispatch.held_by(link.name))

    @property
    def all_taken(self) -> bool:
        """Whether the jobs have taken every trial that has come."""
        return all(arrivals.empty() for arrivals in self._arrivals.values())

    def tick(self, now: float) -> None:
        self._obey(self._dispatch.tick(now))

    def device_up(self, link: Link, mode: machine.Mode) -> None:
        # Enough to keep every core building while earlier candidates wait to be timed.
        cores = len(link.device.cores) if link.device.gpu else link.device.threads
        window = 2 * cores + 2
        is_cpu = link.device.gpu is None
        if is_cpu and 2 * window <= link.description.max_batch:
            window *= 2  # So that a task's whole batch can share a child.
        if isinstance(self._dispatch, FairDispatch):
            self._dispatch.seat(link.name, link.device_class, cores)
        self._obey(
            self._dispatch.device_up(link.name, link.tags, window, mode, takes_bundles=is_cpu)
        )

    def set_mode(self, link: Link, mode: machine.Mode) -> None:
        self._obey(self._dispatch.set_mode(link.name, mode))

    def device_down(self, *names: str, orderly: bool, revocable: bool) -> None:
        self._obey(self._dispatch.device_down(*names, orderly=orderly, revocable=revocable))

    def _charge(self, link: Link, attempt: str, trial: Trial | None) -> None:
        """The device's time since its last answer goes to the job of this attempt."""
        since, link.busy_since = link.busy_since, time.monotonic()
        if self._turns and trial and attempt in self._team_of:
            self._turns.charge(link, self._team_of[attempt], trial.cost.device_s)
        if on_busy := self._on_busy.get(attempt):
            on_busy(DeviceBusy(link.agent.name, link.busy_since - since, trial))

    def _obey(self, commands: Sequence[machine.Command], trial: Trial | None = None) -> None:
        for command in commands:
            match command:
                case machine.Send(device, ids):
                    link, batch = self._links[device], [self._attempts[each] for each in ids]
                    if self.held_by(link) <= len(ids):
                        link.busy_since = time.monotonic()
                    link.outbox.put_nowait(message(pb.MeasureRequest, batch=batch))
                case machine.Withdraw(device, ids):
                    link = self._links[device]
                    link.outbox.put_nowait(pb.MeasureRequest(withdrawn=ids))
                    link.withdrawn.update({each: self._attempts[each].payer for each in ids})
                    while len(link.withdrawn) > _REMEMBERED:
                        del link.withdrawn[next(iter(link.withdrawn))]
                    if not self.held_by(link):
                        self._charge(link, ids[0], None)
                case machine.Accept(job, attempt):
                    assert trial is not None
                    self._arrivals[job].put_nowait((attempt, trial))
                case machine.Admit(call) | machine.TurnAway(call):
                    assert self._turns is not None
                    self._turns.answer(call, admitted=isinstance(command, machine.Admit))
                case machine.GiveUp(job, attempt, devices):
                    failed = _given_up(self._attempts[attempt], devices)
                    self._arrivals[job].put_nowait((attempt, failed))

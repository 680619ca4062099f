"""Dispatch for a site with teams: trials and calls take turns by each team's share. Pure."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from trimfleet.scheduler.dispatch.machine import (
    TAKING_WORK,
    Admit,
    Command,
    Device,
    Dispatch,
    Mode,
    QueuedJob,
    TurnAway,
)
from trimfleet.scheduler.policy.ranking.fair_shares import FairShares

STARVED_S = 30.0
"""A team that has waited so long at a device gets one turn there, whatever it has had elsewhere."""


@dataclass(frozen=True)
class Call:
    """Work on one device that is no trial, such as an import. A team's lowest `rank` goes first."""

    name: str
    team: str
    device: str
    rank: tuple[float, ...] = ()


@dataclass
class _Seat:
    """The teams at one device. It has work for all its cores once it holds that many pieces.

    `advanced_s` is what each team was charged for work whose cost is not known yet.
    """

    shares: FairShares
    cores: int
    waiting: dict[str, dict[str, Call]] = field(default_factory=dict)
    running: dict[str, Call] = field(default_factory=dict)
    last_began_a_call: set[str] = field(default_factory=set)
    advanced_s: dict[str, float] = field(default_factory=dict)
    passed_over_since: dict[str, float] = field(default_factory=dict)


class FairDispatch(Dispatch):
    """A `Dispatch` that gives a device's next piece of work to the least served team.

    A piece is a bundle of attempts, or a call. An agent does its work in the order of arrival, so
    while teams contend, little is sent ahead: two pieces a core for the least served team, and for
    the others only what keeps every core busy. A team alone fills the window with its attempts.
    """

    def __init__(self, weight_of: Callable[[str], float]) -> None:
        super().__init__()
        self._shares = defaultdict[str, FairShares](functools.partial(FairShares, weight_of))
        self._seats: dict[str, _Seat] = {}
        self._team_of: dict[str, str] = {}
        self._jobs_of: dict[str, dict[str, QueuedJob]] = {}
        self._admitted: list[Command] = []

    # Events.

    def submit(
        self,
        job: str,
        needs: Iterable[str],
        attempts: Sequence[str],
        workloads: Mapping[str, str] | None = None,
        team: str = "",
    ) -> list[Command]:
        entry = self._jobs.setdefault(job, QueuedJob(frozenset(needs)))
        self._team_of[job], self._jobs_of.setdefault(team, {})[job] = team, entry
        return super().submit(job, entry.needs, attempts, workloads)

    def drop(self, job: str) -> list[Command]:
        if (team := self._team_of.pop(job, None)) is not None:
            del self._jobs_of[team][job]
            if not self._jobs_of[team]:
                del self._jobs_of[team]
        return super().drop(job)

    def seat(self, device: str, device_class: str, cores: int) -> None:
        """Describes a device, before its `device_up`."""
        self._seats[device] = _Seat(self._shares[device_class], cores)
        self._shares[device_class].add_device(device)

    def set_mode(self, device: str, mode: Mode) -> list[Command]:
        turned_away = [] if mode in TAKING_WORK else self._turn_away(self._seats[device])
        return [*turned_away, *super().set_mode(device, mode)]

    def device_down(self, *devices: str, orderly: bool, revocable: bool = False) -> list[Command]:
        commands: list[Command] = []
        for device in devices:
            seat = self._seats.pop(device)
            seat.shares.remove_device(device)
            commands += self._turn_away(seat)
        return [*commands, *super().device_down(*devices, orderly=orderly, revocable=revocable)]

    def tick(self, now: float) -> list[Command]:
        for device in self._devices.values():
            self._advance(device, now - self._now)
        for shares in self._shares.values():
            shares.forget_idle(now)
        return super().tick(now)

    def charge(self, device: str, team: str, device_s: float) -> None:
        """What a piece of work has cost. It takes the place of the team's advance there."""
        if seat := self._seats.get(device):
            seat.shares.charge(team, device, device_s - seat.advanced_s.pop(team, 0.0), self._now)

    def keep_advance(self, call: Call) -> float:
        """For a running call whose cost nobody will tell: its part of the advance stands."""
        seat = self._seats.get(call.device)
        if seat is None or call.name not in seat.running or call.team not in seat.advanced_s:
            return 0.0
        part_s = seat.advanced_s[call.team] / self._held(self._devices[call.device])[call.team]
        seat.advanced_s[call.team] -= part_s
        return part_s

    def ask(self, call: Call) -> list[Command]:
        """The call gets one `Admit` or one `TurnAway`, unless it ends before that."""
        device = self._devices.get(call.device)
        if device is None or device.mode not in TAKING_WORK:
            return [TurnAway(call.name)]
        self._seats[call.device].waiting.setdefault(call.team, {})[call.name] = call
        return self._fill([device])

    def call_ended(self, call: Call) -> list[Command]:
        """Also for a call that gives up waiting."""
        if (seat := self._seats.get(call.device)) is None:
            return []
        seat.running.pop(call.name, None)
        self._stop_waiting(seat, call)
        return self._fill([self._devices[call.device]])

    # Dealing.

    def _held(self, device: Device) -> Counter[str]:
        """The attempts and calls that each team has on the device."""
        held = Counter(self._team_of[self._attempts[name].job] for name in device.leases)
        held.update(call.team for call in self._seats[device.name].running.values())
        return held

    def _advance(self, device: Device, seconds: float) -> None:
        """Charges work as it runs, or a team would stay the least served all through a long build.

        For work that is called back, the advance stands.
        """
        seat, held = self._seats[device.name], self._held(device)
        seat.advanced_s = {team: seat.advanced_s.get(team, 0.0) for team in held}
        for team, count in held.items():
            part_s = seconds * count / held.total()
            seat.advanced_s[team] += part_s
            seat.shares.charge(team, device.name, part_s, self._now)

    def _stop_waiting(self, seat: _Seat, call: Call) -> None:
        if call.name in (calls := seat.waiting.get(call.team, {})):
            del calls[call.name]
            if not calls:
                del seat.waiting[call.team]

    def _turn_away(self, seat: _Seat) -> list[Command]:
        waiting, seat.waiting = seat.waiting, {}
        return [TurnAway(name) for calls in waiting.values() for name in calls]

    def _has_room(self, device: Device) -> bool:
        """A call needs no room in the window."""
        return super()._has_room(device) or bool(self._seats[device.name].waiting)

    def _fill(self, devices: Iterable[Device]) -> list[Command]:
        commands = super()._fill(devices)
        admitted, self._admitted = self._admitted, []
        return [*commands, *admitted]

    def _take_over(self, idle: Device) -> list[Command]:
        """A device at work on a call is not idle, and what it took over would pass the shares."""
        return [] if self._seats[idle.name].running else super()._take_over(idle)

    def _teams_asking(self, device: Device, seat: _Seat) -> list[str]:
        with_attempts = (
            team
            for team, jobs in self._jobs_of.items()
            if any(job.queue and self._may_do(device, job) for job in jobs.values())
        )
        return [*seat.waiting, *with_attempts]

    def _deal(self, device: Device, batch: list[str]) -> bool:
        seat, now = self._seats[device.name], self._now
        held, asking = self._held(device), self._teams_asking(device, seat)
        for team in (*asking, *held):
            seat.shares.has_work(team, device.name, now)
        since = seat.passed_over_since = {
            team: now if held[team] else seat.passed_over_since.get(team, now) for team in asking
        }
        order = seat.shares.order(now)
        for team in (each for each in order if each in since):
            if team == order[0]:
                its_turn = len(order) == 1 or held[team] < 2 * seat.cores
            else:
                its_turn = held.total() < seat.cores
            if its_turn or now - since[team] > STARVED_S:
                # If it must wait for room, so must the rest, or the device would never empty.
                has_begun = self._begin(team, device, batch)
                if has_begun and its_turn:
                    seat.shares.began(team, device.name)
                return has_begun
        return False

    def _begin(self, team: str, device: Device, batch: list[str]) -> bool:
        """A team's calls and bundles alternate, so that neither kind waits for all of the other."""
        seat, jobs = self._seats[device.name], self._jobs_of.get(team, {})
        call_first = team not in seat.last_began_a_call
        if call_first and self._admit(team, seat):
            return True
        if self._deal_among(jobs, device, batch):
            seat.last_began_a_call.discard(team)
            return True
        return not call_first and self._admit(team, seat)

    def _admit(self, team: str, seat: _Seat) -> bool:
        running = sum(call.team == team for call in seat.running.values())
        if team not in seat.waiting or running >= 2 * seat.cores:
            return False
        call = min(seat.waiting[team].values(), key=lambda each: each.rank)
        self._stop_waiting(seat, call)
        seat.running[call.name] = call
        seat.last_began_a_call.add(team)
        self._admitted.append(Admit(call.name))
        return True

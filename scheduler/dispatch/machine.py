"""Decides which device holds which attempt. Pure: events in, commands out, the time passed in."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

STRAGGLING_S = 5.0
"""A device that has answered nothing for so long has its attempts copied to idle ones."""
# An attempt is given up after so many losses, or more if each was of a revocable machine.
_STRIKES, _REVOCABLE_STRIKES = 2, 6


@dataclass(frozen=True)
class Send:
    """The command to send attempts to a device."""

    device: str
    attempts: tuple[str, ...]


@dataclass(frozen=True)
class Withdraw:
    """The command to take attempts back from a device."""

    device: str
    attempts: tuple[str, ...]


@dataclass(frozen=True)
class Accept:
    """The command to count a result. An attempt gets at most one of these, or one `GiveUp`."""

    job: str
    attempt: str


@dataclass(frozen=True)
class GiveUp:
    """The command to fail an attempt, which was on each of `devices` when that was lost."""

    job: str
    attempt: str
    devices: tuple[str, ...]


@dataclass(frozen=True)
class Admit:
    """The command to let a waiting call begin. Calls wait only on a site with teams."""

    call: str


@dataclass(frozen=True)
class TurnAway:
    """The command to tell a waiting call that its device takes no more work."""

    call: str


Command = Send | Withdraw | Accept | GiveUp | Admit | TurnAway


class Mode(Enum):
    """What work a device takes."""

    ACTIVE = auto()
    RESERVE = auto()
    """Gets only work that no active device can do."""
    FINISHING = auto()
    """Keeps what it holds, and gets no more."""
    OFF = auto()
    """Gives back what it holds."""


TAKING_WORK = (Mode.ACTIVE, Mode.RESERVE)


@dataclass
class Device:
    """A device and the attempts leased to it. `window` bounds those: it is the back-pressure."""

    name: str
    tags: frozenset[str]
    window: int
    mode: Mode
    heard_at: float
    takes_bundles: bool
    leases: dict[str, None] = field(default_factory=dict)


@dataclass
class QueuedJob:
    """A job's attempts: those that wait for a device, and all that are not answered yet."""

    needs: frozenset[str]
    queue: deque[str] = field(default_factory=deque)
    open: dict[str, None] = field(default_factory=dict)


@dataclass
class _Attempt:
    job: str
    bundle: Sequence[str] = ()
    holders: list[str] = field(default_factory=list)
    strikes: list[str] = field(default_factory=list)
    excused: int = 0


class Dispatch:
    """The state machine that leases attempts to devices.

    An open attempt is in its job's queue, or leased to one device, or to two if one straggles.
    When a device is lost, everything that it held is a suspect. A suspect then goes out alone, so
    a second loss points at it and at nothing else.

    A bundle is some attempts of one workload. They go to a device together, since its agent can
    then time them in one child.
    """

    def __init__(self) -> None:
        self._devices: dict[str, Device] = {}
        self._jobs: dict[str, QueuedJob] = {}
        self._attempts: dict[str, _Attempt] = {}
        self._now = 0.0
        # Those that may have work to spare. A large fleet cannot be searched for every idle device.
        self._burdened: dict[str, Device] = {}

    def held_by(self, device: str) -> tuple[str, ...]:
        return tuple(self._devices[device].leases)

    def submit(
        self,
        job: str,
        needs: Iterable[str],
        attempts: Sequence[str],
        workloads: Mapping[str, str] | None = None,
        team: str = "",
    ) -> list[Command]:
        """A device may do the job if its tags include all of `needs`.

        `workloads` is by attempt. Only a `FairDispatch` heeds `team`.
        """
        entry = self._jobs.setdefault(job, QueuedJob(frozenset(needs)))
        entry.queue.extend(attempts)
        entry.open.update(dict.fromkeys(attempts))
        self._attempts.update({attempt: _Attempt(job) for attempt in attempts})
        self._bundle(entry, workloads or {})
        return self._fill(self._devices.values())

    def _bundle(self, job: QueuedJob, workloads: Mapping[str, str]) -> None:
        """No bundle exceeds a device's even share, so a small batch is still spread out."""
        devices = sum(self._may_do(device, job) for device in self._devices.values())
        most = max(1, len(workloads) // max(1, devices))
        newest: dict[str, list[str]] = {}
        for name, workload in workloads.items():
            if workload not in newest or len(newest[workload]) == most:
                newest[workload] = []
            newest[workload].append(name)
            self._attempts[name].bundle = newest[workload]

    def drop(self, job: str) -> list[Command]:
        if job not in self._jobs:
            return []
        commands = self._close(list(self._jobs[job].open))
        del self._jobs[job]
        return [*commands, *self._fill(self._devices[c.device] for c in commands)]

    def device_up(
        self,
        device: str,
        tags: Iterable[str],
        window: int,
        mode: Mode,
        *,
        takes_bundles: bool = True,
    ) -> list[Command]:
        self._devices[device] = Device(
            device, frozenset(tags), window, mode, self._now, takes_bundles
        )
        return self._fill([self._devices[device]])

    def set_mode(self, device: str, mode: Mode) -> list[Command]:
        entry, commands = self._devices[device], []
        if mode is entry.mode:
            return []
        entry.mode = mode
        if mode is Mode.OFF and entry.leases:
            commands.append(Withdraw(device, tuple(entry.leases)))
            self._take_back(entry)
        return [*commands, *self._fill(self._devices.values())]

    def device_down(self, *devices: str, orderly: bool, revocable: bool = False) -> list[Command]:
        """One agent's devices. An orderly end, announced or explained, is no candidate's fault."""
        held = {name: device for device in devices for name in self._devices[device].leases}
        for device in devices:
            self._take_back(self._devices[device])
            del self._devices[device]
        commands: list[Command] = []
        suspects = {} if orderly else held
        for name, device in suspects.items():
            attempt = self._attempts[name]
            attempt.strikes.append(device)
            attempt.excused += revocable
            if (
                len(attempt.strikes) - attempt.excused >= _STRIKES
                or attempt.excused >= _REVOCABLE_STRIKES
            ):
                commands.append(GiveUp(attempt.job, name, tuple(attempt.strikes)))
                commands += self._close([name])
        return [*commands, *self._fill(self._devices.values())]

    def finished(self, device: str, attempt: str) -> list[Command]:
        """The first result counts, even from a device that the attempt was taken from."""
        entry = self._devices[device]
        entry.heard_at = self._now
        if attempt not in self._attempts:
            return []
        accept = Accept(self._attempts[attempt].job, attempt)
        others = self._close([attempt], told=device)
        freed = [entry, *(self._devices[command.device] for command in others)]
        return [accept, *others, *self._fill(freed)]

    def tick(self, now: float) -> list[Command]:
        self._now, self._burdened = now, dict(self._devices)
        return self._fill(self._devices.values())

    def _close(self, attempts: Sequence[str], told: str = "") -> list[Withdraw]:
        held: dict[str, list[str]] = {}
        for name in attempts:
            attempt = self._attempts.pop(name)
            job = self._jobs[attempt.job]
            del job.open[name]
            if not attempt.holders:
                job.queue.remove(name)
            for device in attempt.holders:
                del self._devices[device].leases[name]
                held.setdefault(device, []).append(name)
        return [Withdraw(device, tuple(names)) for device, names in held.items() if device != told]

    def _release(self, device: Device, name: str) -> None:
        del device.leases[name]
        self._attempts[name].holders.remove(device.name)

    def _take_back(self, device: Device) -> None:
        for name in reversed(list(device.leases)):
            self._release(device, name)
            if not self._attempts[name].holders:
                self._jobs[self._attempts[name].job].queue.appendleft(name)

    def _lease(self, device: Device, name: str) -> None:
        if not device.leases:
            device.heard_at = self._now
        device.leases[name] = None
        self._burdened[device.name] = device
        self._attempts[name].holders.append(device.name)

    def _may_do(self, device: Device, job: QueuedJob) -> bool:
        if not job.needs <= device.tags or device.mode not in TAKING_WORK:
            return False
        return device.mode is Mode.ACTIVE or not any(
            other.mode is Mode.ACTIVE and job.needs <= other.tags
            for other in self._devices.values()
        )

    def _has_room(self, device: Device) -> bool:
        return len(device.leases) < device.window

    def _fill(self, devices: Iterable[Device]) -> list[Command]:
        """Deals one bundle at a time to those with the fewest, so a small batch is spread out."""
        hungry = [d for d in {d.name: d for d in devices}.values() if self._has_room(d)]
        hungry.sort(key=lambda device: len(device.leases))
        batches: dict[str, list[str]] = {device.name: [] for device in hungry}
        takers = hungry
        while takers:
            takers = [device for device in takers if self._deal(device, batches[device.name])]
        commands: list[Command] = [
            Send(name, tuple(batch)) for name, batch in batches.items() if batch
        ]
        idle = [device for device in hungry if not device.leases and device.mode is Mode.ACTIVE]
        for device in idle:
            commands += self._take_over(device)
        return commands

    def _straggles(self, device: Device) -> bool:
        return self._now - device.heard_at > STRAGGLING_S

    def _spare(self, device: Device) -> int:
        """How many of its attempts another device may take."""
        if not device.leases or all(
            len(self._attempts[name].holders) > 1 for name in device.leases
        ):
            return 0
        return len(device.leases) // (1 if self._straggles(device) else 2)

    def _deal(self, device: Device, batch: list[str]) -> bool:
        return self._deal_among(self._jobs, device, batch)

    def _deal_among(self, jobs: dict[str, QueuedJob], device: Device, batch: list[str]) -> bool:
        if len(device.leases) >= device.window:
            return False
        if any(self._attempts[name].strikes for name in device.leases):
            return False
        for name, job in jobs.items():
            if job.queue and self._may_do(device, job):
                if device.leases and self._attempts[job.queue[0]].strikes:
                    return False  # It empties first, or a busy fleet would never send the suspect.
                dealt = self._with_its_bundle(job.queue[0], device)
                if len(device.leases) + len(dealt) > device.window:
                    return False  # It waits for room, or bundles would arrive one by one.
                jobs[name] = jobs.pop(name)  # Jobs take turns.
                for attempt in dealt:
                    job.queue.remove(attempt)
                    self._lease(device, attempt)
                batch += dealt
                return True
        return False

    def _with_its_bundle(self, first: str, device: Device) -> list[str]:
        """A queued attempt, and as many queued ones of its bundle as the device can ever hold."""

        def is_free(name: str) -> bool:
            attempt = self._attempts.get(name)
            return attempt is not None and not attempt.holders and not attempt.strikes

        if not device.takes_bundles or not is_free(first):
            return [first]
        others = (name for name in self._attempts[first].bundle if name != first and is_free(name))
        return [first, *others][: device.window]

    def _take_over(self, idle: Device) -> list[Command]:
        """Copies a straggler's attempts; failing that, moves the back half of the longest queue."""

        def movable(device: Device) -> list[str]:
            attempts = ((name, self._attempts[name]) for name in device.leases)
            return [
                name
                for name, attempt in attempts
                if len(attempt.holders) == 1
                and not attempt.strikes
                and self._jobs[attempt.job].needs <= idle.tags
            ]

        self._burdened = {name: each for name, each in self._burdened.items() if self._spare(each)}
        for device in sorted(self._burdened.values(), key=lambda device: -len(device.leases)):
            straggling, count = self._straggles(device), min(idle.window, self._spare(device))
            if count and (taken := tuple(movable(device)[-count:])):
                for name in taken:
                    self._lease(idle, name)
                    if not straggling:
                        self._release(device, name)
                return [
                    *([] if straggling else [Withdraw(device.name, taken)]),
                    Send(idle.name, taken),
                ]
        return []

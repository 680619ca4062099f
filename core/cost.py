"""What work costs. Energy always says where it came from, and is never a silent zero."""

import math
from collections.abc import Iterable
from enum import StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace

# An energy total is reported if at most this share of the CPU time has no energy figure.
_NEGLIGIBLE = 0.02


class EnergySource(StrEnum):
    """Where an energy figure came from: a meter, an estimate, or nowhere."""

    ABSENT = auto()
    MEASURED = auto()
    ESTIMATED = auto()


class Component(StrEnum):
    """The hardware that used some energy."""

    GPU = auto()
    CPU_PACKAGE = auto()
    DRAM = auto()


class Phase(StrEnum):
    """The kind of work that used some energy."""

    BUILD = auto()
    RUN = auto()
    SEARCH = auto()


class Objective(StrEnum):
    """What tuning minimises."""

    LATENCY = auto()
    ENERGY = auto()
    EDP = auto()
    """Energy times latency."""


class Energy(Struct, frozen=True):
    """The joules that one component used in one phase, and where that figure came from.

    `method` names the meter or the rule, such as "rapl".
    """

    component: Component
    phase: Phase
    source: EnergySource
    method: str
    joules: float


def merged(entries: Iterable[Energy]) -> tuple[Energy, ...]:
    """One entry for each component, phase, source and method."""
    joules: dict[Energy, float] = {}
    for entry in entries:
        kind = replace(entry, joules=0.0)
        joules[kind] = joules.get(kind, 0.0) + entry.joules
    return tuple(replace(kind, joules=total) for kind, total in joules.items())


class Cost(Struct, frozen=True):
    """The time, energy and money that some work took on agents.

    `unmetered_s` is the part of `cpu_s` that `energy` has no figure for. `wall_s` adds the steps
    up; `device_s` counts a step that shares the device by its share. `build_s` is the part of that
    which went into importing and compiling.
    """

    cpu_s: float = 0.0
    wall_s: float = 0.0
    device_s: float = 0.0
    unmetered_s: float = 0.0
    energy: tuple[Energy, ...] = ()
    money: float | None = None
    build_s: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        priced = [money for money in (self.money, other.money) if money is not None]
        return Cost(
            cpu_s=self.cpu_s + other.cpu_s,
            wall_s=self.wall_s + other.wall_s,
            device_s=self.device_s + other.device_s,
            unmetered_s=self.unmetered_s + other.unmetered_s,
            energy=merged((*self.energy, *other.energy)),
            money=sum(priced) if priced else None,
            build_s=self.build_s + other.build_s,
        )

    @property
    def joules(self) -> float:
        return sum(entry.joules for entry in self.energy)

    @property
    def source(self) -> EnergySource:
        if not self.energy or self.unmetered_s > _NEGLIGIBLE * self.cpu_s:
            return EnergySource.ABSENT
        measured = all(entry.source is EnergySource.MEASURED for entry in self.energy)
        return EnergySource.MEASURED if measured else EnergySource.ESTIMATED


class Payer(Struct, frozen=True):
    """Who pays for a request to an agent: a `job`, or else the `owner` who ran a `command`.

    The agent only hands it back, to the scheduler that calls itself `site`.
    """

    site: str
    job: str = ""
    owner: str = ""
    team: str = ""
    command: str = ""


class Charge(Struct, frozen=True):
    """The cost of work that was called back or failed, so that no answer carried it."""

    payer: Payer
    cost: Cost


class Usage(Struct):
    """A job's cost: `agents` and the scheduler's `search_s`, and the totals that follow."""

    wall_s: float = 0.0
    cpu_s: float = 0.0
    energy_j: float | None = None
    energy_source: EnergySource = EnergySource.ABSENT
    energy: tuple[Energy, ...] = ()
    agents: Cost = Cost()
    search_s: float = 0.0

    def payback(self, saved_ms: float, threads: int) -> int | None:
        """How many inferences repay this cost, if each saves `saved_ms`.

        An inference has its device to itself, so the cost and the saving are both in device
        seconds.
        """
        cost_s = self.agents.device_s + self.search_s / threads
        return math.ceil(1e3 * cost_s / saved_ms) if saved_ms > 0 else None

    def add(self, cost: Cost | None = None, *, search_s: float = 0.0) -> None:
        agents = self.agents = self.agents + (cost or Cost())
        self.search_s += search_s
        self.cpu_s = agents.cpu_s + self.search_s
        self.energy, self.energy_source, self.energy_j = agents.energy, agents.source, None
        if agents.source is not EnergySource.ABSENT:
            # The scheduler has no meter, and an estimate must not hide in a measured total.
            search_j = self.search_s * agents.joules / max(agents.cpu_s, 1e-9)
            where = (Component.CPU_PACKAGE, Phase.SEARCH, EnergySource.ESTIMATED)
            self.energy += (Energy(*where, "the job's mean rate", search_j),)
            self.energy_j = agents.joules
            if agents.source is EnergySource.ESTIMATED:
                self.energy_j += search_j

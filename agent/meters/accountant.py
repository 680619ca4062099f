"""Samples the meters in the background, and turns the workers' steps into costs."""

import asyncio
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

import psutil

from trimfleet.agent.config import AgentConfig
from trimfleet.agent.meters.ledger import Ledger
from trimfleet.agent.meters.rapl import find_rapl
from trimfleet.agent.workers.protocol import Reply
from trimfleet.agent.workers.steps import RunWindow
from trimfleet.core.cost import Component, Cost, Energy, EnergySource, Phase

SAMPLE_EVERY_S = 0.1
# Many samples for a meter; for an estimate, just enough to read the CPU clock well.
_METER_WINDOW_S, _ESTIMATE_WINDOW_S = 1.0, 0.2
_JOULES_PER_KWH = 3.6e6


def _busy_s() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system + times.irq + times.softirq)


class BaseAccountant(ABC):
    """Turns a device's steps and runs into costs, from its meters or from an estimate."""

    def __init__(self, config: AgentConfig) -> None:
        self._config = config

    @property
    @abstractmethod
    def source(self) -> EnergySource: ...

    @property
    @abstractmethod
    def note(self) -> str:
        """The meters that are used, or why there are none."""

    @abstractmethod
    async def caught_up(self) -> None:
        """Returns once the ledgers cover everything up to now."""

    @abstractmethod
    def cost_of(self, reply: Reply, phase: Phase, device_share: float) -> Cost: ...

    @abstractmethod
    def joules_per_run(self, windows: Sequence[RunWindow], cores: int) -> float | None:
        """From `source`. None where a window holds no whole sample."""

    @property
    def price_per_hour(self) -> float | None:
        """Of the whole device."""
        return self._config.price_per_hour

    @property
    def window_s(self) -> float:
        """How long to run something for its energy per call; 0 if there would be no figure."""
        windows = {
            EnergySource.MEASURED: _METER_WINDOW_S,
            EnergySource.ESTIMATED: _ESTIMATE_WINDOW_S,
        }
        return windows.get(self.source, 0.0)

    @property
    def has_price(self) -> bool:
        by_energy = (
            self._config.price_per_kwh is not None and self.source is not EnergySource.ABSENT
        )
        return by_energy or self.price_per_hour is not None

    def _priced(
        self, reply: Reply, device_share: float, energy: Sequence[Energy], unmetered_s: float
    ) -> Cost:
        device_s, per_kwh, charges = reply.wall_s * device_share, self._config.price_per_kwh, []
        if self.price_per_hour is not None:
            charges.append(self.price_per_hour * device_s / 3600)
        if per_kwh is not None and energy:
            charges.append(per_kwh * sum(each.joules for each in energy) / _JOULES_PER_KWH)
        money = sum(charges) if charges else None
        return Cost(reply.cpu_s, reply.wall_s, device_s, unmetered_s, tuple(energy), money)


class Accountant(BaseAccountant):
    """The accountant for the host's CPUs and memory."""

    def __init__(self, config: AgentConfig) -> None:
        super().__init__(config)
        self.rapl, self._sampled = find_rapl(config.powercap), asyncio.Event()
        self.ledgers = {meter.component: Ledger() for meter in self.rapl.meters}

    async def keep_sampling(self) -> None:
        then, busy_before = time.monotonic(), _busy_s()
        while self.ledgers:
            await asyncio.sleep(SAMPLE_EVERY_S)
            now, busy = time.monotonic(), _busy_s()
            for component, ledger in self.ledgers.items():
                steps = [meter.read() for meter in self.rapl.meters if meter.component is component]
                joules = None if None in steps else sum(step or 0.0 for step in steps)
                ledger.add(then, now, max(0.0, busy - busy_before), joules)
            then, busy_before = now, busy
            self._sampled.set()
            self._sampled = asyncio.Event()

    async def caught_up(self) -> None:
        if self.ledgers:
            await self._sampled.wait()

    def _moving(self) -> dict[Component, Ledger]:
        """The ledgers whose counters move, provided that the package's does."""
        moving = {
            component: ledger for component, ledger in self.ledgers.items() if ledger.metered_j
        }
        return moving if Component.CPU_PACKAGE in moving else {}

    @property
    def source(self) -> EnergySource:
        if self._moving():
            return EnergySource.MEASURED
        return EnergySource.ESTIMATED if self._config.watts_per_core else EnergySource.ABSENT

    @property
    def note(self) -> str:
        if self._moving():
            used = (meter.name for meter in self.rapl.meters if meter.component in self._moving())
            return f"RAPL {', '.join(used)}"
        return self.rapl.problem or "RAPL's counters do not move"

    def energy_of(self, reply: Reply, phase: Phase) -> tuple[list[Energy], float]:
        """With the CPU seconds that have no figure."""
        config, energy, unmetered_s = self._config, [], reply.cpu_s
        for component, ledger in self._moving().items():
            claim = ledger.claim(reply.ended_at - reply.wall_s, reply.ended_at, reply.cpu_s)
            energy.append(Energy(component, phase, EnergySource.MEASURED, "rapl", claim.joules))
            if component is Component.CPU_PACKAGE:
                unmetered_s = claim.unmetered_s
        if not energy and config.watts_per_core:
            joules, unmetered_s = reply.cpu_s * config.watts_per_core, 0.0
            energy = [
                Energy(
                    Component.CPU_PACKAGE, phase, EnergySource.ESTIMATED, "watts_per_core", joules
                )
            ]
        return energy, unmetered_s

    def cost_of(self, reply: Reply, phase: Phase, device_share: float) -> Cost:
        return self._priced(reply, device_share, *self.energy_of(reply, phase))

    def joules_per_run(self, windows: Sequence[RunWindow], cores: int) -> float | None:
        joules, host_share = 0.0, cores / (os.cpu_count() or cores)
        for window in windows:
            seconds = window.ended - window.began
            watts = [
                ledger.watts(window.began, window.ended, window.cpu_s / seconds, host_share)
                for ledger in self._moving().values()
            ]
            if None in watts:
                return None
            measured = seconds * sum(each or 0.0 for each in watts)
            joules += measured if watts else window.cpu_s * (self._config.watts_per_core or 0.0)
        return joules / sum(window.runs for window in windows) if joules else None

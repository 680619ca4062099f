"""Adds one GPU's joules to what its host's accountant finds."""

import asyncio
import time
from collections.abc import Sequence

from trimfleet.agent.config import AgentConfig
from trimfleet.agent.gpus import Card
from trimfleet.agent.meters.accountant import SAMPLE_EVERY_S, Accountant, BaseAccountant
from trimfleet.agent.meters.ledger import Ledger
from trimfleet.agent.meters.nvml import meter_of
from trimfleet.agent.workers.protocol import Reply
from trimfleet.agent.workers.steps import RunWindow
from trimfleet.core.cost import Component, Cost, Energy, EnergySource, Phase


class GpuAccountant(BaseAccountant):
    """The accountant for one GPU.

    A GPU's time is sliced among the processes that hold it, so each gets an equal share.

    The energy of an inference is the board's alone.
    """

    def __init__(self, config: AgentConfig, host: Accountant, card: Card) -> None:
        super().__init__(config)
        self._host, self._card, self.ledger = host, card, Ledger()
        self._meter, self._problem = meter_of(card)
        # Some containers list no process even while ours runs. The GPU then counts as ours.
        self._has_listed = self._has_run = False

    async def keep_sampling(self) -> None:
        then, before = time.monotonic(), 0
        while self._meter:
            await asyncio.sleep(SAMPLE_EVERY_S)
            now, processes = time.monotonic(), self._card.processes()
            self._has_listed = self._has_listed or bool(processes)
            blind = self._has_run and not self._has_listed
            holders = 1 if processes is None or blind else len(processes)
            self.ledger.add(then, now, max(before, holders) * (now - then), self._meter.read())
            then, before = now, holders
            self._note_sample()

    async def caught_up(self) -> None:
        await asyncio.gather(
            self._host.caught_up(), *([self._sampled.wait()] if self._meter else [])
        )

    @property
    def source(self) -> EnergySource:
        if self.ledger.metered_j:
            return EnergySource.MEASURED
        return EnergySource.ESTIMATED if self._config.watts_per_gpu else EnergySource.ABSENT

    @property
    def note(self) -> str:
        if self._meter and self.ledger.metered_j:
            return self._meter.method
        if self._config.watts_per_gpu:
            return "from watts_per_gpu"
        return self._problem or "the GPU's counter does not move"

    @property
    def price_per_hour(self) -> float | None:
        own = self._config.price_per_gpu_hour
        return super().price_per_hour if own is None else own

    def cost_of(self, reply: Reply, phase: Phase, device_share: float) -> Cost:
        if phase is Phase.BUILD:
            return self._host.cost_of(reply, phase, device_share)
        (energy, unmetered_s), where = self._host.energy_of(reply, phase), (Component.GPU, phase)
        if self._meter and self.source is EnergySource.MEASURED:
            held_s, self._has_run = reply.wall_s + reply.rested_s, True
            claim = self.ledger.claim(reply.ended_at - held_s, reply.ended_at, held_s)
            energy.append(Energy(*where, self.source, self._meter.method, claim.joules))
            missed = claim.unmetered_s / held_s if claim.joules or self._has_listed else 1
            unmetered_s = max(unmetered_s, reply.cpu_s * missed)
        elif watts := self._config.watts_per_gpu:
            energy.append(Energy(*where, self.source, "watts_per_gpu", watts * reply.wall_s))
        else:
            unmetered_s = reply.cpu_s  # A total without the GPU's part would be no total.
        return self._priced(reply, device_share, energy, unmetered_s)

    def joules_per_run(self, windows: Sequence[RunWindow], cores: int) -> float | None:
        joules = 0.0
        for window in windows:
            watts = self._config.watts_per_gpu
            if self.source is EnergySource.MEASURED:
                watts = self.ledger.watts(window.began, window.ended, 1, 1)
            if not watts:
                return None
            joules += watts * (window.ended - window.began)
        return joules / sum(window.runs for window in windows)

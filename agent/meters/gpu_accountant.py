"""Adds one GPU's joules to what its host's accountant finds."""

import asyncio
import time
from collections.abc import Sequence

from trimfleet.agent.config import AgentConfig
from trimfleet.agent.meters.accountant import Accountant, BaseAccountant
from trimfleet.agent.meters.counter_steps import CounterSteps
from trimfleet.agent.meters.gpu_watch import Look, WatchedGpu
from trimfleet.agent.meters.ledger import Ledger
from trimfleet.agent.workers.protocol import Reply
from trimfleet.agent.workers.steps import GPU_ENERGY_WINDOW_S, RunWindow
from trimfleet.core.cost import Component, Cost, Energy, EnergySource, Phase


class GpuAccountant(BaseAccountant):
    """The accountant for one GPU.

    A GPU's time is sliced among the processes that hold it, so each gets an equal share.

    The energy of an inference is the board's alone.
    """

    def __init__(self, config: AgentConfig, host: Accountant, gpu: WatchedGpu) -> None:
        super().__init__(config)
        self._host, self._gpu, self.ledger, self._steps = host, gpu, Ledger(), CounterSteps()
        self._meter, self._problem = gpu.meter, gpu.no_meter
        # Some containers list no process even while ours runs. The GPU then counts as ours.
        self._has_listed = self._has_run = False
        self._booked_until, self._holders = gpu.latest.at, 0
        if self._meter:
            gpu.listeners.append(self._book)

    def _book(self, look: Look) -> None:
        for reading in look.readings:
            self._steps.add(reading)
        known = [each.joules for each in look.readings if each.joules is not None]
        joules = sum(known) if len(known) == len(look.readings) else None
        self._has_listed = self._has_listed or bool(look.processes)
        blind = self._has_run and not self._has_listed
        holders = 1 if look.processes is None or blind else look.processes
        held_s = max(self._holders, holders) * (look.at - self._booked_until)
        self.ledger.add(self._booked_until, look.at, held_s, joules)
        self._booked_until, self._holders = look.at, holders

    async def caught_up(self) -> None:
        own = [self._gpu.looked_after(time.monotonic())] if self._meter else []
        await asyncio.gather(self._host.caught_up(), *own)

    @property
    def window_s(self) -> float:
        """Long enough to be cut in two, as it is when models take turns."""
        measured = self.source is EnergySource.MEASURED
        return 2 * GPU_ENERGY_WINDOW_S if measured else super().window_s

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
        return self._problem or "the GPU's energy counter does not move"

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
            missed = (
                claim.unmetered_s / max(held_s, 1e-9) if claim.joules or self._has_listed else 1
            )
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
                watts = self._steps.watts(window.began, window.ended)
            if not watts:
                return None
            joules += watts * (window.ended - window.began)
        return joules / sum(window.runs for window in windows)

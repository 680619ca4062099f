"""This host's hardware, and an executor for each of its devices."""

import asyncio
import functools
from collections.abc import Callable, Sequence

from trimfleet.agent.cache import Cache
from trimfleet.agent.config import AgentConfig
from trimfleet.agent.devices import build_cores, configured_devices, gpu_device
from trimfleet.agent.executors.executor import Executor
from trimfleet.agent.executors.gpu_executor import GpuExecutor
from trimfleet.agent.gpus import configured_cards
from trimfleet.agent.meters.accountant import Accountant
from trimfleet.agent.meters.gpu_watch import WatchedGpu, keep_watching
from trimfleet.agent.workers.client import Workers


class Hardware:
    """The devices that the config asks for, once this host is known to have them."""

    def __init__(self, config: AgentConfig) -> None:
        self.config = config
        self.cpus, self.gpus = configured_devices(config), configured_cards(config.gpus)
        self.cores = tuple(sorted(core for device in self.cpus for core in device.cores))


class Executors:
    """One executor for each device. They share the workers, the cache and the host's meters."""

    def __init__(
        self,
        hardware: Hardware,
        workers: Workers,
        cache: Cache,
        back_off: Callable[[Sequence[str], str], None],
    ) -> None:
        config = hardware.config
        self.hardware, self.accountant = hardware, Accountant(config)
        shared = (workers, cache, self.accountant)
        self.cpus = [Executor(config, device, *shared) for device in hardware.cpus]
        self.watched = [WatchedGpu(card) for card in hardware.gpus.cards]
        self.gpus = [
            GpuExecutor(
                config,
                gpu_device(watched.card, hardware.cores),
                *shared,
                watched,
                functools.partial(back_off, [watched.card.uuid]),
            )
            for watched in self.watched
        ]
        for executor in self.gpus:
            executor.build_cores = build_cores(hardware.cores, len(self.gpus))
        self.all = [*self.cpus, *self.gpus]

    async def keep_watch(self) -> None:
        await asyncio.gather(
            self.accountant.keep_sampling(),
            keep_watching(self.watched),
            *(executor.keep_rechecking() for executor in self.gpus),
        )

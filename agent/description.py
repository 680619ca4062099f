"""What an agent says of itself. What it can do and isolate is found by trying, in a real child."""

import asyncio
import importlib.metadata
import platform
import uuid
from pathlib import Path

import msgspec

from trimfleet.agent.executors.host import Executors
from trimfleet.agent.workers.client import Workers
from trimfleet.agent.workers.protocol import Ending
from trimfleet.agent.workers.steps import Probe, Probed
from trimfleet.core.cost import Cost, EnergySource
from trimfleet.core.errors import TrimfleetError
from trimfleet.core.fleet import PROTOCOL, Description, Versions
from trimfleet.core.trial import Limits


class Describer:
    """Answers `Describe`. A child probes the sketches and the isolation for it."""

    def __init__(self, executors: Executors, workers: Workers, state_file: Path) -> None:
        config = executors.hardware.config
        devices = tuple(executor.device for executor in executors.all)
        self._config, self._devices, self._workers = config, devices, workers
        key = str(config.tls.key) if config.tls else ""
        cpu, extensions = devices[0].cpu, devices[0].extensions
        self._probe = Probe(cpu, 1, key=key, state_file=str(state_file), extensions=extensions)
        self._executors, self._accountant = executors, executors.accountant
        self._instance = uuid.uuid4().hex
        self._probed: Probed | None = None
        self._probing, self._host_faults = asyncio.Lock(), 0
        self._cache = executors.all[0].cache
        self._start_up = Cost()

    async def _probe_once(self) -> Probed:
        """A success is kept until a step finds fault with the host. A failure is tried again."""
        async with self._probing:
            host_faults = sum(executor.host_faults for executor in self._executors.all)
            if host_faults != self._host_faults:
                self._probed, self._host_faults = None, host_faults
            if self._probed is None:
                reply = await self._workers.perform(self._probe, self._devices[0].cores, Limits())
                cost = await self._executors.all[0].settle([(reply, False)])
                # The meters began after the agent did. That gap must not void a job's energy.
                self._start_up += msgspec.structs.replace(cost, unmetered_s=0.0)
                if reply.ending is not Ending.DONE:
                    raise TrimfleetError(reply.message)
                self._probed = msgspec.json.decode(reply.value, type=Probed)
            return self._probed

    def take_start_up(self) -> Cost:
        """The cost of starting the agent and its fork server, which the probe's reply carries.

        It is given once, so the first job to import a model pays it, as it does the scheduler's.
        """
        cost, self._start_up = self._start_up, Cost()
        return cost

    async def describe(self) -> Description:
        try:
            self._cache.require_usable()
            probed, problem = await self._probe_once(), self._workers.disk_problem()
        except TrimfleetError as error:
            probed, problem = Probed({}, {}), str(error)
        # So that each counter has had its chance to move.
        await asyncio.gather(*(executor.accountant.caught_up() for executor in self._executors.all))
        gpus, nvidia = self._executors.gpus, self._executors.hardware.gpus.driver
        versions = Versions(
            protocol=PROTOCOL,
            trimfleet=importlib.metadata.version("trimfleet"),
            compiler=self._devices[0].compiler,
            driver=f"linux {platform.release()}{nvidia and f', nvidia {nvidia}'}",
            sketches=probed.sketches,
        )
        return Description(
            name=self._config.own_name(),
            instance=self._instance,
            devices=self._devices,
            labels=self._config.labels,
            versions=versions,
            isolation=probed.isolation,
            problem=problem,
            allows_clocks=self._config.allow_clocks,
            max_batch=self._config.max_batch,
            runs_engine=True,
            currency=self._config.currency_sign(),
            unpriced=not any(executor.accountant.has_price for executor in self._executors.all),
            revocable=self._config.revocable,
            energy_source=self._accountant.source,
            energy_note=self._accountant.note,
            metered_gpus=tuple(
                executor.device.id
                for executor in gpus
                if executor.accountant.source is EnergySource.MEASURED
            ),
        )

    def joules(self) -> dict[str, float]:
        gpus = (executor.accountant.ledger for executor in self._executors.gpus)
        ledgers = [*self._accountant.ledgers.values(), *gpus]
        parts = {
            "metered": "metered_j",
            "work": "claimed_j",
            "idle": "idle_j",
            "other_programs": "others_j",
        }
        totals = {
            part: sum(getattr(each, name) for each in ledgers) for part, name in parts.items()
        }
        return totals if totals["metered"] else {}

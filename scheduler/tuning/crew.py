"""A tuning job's devices: those of one class that agree on the sketches. It waits for them."""

import time
from collections import Counter
from collections.abc import Callable, Sequence

from trimfleet.core.device import Device, absent_gpu, gpu_class, hardware_of
from trimfleet.core.errors import BadInputError, TrimfleetError, UnsuitableHostError
from trimfleet.core.fleet import DeviceState
from trimfleet.core.job import Selector
from trimfleet.scheduler.dispatch.fleet import STARTING, Fleet, no_meter
from trimfleet.scheduler.dispatch.links import METER_TAG, Link, asked_tags, class_tag, target_tag
from trimfleet.scheduler.dispatch.machine import Mode
from trimfleet.scheduler.jobs.journal import Journal

_LOOK_EVERY_S = 1.0
# An agent that restarts should be back before a job gives up on its versions.
_UPGRADE_PATIENCE_S = 10
# How long a fleet that can get no other GPU waits for one that is faulty or in use.
_GPU_PATIENCE_S = 15


class UpgradedError(Exception):
    """The job's hardware is there, but only with other versions. It must begin again on those."""


class PausedWaitingError(Exception):
    """A pause came while no device could deliver."""


def _same_hardware(link: Link, device_class: str) -> str:
    """The link's own class that differs from this one in the compiler alone, else this one."""
    classes = map(link.device.device_class, range(1, link.device.threads + 1))
    return next((c for c in classes if hardware_of(c) == hardware_of(device_class)), device_class)


class Crew:
    def __init__(self, fleet: Fleet, journal: Journal) -> None:
        self._fleet, self._journal, self._job = fleet, journal, journal.job
        self._tags, self._class = self._asked(self._job.tuning.options.target), ""
        self._gpu_absent = False
        self._waited_s = 0.0
        self._home: Link | None = None
        self.threads = 0
        self.device: Device
        """One of the class, once that is settled."""
        self.needs: frozenset[str]
        """The tags that a device must have, once they are settled."""

    @property
    def devices(self) -> int:
        """Those that can work for it now."""
        settled = self._job.id in self._fleet.needs
        return len(self._usable(lambda link: self.needs <= link.tags)) if settled else 0

    def renew_patience(self) -> None:
        """After an agent has done something for it. `wait_for_agent` counts from then."""
        self._waited_s = 0.0

    def leave(self) -> None:
        self._fleet.needs.pop(self._job.id, None)

    def _asked(self, target: str) -> frozenset[str]:
        return asked_tags(self._job.selector.labels, self._job.tuning.objective, target)

    def _choose_target(self) -> None:
        """A job that only builds, for a GPU that no agent has, is done by a CPU."""
        spec, labels = self._job.tuning, asked_tags(self._job.selector.labels)
        agents = (x.description for x in self._fleet.links.values() if labels <= x.tags)
        present = any(spec.options.target in d.targets for each in agents for d in each.devices)
        self._gpu_absent = bool(spec.options.arch) and spec.budget.trials == 0 and not present
        self._tags = (
            labels | {target_tag("cpu")} if self._gpu_absent else self._asked(spec.options.target)
        )

    def _threads_on(self, link: Link, device_class: str) -> int:
        """How many threads the job would have there, as that class; 0 if it does not fit."""
        asked, device = self._job.tuning.threads, link.device
        if not self._tags <= link.tags or asked > device.threads:
            return 0
        if not device_class:
            return asked or device.threads
        counts = [asked] if asked else range(1, device.threads + 1)
        return next((n for n in counts if device.device_class(n) == device_class), 0)

    def _usable(self, fits: Callable[[Link], object]) -> list[Link]:
        return [] if self._fleet.stopping else list(filter(fits, self._fleet.usable()))

    def _why_waiting(self) -> str:
        job = self._job
        wanted = Selector(job.device_class or job.selector.device_class, job.selector.labels)
        threads = f"{job.tuning.threads} threads" if job.tuning.threads else ""
        meter, target = "an energy meter" * (METER_TAG in self._tags), job.tuning.options.target
        gpu = f"a GPU for {target}" * (target_tag("cpu") not in self._tags)
        kind = " and ".join(filter(None, (gpu, str(wanted), threads, meter)))
        return f"waiting for an agent{kind and f' with {kind}'} ({self._fleet.summary()})"

    def _misfit(self, link: Link, waited_s: float) -> TrimfleetError | None:
        asked, selector = self._job.tuning.threads, self._job.selector
        if asked > link.device.threads:
            return BadInputError(
                f"--threads is {asked}, but the device has only {link.device.threads}"
            )
        if METER_TAG in self._tags - link.tags:
            return no_meter(link.why_unmetered)
        if not self._threads_on(link, selector.device_class):
            return BadInputError(f"this host is {link.device_class}, and does not have {selector}")
        if link.device.gpu and link.backed_off and waited_s > _GPU_PATIENCE_S:
            return UnsuitableHostError(f"{link.device.id}: {link.backed_off}")
        return None

    def _give_up_if_closed(self, waited_s: float) -> None:
        target = "cpu" if self._gpu_absent else self._job.tuning.options.target
        for agent in self._fleet.agents.values() if self._fleet.closed else ():
            if not agent.links and agent.state is DeviceState.UNFIT:
                raise UnsuitableHostError(agent.reason)
            if not agent.description or len(agent.links) < len(agent.description.devices):
                continue
            misfits = [self._misfit(x, waited_s) for x in agent.links if target in x.device.targets]
            if not misfits:
                raise BadInputError(
                    f"this host has no GPU for --target {target}; `trimfleet doctor` says why. To "
                    "build for an absent one, give --target cuda:sm_90 or the like, and --trials 0."
                )
            if misfits[0] and all(misfits):
                raise misfits[0]

    async def _wait(
        self, found: Callable[[float], list[Link]], enough: Callable[[], bool] = bool
    ) -> list[Link]:
        """Waiting is told to the owner, spends none of the job's time, and has a deadline."""
        began, activity = time.monotonic(), self._job.activity
        limit_s = self._fleet.config.wait_for_agent
        while not (links := found(time.monotonic() - began)) and not enough():
            self._give_up_if_closed(time.monotonic() - began)
            if self._job.pausing:
                raise PausedWaitingError
            if self._waited_s > limit_s:
                raise TrimfleetError(f"gave up after {limit_s:g} s of {self._why_waiting()}")
            await self._journal.doing(STARTING if self._fleet.starting else self._why_waiting())
            before = time.monotonic()
            # An embedded agent's start-up is part of the job.
            with self._journal.clock_stopped(stopped=not self._fleet.closed):
                await self._fleet.change(_LOOK_EVERY_S)
            self._waited_s += time.monotonic() - before
        await self._journal.doing(activity)
        return links

    async def settle(self) -> None:
        """Chooses the class and the sketches. A job keeps its class unless it was upgraded."""
        job, fleet = self._job, self._fleet

        def wanted(link: Link, waited_s: float) -> str:
            own = (
                ""
                if self._gpu_absent or job.device_class.startswith("absent")
                else job.device_class
            )
            if own and waited_s > _UPGRADE_PATIENCE_S:
                return _same_hardware(link, own)
            return own or job.selector.device_class

        chosen: dict[Link, int] = {}

        def found(waited_s: float) -> list[Link]:
            self._choose_target()
            chosen.update(
                {x: self._threads_on(x, wanted(x, waited_s)) for x in fleet.links.values()}
            )
            return self._usable(chosen.get)

        links = await self._wait(found)
        # Where there is a choice: the most threads, then the most devices that agree.
        kinds = {x: (x.device.device_class(chosen[x]), x.sketches_tag) for x in links}
        counts = Counter(kinds.values())
        link = max(links, key=lambda x: (chosen[x], counts[kinds[x]]))
        self.threads, self.device, self._home = chosen[link], link.device, None
        job.device_class = self._class = link.device.device_class(self.threads)
        fleet.needs[job.id] = self.needs = self._tags | {class_tag(self._class), link.sketches_tag}
        if self._gpu_absent:
            job.device_class = gpu_class(absent_gpu(job.tuning.options.arch), link.device.compiler)
            self.threads = 1

    async def links(self, enough: Callable[[], bool] = bool) -> list[Link]:
        """Waits until there are some, or until `enough` says that none is needed."""
        needs = self.needs

        def upgraded(link: Link) -> int:
            return self._threads_on(link, _same_hardware(link, self._class))

        def found(waited_s: float) -> list[Link]:
            links = self._usable(lambda link: needs <= link.tags)
            gone = not any(needs <= link.tags for link in self._fleet.links.values())
            if gone and waited_s > _UPGRADE_PATIENCE_S and self._usable(upgraded):
                raise UpgradedError
            return links

        return await self._wait(found, enough)

    async def choose(self, avoided: Sequence[Link]) -> Link:
        """The device that has the model lowered already, unless another is clearly better."""

        def burden(link: Link) -> tuple[bool, bool, bool, int]:
            reserve = link.mode is not Mode.ACTIVE
            return link in avoided, reserve, link is not self._home, self._fleet.load_of(link)

        links = await self.links()
        self._home = min(
            (x for x in links if x.name in self._fleet.links), key=burden, default=links[0]
        )
        return self._home

    def keeps(self, link: Link) -> bool:
        """Not one that is lost, backs off, or is set aside for a better one."""
        links = self._fleet.links
        outdone = link.mode is Mode.RESERVE and any(
            other.mode is Mode.ACTIVE and self.needs <= other.tags for other in links.values()
        )
        return links.get(link.name) is link and not link.backed_off and not outdone

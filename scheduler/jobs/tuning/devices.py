"""A tuning job's devices: those of one class that agree on the sketches."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import TypeVar

from trimfleet.core.cost import Payer
from trimfleet.core.device import Device, absent_gpu, gpu_class, hardware_of
from trimfleet.core.errors import (
    HOST_FAULTS,
    BadInputError,
    TrimfleetError,
    UnavailableError,
    UnsuitableHostError,
)
from trimfleet.core.fleet import DeviceState
from trimfleet.core.job import Selector
from trimfleet.core.precision_rules import why_gpu_lacks
from trimfleet.core.space import Task
from trimfleet.core.subject import Subject, subject_of
from trimfleet.core.text.units import counted
from trimfleet.core.trial import Attempt, Trial
from trimfleet.scheduler.data.tags import METER_TAG, asked_tags, class_tag, target_tag
from trimfleet.scheduler.data.timeline import ClassChosen
from trimfleet.scheduler.dispatch.calling import LOOK_EVERY_S, DeviceQuery, Errors
from trimfleet.scheduler.dispatch.fleet import Fleet, no_meter
from trimfleet.scheduler.dispatch.links import Link
from trimfleet.scheduler.dispatch.machine import Mode
from trimfleet.scheduler.jobs.journal import Journal
from trimfleet.scheduler.jobs.waiting import JobCaller

T = TypeVar("T")
# An agent that restarts should be back before a job gives up on its versions.
_UPGRADE_PATIENCE_S = 10
# How long a fleet that can get no other GPU waits for one that is faulty or in use.
_GPU_PATIENCE_S = 15


class UpgradedError(Exception):
    """The job's hardware is there, but only with other versions. It must begin again on those."""


def _same_hardware(link: Link, device_class: str) -> str:
    """The link's own class that differs from this one in the compiler alone, else this one."""
    classes = map(link.device.device_class, range(1, link.device.threads + 1))
    return next((c for c in classes if hardware_of(c) == hardware_of(device_class)), device_class)


class JobDevices:
    """Chooses a job's device class, waits for its devices, and has them work for the job."""

    def __init__(self, fleet: Fleet, journal: Journal) -> None:
        self._fleet, self._journal, self._job = fleet, journal, journal.job
        self._caller = JobCaller(fleet, journal)
        self._tags, self._class = self._asked(self._job.tuning.options.target), ""
        self._gpu_absent, self._threads = False, 0
        self._home: Link | None = None
        self._needs: frozenset[str] = frozenset()
        self._device: Device

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def count(self) -> int:
        """How many can work for the job now."""
        return len(self._fleet.usable(self._needs)) if self._may_work else 0

    @property
    def any_ready(self) -> bool:
        """Quicker than `count` in a large fleet, where every waiting job asks each second."""
        links = self._fleet.links.values()
        return self._may_work and any(link.usable and self._fits(link) for link in links)

    @property
    def _may_work(self) -> bool:
        return self._job.id in self._fleet.needs and not self._fleet.stopping

    def subject_of(self, task: Task) -> Subject:
        return subject_of(task, self._device, self._threads)

    def leave(self) -> None:
        self._fleet.release(self._job.id)

    def _fits(self, link: Link) -> bool:
        return self._needs <= link.tags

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
        if why_gpu_lacks(device.gpu, self._job.tuning.options):
            return 0
        if not device_class:
            return asked or device.threads
        counts = [asked] if asked else range(1, device.threads + 1)
        return next((n for n in counts if device.device_class(n) == device_class), 0)

    def _usable(self, fits: Callable[[Link], object]) -> list[Link]:
        return [] if self._fleet.stopping else list(filter(fits, self._fleet.usable()))

    def _in_words(self) -> str:
        job, wishes = self._job, []
        if target_tag("cpu") not in self._tags:
            options = job.tuning.options
            typed = f" in {options.on_tensor_cores}" if options.on_tensor_cores.narrows else ""
            wishes.append(f"a GPU for {options.target}{typed}")
        device_class = job.device_class or job.selector.device_class
        if selector := str(Selector(device_class, job.selector.labels)):
            wishes.append(selector)
        if job.tuning.threads:
            wishes.append(counted(job.tuning.threads, "thread"))
        if METER_TAG in self._tags:
            wishes.append("an energy meter")
        return f" with {' and '.join(wishes)}" if wishes else ""

    def _misfit(self, link: Link, waited_s: float) -> TrimfleetError | None:
        asked, selector = self._job.tuning.threads, self._job.selector
        if asked > link.device.threads:
            return BadInputError(
                f"--threads is {asked}, but the device has only {link.device.threads}"
            )
        if problem := why_gpu_lacks(link.device.gpu, self._job.tuning.options):
            return BadInputError(problem)
        if METER_TAG in self._tags - link.tags:
            return no_meter(link.why_unmetered)
        if not self._threads_on(link, selector.device_class):
            return BadInputError(
                f"this host's device class is {link.device_class}, which does not match {selector}"
            )
        if link.device.gpu and link.backed_off and waited_s > _GPU_PATIENCE_S:
            return UnsuitableHostError(f"{link.device.id}: {link.backed_off}")
        return None

    def _give_up_if_closed(self, waited_s: float) -> None:
        if not self._fleet.closed:
            return
        target = "cpu" if self._gpu_absent else self._job.tuning.options.target
        for agent in self._fleet.agents.values():
            if not agent.links and agent.state is DeviceState.UNFIT:
                raise UnsuitableHostError(agent.reason)
            if agent.connecting:
                continue
            misfits = [self._misfit(x, waited_s) for x in agent.links if target in x.device.targets]
            if not misfits:
                raise BadInputError(
                    f"this host has no GPU for --target {target}; `trimfleet doctor` says why. To "
                    "build for an absent one, give --target cuda:sm_90 or the like, and --trials 0."
                )
            if misfits[0] and all(misfits):
                raise misfits[0]

    def _query(self, find: Callable[[float], list[Link]]) -> DeviceQuery:
        return DeviceQuery(find, self._give_up_if_closed, self._in_words)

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

        links = await self._caller.wait(self._query(found))
        # Where there is a choice: the most threads, then the most devices that agree.
        kinds = {x: (x.device.device_class(chosen[x]), x.sketches_tag) for x in links}
        counts = Counter(kinds.values())
        link = max(links, key=lambda x: (chosen[x], counts[kinds[x]]))
        self._threads, self._device, self._home = chosen[link], link.device, None
        job.device_class = self._class = link.device.device_class(self.threads)
        self._needs = self._tags | {class_tag(self._class), link.sketches_tag}
        fleet.assign(job.id, self._needs)
        if self._gpu_absent:
            job.device_class = gpu_class(absent_gpu(job.tuning.options.arch), link.device.compiler)
            self._threads = 1
        self._journal.emit(ClassChosen())

    async def _links(self, enough: Callable[[], bool] = lambda: False) -> list[Link]:
        """Waits until there are some, or until `enough` says that none is needed."""

        def upgraded(link: Link) -> int:
            return self._threads_on(link, _same_hardware(link, self._class))

        def found(waited_s: float) -> list[Link]:
            links = self._usable(self._fits)
            gone = not any(map(self._fits, self._fleet.links.values()))
            if gone and waited_s > _UPGRADE_PATIENCE_S and self._usable(upgraded):
                raise UpgradedError
            return links

        return await self._caller.wait(self._query(found), enough)

    async def _choose(self, avoided: Sequence[Link]) -> Link:
        """The device that has the model lowered already, unless another is clearly better."""

        def burden(link: Link) -> tuple[bool, bool, bool, int]:
            reserve = link.mode is not Mode.ACTIVE
            return link in avoided, reserve, link is not self._home, self._fleet.load_of(link)

        links = await self._links()
        self._home = min(
            (x for x in links if x.name in self._fleet.links), key=burden, default=links[0]
        )
        return self._home

    @property
    def payer(self) -> Payer:
        return self._fleet.bills.of_job(self._job.id)

    def _require_no_better(self, link: Link, faulty: Sequence[Link]) -> None:
        """A device that is set aside gives work up to one that is not, unless it failed there."""
        others = (x for x in self._fleet.links.values() if self._fits(x) and x not in faulty)
        if link.mode is Mode.RESERVE and any(other.mode is Mode.ACTIVE for other in others):
            raise UnavailableError(f"{link.agent.name} was set aside")

    async def call(
        self, work: Callable[[Link], Awaitable[T]], *, faults: Errors, transient: Errors
    ) -> T:
        """Does `work` on one of the devices, as `Caller.call` does."""
        faulty: list[Link] = []

        async def choose(avoided: Sequence[Link]) -> Link:
            faulty[:] = avoided
            return await self._choose(avoided)

        async def watched(link: Link) -> T:
            try:
                async with self._caller.turn(link):
                    return await self._caller.unless_lost(
                        link, work(link), lambda: self._require_no_better(link, faulty)
                    )
            except HOST_FAULTS as error:
                where = "" if self._fleet.closed else f"on {link.agent.name}: "
                raise type(error)(f"{where}{error}") from None

        result = await self._caller.call(choose, watched, faults=faults, transient=transient)
        self._caller.renew_patience()
        return result

    async def measure(self, attempts: Sequence[Attempt]) -> AsyncGenerator[list[tuple[str, Trial]]]:
        """Yields trials by attempt id as they come. Closing it withdraws the rest."""
        job, dispatcher = self._job.id, self._fleet.dispatcher
        with dispatcher.measuring(
            job, self._job.team_or_own, self._needs, attempts, self._journal.emit
        ) as arrivals:
            left = len(attempts)
            while left:
                try:
                    async with asyncio.timeout(LOOK_EVERY_S):
                        trials = [await arrivals.get()]
                except TimeoutError:
                    # A draining device may still bring results, which must not wait for the next.
                    if not self.any_ready:
                        await self._links(enough=lambda: not arrivals.empty())
                    continue
                trials += [arrivals.get_nowait() for _ in range(arrivals.qsize())]
                left -= len(trials)
                self._caller.renew_patience()
                yield trials

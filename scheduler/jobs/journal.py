"""A running job's record: keeps it current in the store, and tells observers what happens."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import structlog
import tenacity

from trimfleet.core.cost import Cost
from trimfleet.core.errors import TrimfleetError
from trimfleet.core.forecast import Bottleneck
from trimfleet.core.job import Event, Failure, Job, JobState
from trimfleet.core.system.cpu_time import UnchargedCpuTime
from trimfleet.scheduler.data.records import Record
from trimfleet.scheduler.data.timeline import (
    Milestone,
    Observer,
    PhaseBegan,
    PhaseEnded,
    SchedulerBusy,
    TimelineEvent,
)
from trimfleet.scheduler.store import Store
from trimfleet.scheduler.store.inventories import Inventories, Inventory

log = structlog.get_logger()


class Journal:
    """Saves one running job with its events and trials, and tells observers what happens."""

    def __init__(
        self, job: Job, store: Store, cpu_time: UnchargedCpuTime, inventories: Inventories
    ) -> None:
        self._inventories, self._inventory = inventories, Inventory.of(job)
        self._inventory_is_written = False
        self.job, self._store, self._cpu_time = job, store, cpu_time
        self.unsaved = False
        self._observers: list[Observer] = []
        self._events: list[Event] = []
        self._origin = time.monotonic() - job.usage.wall_s

    @property
    def elapsed_s(self) -> float:
        """The job's running time, that before a pause or a crash included."""
        return time.monotonic() - self._origin

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        elapsed_s = self.elapsed_s
        try:
            yield
        finally:
            self._origin = time.monotonic() - elapsed_s

    def set_clock_back(self, seconds: float) -> None:
        self._origin += seconds

    def subscribe(self, observer: Observer) -> None:
        self._observers.append(observer)

    def emit(self, event: TimelineEvent) -> None:
        for observer in self._observers:
            observer.see(self.job, event)

    async def reach(self, milestone: Milestone) -> None:
        for observer in self._observers:
            await observer.reach(self.job, milestone)

    @contextlib.contextmanager
    def timing(self, part: Bottleneck) -> Iterator[None]:
        """Times work of the scheduler's own, which the job's devices wait for."""
        began = time.monotonic()
        try:
            yield
        finally:
            self.emit(SchedulerBusy(part, time.monotonic() - began))

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.emit(PhaseBegan(name))
        try:
            yield
        finally:
            self.emit(PhaseEnded(name))

    def account(self) -> Job:
        """Brings the job's running time and the scheduler's CPU time up to date."""
        self.job.usage.wall_s = self.elapsed_s
        self.job.usage.add(search_s=self._cpu_time.settle())
        return self.job

    async def _save(self, records: Sequence[Record] = (), events: Sequence[Event] = ()) -> None:
        """Commits the job. Its blobs are listed in an inventory before the store names them.

        Nothing is awaited before the write begins, so that it goes through even after a cancel.
        """
        earlier, inventory = self._inventory, Inventory.of(self.job)
        if inventory != earlier or not self._inventory_is_written:
            with contextlib.suppress(OSError):  # The next save tries again.
                self._inventories.add(inventory)
                self._inventory, self._inventory_is_written = inventory, True
        try:
            await self._store.save(self.account(), records=records, events=events)
        finally:
            if self._inventory != earlier:
                with contextlib.suppress(OSError):
                    self._inventories.remove(earlier.name)

    async def doing(self, activity: str) -> None:
        if activity != self.job.activity:
            self.job.activity = activity
            with self.timing(Bottleneck.STORE):
                await self._save()

    @property
    def totals(self) -> dict[str, float]:
        """What the job has cost so far, as figures for an event."""
        usage = self.account().usage
        known = {"wall_s": usage.wall_s, "cpu_s": usage.cpu_s, "trials": self.job.progress.trials}
        metered = {"energy_j": usage.energy_j, "money": usage.agents.money}
        return known | {name: value for name, value in metered.items() if value is not None}

    def add(self, kind: str, message: str, figures: Mapping[str, float] | None = None) -> None:
        """Queues an event, which is committed with the next `note`."""
        self._events.append(Event(0, time.time(), kind, message, dict(figures or {})))

    async def note(
        self, kind: str, message: str, figures: Mapping[str, float] | None = None
    ) -> None:
        self.add(kind, message, figures)
        events, self._events = self._events, []
        with self.timing(Bottleneck.STORE):
            await self._save(events=events)
        log.info(message, job=self.job.id, name=self.job.name, kind=kind)

    def end(self, state: JobState, failure: Failure | None = None) -> None:
        """Marks the job as no longer running. The next note commits that."""
        job = self.job
        job.state, job.failure, job.activity, job.pausing = state, failure, "", False
        if state is not JobState.PAUSED:
            job.pause_reason = ""

    async def conclude(self, message: str) -> None:
        """Commits the job's end. It keeps trying, since what failed may be the store itself."""
        async for attempt in tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(TrimfleetError),
            wait=tenacity.wait_random_exponential(0.5, 10),
        ):
            with attempt:
                self.unsaved = attempt.retry_state.attempt_number > 1
                await self.note(self.job.state.value, message)
        self.unsaved = False

    async def charge(self, cost: Cost) -> None:
        """Adds a cost that came with no trial. If the store fails, the next save commits it."""
        self.job.usage.add(cost)
        with contextlib.suppress(TrimfleetError):
            await self._save()

    async def record(self, records: Sequence[Record]) -> None:
        """Commits trials in one transaction with the job's counts."""
        trials = [record.trial for record in records]
        progress, before = self.job.progress, self.job.progress.outcomes
        progress.outcomes = dict(Counter(before) + Counter(t.outcome.value for t in trials))
        self.job.usage.add(sum((trial.cost for trial in trials), Cost()))
        try:
            await self._save(records=records)
        except Exception:
            progress.outcomes = before
            raise

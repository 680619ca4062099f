"""Keeps the pools at the sizes that the running jobs need, through Slurm."""

import asyncio
import copy
import dataclasses
import functools
import secrets
import shutil
import time
from collections.abc import Callable, Sequence

import structlog

from trimfleet.core.errors import (
    DeniedError,
    NotFoundError,
    TrimfleetError,
    UnavailableError,
    UnsuitableHostError,
)
from trimfleet.core.fleet import PoolStatus
from trimfleet.core.system.files import key_of
from trimfleet.core.text.units import counted
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.data.allocation import Allocation, Ending, past_of
from trimfleet.scheduler.data.pool import Pool
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.policy.autoscaling.market import Market, Need, Supply
from trimfleet.scheduler.policy.autoscaling.sizing import Sizer, offer_of
from trimfleet.scheduler.pools import slurm
from trimfleet.scheduler.pools.listing import SlurmJob
from trimfleet.scheduler.pools.orders import Orders, allocation_of, host_of
from trimfleet.scheduler.pools.tracking import track
from trimfleet.scheduler.store import Store
from trimfleet.scheduler.store.allocations import REMEMBERED
from trimfleet.transport.identity import Identity, Role

log = structlog.get_logger()


def require_slurm(config: SchedulerConfig) -> None:
    if config.pools and (absent := [name for name in slurm.PROGRAMS if not shutil.which(name)]):
        raise UnsuitableHostError(f"pools need Slurm's client, and {absent[0]} is not on the PATH")


def _shape(pool: Pool) -> str:
    return key_of(slurm.flags_for(pool), pool.python, pool.agent_config, pool.logs)


class Autoscaler:
    """Launches, tracks and releases the pools' allocations.

    An allocation is stored before Slurm hears of it, and is found again by its job's name.
    """

    def __init__(
        self, store: Store, fleet: Fleet, orders: Orders, needs: Callable[[], Sequence[Need]]
    ) -> None:
        self._store, self._fleet, self._orders, self._needs = store, fleet, orders, needs
        self._sizers = {pool.name: Sizer(pool) for pool in fleet.config.pools}
        self._allocations: dict[str, Allocation] = {}
        self._saved: dict[str, Allocation] = {}
        self._heard_at: dict[str, float] = {}
        self._unreadable: list[str] = []
        self._problem, self._strays_possible = "", bool(self._sizers)
        fleet.pools_summary = self._summary

    async def adopt(self) -> None:
        self._allocations = {each.id: each for each in await self._store.allocations.all()}
        self._saved = copy.deepcopy(self._allocations)

    def _of(self, pool: Pool, *, alike: bool = False) -> list[Allocation]:
        """The pool's allocations.

        `alike` leaves out those that have ended, and are from before the pool's config changed.
        """
        found, shape = (a for a in self._allocations.values() if a.pool == pool.name), _shape(pool)
        return [each for each in found if each.live or each.shape == shape or not alike]

    def _live(self) -> list[Allocation]:
        return [each for each in self._allocations.values() if each.live]

    # Agents.

    def register(self, address: str, allocation_id: str, caller: Identity) -> bool:
        """Returns whether the agent should stay, even if it is idle."""
        own = allocation_of(caller)
        if caller.role is Role.AGENT and (own or "") != allocation_id:
            raise DeniedError(f"{caller} is not the certificate of allocation {allocation_id!r}")
        if not allocation_id:
            self._fleet.register(address)
            return False
        allocation = self._allocations.get(allocation_id)
        if allocation is None or not allocation.live:
            raise NotFoundError(
                f"allocation {allocation_id[:40]!r} has ended, or is another site's"
            )
        if allocation.address not in ("", address):
            raise DeniedError(f"allocation {allocation_id} has an agent already")
        self._fleet.register(address, host_of(allocation_id))
        allocation.address, allocation.started_at = address, allocation.started_at or time.time()
        if (sizer := self._sizers.get(allocation.pool)) is None:
            return False
        kept = [each for each in self._of(sizer.pool) if each.counts][: sizer.pool.min_agents]
        return allocation.ready_at is None or allocation in kept

    def _note_agents(self, now: float) -> None:
        for allocation in self._live():
            agent = self._fleet.agents.get(allocation.address)
            if agent and agent.links:
                self._heard_at[allocation.id] = now
            if agent and agent.connected_at and allocation.ready_at is None:
                allocation.ready_at = min(now, agent.connected_at)
                allocation.description = agent.description

    # Slurm.

    async def _save(self) -> None:
        changed = [a for a in self._allocations.values() if a != self._saved.get(a.id)]
        await self._store.allocations.save(changed := copy.deepcopy(changed))
        self._saved |= {each.id: each for each in changed}
        for pool in {each.pool for each in changed if not each.live}:
            ended = [a.id for a in self._allocations.values() if a.pool == pool and not a.live]
            for forgotten in ended[:-REMEMBERED]:
                del self._allocations[forgotten], self._saved[forgotten]

    async def _jobs(self, live: Sequence[Allocation]) -> dict[str, SlurmJob]:
        """Slurm's jobs by name. An allocation that is not among them has gone."""
        queued = await slurm.queue()
        unlisted = [each for each in live if each.job_name not in queued]
        ids = [each.slurm_id for each in unlisted if each.slurm_id]
        accounted = await slurm.accounted(ids) if ids else {}
        unreadable = [str(job) for job in (queued | accounted).values() if job.unreadable]
        for problem in set(unreadable) - set(self._unreadable):
            log.warning("Slurm's answer is not understood", error=problem)
        self._unreadable = unreadable
        jobs = {name: job for name, job in accounted.items() if job.ended} | queued
        # A line that cannot be read may be that of any allocation which has no other.
        if doubt := next((job for job in queued.values() if job.unreadable), None):
            for each in unlisted:
                jobs.setdefault(each.job_name, dataclasses.replace(doubt, id=each.slurm_id))
        return jobs

    async def _track(self) -> None:
        jobs = await self._jobs(live := self._live())
        now = time.time()
        self._note_agents(now)
        for allocation in live:
            sizer = self._sizers.get(allocation.pool)
            agent = self._fleet.agents.get(allocation.address)
            track(
                allocation,
                sizer.pool if sizer else None,
                jobs.get(allocation.job_name),
                now,
                agent.reason if agent else "",
                now - self._heard_at.setdefault(allocation.id, now),
            )
            if allocation.ending:
                del self._heard_at[allocation.id]
                say = log.warning if allocation.ending is Ending.FAILED else log.info
                say(
                    f"allocation {allocation.ending}",
                    pool=allocation.pool,
                    reason=allocation.reason,
                )
                self._fleet.forget(allocation.address, host_of(allocation.id))
        unwanted = (
            jobs.get(each.job_name) for each in self._allocations.values() if not each.counts
        )
        alive = (job for job in unwanted if job and not job.ended and job.state != "COMPLETING")
        strays = [job.id for job in alive if job.id]
        await self._save()
        await slurm.cancel(strays)
        self._strays_possible = bool(strays)

    async def _launch(self, pool: Pool, count: int, now: float) -> None:
        for _ in range(count):
            allocation = Allocation(
                secrets.token_hex(8), pool.name, _shape(pool), float(pool.price_per_hour), now
            )
            self._allocations[allocation.id] = allocation
            await self._save()
            try:
                order = self._orders.write(pool, allocation.id)
                allocation.slurm_id = await slurm.submit(pool, allocation.job_name, order)
            except UnavailableError as error:
                allocation.reason = str(error)
                return
            except (TrimfleetError, OSError) as error:
                allocation.end(time.time(), Ending.FAILED, str(error))
                log.warning("allocation failed", pool=pool.name, reason=str(error))
                self._strays_possible = True  # sbatch can fail after Slurm has taken the job.
                return
            log.info("allocation submitted", pool=pool.name, slurm_id=allocation.slurm_id)

    async def _resize(self, sizer: Sizer, wanted: int) -> None:
        now = time.time()
        resize = sizer.resize(wanted, self._of(sizer.pool, alike=True), now)
        for allocation in resize.release:
            allocation.released_at = now
        await self._save()
        await slurm.cancel([each.slurm_id for each in resize.release if each.slurm_id])
        await self._launch(sizer.pool, resize.launch, now)

    async def _step(self) -> None:
        if self._live() or self._strays_possible:
            await self._track()
        sizes = await asyncio.to_thread(self.market().sizes, self._needs())
        if not self._fleet.stopping:
            for name, sizer in self._sizers.items():
                await self._resize(sizer, sizes[name])
        await self._save()

    async def keep_sized(self) -> None:
        while self._sizers or self._live():
            try:
                await self._step()
                self._problem = ""
            except TrimfleetError as error:
                if self._problem != str(error):
                    log.warning("the pools were not resized", error=str(error))
                self._problem = str(error)
            await asyncio.sleep(self._fleet.config.ask_slurm_every)

    # What users ask.

    def market(self) -> Market:
        """A snapshot of the devices and the pools, which another thread may use."""
        now, supplies, pooled = time.time(), [], {each.address for each in self._live()}
        for sizer in self._sizers.values():
            allocations = list(map(copy.copy, self._of(sizer.pool, alike=True)))
            shape = _shape(sizer.pool)
            agents = (
                a.description for a in reversed(allocations) if a.description and a.shape == shape
            )
            seen = {tuple(d.device_class() for d in each.devices): each for each in agents}
            supplies.append(
                Supply(
                    sizer.pool,
                    [*seen.values()],
                    functools.partial(offer_of, sizer.pool, allocations, now),
                )
            )
        links = (x for x in self._fleet.usable() if x.agent.address not in pooled)
        return Market([(link.device, link.tags) for link in links], supplies)

    def _status(self, sizer: Sizer, now: float) -> PoolStatus:
        pool, allocations = sizer.pool, self._of(sizer.pool, alike=True)
        past, counted = past_of(allocations, now), [each for each in allocations if each.counts]
        ready = sum(each.ready_at is not None for each in counted)
        return PoolStatus(
            name=pool.name,
            partition=pool.partition,
            revocable=pool.revocable,
            price_per_hour=float(pool.price_per_hour),
            max_agents=pool.max_agents,
            wanted=sizer.wanted,
            starting=len(counted) - ready,
            ready=ready,
            revocations=past.revocations,
            start_up_s=past.start_up_s,
            lifetime_s=past.lifetime_s,
            money=past_of(self._of(pool), now).money,
            retry_in_s=max(0.0, past.retry_at - now),
            reason=self._problem or past.reason,
            currency=self._fleet.currency,
        )

    def statuses(self) -> list[PoolStatus]:
        self._note_agents(now := time.time())
        return [self._status(sizer, now) for sizer in self._sizers.values()]

    def _summary(self) -> list[str]:
        """What the pools are doing, in words for a job that waits."""
        return [
            f"pool {pool.name} is starting {counted(pool.starting, 'agent')}"
            + (f": {pool.reason}" if pool.reason else "")
            for pool in self.statuses()
            if pool.starting or pool.reason
        ]

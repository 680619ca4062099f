"""Puts a scheduler together."""

import asyncio
import contextlib
import os
import socket
from dataclasses import dataclass
from pathlib import Path

import structlog
import threadpoolctl

from trimfleet.core.system.blobs import Blobs
from trimfleet.daemons import web
from trimfleet.daemons.lifecycle import Daemon, Signals, allow_many_sockets, own_credentials, owning
from trimfleet.proto.v1 import (
    history_pb2_grpc,
    knowledge_pb2_grpc,
    scheduler_pb2_grpc,
    site_pb2_grpc,
)
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.data.teams import Teams
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.filter_training.learner import Learner
from trimfleet.scheduler.jobs.booking import Bookkeeper
from trimfleet.scheduler.jobs.forecasting.forecaster import Forecaster
from trimfleet.scheduler.jobs.manager import Jobs
from trimfleet.scheduler.jobs.quota_pauses import keep_to_quotas
from trimfleet.scheduler.jobs.tuning.arbiter import Arbiter
from trimfleet.scheduler.jobs.tuning.context import TuningContext
from trimfleet.scheduler.maintenance.retention import Retention
from trimfleet.scheduler.maintenance.stocktaking import take_inventories
from trimfleet.scheduler.maintenance.sweeping import Sweeper
from trimfleet.scheduler.pages import report_of
from trimfleet.scheduler.pages.live import Sources, serve_live
from trimfleet.scheduler.pools.autoscaler import Autoscaler, require_slurm
from trimfleet.scheduler.pools.orders import Orders
from trimfleet.scheduler.quotas.quotas import Quotas
from trimfleet.scheduler.quotas.storage import Storage
from trimfleet.scheduler.services.access.auditing import keep_audit_pruned
from trimfleet.scheduler.services.access.enforcing import Enforcer, guard_by_rules
from trimfleet.scheduler.services.blobs import GuardedBlobService
from trimfleet.scheduler.services.history.service import HistoryService
from trimfleet.scheduler.services.knowledge import KnowledgeService
from trimfleet.scheduler.services.quotas import QuotaList
from trimfleet.scheduler.services.scheduler import SchedulerService
from trimfleet.scheduler.services.site import SiteService
from trimfleet.scheduler.services.standby import stand_by
from trimfleet.scheduler.store import Store
from trimfleet.scheduler.store.lease import Claim, DeposedError, Term
from trimfleet.scheduler.store.places import Places
from trimfleet.scheduler.store.sharing import read_sharing, write_sharing
from trimfleet.transport.credentials import Credentials, Guard
from trimfleet.transport.identity import Role

_LAST_BILLS_S = 3.0
_USUAL_HTTP = "127.0.0.1:7480"

log = structlog.get_logger()


def _http(
    config: SchedulerConfig, *, embedded: bool
) -> contextlib.AbstractContextManager[socket.socket | None]:
    if embedded or config.http == web.OFF:
        return contextlib.nullcontext()
    return web.listening(config.http or _USUAL_HTTP, "http", or_any_port=not config.http)


@dataclass(frozen=True)
class _Scheduler:
    """The parts of a scheduler that last from one term as the leader to the next."""

    config: SchedulerConfig
    places: Places
    folder: Path
    credentials: Credentials | None
    guard: Guard
    orders: Orders
    signals: Signals
    embedded: bool

    async def _work(self, store: Store, listener: socket.socket | None) -> None:
        config = self.config
        credentials = self.credentials
        guard = self.guard
        blobs = Blobs(self.places.blobs, tidy=False)  # It may be huge, and the sweep does that.
        storage = Storage(store, blobs, store.teams)
        blob_service = GuardedBlobService(blobs, config.max_upload, store, guard, storage)
        enforcer = Enforcer(store, guard)
        daemon = Daemon(config, credentials, guard, blob_service, self.signals, enforcer.wrap)
        # An embedded scheduler works for one command. No other agent will come, and the command
        # names the jobs that it wants back.
        fleet = Fleet(config, credentials, blobs, await store.drained(), closed=self.embedded)
        learner, forecaster = Learner(store, config.retrain_every), Forecaster(store, fleet)
        arbiter, quotas = Arbiter(fleet), Quotas(store, fleet, storage)
        fleet.require_quota = quotas.require_unspent
        jobs = Jobs(TuningContext(store, fleet, learner, arbiter, report_of), forecaster, quotas)
        bookkeeper = Bookkeeper(fleet, jobs, store)
        autoscaler = Autoscaler(store, fleet, self.orders, jobs.needs)
        sweeper = Sweeper(blobs, store)
        retention = Retention(store, sweeper)
        services = {
            scheduler_pb2_grpc: SchedulerService(
                jobs, fleet, autoscaler, store, guard, blob_service, retention
            ),
            knowledge_pb2_grpc: KnowledgeService(store, learner, blobs, guard),
            history_pb2_grpc: HistoryService(store, fleet, guard),
            site_pb2_grpc: SiteService(
                fleet, autoscaler, forecaster, blob_service, guard, QuotaList(store, jobs, quotas)
            ),
        }
        names = [type(service).__name__ for service in services.values()]
        for name, (module, service) in zip(names, services.items(), strict=True):
            getattr(module, f"add_{name}Servicer_to_server")(service, daemon.server)
        try:
            with contextlib.suppress(OSError):  # On a full disk, it still answers.
                await take_inventories(blobs.folder, store)
            await autoscaler.adopt()
            await jobs.recover(resume=not self.embedded)
            chores = [fleet.keep_time(), arbiter.keep_time(), sweeper.keep_swept()]
            chores += [autoscaler.keep_sized(), bookkeeper.keep_booked()]
            if not self.embedded:  # It has no config, and may be on the state of one that has.
                chores.append(keep_audit_pruned(store, config.keep_audit))
            if config.use_teams:
                chores.append(keep_to_quotas(jobs, quotas))
            if config.keep_jobs:
                chores.append(retention.keep_deleting(config.keep_jobs))
            if listener:
                find_job = enforcer.finder.with_id
                sources = Sources(
                    store, fleet, jobs, autoscaler, find_job, self.folder, config, credentials
                )
                chores.append(serve_live(listener, sources))
                log.info("live page", url=web.url_of(listener, tls=config.page_has_login()))
            await daemon.run(names, chores, fleet.drain, embedded=self.embedded)
        finally:
            await daemon.server.stop(None)
            await jobs.close()
            await learner.close()
            await fleet.close()
            # A deposed leader's store does not answer until it is closed.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(bookkeeper.book_all(), _LAST_BILLS_S)

    def _teams(self) -> Teams:
        """An embedded scheduler has no config, so the site's leaves word of who shares trials."""
        if self.embedded:
            return read_sharing(self.folder)
        with contextlib.suppress(OSError):  # On a full disk, it still answers.
            write_sharing(self.folder, self.config.teams)
        return self.config.site_teams()

    async def lead(self, term: Term | None = None) -> None:
        with (
            _http(self.config, embedded=self.embedded) as listener,
            contextlib.closing(Store(self.places.store, term, teams=self._teams())) as store,
        ):
            leading = asyncio.create_task(store.keep_lead())
            working = asyncio.create_task(self._work(store, listener))
            try:
                watched = [working, leading] if term else [working]
                await asyncio.wait(watched, return_when="FIRST_COMPLETED")
            finally:
                for task in (leading, working):
                    task.cancel()
                await asyncio.wait([leading, working])
            for task in (working, leading):
                if not task.cancelled():
                    task.result()
            await store.resign()

    async def take_turns(self, url: str) -> None:
        """Stands by and leads in turns, among the schedulers on one PostgreSQL database."""
        config, holder = self.config, f"{socket.gethostname()}:{self.folder}"
        with contextlib.closing(Claim(url, holder, config.own_address(), config.lease)) as claim:
            if claim.never_led:
                self.places.require_unclaimed()
            self.places.require_site(claim.site, new=claim.never_led)
            with _http(config, embedded=False):  # A mistake shows now, and not when it must lead.
                pass
            while term := await stand_by(config, claim, self.credentials, self.guard, self.signals):
                log.info("leading", epoch=term.epoch)
                try:
                    await self.lead(term)
                except DeposedError as error:
                    log.warning("deposed", reason=str(error))


def use_one_thread() -> None:
    """Limits the numerical libraries to one thread.

    The scheduler's matrices are tiny, and idle threads would spin on cores that are being timed.
    """
    threadpoolctl.threadpool_limits(1)
    # For libraries that load later, such as scipy's own BLAS.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


async def serve(config: SchedulerConfig, *, embedded: bool = False) -> None:
    config.validate()
    if config.http not in ("", web.OFF) and not config.page_has_login():
        web.require_private(config.http, "http", exposed=config.expose_http or config.insecure)
    require_slurm(config)
    use_one_thread()
    allow_many_sockets()  # Each agent takes two.
    places, orders = Places.of(config), Orders(config)
    credentials = own_credentials(
        config, Role.SCHEDULER, orders.authority.path if orders.authority else None
    )
    guard = guard_by_rules(credentials)
    with owning(config, Role.SCHEDULER) as folder:
        scheduler = _Scheduler(
            config, places, folder, credentials, guard, orders, Signals(), embedded
        )
        if config.store:
            await scheduler.take_turns(config.store)
        else:
            places.require_unmarked()
            await scheduler.lead()

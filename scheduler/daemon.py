"""Puts a scheduler together."""

import contextlib
import socket

import structlog
import threadpoolctl

from trimfleet.core.blobs import Blobs
from trimfleet.proto import channels, web
from trimfleet.proto.credentials import Guard
from trimfleet.proto.daemon import Daemon, own_credentials, owning
from trimfleet.proto.identity import Role
from trimfleet.proto.v1 import history_pb2_grpc, knowledge_pb2_grpc, scheduler_pb2_grpc
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.history.service import HistoryService
from trimfleet.scheduler.jobs import Jobs
from trimfleet.scheduler.knowledge_service import FOR_ADMINS, KnowledgeService
from trimfleet.scheduler.learning.learner import Learner
from trimfleet.scheduler.pages.live import Sources, serve_live
from trimfleet.scheduler.service import SchedulerService
from trimfleet.scheduler.store import Store
from trimfleet.scheduler.sweeping import keep_swept

_SPECIAL_ROLES = {
    "RegisterAgent": [Role.AGENT, Role.ADMIN],
    **{call: [Role.ADMIN] for call in ("DrainAgent", *FOR_ADMINS)},
}
_USUAL_HTTP = "127.0.0.1:7480"

log = structlog.get_logger()


def _http(
    config: SchedulerConfig, *, embedded: bool
) -> contextlib.AbstractContextManager[socket.socket | None]:
    if embedded or config.http == web.OFF:
        return contextlib.nullcontext()
    address = config.http or _USUAL_HTTP
    web.require_private(address, "http", exposed=config.expose_http or config.insecure)
    return web.listening(address, "http", or_any_port=not config.http)


async def serve(config: SchedulerConfig, *, embedded: bool = False) -> None:
    for address in (config.listen, *config.agents):
        channels.socket_path(address)
    # Its matrices are tiny, and idle threads would spin on cores that are being timed.
    threadpoolctl.threadpool_limits(1)
    credentials = own_credentials(config, Role.SCHEDULER)
    guard = Guard(credentials, [Role.USER, Role.ADMIN], _SPECIAL_ROLES)
    with (
        owning(config, Role.SCHEDULER) as folder,
        _http(config, embedded=embedded) as listener,
        contextlib.closing(Store(folder / "trimfleet.db")) as store,
    ):
        blobs = Blobs(folder / "blobs")
        daemon = Daemon(config, credentials, guard, blobs)
        # An embedded scheduler works for one command. No other agent will come, and the command
        # names the jobs that it wants back.
        fleet = Fleet(config, credentials, blobs, await store.drained(), closed=embedded)
        learner = Learner(store, config.retrain_every)
        jobs = Jobs(store, fleet, learner, config.max_jobs_per_user)
        service = SchedulerService(jobs, fleet, store, guard)
        scheduler_pb2_grpc.add_SchedulerServiceServicer_to_server(service, daemon.server)
        knowledge = KnowledgeService(store, learner, blobs)
        knowledge_pb2_grpc.add_KnowledgeServiceServicer_to_server(knowledge, daemon.server)
        history_pb2_grpc.add_HistoryServiceServicer_to_server(
            HistoryService(store, fleet, guard), daemon.server
        )
        try:
            await jobs.recover(resume=not embedded)
            chores = [fleet.keep_time(), jobs.contest.keep_time(), keep_swept(blobs, store)]
            if listener:
                sources = Sources(store, fleet, jobs.contest, folder, credentials)
                chores.append(serve_live(listener, sources))
                log.info("live page", url=web.url_of(listener))
            services = ["SchedulerService", "KnowledgeService", "HistoryService"]
            await daemon.run(services, chores, fleet.drain, embedded=embedded)
        finally:
            await jobs.close()
            await learner.close()
            await fleet.close()

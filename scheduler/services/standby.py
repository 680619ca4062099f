"""Waits for the lead, and meanwhile tells callers that another scheduler has it."""

import asyncio
import contextlib
from typing import Any

import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from trimfleet.core.errors import StandbyError, UnavailableError
from trimfleet.daemons import systemd
from trimfleet.daemons.lifecycle import Signals, warn_of_expiry
from trimfleet.proto.status import Gate
from trimfleet.proto.v1 import (
    blobs_pb2_grpc,
    history_pb2_grpc,
    knowledge_pb2_grpc,
    scheduler_pb2_grpc,
    site_pb2_grpc,
)
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.store.lease import Claim, Term
from trimfleet.transport import channels
from trimfleet.transport.credentials import Credentials, Guard

_LOOK_EVERY_S = 0.5
_SERVICES = {
    "BlobService": blobs_pb2_grpc,
    "SchedulerService": scheduler_pb2_grpc,
    "KnowledgeService": knowledge_pb2_grpc,
    "HistoryService": history_pb2_grpc,
    "SiteService": site_pb2_grpc,
}

log = structlog.get_logger()


async def _await_term(claim: Claim, signals: Signals) -> Term | None:
    said = ""
    while not signals.stop.is_set():
        try:
            if term := await asyncio.to_thread(claim.look):
                return term
            if said != (said := claim.leader):
                log.info("standing by", leader=said)
        except UnavailableError as error:
            if said != (said := str(error)):
                log.warning("waiting for the store", error=said)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(signals.stop.wait(), _LOOK_EVERY_S)
    return None


async def stand_by(
    config: SchedulerConfig,
    claim: Claim,
    credentials: Credentials | None,
    guard: Guard,
    signals: Signals,
) -> Term | None:
    """Refuses calls until this scheduler leads. Returns its term, or None if it is stopped."""

    def refuse(method: str, context: Any) -> None:
        guard.admit(method, context)
        leader = "" if claim.leader in ("", config.own_address()) else f" for {claim.leader}"
        raise StandbyError(f"the scheduler at {config.own_address()} stands by{leader}")

    server = channels.server(config.listen, Gate(refuse), credentials, insecure=config.insecure)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    for name, module in _SERVICES.items():
        getattr(module, f"add_{name}Servicer_to_server")(
            getattr(module, f"{name}Servicer")(), server
        )
    for name in ("", *(f"trimfleet.proto.v1.{name}" for name in _SERVICES)):
        await checks.set(name, health_pb2.HealthCheckResponse.NOT_SERVING)
    await server.start()
    systemd.notify("READY=1")
    chores = asyncio.gather(systemd.feed_watchdog(), warn_of_expiry(credentials))
    try:
        return await _await_term(claim, signals)
    finally:
        chores.cancel()
        await asyncio.gather(chores, server.stop(None), return_exceptions=True)

"""Keeps telling a scheduler where this agent is, which is how a new leader learns of it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import structlog

from trimfleet.core.errors import StandbyError, TrimfleetError
from trimfleet.proto.status import translated
from trimfleet.proto.v1 import scheduler_pb2 as pb
from trimfleet.proto.v1 import scheduler_pb2_grpc
from trimfleet.transport import channels
from trimfleet.transport.credentials import Credentials
from trimfleet.transport.dialling import verified_peer
from trimfleet.transport.identity import Role

_EVERY_S, _AGAIN_S, _TIMEOUT_S = 5, 1, 10

log = structlog.get_logger()


async def _answers(
    scheduler: str, offer: pb.RegisterAgentRequest, credentials: Credentials | None
) -> AsyncIterator[Any]:
    """None from a standby. One connection serves until it fails, since handshakes are dear."""
    if credentials:
        await asyncio.to_thread(verified_peer, scheduler, credentials, Role.SCHEDULER)
    generation = credentials and credentials.generation
    async with channels.async_channel(scheduler, credentials) as channel:
        stub: Any = scheduler_pb2_grpc.SchedulerServiceStub(channel)
        while generation == (credentials and credentials.generation):
            try:
                with translated(f"the scheduler at {scheduler}"):
                    answer = await stub.RegisterAgent(offer, timeout=_TIMEOUT_S)
            except StandbyError:
                answer = None
            yield answer
            await asyncio.sleep(_EVERY_S if answer else _AGAIN_S)


async def keep_registered(
    scheduler: str,
    offer: pb.RegisterAgentRequest,
    credentials: Credentials | None,
    wanted: Callable[[], None],
) -> None:
    last = ""
    while True:
        try:
            async for answer in _answers(scheduler, offer, credentials):
                if answer and answer.stay:
                    wanted()
                if last != (last := "registered" if answer else "the scheduler stands by"):
                    log.info(last, scheduler=scheduler, address=offer.address)
        except TrimfleetError as error:
            if last != (last := str(error)):
                log.warning("cannot register", scheduler=scheduler, error=last)
            await asyncio.sleep(_AGAIN_S)

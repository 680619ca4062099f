"""Puts an agent together."""

import asyncio
import contextlib
import functools
import os
import socket
from typing import Any

import structlog

from trimfleet.agent.benches import Benches, Hardware
from trimfleet.agent.cache import Cache
from trimfleet.agent.config import AgentConfig
from trimfleet.agent.description import Describer
from trimfleet.agent.neighbours import watch_neighbours
from trimfleet.agent.service import AgentService
from trimfleet.agent.streams import Streams
from trimfleet.agent.workers.client import Workers
from trimfleet.core.errors import BadInputError, TrimfleetError
from trimfleet.proto import channels, web
from trimfleet.proto.credentials import Credentials, Guard
from trimfleet.proto.daemon import Daemon, own_credentials, owning
from trimfleet.proto.dialling import verified_peer
from trimfleet.proto.identity import Role
from trimfleet.proto.status import translated
from trimfleet.proto.v1 import agent_pb2_grpc, scheduler_pb2, scheduler_pb2_grpc

_REGISTER_EVERY_S, _REGISTER_AGAIN_S, _REGISTER_TIMEOUT_S = 5, 1, 10

log = structlog.get_logger()


async def _keep_registered(scheduler: str, address: str, credentials: Credentials | None) -> None:
    """Repeats for ever, which is how a restarted scheduler learns of its agents."""
    last = None
    while True:
        problem = ""
        try:
            if credentials:
                await asyncio.to_thread(verified_peer, scheduler, credentials, Role.SCHEDULER)
            async with channels.async_channel(scheduler, credentials) as channel:
                stub: Any = scheduler_pb2_grpc.SchedulerServiceStub(channel)
                request = scheduler_pb2.RegisterAgentRequest(address=address)
                with translated(f"the scheduler at {scheduler}"):
                    await stub.RegisterAgent(request, timeout=_REGISTER_TIMEOUT_S)
        except TrimfleetError as error:
            problem = str(error)
        if problem != last and problem:
            log.warning("cannot register", scheduler=scheduler, error=problem)
        elif problem != last:
            log.info("registered", scheduler=scheduler, address=address)
        last = problem
        await asyncio.sleep(_REGISTER_AGAIN_S if problem else _REGISTER_EVERY_S)


def _metrics(config: AgentConfig) -> contextlib.AbstractContextManager[socket.socket | None]:
    if config.metrics == web.OFF:
        return contextlib.nullcontext()
    return web.listening(config.metrics, "metrics")


async def serve(config: AgentConfig, *, embedded: bool = False) -> None:
    config.validate()
    hardware, credentials = Hardware(config), own_credentials(config, Role.AGENT)
    # A scheduler keeps each device's queue this long.
    if config.max_batch < (least := 2 * len(hardware.cores) + 2):
        raise BadInputError(f"`max_batch` must be at least {least}, to keep the cores busy")
    os.sched_setaffinity(0, hardware.cores)
    with owning(config, Role.AGENT) as folder, _metrics(config) as listener:
        cache = Cache(folder / "cache", config.cache)
        daemon = Daemon(
            config, credentials, Guard(credentials, [Role.SCHEDULER, Role.ADMIN]), cache.blobs
        )
        async with Workers(cache.scratch, config.memory) as workers:
            streams = Streams(config.max_batch)
            benches = Benches(hardware, workers, cache, streams.back_off)
            describer = Describer(benches, workers, folder / "lock")
            service = AgentService(describer, benches.all, streams)
            agent_pb2_grpc.add_AgentServiceServicer_to_server(service, daemon.server)
            chores = [cache.keep_trimmed(), benches.keep_watch()]
            chores += [
                _keep_registered(s, config.own_address(), credentials) for s in config.schedulers
            ]
            if config.shared_host:
                tell = functools.partial(streams.back_off, [cpu.id for cpu in hardware.cpus])
                chores.append(watch_neighbours(hardware.cores, tell))
            if listener:
                from trimfleet.agent.metrics import agent_registry, serve_metrics

                devices = [bench.device.id for bench in benches.all]
                registry = agent_registry(streams, devices, folder, credentials)
                chores.append(serve_metrics(listener, registry))
                log.info("metrics", url=web.url_of(listener))
            await daemon.run(["AgentService"], chores, streams.drain, embedded=embedded)

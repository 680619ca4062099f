"""Puts an agent together."""

import contextlib
import functools
import os
import socket

import structlog

from trimfleet.agent.blob_service import CachedBlobService
from trimfleet.agent.cache import Cache
from trimfleet.agent.clocks.changes import restore_all
from trimfleet.agent.clocks.clocks import Clocks, notes_in
from trimfleet.agent.config import AgentConfig
from trimfleet.agent.description import Describer
from trimfleet.agent.executors.host import Executors, Hardware
from trimfleet.agent.neighbours import watch_neighbours
from trimfleet.agent.registration import keep_registered
from trimfleet.agent.service import AgentService
from trimfleet.agent.streams import Streams
from trimfleet.agent.workers.client import Workers
from trimfleet.core.errors import BadInputError
from trimfleet.daemons import web
from trimfleet.daemons.lifecycle import Daemon, Signals, own_credentials, owning
from trimfleet.proto.v1 import agent_pb2_grpc, scheduler_pb2
from trimfleet.transport import channels
from trimfleet.transport.credentials import Guard
from trimfleet.transport.identity import Role

log = structlog.get_logger()


async def _leave_when_idle(streams: Streams, seconds: float, signals: Signals) -> None:
    await streams.idled(seconds)
    log.info("leaving", idle_s=seconds)
    signals.stop.set()


def _metrics(config: AgentConfig) -> contextlib.AbstractContextManager[socket.socket | None]:
    if config.metrics == web.OFF:
        return contextlib.nullcontext()
    return web.listening(config.metrics, "metrics")


async def serve(config: AgentConfig, *, embedded: bool = False, allocation: str = "") -> None:
    config.validate()
    hardware, credentials = Hardware(config), own_credentials(config, Role.AGENT)
    # A scheduler keeps each device's queue this long.
    if config.max_batch < (least := 2 * len(hardware.cores) + 2):
        raise BadInputError(f"`max_batch` must be at least {least}, to keep the cores busy")
    os.sched_setaffinity(0, hardware.cores)
    with owning(config, Role.AGENT) as folder, _metrics(config) as listener:
        if restore_all(notes_in(folder), config.cpufreq):
            log.warning("restored the clocks that the last agent had left changed")
            hardware = Hardware(config)  # A GPU's class includes its power limit.
        cache, signals = Cache(folder / "cache", config.cache), Signals()
        guard = Guard(credentials, [Role.SCHEDULER, Role.ADMIN])
        blob_service = CachedBlobService(cache, config.max_upload)
        daemon = Daemon(config, credentials, guard, blob_service, signals)
        async with Workers(cache.scratch, config.memory) as workers:
            streams = Streams(config.max_batch)
            executors = Executors(hardware, workers, cache, streams.back_off)
            describer = Describer(executors, workers, folder / "lock")
            clocks = {
                each.id: Clocks(
                    config,
                    each,
                    folder,
                    functools.partial(streams.back_off, [each.id], by="clocks"),
                )
                for each in (executor.device for executor in executors.all)
            }
            service = AgentService(describer, executors.all, streams, clocks)
            agent_pb2_grpc.add_AgentServiceServicer_to_server(service, daemon.server)
            chores = [cache.keep_trimmed(), executors.keep_watch()]
            offer = scheduler_pb2.RegisterAgentRequest(
                address=config.own_address(), allocation=allocation
            )
            chores += [
                keep_registered(scheduler, offer, credentials, streams.note_wanted)
                for scheduler in channels.addresses_in(config.schedulers)
            ]
            if config.leave_when_idle:
                chores.append(_leave_when_idle(streams, config.leave_when_idle, signals))
            if config.shared_host:
                tell = functools.partial(streams.back_off, [cpu.id for cpu in hardware.cpus])
                chores.append(watch_neighbours(hardware.cores, tell))
            if listener:
                from trimfleet.agent.metrics import agent_registry, count_work, serve_metrics

                devices = [executor.device.id for executor in executors.all]
                registry = agent_registry(streams, devices, folder, credentials)
                count_work(registry, executors.all)
                chores.append(serve_metrics(listener, registry))
                log.info("metrics", url=web.url_of(listener))
            drain = streams.hand_back if config.revocable else streams.drain
            await daemon.run(["AgentService"], chores, drain, embedded=embedded)

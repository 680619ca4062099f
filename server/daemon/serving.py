"""Puts a server together."""

import asyncio
import contextlib
import gc
import os
import signal
from collections.abc import Sequence

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from trimfleet.core.system.host import usable_threads
from trimfleet.daemons import lifecycle, systemd, web
from trimfleet.daemons.metrics import daemon_registry
from trimfleet.runtime.choosing import choose
from trimfleet.server.daemon.affinity import on_cores, on_present_core
from trimfleet.server.daemon.config import ModelConfig, ServerConfig
from trimfleet.server.daemon.folders import Folders
from trimfleet.server.daemon.metrics import EngineMetrics
from trimfleet.server.engine.engine import Engine
from trimfleet.server.engine.policy import Rules
from trimfleet.server.protocol import over_grpc, over_rest
from trimfleet.server.protocol.limits import Limits
from trimfleet.server.protocol.service import Service
from trimfleet.server.protocol.tally import Tally
from trimfleet.transport import channels
from trimfleet.transport.credentials import Guard
from trimfleet.transport.identity import Role

# For gRPC to send the last answers, after the handlers have returned them.
_LAST_ANSWERS_S = 5

log = structlog.get_logger()


async def _start_grpc(server: grpc.aio.Server, checks: health.aio.HealthServicer) -> None:
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await checks.set(over_grpc.SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
    names = [over_grpc.SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    await server.start()


async def serve(config: ServerConfig, models: Sequence[ModelConfig]) -> None:
    """Takes the ports before it loads the models, so that a mistake shows at once."""
    limits, rules = Limits(config.max_request, config.max_in_flight), Rules(config.block_calls)
    credentials = lifecycle.own_credentials(config, Role.SERVER)
    guard = Guard(credentials, [Role.USER, Role.ADMIN])
    registry, signals = daemon_registry(None, credentials), lifecycle.Signals()
    lifecycle.allow_many_sockets()
    cores, threads = os.sched_getaffinity(0), usable_threads()
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(on_present_core())
        listener = server = None
        if config.http != web.OFF:
            listener = stack.enter_context(web.listening(config.http, "http"))
        if config.listen != web.OFF:
            server = channels.server(
                config.listen,
                None,
                credentials,
                insecure=config.insecure,
                max_message=config.max_request,
            )
            if path := channels.socket_path(config.listen):  # gRPC leaves it if it never starts.
                stack.callback(path.unlink, missing_ok=True)
        for model in models:
            choose(model.folder, threads, 0)
        with on_cores(cores):
            engine = stack.enter_context(Engine(rules=rules, loop=asyncio.get_running_loop()))
        folders = Folders(engine, cores, models, registry)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, folders.reload)
        for model in models:
            await asyncio.to_thread(folders.load, model)
            if signals.stop.is_set():
                return
        registry.register(EngineMetrics(engine, limits))
        service = Service(engine, limits, Tally(engine.models, registry))
        checks = health.aio.HealthServicer()
        if server:
            over_grpc.add_service(server, service, guard)
            await _start_grpc(server, checks)
            stack.push_async_callback(server.stop, None)  # Before the engine waits for its work.
        if listener:
            rest = over_rest.serving(listener, service, credentials, guard, registry)
            await stack.enter_async_context(rest)

        async def drain() -> None:
            await asyncio.gather(service.drain(), checks.enter_graceful_shutdown())
            if server:
                await server.stop(_LAST_ANSWERS_S)

        gc.freeze()  # A full collection of what the imports made would delay some request.
        log.info("serving", grpc=config.listen, http=config.http, tls=bool(credentials))
        systemd.notify("READY=1")
        chores = [folders.watch(), limits.cut_off_slow_transfers()]
        await lifecycle.run_until_drained(config, credentials, signals, chores, drain)

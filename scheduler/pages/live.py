"""Starts the live page at the first visit, so a scheduler that has none never loads its server."""

import asyncio
import importlib
import socket
from dataclasses import dataclass
from pathlib import Path

from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.jobs.manager import Jobs
from trimfleet.scheduler.pools.autoscaler import Autoscaler
from trimfleet.scheduler.store import Store
from trimfleet.transport.credentials import Credentials


@dataclass(frozen=True)
class Sources:
    """The parts of the scheduler that the live page reads."""

    store: Store
    fleet: Fleet
    jobs: Jobs
    autoscaler: Autoscaler
    state: Path
    credentials: Credentials | None


async def serve_live(listener: socket.socket, sources: Sources) -> None:
    loop, visited = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, visited.set)
    try:
        await visited.wait()
    finally:
        loop.remove_reader(listener)
    server = await asyncio.to_thread(importlib.import_module, "trimfleet.scheduler.pages.server")
    await server.Server(listener, sources).serve()

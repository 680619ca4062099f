"""Starts the live page at the first visit, so a scheduler that has none never loads its server."""

import asyncio
import importlib
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from trimfleet.core.job import Job
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.jobs.manager import Jobs
from trimfleet.scheduler.pools.autoscaler import Autoscaler
from trimfleet.scheduler.store import Store
from trimfleet.transport.credentials import Credentials
from trimfleet.transport.identity import Identity


@dataclass(frozen=True)
class Sources:
    """The parts of the scheduler that the live page reads.

    `find_job` is the API's own look-up. It takes an id, the caller, and for the audit log of a
    refusal, what the caller asked for.
    """

    store: Store
    fleet: Fleet
    jobs: Jobs
    autoscaler: Autoscaler
    find_job: Callable[[str, Identity, str], Awaitable[Job]]
    state: Path
    config: SchedulerConfig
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

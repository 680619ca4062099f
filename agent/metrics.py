"""An agent's Prometheus metrics, on the standard library's server, which keeps it light."""

import asyncio
import functools
import socket
import socketserver
from collections.abc import Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

import structlog
from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from trimfleet.agent.executors.executor import Executor
from trimfleet.agent.streams import Streams
from trimfleet.core.cost import Cost
from trimfleet.core.trial import Outcome, Trial
from trimfleet.daemons import web
from trimfleet.daemons.metrics import CONTENT_TYPE, daemon_registry
from trimfleet.transport.credentials import Credentials

log = structlog.get_logger()


def agent_registry(
    streams: Streams, devices: Sequence[str], state: Path, credentials: Credentials | None
) -> CollectorRegistry:
    registry = daemon_registry(state, credentials)
    ours: dict[str, Any] = {"namespace": "trimfleet_agent", "registry": registry}
    trials = Counter("trials", "Trials answered.", ["device", "outcome"], **ours)
    cpu = Counter("trial_cpu_seconds", "CPU time of trials.", ["device"], **ours)
    energy = Counter("trial_energy_joules", "Energy of trials.", ["device", "source"], **ours)
    queued = Gauge(
        "queued_attempts", "Attempts that are queued or running on the device.", ["device"], **ours
    )
    backed_off = Gauge("backed_off", "1 while others are using the device.", ["device"], **ours)
    for device in devices:
        queued.labels(device).set_function(functools.partial(streams.queued, device))
        backed_off.labels(device).set_function(functools.partial(streams.backed_off, device))
        cpu.labels(device)
        for outcome in Outcome:  # From zero, or the first of a kind would show as no increase.
            trials.labels(device, outcome.value)

    def count(device: str, trial: Trial) -> None:
        trials.labels(device, trial.outcome.value).inc()
        cpu.labels(device).inc(max(trial.cost.cpu_s, 0))
        for entry in trial.cost.energy:
            energy.labels(device, entry.source.value).inc(max(entry.joules, 0))

    streams.observers.append(count)
    return registry


def count_work(registry: CollectorRegistry, executors: Sequence[Executor]) -> None:
    """Adds counters for all that is billed, whether or not it ended in a trial."""
    ours: dict[str, Any] = {"namespace": "trimfleet_agent", "registry": registry}
    busy = Counter("work_device_seconds", "Device time of all billed work.", ["device"], **ours)
    cpu = Counter("work_cpu_seconds", "CPU time of all billed work.", ["device"], **ours)

    def count(device: str, cost: Cost) -> None:
        busy.labels(device).inc(max(cost.device_s, 0))
        cpu.labels(device).inc(max(cost.cpu_s, 0))

    for executor in executors:
        executor.on_cost = functools.partial(count, executor.device.id)
        executor.on_cost(Cost())


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, timeout = True, 0

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("a scrape failed", exc_info=True)


async def serve_metrics(listener: socket.socket, registry: CollectorRegistry) -> None:
    """No thread runs between scrapes."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = HTTPStatus.NOT_FOUND, b"There is only /metrics.\n"
            if not web.answers_to(listener, self.headers.get("Host", "")):
                status, body = HTTPStatus.FORBIDDEN, web.FOREIGN_HOST.encode()
            elif self.path.partition("?")[0] == "/metrics":
                status, body = HTTPStatus.OK, generate_latest(registry)
            self.send_response(status)
            self.send_header("Content-Type", CONTENT_TYPE)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            """Scrapes are routine."""

    server, loop = _Server(("", 0), Handler, bind_and_activate=False), asyncio.get_running_loop()
    server.socket.close()
    server.socket = listener
    loop.add_reader(listener, server.handle_request)
    try:
        await asyncio.Event().wait()
    finally:
        loop.remove_reader(listener)

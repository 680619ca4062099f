"""What the daemons do around their own service: state folder, server, health, and stopping."""

import asyncio
import contextlib
import os
import resource
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

import structlog
import tenacity
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from trimfleet.core.errors import BadInputError, TrimfleetError
from trimfleet.core.system.files import try_lock
from trimfleet.core.system.host import default_state
from trimfleet.core.text.config import DaemonConfig, ListenerConfig
from trimfleet.daemons import systemd
from trimfleet.proto.status import Gate, Wrapper
from trimfleet.proto.v1 import blobs_pb2_grpc
from trimfleet.transport import channels
from trimfleet.transport.credentials import Credentials, Guard
from trimfleet.transport.identity import Role
from trimfleet.transport.transfer import BlobService

_HANDOVER_S, _LEAVING_S = 3, 20
_EXPIRY_LOOK_S = 6 * 3600

log = structlog.get_logger()


@contextlib.contextmanager
def owning(config: DaemonConfig, role: Role) -> Iterator[Path]:
    """The role's own folder in the state, which no second daemon may use meanwhile."""
    state = (config.state or default_state()).absolute()
    folder = state / role
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # The daemon of a command that was just killed may still be on its way out.
        lock = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda held: held is None),
            wait=tenacity.wait_fixed(0.1),
            stop=tenacity.stop_after_delay(_HANDOVER_S),
            retry_error_callback=lambda _: None,
        )(try_lock, folder / "lock")
    except OSError as error:
        raise BadInputError(
            f"cannot use {folder}: {error.strerror}. Give another --state."
        ) from None
    if lock is None:
        raise BadInputError(f"another {role} is using {state}. Stop it, or give another --state.")
    with lock:
        yield folder


def own_credentials(
    config: ListenerConfig, role: Role, also_trusted: Path | None = None
) -> Credentials | None:
    credentials = Credentials(config.tls, also_trusted) if config.tls else None
    if credentials and credentials.identity.role is not role:
        raise BadInputError(
            f"{credentials.tls.cert} is for {credentials.identity}, not for the role {role}"
        )
    return credentials


class Signals:
    """A daemon's stop signals, as asyncio events.

    The first SIGTERM or SIGINT asks a daemon to `stop`, and the second to `hurry`.
    """

    def __init__(self) -> None:
        self.stop, self.hurry = asyncio.Event(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._signalled)

    def _signalled(self) -> None:
        (self.hurry if self.stop.is_set() else self.stop).set()


async def warn_of_expiry(credentials: Credentials | None) -> None:
    while credentials:
        if warning := credentials.expiry_warning():
            log.warning(warning)
        await asyncio.sleep(_EXPIRY_LOOK_S)


def allow_many_sockets() -> None:
    """Raises the limit on open files as far as it goes, from the usual 1,024."""
    with contextlib.suppress(OSError, ValueError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


async def run_until_drained(
    config: ListenerConfig,
    credentials: Credentials | None,
    signals: Signals,
    chores: list[Coroutine[Any, Any, None]],
    drain: Callable[[], Coroutine[Any, Any, None]],
) -> None:
    """Runs the chores until a signal, then drains; a second signal cuts that short.

    A chore that fails ends the daemon, for its supervisor to start afresh.
    """
    async with asyncio.TaskGroup() as group:
        chores = [*chores, systemd.feed_watchdog(), warn_of_expiry(credentials)]
        tasks: list[asyncio.Task[Any]] = [group.create_task(chore) for chore in chores]
        await signals.stop.wait()
        log.info("draining")
        systemd.notify("STOPPING=1")
        ends = [group.create_task(drain()), group.create_task(signals.hurry.wait())]
        await asyncio.wait(ends, timeout=config.drain_time, return_when="FIRST_COMPLETED")
        for task in (*tasks, *ends):
            task.cancel()


class Daemon:
    """A server with the blob, health and reflection services, to which a daemon adds its own."""

    def __init__(
        self,
        config: DaemonConfig,
        credentials: Credentials | None,
        guard: Guard,
        blob_service: BlobService,
        signals: Signals,
        wrap: Wrapper | None = None,
    ) -> None:
        self._config, self._credentials = config, credentials
        self._health = health.aio.HealthServicer()
        self._signals = signals
        self.server = channels.server(
            config.listen, Gate(guard.admit, wrap), credentials, insecure=config.insecure
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        blobs_pb2_grpc.add_BlobServiceServicer_to_server(blob_service, self.server)

    def _orphaned(self) -> None:
        asyncio.get_running_loop().remove_reader(0)
        signal.alarm(_LEAVING_S)  # Its parent may be dead, and then nothing else would end it.
        self._signals.stop.set()
        self._signals.hurry.set()

    @contextlib.asynccontextmanager
    async def _serving(self, services: list[str], *, embedded: bool) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        ours = [f"trimfleet.proto.v1.{name}" for name in (*services, "BlobService")]
        listed = [*ours, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, self.server)
        for name in ours:
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        await self.server.start()
        try:
            log.info("serving", address=self._config.listen, tls=bool(self._credentials))
            systemd.notify("READY=1")
            if embedded:
                loop.add_reader(0, self._orphaned)
                with contextlib.suppress(BrokenPipeError):
                    os.write(1, b"ready\n")
            yield
        finally:
            await self.server.stop(None)
            if embedded and (path := channels.socket_path(self._config.listen)):
                with contextlib.suppress(OSError):  # The last one out succeeds.
                    path.parent.rmdir()

    async def run(
        self,
        services: list[str],
        chores: list[Coroutine[Any, Any, None]],
        drain: Callable[[], Awaitable[None]],
        *,
        embedded: bool,
    ) -> None:
        """Serves for as long as `run_until_drained` takes.

        An embedded daemon's standard input is a pipe from its parent. It closes however the parent
        ends, kill -9 included, and the daemon then leaves at once.
        """

        async def drained() -> None:
            await self._health.enter_graceful_shutdown()
            await drain()

        async with self._serving(services, embedded=embedded):
            await run_until_drained(self._config, self._credentials, self._signals, chores, drained)


def run_embedded(serve: Coroutine[Any, Any, None]) -> None:
    """Runs a daemon for the process that started it.

    The first line of output tells the parent `ready`, or the reason and the error.
    """
    systemd.configure_logs("error")
    try:
        asyncio.run(serve)
    except TrimfleetError as error:
        print(error.reason, error)

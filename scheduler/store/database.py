"""Runs transactions off the event loop, once each, and only while this scheduler leads."""

import asyncio
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa
import structlog

from trimfleet.core.errors import DiskFullError, TrimfleetError, UnavailableError, brief
from trimfleet.core.job import Job
from trimfleet.scheduler.store import lease
from trimfleet.scheduler.store.engines import Location, engine_for, migrate, opening
from trimfleet.scheduler.store.lease import DeposedError, Term

T = TypeVar("T")
_RETRY_PAUSE_S, _RENEWALS = 0.2, 8
log = structlog.get_logger()


def encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


def decoded(body: str, kind: type[T], number: int) -> T | None:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.DecodeError as error:
        log.warning(f"damaged {kind.__name__.lower()} skipped", number=number, error=str(error))
        return None


def jobs_in(rows: Sequence[Any]) -> list[Job]:
    return [job for row in rows if (job := decoded(row.body, Job, row.number))]


def _failure(error: sa.exc.DBAPIError) -> TrimfleetError:
    full = "disk" in str(error.orig) or getattr(error.orig, "sqlstate", "") == "53100"
    return (DiskFullError if full else TrimfleetError)(
        f"the scheduler's store failed: {brief(error.orig or error)}. Check its disk; what was "
        "committed is intact."
    )


class Database:
    """Runs the store's transactions, on one thread of its own.

    A write is durable when its call returns, and goes through if the caller is cancelled.
    PostgreSQL needs a `term` to write. Calls then wait while the server is away; and once the term
    is over they wait until `close`, so that no job takes the change of leaders for its own failure.
    """

    def __init__(
        self, location: Location, term: Term | None = None, *, reader: bool = False
    ) -> None:
        self._engine = engine_for(location, lease.session_of(term), snapshot=reader)
        self._location, self._term, self._writes = location, term, itertools.count(1)
        self._closing, self._closed = threading.Event(), asyncio.Event()
        if not (term or reader):
            with opening(location), self._engine.begin() as connection:
                migrate(connection, location)
        self._thread = ThreadPoolExecutor(1, "store")

    def close(self) -> None:
        self._closing.set()
        self._closed.set()
        self._thread.submit(self._engine.dispose)
        self._thread.shutdown(wait=self._term is None)  # A server may never answer.

    def _run(self, work: Callable[[sa.Connection], T], *, writes: bool) -> T:
        number, results = next(self._writes), list[T]()
        for tries in itertools.count():
            if self._term and self._closing.is_set():
                break
            try:
                with self._engine.begin() as connection:
                    # A commit may have gone through though its answer was lost.
                    if not (self._term and writes) or lease.fence(connection, self._term, number):
                        results.append(work(connection))
                return results[-1]
            except sa.exc.DBAPIError as error:
                if not (self._term and lease.is_outage(error)):
                    raise _failure(error) from error
                if not tries:
                    log.warning("waiting for the store", error=brief(error.orig or error))
                self._engine.dispose()
                self._closing.wait(_RETRY_PAUSE_S)
        raise DeposedError("the store is closed")

    def _submit(self, work: Callable[[sa.Connection], T], *, writes: bool) -> asyncio.Future[T]:
        if self._closing.is_set():
            raise UnavailableError("this scheduler has stopped leading")
        running = asyncio.wrap_future(self._thread.submit(self._run, work, writes=writes))
        running.add_done_callback(asyncio.Future.exception)  # Its caller may have gone.
        return asyncio.shield(running)

    async def transact(self, work: Callable[[sa.Connection], T], *, writes: bool = True) -> T:
        try:
            return await self._submit(work, writes=writes)
        except DeposedError:
            await self._closed.wait()
            raise UnavailableError("this scheduler has stopped leading") from None

    async def rows(self, query: sa.Select[Any]) -> Sequence[Any]:
        return await self.transact(lambda connection: connection.execute(query).all(), writes=False)

    async def execute(self, statement: sa.Executable) -> None:
        await self.transact(lambda connection: connection.execute(statement).close())

    async def _in_term(
        self, term: Term, work: Callable[[sa.Connection], object], *, writes: bool
    ) -> None:
        try:
            async with asyncio.timeout(term.lease_s):
                await self._submit(work, writes=writes)
        except TimeoutError:
            raise DeposedError(f"the store has not answered for {term.lease_s:g} s") from None
        except TrimfleetError as error:
            raise DeposedError(str(error)) from None

    async def keep_lead(self) -> None:
        """Keeps renewing the lease, and raises `DeposedError` when the term is over.

        It has its own connection, so that no long read holds a renewal up.
        """
        if term := self._term:
            with contextlib.closing(Database(self._location, term)) as own:
                while True:
                    await own._in_term(term, functools.partial(lease.beat, term=term), writes=False)
                    await asyncio.sleep(term.lease_s / _RENEWALS)

    async def resign(self) -> None:
        """Gives up the lead after the pending writes, so that a standby takes over at once."""
        if self._term:
            await self._in_term(self._term, lease.vacate, writes=True)

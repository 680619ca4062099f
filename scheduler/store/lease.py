"""Which of the schedulers on one PostgreSQL database leads.

The leader's writes and beats count up one row, provided that it still has their epoch. A standby
that sees the row stand still for a lease, by its own clock, raises the epoch. So no two clocks
need agree, and a leader that wakes from a freeze can write nothing.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from trimfleet.core.errors import UnavailableError, brief
from trimfleet.scheduler.store.engines import engine_for, migrate, opening, revision_of
from trimfleet.scheduler.store.schema import leader

# Besides a broken connection: a server that is starting, stopping or full, or is now a replica.
_OUTAGES = ("08", "57P", "53300", "25006", "25P03")


class DeposedError(Exception):
    """Another scheduler leads, or may."""


@dataclass(frozen=True)
class Term:
    """One scheduler's time as the leader. Each new term has a higher `epoch`."""

    epoch: int
    lease_s: float


def session_of(term: Term | None) -> str:
    return f"trimfleet leader {term.epoch}" if term else "trimfleet"


def is_outage(error: sa.exc.DBAPIError) -> bool:
    state = getattr(error.orig, "sqlstate", None)
    unanswered = state is None and isinstance(error, sa.exc.OperationalError)
    return error.connection_invalidated or unanswered or (state or "").startswith(_OUTAGES)


def fence(connection: sa.Connection, term: Term, number: int) -> bool:
    """Checks that the term still holds, and locks the leader's row until the transaction ends.

    Returns False if write `number` is committed already.
    """
    ours = leader.c.epoch == term.epoch
    counting = leader.update().where(ours, leader.c.writes < number).values(writes=number)
    if connection.execute(counting).rowcount:
        return True
    if connection.execute(sa.select(leader).where(ours)).first() is None:
        raise DeposedError("another scheduler has taken over")
    return False


def beat(connection: sa.Connection, term: Term) -> None:
    renewing = leader.update().where(leader.c.epoch == term.epoch).values(beats=leader.c.beats + 1)
    if not connection.execute(renewing).rowcount:
        raise DeposedError("another scheduler has taken over")


def vacate(connection: sa.Connection) -> None:
    connection.execute(leader.update().values(holder="", address=""))


class Claim:
    """One scheduler's bid to lead. Its calls block. `holder` is the same after a restart."""

    def __init__(
        self,
        url: str,
        holder: str,
        address: str,
        lease_s: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._url, self._holder, self._address = url, holder, address
        self._lease_s, self._clock, self._engine = lease_s, clock, engine_for(url)
        with opening(url), self._engine.begin() as connection:
            # Otherwise only a leader migrates, since an older one may still be at work.
            if not (revision_of(connection, url) and sa.inspect(connection).has_table(leader.name)):
                migrate(connection, url)
            row = connection.execute(sa.select(leader)).one()
        self.site: str = row.site
        self.leader: str = row.address
        self.never_led = not row.epoch
        self._own_epoch = row.epoch if row.holder == holder else None
        self._seen: tuple[Any, float] = (None, 0.0)

    def close(self) -> None:
        self._engine.dispose()

    def _is_free(self, row: Any) -> bool:
        if row != self._seen[0]:
            self._seen = (row, self._clock())
        lapsed = self._clock() - self._seen[1] > row.lease_s
        return bool(lapsed or not row.holder or row.epoch == self._own_epoch)

    def _evict(self, epoch: int) -> None:
        """Ends the last leader's sessions. One that froze in a transaction holds the row."""
        sessions = sa.text(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE datname = current_database() AND application_name = :name"
        )
        with contextlib.suppress(sa.exc.ProgrammingError), self._engine.begin() as connection:
            connection.execute(sessions, {"name": session_of(Term(epoch, 0))})

    def _take(self, row: Any) -> Term | None:
        term = Term(row.epoch + 1, self._lease_s)
        mine = {"holder": self._holder, "address": self._address, "lease_s": term.lease_s}
        unchanged = (
            leader.c.epoch == row.epoch,
            leader.c.writes == row.writes,
            leader.c.beats == row.beats,
        )
        with self._engine.begin() as connection:
            connection.exec_driver_sql("SET LOCAL lock_timeout = '2s'")
            taking = leader.update().where(*unchanged).values(epoch=term.epoch, writes=0, **mine)
            if not connection.execute(taking).rowcount:
                return None
            connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
            migrate(connection, self._url)
            self._own_epoch = term.epoch
        return term

    def look(self) -> Term | None:
        """Takes the lead if it is free. Raises `UnavailableError` while the server is away."""
        try:
            with self._engine.begin() as connection:
                row = connection.execute(sa.select(leader)).one()
            self.leader = row.address
            if not self._is_free(row):
                return None
            self._evict(row.epoch)
            return self._take(row)
        except sa.exc.DBAPIError as error:
            self._seen = (None, 0.0)  # The leader may have been kept from writing too.
            self._engine.dispose()
            raise UnavailableError(brief(error.orig or error)) from None

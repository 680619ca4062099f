"""Where the time of past jobs went, which forecasts learn from."""

import sqlalchemy as sa

from trimfleet.scheduler.data.timing import Timing
from trimfleet.scheduler.store import schema
from trimfleet.scheduler.store.database import Database, decoded, encode

_COLUMNS = schema.timings.c
_KEPT = 100


class Timings:
    """The store's table of finished jobs' timings."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def latest(self, family: str = "") -> list[Timing]:
        """The latest timings of that family, or of any, oldest first."""
        query = sa.select(schema.timings).order_by(_COLUMNS.number.desc()).limit(_KEPT)
        query = query.where(_COLUMNS.family == family) if family else query
        rows = await self._database.rows(query)
        return [found for row in rows[::-1] if (found := decoded(row.body, Timing, row.number))]

    async def add(self, timing: Timing) -> None:
        """Stores a timing, and keeps only the newest few of its family."""
        alike = _COLUMNS.family == timing.family
        kept = sa.select(_COLUMNS.number).where(alike).order_by(_COLUMNS.number.desc()).limit(_KEPT)

        def write(connection: sa.Connection) -> None:
            row = {"family": timing.family, "body": encode(timing)}
            connection.execute(schema.timings.insert(), row)
            connection.execute(schema.timings.delete().where(alike, _COLUMNS.number.not_in(kept)))

        await self._database.transact(write)

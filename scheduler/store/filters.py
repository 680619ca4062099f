"""The filter's versions."""

import time

import sqlalchemy as sa

from trimfleet.core.errors import NotFoundError
from trimfleet.core.knowledge import FilterMode, FilterVersion
from trimfleet.scheduler.store import schema
from trimfleet.scheduler.store.database import Database

_COLUMNS = schema.filters.c
_KEPT = 20


class Filters:
    """The store's table of the filter's versions."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def versions(self) -> list[FilterVersion]:
        """Newest first."""
        columns = (_COLUMNS[name] for name in FilterVersion.__struct_fields__)
        rows = await self._database.rows(sa.select(*columns).order_by(_COLUMNS.number.desc()))
        return [
            FilterVersion(r.number, FilterMode(r.mode), r.at, r.origin, r.adopted) for r in rows
        ]

    async def weights(self, number: int) -> bytes:
        rows = await self._database.rows(
            sa.select(_COLUMNS.weights).where(_COLUMNS.number == number)
        )
        if not rows:
            raise NotFoundError(f"there is no filter {number}. See `trimfleet filter list`.")
        return bytes(rows[0].weights)

    async def last_trial(self, mode: FilterMode) -> int:
        """The number of the store's last trial when a version was last added."""
        newest = sa.select(_COLUMNS.last_trial).order_by(_COLUMNS.number.desc()).limit(1)
        rows = await self._database.rows(newest.where(_COLUMNS.mode == mode.value))
        return rows[0].last_trial if rows else 0

    async def add(
        self, mode: FilterMode, origin: str, weights: bytes, last_trial: int, *, adopted: bool
    ) -> FilterVersion:
        """Stores a new version.

        Keeps the newest few of each mode, adopted and not, so the one in use always stays.
        """
        at, alike = time.time(), (_COLUMNS.mode == mode.value, _COLUMNS.adopted == adopted)
        row = {"mode": mode.value, "at": at, "origin": origin, "adopted": adopted}
        insert = schema.filters.insert().values(**row, weights=weights, last_trial=last_trial)
        kept = (
            sa.select(_COLUMNS.number).where(*alike).order_by(_COLUMNS.number.desc()).limit(_KEPT)
        )

        def write(connection: sa.Connection) -> int:
            number: int = connection.execute(insert.returning(_COLUMNS.number)).scalar_one()
            connection.execute(schema.filters.delete().where(*alike, _COLUMNS.number.not_in(kept)))
            return number

        return FilterVersion(await self._database.transact(write), mode, at, origin, adopted)

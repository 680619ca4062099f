"""The allocations that pools have asked of Slurm."""

from collections.abc import Sequence

import sqlalchemy as sa

from trimfleet.scheduler.data.allocation import Allocation
from trimfleet.scheduler.store import schema
from trimfleet.scheduler.store.database import Database, decoded, encode

_COLUMNS = schema.allocations.c
REMEMBERED = 200
"""Ended allocations that are kept for each pool."""


class Allocations:
    """The store's table of Slurm allocations."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def all(self) -> list[Allocation]:
        """Oldest first."""
        rows = await self._database.rows(sa.select(schema.allocations).order_by(_COLUMNS.number))
        return [found for row in rows if (found := decoded(row.body, Allocation, row.number))]

    async def save(self, allocations: Sequence[Allocation]) -> None:
        table = schema.allocations
        rows = [
            {"id": a.id, "pool": a.pool, "live": a.live, "body": encode(a)} for a in allocations
        ]

        def write(connection: sa.Connection) -> None:
            for row in rows:
                if not connection.execute(
                    table.update().where(_COLUMNS.id == row["id"]).values(row)
                ).rowcount:
                    connection.execute(table.insert(), row)
            for pool in {row["pool"] for row in rows if not row["live"]}:
                ended = (_COLUMNS.pool == pool, ~_COLUMNS.live)
                kept = sa.select(_COLUMNS.number).where(*ended).order_by(_COLUMNS.number.desc())
                connection.execute(
                    table.delete().where(*ended, _COLUMNS.number.not_in(kept.limit(REMEMBERED)))
                )

        if rows:
            await self._database.transact(write)

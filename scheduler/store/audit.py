"""The audit log. No entry is ever changed, and only old ones are deleted."""

import math

import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import asdict

from trimfleet.core.audit import AuditEntry
from trimfleet.scheduler.data.teams import Visible
from trimfleet.scheduler.store import schema
from trimfleet.scheduler.store.database import Database

_COLUMNS = schema.audit.c
_PRUNED_A_STEP = 2000


class AuditFilter(Struct, frozen=True):
    """Which entries are wanted. An empty text fits all; `team` is the user's or the job's."""

    since: float = 0.0
    until: float = math.inf
    team: str = ""
    user: str = ""
    action: str = ""
    job: str = ""


def insert(connection: sa.Connection, entry: AuditEntry) -> None:
    connection.execute(schema.audit.insert(), asdict(entry))


def _visible_to(teams: frozenset[str]) -> sa.ColumnElement[bool]:
    """An entry about a job is for that job's team alone, since it names the job."""
    return _COLUMNS.job_team.in_(teams) | ((_COLUMNS.job == "") & _COLUMNS.team.in_(teams))


class Audit:
    """The store's table of who did what."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, *entries: AuditEntry) -> None:
        def write(connection: sa.Connection) -> None:
            for entry in entries:
                insert(connection, entry)

        await self._database.transact(write)

    async def prune(self, before: float) -> None:
        """Deletes the entries from before that time, oldest first and in steps."""
        oldest = sa.select(_COLUMNS.number).order_by(_COLUMNS.number).limit(_PRUNED_A_STEP)
        step = schema.audit.delete().where(_COLUMNS.number.in_(oldest), _COLUMNS.at < before)
        while await self._database.transact(lambda connection: connection.execute(step).rowcount):
            pass

    async def page(
        self, size: int, after: int | None, wanted: AuditFilter, teams: Visible = None
    ) -> tuple[list[AuditEntry], int]:
        """Entries, newest first, and the `after` of the next page; 0 if there is none.

        With `teams`, only those about their jobs, and their users' entries about no job.
        """
        query = sa.select(schema.audit).order_by(_COLUMNS.number.desc()).limit(size + 1)
        query = query.where(_COLUMNS.at >= wanted.since, _COLUMNS.at < wanted.until)
        for name in ("user", "action", "job"):
            if value := getattr(wanted, name):
                query = query.where(_COLUMNS[name] == value)
        if wanted.team:
            query = query.where((_COLUMNS.team == wanted.team) | (_COLUMNS.job_team == wanted.team))
        if teams is not None:
            query = query.where(_visible_to(teams))
        if after is not None:
            query = query.where(_COLUMNS.number < after)
        rows = await self._database.rows(query)
        entries = [
            AuditEntry(*(getattr(row, name) for name in AuditEntry.__struct_fields__))
            for row in rows[:size]
        ]
        return entries, rows[size - 1].number if len(rows) > size else 0

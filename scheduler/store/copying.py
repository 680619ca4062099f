"""Copies one moment of a store into an empty one, of either kind and of any known revision."""

import sqlalchemy as sa

from trimfleet.core.errors import BadInputError
from trimfleet.scheduler.store import schema
from trimfleet.scheduler.store.engines import (
    Location,
    migrate,
    name_of,
    opening,
    revision_of,
)

_ROWS_AT_ONCE = 2000
_BOOKKEEPING = ("alembic_version", schema.leader.name)


def _tables(connection: sa.Connection) -> list[sa.Table]:
    """Our tables as that database has them, parents first, without any other program's."""
    found = sa.MetaData()
    found.reflect(connection, only=lambda name, _: name in schema.metadata.tables)
    return [table for table in found.sorted_tables if table.name not in _BOOKKEEPING]


def _require_empty(target: sa.Connection, location: Location) -> None:
    if revision_of(target, location):
        raise BadInputError(
            f"{name_of(location)} is a store already, and nothing is overwritten. Give an empty "
            "database, and start no scheduler on it first."
        )


def _copy_table(source: sa.Connection, target: sa.Connection, table: sa.Table) -> int:
    # The schema's own types, since reflected ones would not mend what PostgreSQL refuses.
    types, names = schema.metadata.tables[table.name].c, table.c.keys()
    columns = (sa.column(name, types[name].type if name in types else None) for name in names)
    query = (into := sa.table(table.name, *columns)).select()
    count = 0
    for rows in (
        source.execute(query.execution_options(yield_per=_ROWS_AT_ONCE)).mappings().partitions()
    ):
        target.execute(into.insert(), [dict(row) for row in rows])
        count += len(rows)
    if target.dialect.name == "postgresql" and "number" in table.c:
        sequence = sa.func.pg_get_serial_sequence(table.name, "number")
        target.execute(sa.select(sa.func.setval(sequence, sa.func.max(table.c.number))))
    return count


def copy_rows(
    source: sa.Connection, origin: Location, target: sa.Connection, to: Location
) -> dict[str, int]:
    """Returns the rows of each table. The copy has the same revision, and no leader."""
    revision = revision_of(source, origin)
    if revision is None:
        raise BadInputError(f"{name_of(origin)} is empty. Check --store or --state.")
    with opening(to):
        _require_empty(target, to)
        migrate(target, to, revision)
    counts = {table.name: _copy_table(source, target, table) for table in _tables(target)}
    if isinstance(to, str):  # Its schedulers need the lease before they may migrate.
        migrate(target, to)
    return counts

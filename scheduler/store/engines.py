"""Opens SQLite or PostgreSQL, and brings the schema up to date."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from trimfleet.core.errors import BadInputError, brief

Location = Path | str
"""A SQLite file, or a PostgreSQL URL."""

# A server that has vanished is noticed within seconds, unless the URL says otherwise.
_PATIENCE = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
}
_MIGRATION_LOCK = 0x7472696D


def _settings(url: str) -> dict[str, Any]:
    """A PostgreSQL URL's settings. No message repeats the URL, which may hold a password."""
    import psycopg  # Not loaded by a scheduler on SQLite.

    with contextlib.suppress(psycopg.Error):
        # After a bare @ or / in the password, the rest of that would be taken for a host or a name.
        if re.match("postgres(ql)?://", url):
            settings: dict[str, Any] = psycopg.conninfo.conninfo_to_dict(url)
            shown = f"{settings.get('host')}{settings.get('dbname')}"
            if "@" not in shown and re.fullmatch("[0-9,]*", settings.get("port", "")):
                return settings
    raise BadInputError(
        "the store is not a URL such as postgresql://USER@HOST/DATABASE. Write special characters "
        "as %40 and the like. For SQLite, leave it out: that is kept in --state."
    )


def _primary_only(settings: dict[str, Any]) -> dict[str, str]:
    """The setting that makes libpq pick the primary.

    Of several hosts, libpq would take the first that answers, though it is a replica. One host is
    taken as it is: a backup may read a replica, and a standby may wait on one.
    """
    hosts = (settings.get(key) or os.getenv(f"PG{key.upper()}", "") for key in ("host", "hostaddr"))
    return {"target_session_attrs": "read-write"} if "," in "".join(hosts) else {}


def name_of(location: Location) -> str:
    if isinstance(location, Path):
        return str(location)
    settings = _settings(location)
    return f"postgresql://{settings.get('host', '')}/{settings.get('dbname', '')}"


def _sqlite(path: Path, begin: str) -> sa.Engine:
    # One connection: older SQLite can corrupt a WAL database that has concurrent writers.
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        poolclass=sa.StaticPool,
        connect_args={"check_same_thread": False, "isolation_level": None, "timeout": 30},
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")

    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(begin))
    return engine


def engine_for(
    location: Location, session: str = "trimfleet", *, snapshot: bool = False
) -> sa.Engine:
    """An SQLAlchemy engine for the store.

    A `snapshot` only reads: each transaction sees one moment, and holds no writer up.
    """
    if isinstance(location, Path):
        # A transaction that begins as a read fails, without waiting, when it comes to write.
        return _sqlite(location, "BEGIN" if snapshot else "BEGIN IMMEDIATE")
    settings = _settings(location)
    ours = {"application_name": session, "client_encoding": "utf8"}
    return sa.create_engine(
        "postgresql+psycopg://",
        connect_args=_PATIENCE | _primary_only(settings) | settings | ours,
        isolation_level="REPEATABLE READ" if snapshot else "READ COMMITTED",
        pool_size=1,
    )


@contextlib.contextmanager
def opening(location: Location) -> Iterator[None]:
    """Puts the database's refusal into words for whoever named it."""
    try:
        yield
    except sa.exc.DBAPIError as error:
        way = (
            "Restore or move it, or give another --state."
            if isinstance(location, Path)
            else "Check the URL, that the server runs, and that the user owns that database."
        )
        raise BadInputError(
            f"cannot use {name_of(location)}: {brief(error.orig or error)}. {way}"
        ) from None


def _config() -> Config:
    config, migrations = Config(), str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", migrations.replace("%", "%%"))
    return config


def revision_of(connection: sa.Connection, location: Location) -> str | None:
    """The schema's revision, or None for an empty database. Refuses one that is unknown here."""
    revision = MigrationContext.configure(connection).get_current_revision()
    known = (each.revision for each in ScriptDirectory.from_config(_config()).walk_revisions())
    if revision and revision not in known:
        raise BadInputError(f"a newer trimfleet wrote {name_of(location)}. Upgrade trimfleet.")
    return revision


def is_current(connection: sa.Connection, location: Location) -> bool:
    return (
        revision_of(connection, location)
        == ScriptDirectory.from_config(_config()).get_current_head()
    )


def migrate(connection: sa.Connection, location: Location, revision: str = "head") -> None:
    if isinstance(location, str):
        encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
        if encoding != "UTF8":
            raise BadInputError(
                f"{name_of(location)} is in {encoding}, which cannot hold every name. Create it "
                "with `createdb --encoding UTF8 --template template0`."
            )
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    revision_of(connection, location)
    config = _config()
    config.attributes["connection"] = connection
    command.upgrade(config, revision)

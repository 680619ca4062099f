import asyncio
import contextlib
import sqlite3

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from trimfleet.core.errors import BadInputError
from trimfleet.core.job import Event, Job, TuneSpec
from trimfleet.core.model import Source
from trimfleet.core.space import Candidate
from trimfleet.core.subject import Subject
from trimfleet.core.trial import Conditions, Limits, Outcome, Trial
from trimfleet.scheduler.records import Record
from trimfleet.scheduler.store import Store, schema
from trimfleet.scheduler.store.database import connect, encode


def test_the_migrations_build_the_schema(tmp_path):
    with connect(tmp_path / "100% db").connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_a_first_version_store_is_upgraded_with_its_groups_and_events(tmp_path):
    job = Job("j", "name", TuneSpec(Source("")), 0.0, group="g")
    with sa.create_engine(f"sqlite:///{tmp_path}/db").begin() as connection:
        config = Config()
        config.set_main_option("script_location", "trimfleet.scheduler.store:migrations")
        config.attributes["connection"] = connection
        command.upgrade(config, "1")
        for row in ((1, "j", encode(job)), (2, "damaged", "{")):
            connection.exec_driver_sql("insert into jobs values (?, ?, 'done', 'me', ?)", row)
        connection.exec_driver_sql("insert into events values ('j', 1, 0, 'started', 'hello')")

    async def read():
        with contextlib.closing(Store(tmp_path / "db")) as store:
            return await store.group("g"), await store.events("j", 0)

    assert asyncio.run(read()) == ([job], [Event(1, 0, "started", "hello")])


def test_a_newer_store_is_refused(tmp_path):
    connect(tmp_path / "db").dispose()
    with sqlite3.connect(tmp_path / "db") as database:
        database.execute("update alembic_version set version_num = '9999'")
    with pytest.raises(BadInputError, match="newer trimfleet"):
        connect(tmp_path / "db")


def test_trials_keep_to_their_class_and_a_damaged_one_is_skipped(tmp_path):
    trials = [
        Trial(Candidate("w", "s", n), Outcome.INVALID, Conditions(1), Limits()) for n in range(3)
    ]

    async def fill():
        with contextlib.closing(Store(tmp_path / "db")) as store:
            for name in ("here", "there"):
                job = Job(
                    name, "'; drop table jobs; --", TuneSpec(Source("")), 0.0, device_class=name
                )
                await store.add_request("me", name, [job], [job])
                subject = Subject("w", name, "conv", "", {}, {})
                records = [Record(f"{name}{n}", 0.0, subject, t) for n, t in enumerate(trials)]
                await store.save(job, records=records)

    async def read():
        with contextlib.closing(Store(tmp_path / "db")) as store:
            return await store.trials.of("here", ["w"])

    asyncio.run(fill())
    with sqlite3.connect(tmp_path / "db") as database:
        database.execute("update trials set body = substr(body, 1, 30) where attempt_id = 'here1'")
    assert asyncio.run(read()) == [("here", trials[0]), ("here", trials[2])]

"""The store of 0.1.0 migrates whole, on SQLite and on PostgreSQL."""

import contextlib
import shutil
import sqlite3

import msgspec
import pytest
import sqlalchemy as sa
from compatibility.make_fixtures import HERE

from support.stores import behind_its_back, with_store
from trimfleet.core.history import Grouping
from trimfleet.core.job import Job
from trimfleet.core.trial import Trial
from trimfleet.scheduler.pages.tally import tally
from trimfleet.scheduler.store import schema
from trimfleet.scheduler.store.copying import copy_rows


@pytest.fixture
def released(tmp_path):
    return shutil.copy(HERE / "releases/0.1.0/state/scheduler/trimfleet.db", tmp_path / "old.db")


def rows_of(path, query):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute(query).fetchall()


def copied(origin, to):
    with behind_its_back(origin) as source, behind_its_back(to) as target:
        copy_rows(source, origin, target, to)
    return to


def derived_rows(location):
    """Without the columns that say when something happened."""
    with behind_its_back(location) as connection:
        return {
            table.name: sorted(
                connection.execute(
                    sa.select(*(c for c in table.c if c.name not in ("day", "ended_at")))
                )
            )
            for table in (schema.summaries, schema.job_blobs, schema.job_pairs, schema.tallies)
        }


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_jobs_events_trials_and_usage_are_the_same(released, kind, request, tmp_path):
    bodies = rows_of(released, "select body from jobs order by number")
    jobs = [msgspec.json.decode(body, type=Job) for (body,) in bodies]
    events = rows_of(released, "select job_id, number, at, kind, message from events")
    trials = rows_of(released, "select job_id, body from trials order by number")
    assert len(jobs) == 3 and len(events) > 9 and len(trials) > 12
    location = released
    if kind == "postgresql":  # The rows go in at revision 3, and are migrated there.
        location = copied(released, request.getfixturevalue("postgres").create())

    async def check(store):
        assert await store.page(9, None, teams=frozenset({"user/local"})) == (jobs[::-1], 0)
        for job in jobs:
            found = [
                (job.id, e.number, e.at, e.kind, e.message) for e in await store.events(job.id, 0)
            ]
            assert found == sorted(each for each in events if each[0] == job.id)
            own = [msgspec.json.decode(body, type=Trial) for by, body in trials if by == job.id]
            assert await store.trials.by(job.id) == own
        usages = [job.usage for job in jobs]
        money = pytest.approx(sum(usage.agents.money for usage in usages))
        for by in set(Grouping) - {Grouping.MODEL}:
            (total,) = await store.usage.totals(by, currency="EUR")
            assert (total.jobs, total.money, total.currency) == (3, money, "EUR")
            assert total.trials == sum(job.progress.trials for job in jobs)
            assert total.cpu_s == pytest.approx(sum(usage.cpu_s for usage in usages))
            joules = sum(entry.joules for usage in usages for entry in usage.energy)
            assert (total.measured_j, total.estimated_j) == (None, pytest.approx(joules))
        assert (await store.usage.spent("user/local", 0, currency="EUR")).money == money
        assert (await tally(store, "EUR")).money == money

    with_store(location, check)

    async def add_afresh(store):
        await store.add_request("local", "r", jobs, jobs)

    # The migration has written what today's store would, and a copy carries all of it.
    with_store(tmp_path / "afresh.db", add_afresh)
    migrated = derived_rows(copied(location, tmp_path / "copy.db"))
    for name, rows in derived_rows(tmp_path / "afresh.db").items():
        assert [pytest.approx(tuple(row)) for row in rows] == list(map(tuple, migrated[name]))

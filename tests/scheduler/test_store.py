"""What every store must do, on SQLite and on PostgreSQL alike."""

import time

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec.structs import replace

from support.stores import NASTY, added, behind_its_back, job_named, opened, records_of, with_store
from trimfleet.core.errors import BadInputError, NotFoundError, TrimfleetError
from trimfleet.core.job import Event, JobState
from trimfleet.core.knowledge import FilterMode
from trimfleet.core.trial import Outcome
from trimfleet.core.tune_spec import Search
from trimfleet.scheduler.data.allocation import Allocation, Ending
from trimfleet.scheduler.data.timing import Size, Timing
from trimfleet.scheduler.pages.tally import tally
from trimfleet.scheduler.store import schema
from trimfleet.scheduler.store.allocations import REMEMBERED
from trimfleet.scheduler.store.database import encode
from trimfleet.scheduler.store.engines import migrate


def test_the_migrations_build_the_schema(location):
    with behind_its_back(location) as connection:
        migrate(connection, location)
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


@pytest.mark.parametrize("revision", ["1", "2"])
def test_an_older_store_is_upgraded_with_its_groups_and_events(location, revision):
    job = job_named("j", group="g")
    with behind_its_back(location) as connection:
        migrate(connection, location, "1")
        insert = sa.text(
            "insert into jobs (id, state, owner, body) values (:id, 'done', 'me', :body)"
        )
        connection.execute(
            insert, [{"id": "j", "body": encode(job)}, {"id": "damaged", "body": "{"}]
        )
        connection.exec_driver_sql("insert into events values ('j', 1, 0, 'started', 'hello')")
        migrate(connection, location, revision)

    async def read(store):
        return await store.group("g"), await store.events("j", 0)

    assert with_store(location, read) == ([job], [Event(1, 0, "started", "hello")])


def test_a_newer_store_is_refused(location):
    with behind_its_back(location) as connection:
        migrate(connection, location)
        connection.exec_driver_sql("update alembic_version set version_num = '9999'")
    with pytest.raises(BadInputError, match="newer trimfleet"), opened(location):
        pass


def test_trials_keep_to_their_class_and_a_damaged_one_is_skipped(location):
    async def fill(store):
        for name in ("here", "there"):
            await store.save(await added(store, name), records=records_of(name, 3))

    with_store(location, fill)
    with behind_its_back(location) as connection:
        connection.exec_driver_sql(
            "update trials set body = substr(body, 1, 30) where attempt_id = 'here1'"
        )
    first, _, last = (record.trial for record in records_of("here", 3))
    assert with_store(location, lambda store: store.trials.of("here", ["w"])) == [
        ("here", first),
        ("here", last),
    ]
    assert with_store(location, lambda store: store.trials.known("here", ["w", "x"])) == {"w"}


def test_jobs_are_paged_and_found_and_any_text_stays_text(location):
    async def check(store):
        jobs = [
            await added(store, f"j{n}", owner="ab"[n % 2], group=f"g{n // 3}") for n in range(5)
        ]
        jobs[1].state, at = JobState.DONE, 1_800_000_000.123456
        events = [Event(0, at, "k", NASTY, {"x": 1e-300}), Event(0, at, "k", "a\0b")]
        await store.save(jobs[1], events=events)
        page, after = await store.page(2, None, "a")
        assert page == [jobs[4], jobs[2]] and await store.page(2, after, "a") == ([jobs[0]], 0)
        assert (
            await store.jobs_in(JobState.DONE)
            == await store.jobs_of_request("b", "j1")
            == [jobs[1]]
        )
        assert await store.group("g1") == jobs[3:]
        assert await store.events("j1", 0) == [
            replace(events[0], number=1),
            Event(2, at, "k", "a␀b"),
        ]
        assert await store.events("j1", 2**62) == []
        with pytest.raises(NotFoundError):
            await store.job("j1\0")
        for address, drained in ((NASTY, True), (NASTY, True), ("b", True), ("b", False)):
            await store.set_drained(address, drained=drained)
        assert await store.drained() == [NASTY]

    with_store(location, check)


def test_the_tally_counts_each_job_once_as_jobs_come_and_end(location):
    async def check(store):
        first = await added(store, "first")
        for number in range(4):
            await added(store, f"j{number}", state=JobState.DONE)
        assert (await tally(store, "USD")).jobs == {JobState.RUNNING: 1, JobState.DONE: 4}
        await store.save(replace(first, state=JobState.DONE))
        await added(store, "last", state=JobState.PAUSED)
        for _ in range(2):
            assert (await tally(store, "USD")).jobs == {JobState.PAUSED: 1, JobState.DONE: 5}

    with_store(location, check)


def test_a_save_is_whole_or_not_at_all(location):
    async def check(store):
        job = await added(store, "j")
        await store.save(job, records=records_of("c", 1))
        with pytest.raises(TrimfleetError):
            await store.save(
                replace(job, activity="new"),
                records=records_of("c", 2),
                events=[Event(0, 0, "", "")],
            )
        assert await store.job("j") == job and len(await store.trials.by("j")) == 1
        await store.save(job, events=[Event(0, 0, "", "")])
        assert [event.number for event in await store.events("j", 0)] == [1]

    with_store(location, check)


def test_trials_are_imported_superseded_and_pruned(location):
    async def check(store):
        old = records_of("c", 3)
        assert [await store.trials.add(old[:2]), await store.trials.add(old)] == [2, 1]
        job = await added(store, "again", search=Search(retune=True), state=JobState.DONE)
        new = replace(old[0], id="new", at=time.time(), trial=replace(old[0].trial, agent="b"))
        await store.save(job, records=[new])
        assert await store.trials.latest(9) == [new]
        assert await store.trials.prune(3600, "", dry_run=False) == 0  # They go only together.
        assert await store.trials.prune(None, "b", dry_run=False) == 1
        assert [record async for page in store.trials.all() for record in page] == old
        assert await store.trials.prune(3600, "", dry_run=False) == 3
        assert await store.trials.device_classes() == []
        await store.trials.add(old[:1])
        assert await store.trials.last_number() == 5

    with_store(location, check)


@pytest.mark.parametrize(
    ("state", "outcome", "left"),
    [
        (JobState.DONE, Outcome.OK, {"new"}),
        (JobState.DONE, Outcome.TIMEOUT, {"good", "new"}),
        (JobState.RUNNING, Outcome.OK, {"good", "bad", "new"}),
        (JobState.FAILED, Outcome.OK, {"good", "bad", "new"}),
        (JobState.CANCELLED, Outcome.OK, {"good", "bad", "new"}),
    ],
)
def test_only_a_retune_that_succeeds_replaces_good_trials(location, state, outcome, left):
    def record(name, outcome):
        (any_record,) = records_of("c", 1)
        return replace(any_record, id=name, trial=replace(any_record.trial, outcome=outcome))

    async def check(store):
        await store.trials.add([record("good", Outcome.OK), record("bad", Outcome.RUNTIME_ERROR)])
        job = await added(store, "again", search=Search(retune=True), state=JobState.RUNNING)
        await store.save(job, records=[record("new", outcome)])
        job.state = state
        await store.save(job)
        assert {each.id async for page in store.trials.all() for each in page} == left

    with_store(location, check)


def test_filters_allocations_and_timings_keep_their_newest(location):
    async def check(store):
        for number in range(22):
            await store.filters.add(FilterMode.ON, "", bytes([0, number]), 2**40, adopted=True)
        assert [each.number for each in await store.filters.versions()] == list(range(22, 2, -1))
        assert await store.filters.weights(22) == b"\0\x15"
        assert await store.filters.last_trial(FilterMode.ON) == 2**40
        allocations = [Allocation(f"a{n}", "p", "", 1.0, n) for n in range(REMEMBERED + 2)]
        await store.allocations.save(allocations)
        for each in allocations[1:]:
            each.end(0, Ending.LEFT)
        await store.allocations.save(allocations)
        assert await store.allocations.all() == [allocations[0], *allocations[2:]]
        timings = [Timing(family, Size("model", 1, 2, 3, 4), ()) for family in "aba"]
        for each in timings:
            await store.timings.add(each)
        assert [await store.timings.latest("a"), await store.timings.latest()] == [
            timings[::2],
            timings,
        ]

    with_store(location, check)

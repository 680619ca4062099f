"""What a deleted job leaves in the store, and what the sweeper makes of the folder of blobs."""

import asyncio
import os
import time

import pytest
from msgspec.structs import replace

from support.stores import added, behind_its_back, records_of, with_store
from trimfleet.core.cost import Cost
from trimfleet.core.errors import BadInputError, NotFoundError
from trimfleet.core.history import Grouping
from trimfleet.core.job import Event, JobState
from trimfleet.core.space import Candidate
from trimfleet.core.system.blobs import Blobs, blobs_in
from trimfleet.core.system.files import partial_name
from trimfleet.core.text.config import read_config
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.jobs.tuning.warm_start import recall
from trimfleet.scheduler.maintenance.retention import Retention
from trimfleet.scheduler.maintenance.stocktaking import take_inventories
from trimfleet.scheduler.maintenance.sweeping import Sweeper
from trimfleet.scheduler.pages.tally import tally
from trimfleet.scheduler.store.inventories import Inventories, Inventory


async def delete_all(store, blobs):
    await Retention(store, Sweeper(blobs, store)).delete_ended_before(time.time() + 1)


def test_a_tombstone_keeps_totals_trials_and_verdicts(location, tmp_path):
    lost, won = Candidate("w", "s", 1), Candidate("w", "s", 2)

    async def check(store):
        job = await added(store, "old", team="red", group="g", tags={"a": "1"})
        job.tags = {"a": "2"}
        await store.save(job, events=[Event(0, 0, "tagged", "")])
        job.progress.overruled, job.progress.upheld = {"w": lost.key}, {"w": won.key}
        job.usage.add(Cost(device_s=2))
        job.state = JobState.DONE
        await store.save(job, records=records_of("c", 2))
        later = await added(store, "later", group="h", device_class="c")

        async def figures():
            totals = await store.usage.totals(Grouping.TAG)
            return totals, await tally(store, "USD"), await store.usage.spent("red", 0)

        before = await figures(), await recall(store, later, ["w"])
        assert [total.key for total in before[0][0]] == ["", "a=2"] and before[1].overruled
        await delete_all(store, Blobs(tmp_path / "blobs"))
        assert (await figures(), await recall(store, later, ["w"])) == before
        assert await store.page(9, None) == ([later], 0) and await store.group("g") == []
        assert len(await store.trials.latest(9, lambda team: team == "red")) == 2
        with pytest.raises(NotFoundError):
            await store.save(job)
        await store.add_cost("old", Cost(device_s=3))
        totals, live, spent = await figures()
        assert (totals[1].key, totals[1].device_s, live.device_s, spent.device_s) == (
            "a=2",
            5,
            5,
            5,
        )
        assert await store.jobs_among(["old"]) == []

    with_store(location, check)


def test_a_damaged_job_does_not_hold_retention_up(tmp_path, monkeypatch):
    monkeypatch.setattr("trimfleet.scheduler.maintenance.retention._JOBS_AT_ONCE", 1)

    async def fill(store):
        for name in ("damaged", "sound"):
            await added(store, name, state=JobState.DONE)

    async def check(store):
        await delete_all(store, Blobs(tmp_path / "blobs"))
        assert await store.deleted_among(["damaged", "sound"]) == {"sound"}

    with_store(path := tmp_path / "db", fill)
    with behind_its_back(path) as connection:
        connection.exec_driver_sql("update jobs set body = '{' where id = 'damaged'")
    with_store(path, check)


def test_deleting_spares_held_blobs_and_those_of_unknown_jobs(tmp_path):
    blobs = Blobs(tmp_path / "blobs")
    inventories = Inventories(blobs.folder)
    held, listed, own = blobs.add(b"1", holder="running"), blobs.add(b"2"), blobs.add(b"3")
    inventories.add(unknown := Inventory.named("elsewhere", [listed]))
    inventories.add(Inventory.named("c", [own, listed]))  # A crash left this one behind.

    async def check(store):
        for name, digest in zip("abc", (held, listed, own), strict=True):
            await added(store, name, state=JobState.DONE, analysis=digest)
        job = await added(store, "d", analysis=(earlier := blobs.add(b"4")))
        await store.save(replace(job, state=JobState.DONE, analysis=blobs.add(b"5")))
        assert await store.job_blobs.needed([earlier]) == set()
        await delete_all(store, blobs)

    with_store(tmp_path / "db", check)
    assert {path.name for path in blobs_in(blobs.folder)} == {held, listed}
    assert inventories.names() == {unknown.name}


def test_the_start_and_the_sweep_write_missing_inventories(tmp_path):
    blobs = Blobs(tmp_path / "blobs")
    inventories = Inventories(blobs.folder)
    inventories.folder.mkdir()
    os.utime(orphan := blobs.path(blobs.add(b"never submitted")), (0, 0))
    (broken_off := partial_name(blobs.folder)).touch()
    os.utime(broken_off, (0, 0))

    async def check(store):
        paused = await added(store, "paused", state=JobState.PAUSED, analysis=blobs.add(b"1"))
        done = await added(store, "done", state=JobState.DONE, analysis=blobs.add(b"2"))
        await take_inventories(blobs.folder, store)
        assert inventories.names() == {Inventory.of(paused).name}
        sweeping = asyncio.create_task(Sweeper(blobs, store).keep_swept())
        async with asyncio.timeout(30):
            while orphan.exists() or broken_off.exists():
                await asyncio.sleep(0.01)
        sweeping.cancel()
        assert inventories.has(Inventory.of(done)) and len(blobs_in(blobs.folder)) == 2

    with_store(tmp_path / "db", check)


def test_an_age_that_may_mean_months_is_refused(tmp_path):
    (path := tmp_path / "scheduler.toml").write_text('keep_jobs = "3m"')
    with pytest.raises(BadInputError, match="minutes or months"):
        read_config(SchedulerConfig, path, {})

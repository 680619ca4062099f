"""What a quota counts: its periods, its renewal, and the bytes of uploads and jobs."""

import asyncio
import datetime
import hashlib
import os
import time

import pytest
from msgspec.structs import replace

from support.stores import added, with_store
from trimfleet.core.cost import Component, Cost, Energy, EnergySource, Phase
from trimfleet.core.errors import BadInputError, LimitError
from trimfleet.core.job import JobState
from trimfleet.core.system.blobs import Blobs
from trimfleet.core.text.config import read_toml
from trimfleet.proto.v1.blobs_pb2 import PutBlobRequest
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.scheduler.data.teams import Team, Teams
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.maintenance.sweeping import sweep
from trimfleet.scheduler.policy.periods import period_around
from trimfleet.scheduler.quotas.quotas import Quotas
from trimfleet.scheduler.quotas.storage import Storage
from trimfleet.transport.transfer import BlobService


def utc(text):
    return datetime.datetime.fromisoformat(text).replace(tzinfo=datetime.UTC).timestamp()


@pytest.mark.parametrize(
    ("period", "now", "since", "until"),
    [
        ("day", "2028-02-28 23:59:59", "2028-02-28", "2028-02-29"),
        ("week", "2027-01-03 12:00", "2026-12-28", "2027-01-04"),
        ("week", "2027-01-04", "2027-01-04", "2027-01-11"),
        ("month", "2027-01-31 12:00", "2027-01-01", "2027-02-01"),
        ("month", "2027-02-01", "2027-02-01", "2027-03-01"),
        ("month", "2026-12-31", "2026-12-01", "2027-01-01"),
    ],
)
def test_periods(period, now, since, until):
    assert period_around(utc(now), period) == (utc(since), utc(until))


@pytest.mark.parametrize(
    ("limit", "said"),
    [
        ({"max_device_time": 50}, "60 s of 50 s in device time"),
        ({"max_energy": 2000}, "2 kJ of 2 kJ in energy"),
        ({"max_money": 0.01}, "$0.02 of $0.01 in money"),
    ],
)
def test_a_spent_quota_refuses_its_team_alone_until_it_renews(tmp_path, limit, said):
    async def check(store):
        config = SchedulerConfig(use_teams=True, teams=(Team("*", period="week", **limit),))
        fleet, now = Fleet(config, None, Blobs(tmp_path / "blobs"), ()), time.time()
        quotas = Quotas(store, fleet, Storage(store, fleet.blobs, config.site_teams()), lambda: now)
        job = await added(store, "1", owner="ann", team="red")
        energy = Energy(Component.GPU, Phase.RUN, EnergySource.ESTIMATED, "watts", 2000.0)
        job.usage.add(Cost(cpu_s=1, device_s=60, energy=(energy,), money=0.02))
        await store.save(job)
        with pytest.raises(LimitError) as refusal:
            await quotas.require_unspent("red")
        quota = await quotas.of("red", 0)
        assert said in str(refusal.value) and quota.renewal in str(refusal.value)
        assert not await quotas.why_spent("blue")
        now = quota.renews_at + 7 * 86_400  # Not the very next week, which may have begun by now.
        assert not await quotas.why_spent("red")

    with_store(tmp_path / "db", check)


def test_a_wrong_period_is_told_the_choices(tmp_path):
    (path := tmp_path / "scheduler.toml").write_text('[[teams]]\nname = "a"\nperiod = "monthly"')
    with pytest.raises(BadInputError, match="'monthly'.*Give 'day' or 'month' or 'week'"):
        read_toml(SchedulerConfig, path)


class Disk:
    """Blobs on which every team may store 100 bytes."""

    def __init__(self, store, folder):
        self.blobs = Blobs(folder / "blobs")
        self.storage = Storage(store, self.blobs, Teams([Team("*", max_stored=100)], in_use=True))

    async def upload(self, team, data, stated=0, before_end=None, digest=None):
        async def requests():
            yield PutBlobRequest(digest=digest or hashlib.sha256(data).hexdigest(), size=stated)
            for at in range(0, len(data), 10):
                yield PutBlobRequest(chunk=data[at : at + 10])
            if before_end:
                await before_end()

        async with self.storage.uploading(team) as upload:
            return await BlobService(self.blobs, 2**20).receive(upload.counted(requests()))


def on_disk(tmp_path, work):
    with_store(tmp_path / "db", lambda store: work(store, Disk(store, tmp_path)))


def test_uploads_count_once_each_for_their_team_and_after_a_restart(tmp_path):
    async def check(store, disk):
        for team in ("red", "red", "blue"):
            digest = await disk.upload(team, b"a" * 60)
        again = Disk(store, tmp_path)
        assert [await again.storage.used(team) for team in ("red", "blue", "green")] == [60, 60, 0]
        with pytest.raises(LimitError, match="stores 60 B of its 100 B.*upload of 50 B.*delete"):
            await again.upload("red", b"b" * 70, stated=1)
        with pytest.raises(LimitError):  # A digest that it has is no way round the limit.
            await again.upload("red", b"b" * 110, digest=digest)
        assert [path.name for path in disk.blobs.folder.iterdir() if path.is_file()] == [digest]
        disk.blobs.path(digest).unlink()
        await again.upload("red", b"b" * 100)

    on_disk(tmp_path, check)


def test_parallel_uploads_share_the_room_and_a_failed_one_gives_its_part_back(tmp_path):
    async def check(store, disk):
        async def meanwhile():
            with pytest.raises(LimitError):
                await disk.upload("red", b"b" * 50)
            await disk.upload("blue", b"b" * 50)

        with pytest.raises(BadInputError):
            await disk.upload("red", b"a" * 60, before_end=meanwhile, digest="0" * 64)
        uploads = (disk.upload("red", bytes([n]) * 30, stated=30) for n in range(8))
        ends = await asyncio.gather(*uploads, return_exceptions=True)
        assert sum(isinstance(end, LimitError) for end in ends) == 5
        assert await disk.storage.used("red") == 90

    on_disk(tmp_path, check)


def test_what_jobs_keep_counts_but_not_an_old_upload_that_another_team_keeps(tmp_path):
    async def check(store, disk):
        digest = await disk.upload("red", b"a" * 60)
        for name, kept in (("1", digest), ("2", digest), ("3", disk.blobs.add(b"b" * 50))):
            job = await added(store, name, owner="bob", team="blue")
            await store.save(replace(job, analysis=kept, state=JobState.DONE))
        assert [await disk.storage.used(team) for team in ("red", "blue")] == [60, 110]
        with pytest.raises(LimitError, match="110 B of its 100 B.*another job"):
            await disk.storage.require_room("blue", ())
        for mark in (disk.blobs.folder / "uploads").glob("*/*"):
            os.utime(mark, (0, 0))
        assert await disk.storage.used("red") == 0

    on_disk(tmp_path, check)


def test_the_sweep_deletes_an_upload_s_mark_with_its_blob(tmp_path):
    async def check(store, disk):
        old, new = [await disk.upload("red", letter * 10) for letter in (b"a", b"b")]
        os.utime(disk.blobs.path(old), (0, 0))
        await sweep(disk.blobs.folder, store, unknown_too=True)
        assert [mark.name for mark in (disk.blobs.folder / "uploads").glob("*/*")] == [new]
        assert await disk.storage.used("red") == 10

    on_disk(tmp_path, check)

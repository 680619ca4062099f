"""Stores, opened as a leading scheduler opens them, and things to put in them."""

import asyncio
import contextlib

from trimfleet.core.job import Job
from trimfleet.core.model import Source
from trimfleet.core.space import Candidate
from trimfleet.core.subject import Subject
from trimfleet.core.trial import Conditions, Limits, Outcome, Trial
from trimfleet.core.tune_spec import Search, TuneSpec
from trimfleet.scheduler.data.records import Record
from trimfleet.scheduler.store import Store
from trimfleet.scheduler.store.engines import engine_for
from trimfleet.scheduler.store.lease import Claim

NASTY = "'; drop table jobs; -- %s :name \\ é 模型 🙂"


def opened(location):
    term = None
    if isinstance(location, str):
        with contextlib.closing(Claim(location, "test", "here:1", 8)) as claim:
            term = claim.look()
    return contextlib.closing(Store(location, term))


def job_named(name, search=None, **fields):
    return Job(name, NASTY, TuneSpec(Source(""), search=search or Search()), 0.0, **fields)


def records_of(device_class, count):
    subject = Subject("w", device_class, "conv", "", {}, {})
    trials = (
        Trial(Candidate("w", "s", n), Outcome.INVALID, Conditions(1), Limits())
        for n in range(count)
    )
    return [Record(f"{device_class}{n}", 0.0, subject, trial) for n, trial in enumerate(trials)]


@contextlib.contextmanager
def behind_its_back(location):
    engine = engine_for(location)
    with engine.begin() as connection:
        yield connection
    engine.dispose()


def with_store(location, work):
    async def run():
        with opened(location) as store:
            return await work(store)

    return asyncio.run(run())


async def added(store, name, **fields):
    job = job_named(name, **fields)
    await store.add_request(job.owner, name, [job], [job])
    return job

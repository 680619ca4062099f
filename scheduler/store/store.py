"""Jobs, their requests and events, and drained agents; and the way to the other tables."""

from collections.abc import AsyncIterator, Collection, Sequence
from typing import Any

import sqlalchemy as sa
from msgspec.structs import asdict

from trimfleet.core.errors import NotFoundError
from trimfleet.core.job import Event, Job, JobState
from trimfleet.scheduler.data.records import Record
from trimfleet.scheduler.store import schema, trials
from trimfleet.scheduler.store.allocations import Allocations
from trimfleet.scheduler.store.database import Database, decoded, encode
from trimfleet.scheduler.store.engines import Location
from trimfleet.scheduler.store.filters import Filters
from trimfleet.scheduler.store.lease import Term
from trimfleet.scheduler.store.timings import Timings

_PAGE = 200


def _jobs_in(rows: Sequence[Any]) -> list[Job]:
    return [job for row in rows if (job := decoded(row.body, Job, row.number))]


class Store:
    """The scheduler's database, on SQLite or PostgreSQL.

    A `reader` may be opened beside a running scheduler, and migrates nothing.
    """

    def __init__(
        self, location: Location, term: Term | None = None, *, reader: bool = False
    ) -> None:
        self._database = database = Database(location, term, reader=reader)
        self.trials, self.filters = trials.Trials(database), Filters(database)
        self.allocations, self.timings = Allocations(database), Timings(database)
        self.keep_lead, self.resign = database.keep_lead, database.resign

    def close(self) -> None:
        self._database.close()

    async def _jobs(self, *conditions: Any) -> list[Job]:
        query = sa.select(schema.jobs).where(*conditions).order_by(schema.jobs.c.number)
        return _jobs_in(await self._database.rows(query))

    async def job(self, job_id: str) -> Job:
        if found := await self._jobs(schema.jobs.c.id == job_id):
            return found[0]
        raise NotFoundError(f"there is no job {job_id!r}")

    async def jobs_among(self, ids: Collection[str]) -> list[Job]:
        """Oldest first, without those that were deleted."""
        return await self._jobs(schema.jobs.c.id.in_(ids))

    async def jobs_in(self, *states: JobState) -> list[Job]:
        return await self._jobs(schema.jobs.c.state.in_([state.value for state in states]))

    async def group(self, group: str) -> list[Job]:
        return await self._jobs(schema.jobs.c.group_id == group)

    async def page(
        self, size: int, after: int | None, owner: str = "", state: JobState | None = None
    ) -> tuple[list[Job], int]:
        """Jobs, newest first, and the `after` of the next page; 0 if there is none."""
        columns = schema.jobs.c
        query = sa.select(schema.jobs).order_by(columns.number.desc()).limit(size + 1)
        query = query if after is None else query.where(columns.number < after)
        query = query.where(columns.owner == owner) if owner else query
        rows = await self._database.rows(
            query.where(columns.state == state.value) if state else query
        )
        jobs = _jobs_in(rows[:size])
        return jobs, rows[size - 1].number if len(rows) > size else 0

    async def all_jobs(self, owner: str = "") -> AsyncIterator[Job]:
        """Newest first."""
        after = None
        while after != 0:
            jobs, after = await self.page(_PAGE, after, owner)
            for job in jobs:
                yield job

    async def jobs_since(self, mark: int) -> tuple[list[Job], int]:
        """The next few jobs added after `mark`, which is 0 at first; and the next mark."""
        number = schema.jobs.c.number
        query = sa.select(schema.jobs).where(number > mark).order_by(number).limit(_PAGE)
        rows = await self._database.rows(query)
        return _jobs_in(rows), rows[-1].number if rows else mark

    async def jobs_of_request(self, owner: str, request_id: str) -> list[Job]:
        asked = schema.requests.c
        return await self._jobs(
            asked.owner == owner, asked.id == request_id, asked.job_id == schema.jobs.c.id
        )

    async def add_request(
        self, owner: str, request_id: str, jobs: Sequence[Job], fresh: Sequence[Job]
    ) -> None:
        """Notes that the request gave `jobs`, and stores those of them that are `fresh`."""
        new = [
            {
                "id": j.id,
                "state": j.state.value,
                "owner": owner,
                "group_id": j.group,
                "body": encode(j),
            }
            for j in fresh
        ]
        asked = [{"owner": owner, "id": request_id, "job_id": job.id} for job in jobs]

        def add(connection: sa.Connection) -> None:
            if new:
                connection.execute(schema.jobs.insert(), new)
            connection.execute(schema.requests.insert(), asked)

        await self._database.transact(add)

    async def drained(self) -> list[str]:
        return [row.address for row in await self._database.rows(sa.select(schema.drained_agents))]

    async def set_drained(self, address: str, *, drained: bool) -> None:
        table = schema.drained_agents

        def write(connection: sa.Connection) -> None:
            connection.execute(table.delete().where(table.c.address == address))
            if drained:
                connection.execute(table.insert(), {"address": address})

        await self._database.transact(write)

    async def save(
        self,
        job: Job,
        *,
        records: Sequence[Record] = (),
        events: Sequence[Event] = (),
    ) -> None:
        """Commits the job as it is now, with new trials and new events, which it numbers."""
        update = schema.jobs.update().where(schema.jobs.c.id == job.id)
        values = {"state": job.state.value, "body": encode(job)}
        replaces = job.state is JobState.DONE and job.tune and job.tune.search.retune

        def write(connection: sa.Connection) -> None:
            connection.execute(update, values)
            if records:
                trials.insert(connection, records, job.id)
            if replaces:
                trials.supersede(connection, job)
            if events:
                columns = schema.events.c
                last = sa.select(sa.func.max(columns.number)).where(columns.job_id == job.id)
                rows = [
                    asdict(e) | {"job_id": job.id, "number": number, "figures": encode(e.figures)}
                    for number, e in enumerate(events, (connection.scalar(last) or 0) + 1)
                ]
                connection.execute(schema.events.insert(), rows)

        await self._database.transact(write)

    async def events(self, job_id: str, after: int) -> list[Event]:
        columns = schema.events.c
        later = columns.number > sa.literal(after, sa.BigInteger)
        query = sa.select(schema.events).where(columns.job_id == job_id, later)
        rows = await self._database.rows(query.order_by(columns.number))
        return [
            Event(
                r.number,
                r.at,
                r.kind,
                r.message,
                decoded(r.figures, dict[str, float], r.number) or {},
            )
            for r in rows
        ]

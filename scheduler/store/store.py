"""Jobs, their requests and events, and drained agents; and the way to the other tables."""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa
from msgspec.structs import asdict

from trimfleet.core.audit import AuditEntry
from trimfleet.core.cost import Cost
from trimfleet.core.errors import NotFoundError
from trimfleet.core.job import Event, Job, JobState
from trimfleet.scheduler.data.records import Record
from trimfleet.scheduler.data.teams import NO_TEAMS, Teams, Visible
from trimfleet.scheduler.store import audit, schema, trials
from trimfleet.scheduler.store.allocations import Allocations
from trimfleet.scheduler.store.audit import Audit
from trimfleet.scheduler.store.database import Database, decoded, encode, jobs_in
from trimfleet.scheduler.store.engines import Location
from trimfleet.scheduler.store.filters import Filters
from trimfleet.scheduler.store.job_blobs import JobBlobs
from trimfleet.scheduler.store.lease import Term
from trimfleet.scheduler.store.summaries import Summary
from trimfleet.scheduler.store.timings import Timings
from trimfleet.scheduler.store.tombstones import DELETED, bury
from trimfleet.scheduler.store.usage import Usages

_EXISTS = schema.jobs.c.state != DELETED
_SUMMARIES = schema.summaries.c


class Store:
    """The scheduler's database, on SQLite or PostgreSQL.

    A `reader` may be opened beside a running scheduler, and migrates nothing. The site's `teams`
    say who sees which jobs and uses which trials.
    """

    def __init__(
        self,
        location: Location,
        term: Term | None = None,
        *,
        reader: bool = False,
        teams: Teams = NO_TEAMS,
    ) -> None:
        self.teams = teams
        self._database = database = Database(location, term, reader=reader)
        self.trials, self.filters = trials.Trials(database, teams), Filters(database)
        self.allocations, self.timings = Allocations(database), Timings(database)
        self.job_blobs, self.usage = JobBlobs(database), Usages(database)
        self.audit = Audit(database)
        self.keep_lead, self.resign = database.keep_lead, database.resign

    def close(self) -> None:
        self._database.close()

    async def _jobs(self, *conditions: Any, tombstones: bool = False) -> list[Job]:
        """Oldest first. With `tombstones`, also what is left of deleted jobs."""
        query = sa.select(schema.jobs).where(*conditions).order_by(schema.jobs.c.number)
        return jobs_in(await self._database.rows(query if tombstones else query.where(_EXISTS)))

    async def job(self, job_id: str) -> Job:
        if found := await self._jobs(schema.jobs.c.id == job_id):
            return found[0]
        raise NotFoundError(f"there is no job {job_id!r}")

    async def jobs_among(self, ids: Collection[str], *, tombstones: bool = False) -> list[Job]:
        return await self._jobs(schema.jobs.c.id.in_(ids), tombstones=tombstones)

    async def deleted_among(self, ids: Collection[str]) -> set[str]:
        query = sa.select(_SUMMARIES.id).where(_SUMMARIES.id.in_(ids), _SUMMARIES.deleted)
        return {row.id for row in await self._database.rows(query)}

    async def jobs_in(self, *states: JobState) -> list[Job]:
        return await self._jobs(schema.jobs.c.state.in_([state.value for state in states]))

    async def group(self, group: str, *, tombstones: bool = False) -> list[Job]:
        return await self._jobs(schema.jobs.c.group_id == group, tombstones=tombstones)

    async def _newest(self, count: int, *conditions: Any) -> Sequence[Any]:
        """The rows of the newest jobs whose summaries meet the conditions."""
        numbers = sa.select(_SUMMARIES.job_number).where(~_SUMMARIES.deleted, *conditions)
        numbers = numbers.order_by(_SUMMARIES.job_number.desc()).limit(count)
        number = schema.jobs.c.number
        query = sa.select(schema.jobs).where(number.in_(numbers)).order_by(number.desc())
        return await self._database.rows(query)

    async def page(
        self,
        size: int,
        after: int | None,
        owner: str = "",
        state: JobState | None = None,
        teams: Visible = None,
    ) -> tuple[list[Job], int]:
        """Jobs, newest first, and the `after` of the next page; 0 if there is none."""
        conditions = [schema.of_teams(teams)]
        if after is not None:
            conditions.append(_SUMMARIES.job_number < after)
        if owner:
            conditions.append(_SUMMARIES.owner == owner)
        if state:
            conditions.append(_SUMMARIES.state == state.value)
        rows = await self._newest(size + 1, *conditions)
        return jobs_in(rows[:size]), rows[size - 1].number if len(rows) > size else 0

    async def newest_named(self, owner: str, wanted: str, teams: Visible = None) -> Job | None:
        """The owner's newest job with that name or title."""
        # A racer's title is "NAME (TUNER)", and only names have an index.
        names = _SUMMARIES.name.in_({wanted, wanted.rpartition(" (")[0]})
        fits = (_SUMMARIES.name == wanted) | (_SUMMARIES.title == wanted)
        rows = await self._newest(1, _SUMMARIES.owner == owner, names, fits, schema.of_teams(teams))
        return next(iter(jobs_in(rows)), None)

    async def ended_before(self, moment: float, size: int, after: int) -> tuple[list[Job], int]:
        """Jobs that ended before then, oldest first, and the next `after`; 0 if there are none."""
        number, old = schema.jobs.c.number, _SUMMARIES.ended_at < moment
        numbers = sa.select(_SUMMARIES.job_number).where(old, _SUMMARIES.job_number > after)
        numbers = numbers.order_by(_SUMMARIES.job_number).limit(size)
        query = sa.select(schema.jobs).where(number.in_(numbers)).order_by(number)
        rows = await self._database.rows(query)
        return jobs_in(rows), rows[-1].number if rows else 0

    async def delete(self, entries: Sequence[AuditEntry]) -> dict[str, set[str]]:
        """Deletes the ended jobs that the entries name, and adds those to the audit log.

        Returns the digests that each job has had, by its id; without any that was deleted already.
        """

        def write(connection: sa.Connection) -> dict[str, set[str]]:
            deleted = {}
            for entry in entries:
                if (digests := bury(connection, entry.job)) is not None:
                    audit.insert(connection, entry)
                    deleted[entry.job] = digests
            return deleted

        return await self._database.transact(write)

    async def jobs_of_request(self, owner: str, request_id: str) -> list[Job]:
        """With the tombstones of those that were deleted."""
        asked = schema.requests.c
        return await self._jobs(
            asked.owner == owner,
            asked.id == request_id,
            asked.job_id == schema.jobs.c.id,
            tombstones=True,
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

        summaries = [Summary(job) for job in fresh]

        def add(connection: sa.Connection) -> None:
            if new:
                connection.execute(schema.jobs.insert(), new)
            for summary in summaries:
                summary.write(connection, new=True)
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
        update = schema.jobs.update().where(schema.jobs.c.id == job.id, _EXISTS)
        values = {"state": job.state.value, "body": encode(job)}
        replaces = job.state is JobState.DONE and job.tune and job.tune.search.retune
        summary = Summary(job)

        def write(connection: sa.Connection) -> None:
            summary.write(connection, eventful=bool(events))
            if not connection.execute(update, values).rowcount:
                raise NotFoundError(f"job {job.id} has just been deleted")
            if records:
                trials.insert(connection, records, job.id)
            if replaces:
                trials.supersede(connection, job, self.teams.pooled_with(job.team_or_own))
            if events:
                columns = schema.events.c
                last = sa.select(sa.func.max(columns.number)).where(columns.job_id == job.id)
                rows = [
                    asdict(e) | {"job_id": job.id, "number": number, "figures": encode(e.figures)}
                    for number, e in enumerate(events, (connection.scalar(last) or 0) + 1)
                ]
                connection.execute(schema.events.insert(), rows)

        await self._database.transact(write)

    async def add_cost(self, job_id: str, cost: Cost) -> None:
        """Adds to the usage of a job that does not run, even if it is deleted.

        A running job's cost goes through its journal, whose next save would undo this.
        """
        its = schema.jobs.c.id == job_id

        def write(connection: sa.Connection) -> None:
            for job in jobs_in(connection.execute(sa.select(schema.jobs).where(its)).all()):
                job.usage.add(cost)
                Summary(job).write(connection)
                connection.execute(schema.jobs.update().where(its), {"body": encode(job)})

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

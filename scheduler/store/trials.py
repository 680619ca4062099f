"""The trials and their subjects, whichever job or site they came from."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from trimfleet.core.job import Job
from trimfleet.core.subject import Subject
from trimfleet.core.trial import Outcome, Trial
from trimfleet.scheduler.data.records import Record
from trimfleet.scheduler.data.teams import TeamFilter, Teams
from trimfleet.scheduler.store import schema
from trimfleet.scheduler.store.database import Database, decoded, encode

_TRIALS, _SUBJECTS = schema.trials.c, schema.subjects.c
_SAME_SUBJECT = sa.and_(
    _TRIALS.device_class == _SUBJECTS.device_class, _TRIALS.workload == _SUBJECTS.workload
)
_COUNTS = _TRIALS.superseded_by.is_(None)
# The store has one thread, so long work goes in steps that let running jobs commit in between.
_STEP, _SUBJECTS_A_STEP = 2000, 400


def _team_of(job_id: Any) -> Any:
    summaries = schema.summaries.c
    team = sa.select(summaries.team).where(summaries.id == job_id).scalar_subquery()
    return sa.func.coalesce(team, "")


_TEAM = _team_of(_TRIALS.job_id).label("team")
_SUPERSEDING_TEAM = _team_of(_TRIALS.superseded_by).label("superseding_team")


def _any_team(_: str) -> bool:
    return True


def insert(connection: sa.Connection, records: Sequence[Record], job_id: str | None) -> None:
    subjects = {(r.subject.device_class, r.subject.workload): r.subject for r in records}
    known = sa.select(_SUBJECTS.device_class, _SUBJECTS.workload).where(
        _SUBJECTS.workload.in_({workload for _, workload in subjects})
    )
    for row in connection.execute(known):
        subjects.pop((row.device_class, row.workload), None)

    def where(subject: Subject) -> dict[str, str]:
        return {"device_class": subject.device_class, "workload": subject.workload}

    if new := [where(s) | {"kind": s.kind, "body": encode(s)} for s in subjects.values()]:
        connection.execute(schema.subjects.insert(), new)
    rows = [
        {"attempt_id": r.id, "job_id": job_id, "at": r.at, "agent": r.trial.agent}
        | where(r.subject)
        | {"objective": r.trial.conditions.objective.value, "body": encode(r.trial)}
        for r in records
    ]
    if rows:
        connection.execute(schema.trials.insert(), rows)


def _is_good(row: Any) -> bool:
    trial = decoded(row.body, Trial, row.number)
    return trial is not None and trial.outcome is Outcome.OK and not trial.is_doubtful


def supersede(connection: sa.Connection, job: Job, teams: TeamFilter) -> None:
    """What a finished job measured afresh takes the place of other groups' earlier trials.

    Where it has no good trial of a workload, it replaces only failed and flagged ones. It leaves
    those of all but the `teams` alone.
    """
    fellows = sa.select(schema.jobs.c.id).where(schema.jobs.c.group_id == job.group)
    measured = defaultdict(list)
    for row in connection.execute(sa.select(schema.trials).where(_TRIALS.job_id == job.id)):
        measured[row.device_class, row.workload, row.objective].append(row)
    for (device_class, workload, objective), own in measured.items():
        earlier = sa.and_(
            _TRIALS.device_class == device_class,
            _TRIALS.workload == workload,
            _TRIALS.objective == objective,
            _TRIALS.number < max(row.number for row in own),
            _TRIALS.job_id.is_(None) | _TRIALS.job_id.not_in(fellows),
            _COUNTS,
        )
        there = connection.scalars(sa.select(_TEAM).select_from(schema.trials).where(earlier))
        if apart := [team for team in set(there) if not teams(team)]:
            earlier = sa.and_(earlier, _TEAM.not_in(apart))
        if not any(map(_is_good, own)):
            rows = connection.execute(sa.select(schema.trials).where(earlier))
            earlier = _TRIALS.number.in_([row.number for row in rows if not _is_good(row)])
        connection.execute(schema.trials.update().where(earlier).values(superseded_by=job.id))


def _reinstated(among: Any) -> Any:
    """The statement that makes trials count again, once those that took their place are gone."""
    later = schema.trials.alias().c
    replaced = sa.exists().where(
        later.device_class == _TRIALS.device_class,
        later.workload == _TRIALS.workload,
        later.job_id == _TRIALS.superseded_by,
    )
    return schema.trials.update().where(among, ~_COUNTS, ~replaced).values(superseded_by=None)


def _records(rows: Iterable[Any]) -> list[Record]:
    subjects: dict[str, Subject | None] = {}
    records = []
    for row in rows:
        if row.subject not in subjects:
            subjects[row.subject] = decoded(row.subject, Subject, row.number)
        if (subject := subjects[row.subject]) and (trial := decoded(row.body, Trial, row.number)):
            records.append(Record(row.attempt_id, row.at, subject, trial))
    return records


class Trials:
    """The store's tables of trials and subjects."""

    def __init__(self, database: Database, teams: Teams) -> None:
        self._database, self._teams = database, teams

    def _counts(self, row: Any) -> bool:
        """Superseding is void once either of the two teams has stopped sharing its trials."""
        is_superseded = row.superseded_by is not None
        return not (is_superseded and self._teams.pooled_with(row.team)(row.superseding_team))

    async def _where(
        self, *conditions: Any, wanted: Callable[[Any], bool] = lambda _: True
    ) -> list[tuple[str | None, Trial]]:
        query = sa.select(schema.trials, _TEAM, _SUPERSEDING_TEAM).where(*conditions)
        rows = list(filter(wanted, await self._database.rows(query.order_by(_TRIALS.number))))
        found = ((row.job_id, decoded(row.body, Trial, row.number)) for row in rows)
        # Off the event loop: a job may have thousands.
        return await asyncio.to_thread(list, ((job, trial) for job, trial in found if trial))

    async def of(
        self,
        device_class: str,
        workloads: Sequence[str],
        job_id: str = "",
        teams: TeamFilter = _any_team,
    ) -> list[tuple[str | None, Trial]]:
        """The workloads' trials on the class, oldest first, each with its job's id.

        Superseded ones count only for their own job.
        """
        return await self._where(
            _TRIALS.device_class == device_class,
            _TRIALS.workload.in_(workloads),
            wanted=lambda row: teams(row.team) and (row.job_id == job_id or self._counts(row)),
        )

    async def by(self, job_id: str) -> list[Trial]:
        return [trial for _, trial in await self._where(_TRIALS.job_id == job_id)]

    async def known(
        self, device_class: str, workloads: Sequence[str], teams: TeamFilter = _any_team
    ) -> set[str]:
        """The workloads, among those given, that have trials of the teams on the class."""
        there = (_TRIALS.device_class == device_class, _TRIALS.workload.in_(workloads))
        query = sa.select(_TRIALS.workload, _TEAM).where(*there).distinct()
        return {row.workload for row in await self._database.rows(query) if teams(row.team)}

    async def device_classes(self) -> list[str]:
        query = sa.select(_SUBJECTS.device_class).distinct()
        return sorted(name for (name,) in await self._database.rows(query))

    async def last_number(self) -> int:
        return (await self._database.rows(sa.select(sa.func.max(_TRIALS.number))))[0][0] or 0

    async def _pages(self, teams: TeamFilter, *, newest_first: bool) -> AsyncIterator[list[Record]]:
        number, last = _TRIALS.number, await self.last_number()
        query = sa.select(schema.trials, _TEAM, _SUPERSEDING_TEAM, _SUBJECTS.body.label("subject"))
        query = query.join(schema.subjects, _SAME_SUBJECT).where(number <= last)
        query = page = query.order_by(number.desc() if newest_first else number).limit(_STEP)
        while rows := await self._database.rows(page):
            yield _records(row for row in rows if teams(row.team) and self._counts(row))
            end = rows[-1].number
            page = query.where(number < end if newest_first else number > end)

    def all(self, teams: TeamFilter = _any_team) -> AsyncIterator[list[Record]]:
        return self._pages(teams, newest_first=False)

    async def latest(self, count: int, teams: TeamFilter = _any_team) -> list[Record]:
        """The latest `count` records, oldest first."""
        records: list[Record] = []
        async for page in self._pages(teams, newest_first=True):
            records += page
            if len(records) >= count:
                break
        return records[:count][::-1]

    async def add(self, records: Sequence[Record]) -> int:
        """Stores records. Returns how many were new, or had been superseded and now count again."""

        def write(connection: sa.Connection) -> int:
            new = {record.id: record for record in records}
            hidden = schema.trials.update().where(_TRIALS.attempt_id.in_(new), ~_COUNTS)
            restored = connection.execute(hidden.values(superseded_by=None)).rowcount
            known = sa.select(_TRIALS.attempt_id).where(_TRIALS.attempt_id.in_(new))
            for name in connection.scalars(known):
                del new[name]
            insert(connection, list(new.values()), None)
            return len(new) + restored

        return await self._database.transact(write)

    async def prune(self, older_than_s: float | None, agent: str, *, dry_run: bool) -> int:
        """Deletes the trials that meet every condition given, and returns their number.

        A job that may still go on keeps its own. By age alone a subject's trials go together, since
        each is timed against an older one.
        """
        unfinished = sa.select(schema.jobs.c.id).where(
            schema.jobs.c.state.in_([state.value for state in schema.UNFINISHED])
        )
        conditions: list[Any] = [_TRIALS.job_id.is_(None) | _TRIALS.job_id.not_in(unfinished)]
        subjects = sa.select(_SUBJECTS.device_class, _SUBJECTS.workload)
        if older_than_s is not None:
            conditions.append(old := _TRIALS.at < time.time() - older_than_s)
            if not agent:
                newer = sa.exists().where(_SAME_SUBJECT, ~old).correlate(schema.subjects)
                subjects = subjects.where(~newer)
        if agent:
            conditions.append(_TRIALS.agent == agent)
        database, count = self._database, 0
        last = (await database.rows(sa.select(sa.func.max(_SUBJECTS.number))))[0][0] or 0
        for after in range(0, last, _SUBJECTS_A_STEP):
            step = _SUBJECTS.number.between(after + 1, after + _SUBJECTS_A_STEP)
            among = sa.tuple_(_TRIALS.device_class, _TRIALS.workload).in_(subjects.where(step))
            these = sa.and_(among, *conditions)
            count += (await database.rows(sa.select(sa.func.count()).where(these)))[0][0]
            if not dry_run:
                await database.execute(schema.trials.delete().where(these))
                await database.execute(_reinstated(among))
                unused = ~sa.exists().where(_SAME_SUBJECT)
                await database.execute(schema.subjects.delete().where(step, unused))
        return count

"""Which job has which blob. A deleted job has none."""

from collections.abc import AsyncIterator, Collection
from enum import StrEnum, auto
from typing import Any

import sqlalchemy as sa

from trimfleet.core.job import Job
from trimfleet.scheduler.data.teams import Visible
from trimfleet.scheduler.store import schema
from trimfleet.scheduler.store.database import Database, jobs_in

_BLOBS, _SUMMARIES = schema.job_blobs.c, schema.summaries.c
_JOBS_A_STEP = 2000


class Use(StrEnum):
    """What a blob is to a job. Its sources are all that came with its submission."""

    SOURCE = auto()
    ANALYSIS = auto()
    RESULT = auto()
    REPLACED = auto()
    """The job had it, as a model that it delivered at a pause. Deleting the job deletes it too."""


OUTPUTS = (Use.ANALYSIS, Use.RESULT)

# An ended job needs its sources no longer.
_KEPT = _BLOBS.use.in_([use.value for use in OUTPUTS]) | (
    (_BLOBS.use == Use.SOURCE.value) & _SUMMARIES.ended_at.is_(None)
)


def uses_of(job: Job) -> set[tuple[str, Use]]:
    files = job.result.evaluation.files.values() if job.result else ()
    uses = {(digest, Use.SOURCE) for digest in job.spec.blobs} | {(job.analysis, Use.ANALYSIS)}
    uses |= {(digest, Use.RESULT) for digest in files}
    return {(digest, use) for digest, use in uses if digest}


def forget(connection: sa.Connection, number: int) -> set[str]:
    """Deletes the job's rows, and returns their digests."""
    its = schema.job_blobs.delete().where(_BLOBS.job_number == number)
    return set(connection.scalars(its.returning(_BLOBS.digest)))


def replace(connection: sa.Connection, number: int, uses: set[tuple[str, Use]]) -> None:
    replaced = forget(connection, number) - {digest for digest, _ in uses}
    if every := uses | {(digest, Use.REPLACED) for digest in replaced}:
        rows = [{"job_number": number, "digest": digest, "use": use.value} for digest, use in every]
        connection.execute(schema.job_blobs.insert(), rows)


def _digests(teams: Visible, *conditions: Any) -> sa.Select[Any]:
    query = sa.select(_BLOBS.digest).join(
        schema.summaries, _SUMMARIES.job_number == _BLOBS.job_number
    )
    return query.where(schema.of_teams(teams), *conditions)


class JobBlobs:
    """The store's table of the jobs' blobs."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def _among(self, digests: Collection[str], *conditions: Any) -> set[str]:
        query = _digests(None, _BLOBS.digest.in_(digests), *conditions).distinct()
        return {row.digest for row in await self._database.rows(query)}

    async def among(
        self,
        digests: Collection[str],
        uses: Collection[Use] = (Use.SOURCE, *OUTPUTS),
        teams: Visible = None,
        owner: str = "",
    ) -> set[str]:
        """Those of the digests that a job of the teams, and of the owner, has in such a use."""
        conditions = [_BLOBS.use.in_([use.value for use in uses]), schema.of_teams(teams)]
        if owner:
            conditions.append(_SUMMARIES.owner == owner)
        return await self._among(digests, *conditions)

    async def needed(self, digests: Collection[str], results_since: float = 0.0) -> set[str]:
        """Those of the digests that some job needs.

        An ended job needs no source, and no model if it is from before `results_since`.
        """
        recent = _SUMMARIES.ended_at.is_(None) | (_SUMMARIES.created_at >= results_since)
        return await self._among(digests, _KEPT, recent | (_BLOBS.use != Use.RESULT.value))

    async def inventories(self) -> AsyncIterator[tuple[str, bool]]:
        """The name of each job's inventory, and whether that job has ended."""
        number = _SUMMARIES.job_number
        query = sa.select(number, _SUMMARIES.inventory, _SUMMARIES.ended_at)
        query = step = query.where(~_SUMMARIES.deleted).order_by(number).limit(_JOBS_A_STEP)
        while rows := await self._database.rows(step):
            for _, name, ended_at in rows:
                yield name, ended_at is not None
            step = query.where(number > rows[-1].job_number)

    async def kept_by(self, team: str) -> set[str]:
        """The digests of the blobs that the team's jobs keep from being swept."""
        its = sa.select(_SUMMARIES.job_number).where(_SUMMARIES.team == team, ~_SUMMARIES.deleted)
        numbers, kept = [number for (number,) in await self._database.rows(its)], set[str]()
        for at in range(0, len(numbers), _JOBS_A_STEP):  # Running jobs commit in between.
            step = _digests(None, _BLOBS.job_number.in_(numbers[at : at + _JOBS_A_STEP]), _KEPT)
            kept.update(digest for (digest,) in await self._database.rows(step))
        return kept

    async def newest_of_each_team(self, digest: str, teams: Visible) -> list[tuple[str, str]]:
        """The id and the team of each team's newest job that has the digest."""
        numbers = (
            _digests(teams, _BLOBS.digest == digest)
            .with_only_columns(sa.func.max(_BLOBS.job_number))
            .group_by(_SUMMARIES.team)
        )
        query = sa.select(_SUMMARIES.id, _SUMMARIES.team).where(_SUMMARIES.job_number.in_(numbers))
        return [(row.id, row.team) for row in await self._database.rows(query)]

    async def delivering(self, digests: Collection[str], teams: Visible = None) -> list[Job]:
        """The newest few jobs of the teams that have every one of the digests in their result."""
        numbers = (
            _digests(teams, _BLOBS.digest.in_(digests), _BLOBS.use == Use.RESULT.value)
            .with_only_columns(_BLOBS.job_number)
            .group_by(_BLOBS.job_number)
            .having(sa.func.count() == len(set(digests)))
            .order_by(_BLOBS.job_number.desc())
            .limit(20)
        )
        query = sa.select(schema.jobs).where(schema.jobs.c.number.in_(numbers))
        return jobs_in(await self._database.rows(query))

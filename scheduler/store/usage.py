"""Totals of what jobs cost, deleted ones included. Measured energy is kept apart from estimated."""

import math
import time
from typing import Any

import sqlalchemy as sa

from trimfleet.core.cost import Cost
from trimfleet.core.history import Grouping, UsageTotal
from trimfleet.core.job import Job, JobState
from trimfleet.scheduler.data.teams import Visible
from trimfleet.scheduler.data.totals import Spent, Totals
from trimfleet.scheduler.store import schema
from trimfleet.scheduler.store.database import Database, jobs_in
from trimfleet.scheduler.store.summaries import DAY_S, SPENT, joules_by_source, spend

_SUMMARIES, _PAIRS = schema.summaries.c, schema.job_pairs.c
_KEYS = {
    Grouping.OWNER: _SUMMARIES.owner,
    Grouping.TEAM: _SUMMARIES.team,
    Grouping.MODEL: _SUMMARIES.name,
}
_SUMMED = (
    "trials",
    "wall_s",
    "device_s",
    "cpu_s",
    "measured_j",
    "estimated_j",
    "unmetered_s",
    "money",
)


class Usages:
    """The store's totals of usage."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def totals(
        self,
        by: Grouping,
        since: float = 0.0,
        until: float = math.inf,
        teams: Visible = None,
        only_key: str = "",
    ) -> list[UsageTotal]:
        """What the teams' jobs that were submitted in the period have cost, sorted by key.

        A job counts under each of its labels or tags, as KEY=VALUE, and under "" if it has none.
        With `only_key`, those with another KEY are ignored, so each job counts once.
        """
        rows: Any = schema.summaries
        key: Any = _KEYS.get(by)
        if key is None:
            its = (_PAIRS.job_number == _SUMMARIES.job_number) & (_PAIRS.kind == by.value)
            if only_key:
                its &= _PAIRS.name == only_key
            rows = rows.outerjoin(schema.job_pairs, its)
            key = _PAIRS.name + sa.literal_column("'='") + _PAIRS.value
        query = sa.select(
            key.label("key"),
            sa.func.count().label("jobs"),
            sa.func.count().filter(_SUMMARIES.state == JobState.FAILED.value).label("failed"),
            *(sa.func.sum(_SUMMARIES[name]).label(name) for name in _SUMMED),
        )
        period = (_SUMMARIES.created_at >= since, _SUMMARIES.created_at < until)
        query = query.select_from(rows).where(*period, schema.of_teams(teams)).group_by(key)
        totals = [
            UsageTotal(**row._asdict() | {"key": row.key or ""})
            for row in await self._database.rows(query)
        ]
        return sorted(totals, key=lambda total: total.key)

    async def ended_and_unfinished(self, teams: Visible = None) -> tuple[Totals, list[Job]]:
        """The totals of the teams' ended jobs, and their other jobs, at one moment."""
        tallies, jobs = schema.tallies.c, schema.jobs.c
        ended = sa.select(tallies.figure, sa.func.sum(tallies.amount)).group_by(tallies.figure)
        if teams is not None:
            ended = ended.where(tallies.team.in_(teams))
        others = sa.select(schema.jobs).where(jobs.state.in_([s.value for s in schema.UNFINISHED]))

        def read(connection: sa.Connection) -> tuple[Any, Any]:
            return connection.execute(ended).all(), connection.execute(others).all()

        figures, rows = await self._database.transact(read, writes=False)
        (totals := Totals()).add(dict(figures))
        return totals, [job for job in jobs_in(rows) if teams is None or job.team_or_own in teams]

    async def spent(self, team: str, since: float, until: float = math.inf) -> Spent:
        """What the team has spent on the days (UTC) that overlap the period."""
        spending = schema.spending.c

        def in_period(day: Any) -> Any:
            return (day >= int(since // DAY_S)) & (day < sa.literal(until / DAY_S, sa.Float))

        settled = sa.select(*(sa.func.sum(spending[name]) for name in SPENT))
        settled = settled.where(spending.team == team, in_period(spending.day))
        left_open = sa.select(
            *(sa.func.sum(_SUMMARIES[name] - _SUMMARIES[f"settled_{name}"]) for name in SPENT)
        ).where(
            _SUMMARIES.team == team,
            _SUMMARIES.state == JobState.RUNNING.value,
            in_period(_SUMMARIES.day),
        )

        def read(connection: sa.Connection) -> list[Any]:
            return [connection.execute(query).one() for query in (settled, left_open)]

        parts = await self._database.transact(read, writes=False)
        return Spent(*(sum(filter(None, each), 0.0) for each in zip(*parts, strict=True)))

    async def spend(self, team: str, cost: Cost) -> None:
        """Adds to what the team has spent today. For a job's cost, see `Store.add_cost`."""
        amounts = {"device_s": cost.device_s, "money": cost.money, **joules_by_source(cost.energy)}
        today = int(time.time() // DAY_S)
        await self._database.transact(lambda connection: spend(connection, team, today, amounts))

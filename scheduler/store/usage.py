"""Totals of what jobs cost, deleted ones included. Measured energy is kept apart from estimated."""

import math
import time
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from trimfleet.core.cost import Cost
from trimfleet.core.history import Grouping, UsageTotal
from trimfleet.core.job import Job, JobState
from trimfleet.scheduler.data.teams import Visible
from trimfleet.scheduler.data.totals import Spent, figures_of_cost
from trimfleet.scheduler.store import schema
from trimfleet.scheduler.store.database import Database, jobs_in
from trimfleet.scheduler.store.summaries import (
    DAY_S,
    SPENT,
    add_to_tallies,
    joules_by_source,
    spend,
)

_SUMMARIES, _PAIRS = schema.summaries.c, schema.job_pairs.c
_KEYS = {Grouping.OWNER: "owner", Grouping.TEAM: "team", Grouping.MODEL: "name"}
_COSTS = ("wall_s", "device_s", "cpu_s", "unmetered_s", "measured_j", "estimated_j", "money")


def _jobs_by(by: Grouping, only_key: str) -> sa.Select[Any]:
    rows: sa.FromClause = schema.summaries
    key: sa.ColumnElement[Any]
    if by in _KEYS:
        # Given a bare column, SQLite goes by an index, which is slower than reading every row.
        key = _SUMMARIES[_KEYS[by]] + sa.literal_column("''")
        parts = [key]
    else:
        its = (_PAIRS.job_number == _SUMMARIES.job_number) & (_PAIRS.kind == by.value)
        if only_key:
            its &= _PAIRS.name == only_key
        rows = rows.outerjoin(schema.job_pairs, its)
        key = _PAIRS.name + sa.literal_column("'='") + _PAIRS.value
        parts = [_PAIRS.name, _PAIRS.value]
    query = sa.select(
        key.label("key"),
        _SUMMARIES.currency,
        sa.func.count().label("jobs"),
        sa.func.count().filter(_SUMMARIES.state == JobState.FAILED.value).label("failed"),
        *(sa.func.sum(_SUMMARIES[name]).label(name) for name in ("trials", *_COSTS)),
    )
    return query.select_from(rows).group_by(*parts, _SUMMARIES.currency)


def _charges_by(by: Grouping) -> sa.Select[Any]:
    """A charge has no labels and no tags."""
    charges = schema.charges.c
    keys = [charges[_KEYS[by]].label("key")] if by in _KEYS else []
    costs = (sa.func.sum(charges[name]).label(name) for name in _COSTS)
    return sa.select(*keys, charges.currency, *costs).group_by(*keys, charges.currency)


def _merged(rows: Iterable[Any], site_currency: str) -> list[UsageTotal]:
    totals: dict[tuple[str, str], UsageTotal] = {}
    for row in rows:
        amounts = row._asdict()
        key, currency = amounts.pop("key", None) or "", amounts.pop("currency") or site_currency
        total = totals.setdefault((key, currency), UsageTotal(key, currency=currency))
        for name, amount in amounts.items():
            if amount is not None:
                setattr(total, name, (getattr(total, name) or 0) + amount)
    return [totals[each] for each in sorted(totals)]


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
        currency: str = "",
    ) -> list[UsageTotal]:
        """What the teams' jobs that were submitted in the period have cost, sorted by key.

        A job counts under each of its labels or tags, as KEY=VALUE, and under "" if it has none.
        With `only_key`, those with another KEY are ignored, so each job counts once.
        A key has a total for each of its currencies. Jobs without one are in the site's `currency`.
        """
        rows: list[Any] = []
        for query, columns in (
            (_jobs_by(by, only_key), _SUMMARIES),
            (_charges_by(by), schema.charges.c),
        ):
            conditions = [columns.created_at >= since, columns.created_at < until]
            if teams is not None:
                conditions.append(columns.team.in_(teams))
            rows += await self._database.rows(query.where(*conditions))
        return _merged(rows, currency)

    async def ended_and_unfinished(
        self, teams: Visible = None
    ) -> tuple[dict[str, float], list[Job]]:
        """The figures of the teams' ended jobs, and their other jobs, at one moment."""
        tallies, jobs = schema.tallies.c, schema.jobs.c
        ended = sa.select(tallies.figure, sa.func.sum(tallies.amount)).group_by(tallies.figure)
        if teams is not None:
            ended = ended.where(tallies.team.in_(teams))
        others = sa.select(schema.jobs).where(jobs.state.in_([s.value for s in schema.UNFINISHED]))

        def read(connection: sa.Connection) -> tuple[Any, Any]:
            return connection.execute(ended).all(), connection.execute(others).all()

        figures, rows = await self._database.transact(read, writes=False)
        return dict(figures), [
            job for job in jobs_in(rows) if teams is None or job.team_or_own in teams
        ]

    async def spent(
        self, team: str, since: float, until: float = math.inf, currency: str = ""
    ) -> Spent:
        """What the team has spent on the days (UTC) that overlap the period.

        Money in another currency than the site's `currency` is left out.
        """

        def summed(columns: Any, amounts: Iterable[Any]) -> sa.Select[Any]:
            *others, money = map(sa.func.sum, amounts)
            return sa.select(*others, money.filter(columns.currency.in_({"", currency}))).where(
                columns.team == team,
                columns.day >= int(since // DAY_S),
                columns.day < sa.literal(until / DAY_S, sa.Float),
            )

        settled = summed(schema.spending.c, (schema.spending.c[name] for name in SPENT))
        left_open = summed(
            _SUMMARIES, (_SUMMARIES[name] - _SUMMARIES[f"settled_{name}"] for name in SPENT)
        ).where(_SUMMARIES.state == JobState.RUNNING.value)

        def read(connection: sa.Connection) -> list[Any]:
            return [connection.execute(query).one() for query in (settled, left_open)]

        parts = await self._database.transact(read, writes=False)
        return Spent(*(sum(filter(None, each), 0.0) for each in zip(*parts, strict=True)))

    async def charge(self, cost: Cost, *, team: str, owner: str, name: str, currency: str) -> None:
        """Adds a cost that belongs to no job. For one that does, see `Store.add_cost`."""
        now, times = time.time(), ("wall_s", "device_s", "cpu_s", "unmetered_s")
        row = {"team": team, "owner": owner, "name": name, "created_at": now, "currency": currency}
        row |= {each: getattr(cost, each) for each in (*times, "money")}
        row |= joules_by_source(cost.energy)

        def write(connection: sa.Connection) -> None:
            connection.execute(schema.charges.insert(), row)
            spend(connection, team, int(now // DAY_S), currency, row)
            add_to_tallies(connection, team, figures_of_cost(cost, currency))

        await self._database.transact(write)

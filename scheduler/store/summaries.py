"""Writes what queries need to know of a job, so that none has to read the jobs' bodies.

A job is saved for each of its trials, and most saves only update the figures in its summary. The
other tables are written when its state, its blobs, its tags or the day has changed.
"""

import time
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from trimfleet.core.cost import Energy, EnergySource
from trimfleet.core.history import Grouping
from trimfleet.core.job import Job, JobState
from trimfleet.scheduler.data.totals import figures_of
from trimfleet.scheduler.store import job_blobs, schema
from trimfleet.scheduler.store.database import decoded
from trimfleet.scheduler.store.inventories import Inventory

DAY_S = 86_400
SPENT = ("device_s", "measured_j", "estimated_j", "money")
"""The figures that are also kept by team and day."""

_COLUMNS = schema.summaries.c
_USUAL_UPDATE = schema.summaries.update().where(
    _COLUMNS.id == sa.bindparam("job"),
    _COLUMNS.state == JobState.RUNNING.value,
    _COLUMNS.inventory == sa.bindparam("same_inventory"),
    _COLUMNS.day == sa.bindparam("today"),
)


def joules_by_source(energy: tuple[Energy, ...]) -> dict[str, float | None]:
    def total(source: EnergySource) -> float | None:
        known = [entry.joules for entry in energy if entry.source is source]
        return sum(known) if known else None

    return {
        "measured_j": total(EnergySource.MEASURED),
        "estimated_j": total(EnergySource.ESTIMATED),
    }


def _add_to(
    connection: sa.Connection, table: sa.Table, key: Mapping[str, Any], amounts: Mapping[str, float]
) -> None:
    """Adds to a row's amounts. Only one scheduler writes, so none can insert it meanwhile."""
    there = (table.c[name] == value for name, value in key.items())
    more = {name: table.c[name] + amount for name, amount in amounts.items()}
    if not connection.execute(table.update().where(*there).values(more)).rowcount:
        connection.execute(table.insert(), {**key, **amounts})


def spend(
    connection: sa.Connection, team: str, day: int, currency: str, amounts: Mapping[str, Any]
) -> None:
    known = {name: amounts[name] or 0.0 for name in SPENT}
    if any(known.values()):
        key = {"team": team, "day": day, "currency": currency}
        _add_to(connection, schema.spending, key, known)


def add_to_tallies(connection: sa.Connection, team: str, figures: Mapping[str, float]) -> None:
    for name, amount in figures.items():
        _add_to(connection, schema.tallies, {"team": team, "figure": name}, {"amount": amount})


class Summary:
    """A job as it is at one moment, ready to be written on the store's thread."""

    def __init__(self, job: Job) -> None:
        usage, self._job, self._now = job.usage, job, time.time()
        self._state, self._day = job.state, int(self._now // DAY_S)
        self._inventory, self._blobs = Inventory.of(job).name, job_blobs.uses_of(job)
        self._tallied = {} if job.state in schema.UNFINISHED else figures_of(job)
        self._pairs = {
            (kind.value, name, value)
            for kind, pairs in ((Grouping.LABEL, job.selector.labels), (Grouping.TAG, job.tags))
            for name, value in pairs.items()
        }
        self._figures: dict[str, Any] = {
            "trials": job.progress.trials,
            "wall_s": usage.wall_s,
            "device_s": usage.agents.device_s,
            "cpu_s": usage.cpu_s,
            "unmetered_s": usage.agents.unmetered_s,
            "money": usage.agents.money,
            "currency": job.currency,
            **joules_by_source(usage.energy),
        }

    def write(
        self, connection: sa.Connection, *, new: bool = False, eventful: bool = False
    ) -> None:
        """Call this after a `new` job's body is inserted, and before any other's is replaced.

        A save with events is `eventful`. Only such a one changes a running job's tags.
        """
        if self._state is JobState.RUNNING and not (new or eventful):
            same = {"job": self._job.id, "same_inventory": self._inventory, "today": self._day}
            if connection.execute(_USUAL_UPDATE, same | self._figures).rowcount:
                return
        if new:
            self._insert(connection)
        ours = _COLUMNS.id == self._job.id
        before = connection.execute(sa.select(schema.summaries).where(ours)).one()
        self._settle(connection, before)
        self._tally(connection, before)
        changes: dict[str, Any] = {"state": self._state.value, "day": self._day, **self._figures}
        changes |= {f"settled_{name}": self._figures[name] or 0.0 for name in SPENT}
        if not before.deleted:
            self._write_pairs(connection, before.job_number)
            changes["inventory"] = self._inventory
            if self._state not in schema.UNFINISHED:
                changes["ended_at"] = before.ended_at or self._now
            if self._inventory != before.inventory:
                job_blobs.replace(connection, before.job_number, self._blobs)
        connection.execute(schema.summaries.update().where(ours), changes)

    def _insert(self, connection: sa.Connection) -> None:
        """Adds the summary of a job that has done nothing yet."""
        job, jobs = self._job, schema.jobs.c
        number = connection.scalar(sa.select(jobs.number).where(jobs.id == job.id))
        row = {
            "job_number": number,
            "id": job.id,
            "team": job.team_or_own,
            "owner": job.owner,
            "name": job.name,
            "title": job.title,
            "created_at": job.created_at,
            "state": JobState.RUNNING.value,
            "deleted": False,
            "inventory": "",
            "currency": job.currency,
            "day": self._day,
        }
        zeros = ("trials", "wall_s", "device_s", "cpu_s", "unmetered_s")
        zeros_too = (f"settled_{name}" for name in SPENT)
        connection.execute(schema.summaries.insert(), row | dict.fromkeys([*zeros, *zeros_too], 0))

    def _write_pairs(self, connection: sa.Connection, number: int) -> None:
        table = schema.job_pairs
        its = table.c.job_number == number
        stored = sa.select(table.c.kind, table.c.name, table.c.value).where(its)
        if set(map(tuple, connection.execute(stored))) == self._pairs:
            return
        connection.execute(table.delete().where(its))
        for kind, name, value in self._pairs:
            row = {"job_number": number, "kind": kind, "name": name, "value": value}
            connection.execute(table.insert(), row)

    def _settle(self, connection: sa.Connection, before: Any) -> None:
        """Books what earlier saves have left open on their day, and this save's part on today."""
        had = {name: getattr(before, name) or 0.0 for name in SPENT}
        left_open = {name: had[name] - getattr(before, f"settled_{name}") for name in SPENT}
        spend(connection, before.team, before.day, before.currency, left_open)
        added = {name: (self._figures[name] or 0.0) - had[name] for name in SPENT}
        spend(connection, before.team, self._day, self._job.currency, added)

    def _tally(self, connection: sa.Connection, before: Any) -> None:
        """Adds an ended job to its team's tallies; if it had ended before, only what is new."""
        figures, jobs = dict(self._tallied), schema.jobs.c
        if JobState(before.state) not in schema.UNFINISHED:
            body = connection.scalars(sa.select(jobs.body).where(jobs.id == before.id)).one()
            counted = decoded(body, Job, before.job_number)
            for name, amount in (figures_of(counted) if counted else self._tallied).items():
                figures[name] = figures.get(name, 0) - amount
        add_to_tallies(connection, before.team, figures)

"""The tables as they are now. Every change needs a migration.

A row's `body` is the whole object as JSON; the other columns repeat what queries select by.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    TypeDecorator,
    true,
    types,
)

from trimfleet.core.job import JobState
from trimfleet.scheduler.data.teams import Visible

UNFINISHED = (JobState.RUNNING, JobState.PAUSED)
"""A job in any other state will never change again."""


class Text(TypeDecorator[str]):
    """A text column that replaces NUL characters.

    PostgreSQL refuses a NUL, which users' names and compilers' messages may hold.
    """

    impl, cache_ok = types.Text, True

    def process_bind_param(self, value: str | None, dialect: object) -> str | None:
        return value and value.replace("\0", "\N{SYMBOL FOR NULL}")


metadata = MetaData()
Serial = BigInteger().with_variant(Integer, "sqlite")

jobs = Table(
    "jobs",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("state", Text, nullable=False, index=True),
    Column("owner", Text, nullable=False, index=True),
    Column("body", Text, nullable=False),
    Column("group_id", Text, nullable=False, server_default="", index=True),
)

# One narrow row for each job, which stays when the job is deleted. `team` is its `team_or_own`.
summaries = Table(
    "summaries",
    metadata,
    Column("job_number", Serial, primary_key=True, autoincrement=False),
    Column("id", Text, nullable=False, index=True, unique=True),
    Column("team", Text, nullable=False),
    Column("owner", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("title", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("inventory", Text, nullable=False),
    Column("deleted", Boolean, nullable=False),
    Column("created_at", Float, nullable=False),
    # Only a job that has ended, and is not deleted, has this.
    Column("ended_at", Float, index=True),
    Column("trials", Integer, nullable=False),
    Column("wall_s", Float, nullable=False),
    Column("device_s", Float, nullable=False),
    Column("cpu_s", Float, nullable=False),
    Column("unmetered_s", Float, nullable=False),
    Column("measured_j", Float),
    Column("estimated_j", Float),
    Column("money", Float),
    Column("currency", Text, nullable=False),
    # So much is in `spending` already. The rest was spent on `day`, which counts from 1970 (UTC).
    Column("settled_device_s", Float, nullable=False),
    Column("settled_measured_j", Float, nullable=False),
    Column("settled_estimated_j", Float, nullable=False),
    Column("settled_money", Float, nullable=False),
    Column("day", Integer, nullable=False),
    Index("ix_summaries_state_team", "state", "team"),
    Index("ix_summaries_owner_name", "owner", "name"),
)


def of_teams(teams: Visible) -> ColumnElement[bool]:
    """The condition that a summary is of one of the teams."""
    return true() if teams is None else summaries.c.team.in_(teams)


# The jobs' labels and tags. `kind` says which.
job_pairs = Table(
    "job_pairs",
    metadata,
    Column("job_number", Serial, primary_key=True, autoincrement=False),
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
    sqlite_with_rowid=False,
)

job_blobs = Table(
    "job_blobs",
    metadata,
    Column("job_number", Serial, primary_key=True, autoincrement=False),
    Column("digest", Text, primary_key=True, index=True),
    Column("use", Text, primary_key=True),
    sqlite_with_rowid=False,
)

# Costs that belong to no job, such as that of measuring a model.
charges = Table(
    "charges",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("team", Text, nullable=False),
    Column("owner", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("created_at", Float, nullable=False),
    Column("wall_s", Float, nullable=False),
    Column("device_s", Float, nullable=False),
    Column("cpu_s", Float, nullable=False),
    Column("unmetered_s", Float, nullable=False),
    Column("measured_j", Float),
    Column("estimated_j", Float),
    Column("money", Float),
    Column("currency", Text, nullable=False),
)

spending = Table(
    "spending",
    metadata,
    Column("team", Text, primary_key=True),
    Column("day", Integer, primary_key=True, autoincrement=False),
    Column("currency", Text, primary_key=True),
    Column("device_s", Float, nullable=False),
    Column("measured_j", Float, nullable=False),
    Column("estimated_j", Float, nullable=False),
    Column("money", Float, nullable=False),
)

# Each team's totals over its ended jobs and its charges, named as by `figures_of`.
tallies = Table(
    "tallies",
    metadata,
    Column("team", Text, primary_key=True),
    Column("figure", Text, primary_key=True),
    Column("amount", Float, nullable=False),
)

audit = Table(
    "audit",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("at", Float, nullable=False),
    Column("user", Text, nullable=False),
    Column("team", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("job", Text, nullable=False, index=True),
    Column("job_team", Text, nullable=False),
    Column("detail", Text, nullable=False),
)

requests = Table(
    "requests",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("job_id", Text, ForeignKey("jobs.id"), primary_key=True),
)

drained_agents = Table("drained_agents", metadata, Column("address", Text, primary_key=True))

events = Table(
    "events",
    metadata,
    Column("job_id", Text, ForeignKey("jobs.id"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("at", Float, nullable=False),
    Column("kind", Text, nullable=False),
    Column("message", Text, nullable=False),
    Column("figures", Text, nullable=False, server_default="{}"),
)

trials = Table(
    "trials",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("attempt_id", Text, nullable=False, unique=True),
    # An imported trial has no job.
    Column("job_id", Text, ForeignKey("jobs.id"), index=True),
    Column("at", Float, nullable=False),
    Column("agent", Text, nullable=False),
    Column("objective", Text, nullable=False),
    # The job that measured the workload afresh.
    Column("superseded_by", Text),
    Column("device_class", Text, nullable=False),
    Column("workload", Text, nullable=False),
    Column("body", Text, nullable=False),
    Index("ix_trials_class_workload", "device_class", "workload"),
    # Numbers tell how many trials are new since a training, so a pruned one is not given again.
    sqlite_autoincrement=True,
)

subjects = Table(
    "subjects",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("device_class", Text, nullable=False),
    Column("workload", Text, nullable=False),
    Column("kind", Text, nullable=False, index=True),
    Column("body", Text, nullable=False),
    Index("ix_subjects_workload_class", "workload", "device_class", unique=True),
)

filters = Table(
    "filters",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("mode", Text, nullable=False),
    Column("at", Float, nullable=False),
    Column("origin", Text, nullable=False),
    Column("adopted", Boolean, nullable=False),
    Column("last_trial", BigInteger, nullable=False),
    Column("weights", LargeBinary, nullable=False),
)

# One row, which only PostgreSQL uses. `site` tells this store's folder of blobs from others.
leader = Table(
    "leader",
    metadata,
    Column("site", Text, primary_key=True),
    Column("epoch", BigInteger, nullable=False),
    Column("writes", BigInteger, nullable=False),
    Column("beats", BigInteger, nullable=False),
    Column("holder", Text, nullable=False),
    Column("address", Text, nullable=False),
    Column("lease_s", Float, nullable=False),
)

allocations = Table(
    "allocations",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("pool", Text, nullable=False, index=True),
    Column("live", Boolean, nullable=False, index=True),
    Column("body", Text, nullable=False),
)

timings = Table(
    "timings",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("family", Text, nullable=False, index=True),
    Column("body", Text, nullable=False),
)

"""The tables as they are now. Every change needs a migration.

A row's `body` is the whole object as JSON; the other columns repeat what queries select by.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    TypeDecorator,
    types,
)

from trimfleet.core.job import JobState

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

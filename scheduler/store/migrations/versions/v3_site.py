"""The leader's lease, Slurm allocations, and the timings of jobs."""

import uuid

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    leader = op.create_table(
        "leader",
        sa.Column("site", sa.Text, primary_key=True),
        sa.Column("epoch", sa.BigInteger, nullable=False),
        sa.Column("writes", sa.BigInteger, nullable=False),
        sa.Column("beats", sa.BigInteger, nullable=False),
        sa.Column("holder", sa.Text, nullable=False),
        sa.Column("address", sa.Text, nullable=False),
        sa.Column("lease_s", sa.Float, nullable=False),
    )
    vacant = {"epoch": 0, "writes": 0, "beats": 0, "holder": "", "address": "", "lease_s": 0}
    op.bulk_insert(leader, [{"site": uuid.uuid4().hex, **vacant}])
    op.create_table(
        "allocations",
        sa.Column("number", serial, primary_key=True),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        sa.Column("pool", sa.Text, nullable=False, index=True),
        sa.Column("live", sa.Boolean, nullable=False, index=True),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_table(
        "timings",
        sa.Column("number", serial, primary_key=True),
        sa.Column("family", sa.Text, nullable=False, index=True),
        sa.Column("body", sa.Text, nullable=False),
    )
